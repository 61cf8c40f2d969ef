-- Writes fields of a hash, unless one of them has changed since the caller read it.
-- Returns whether it did, the time, and the hash if it did not. With no fields, it only reads.
--
-- After the time to keep the key come three arguments a field: its name, the value that was read
-- or '*' for any, and the new value. An empty value stands for no field.
local key, keep = KEYS[1], tonumber(ARGV[1])

write_even_if_full('HDEL', key)
local is_current = #ARGV > 1
for i = 2, #ARGV, 3 do
  is_current = is_current and (ARGV[i + 1] == '*' or ARGV[i + 1] == (redis.call('HGET', key, ARGV[i]) or ''))
end
if not is_current then
  return { 0, now, redis.call('HGETALL', key) }
end

for i = 2, #ARGV, 3 do
  if ARGV[i + 2] == '' then
    redis.call('HDEL', key, ARGV[i])
  else
    redis.call('HSET', key, ARGV[i], ARGV[i + 2])
  end
end
keep_for(key, keep)
return { 1, now, {} }
