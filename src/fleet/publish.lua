-- Ends a lease, and stores the entry if there is one. A lease that has gone, by its time or by
-- `cache clear`, stores nothing.
local entry, lease = KEYS[1], KEYS[2]
local token, record, file, keep = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])

if redis.call('GET', lease) ~= token then
  return 0
end
if record then
  redis.call('HSET', entry, 'stamp', token, 'at', digits(now), 'record', record, 'file', file)
  redis.call('PEXPIRE', entry, digits(math.ceil(keep / 1000)))
end
redis.call('DEL', lease)
return 1
