-- Returns the entry, unless the caller has already rejected that version; then tries for the lease.
local entry, lease = KEYS[1], KEYS[2]
local seen, token, lease_millis = ARGV[1], ARGV[2], ARGV[3]

local stamp = redis.call('HGET', entry, 'stamp')
if stamp and stamp ~= seen then
  local found = redis.call('HMGET', entry, 'at', 'record', 'file')
  return { 'entry', stamp, math.max(0, now - (tonumber(found[1]) or 0)), found[2] or '', found[3] or '' }
end
write_even_if_full('HDEL', entry)
-- A Cluster's client repeats a call whose reply was lost.
redis.call('SET', lease, token, 'NX', 'PX', lease_millis)
return { redis.call('GET', lease) == token and 'lease' or 'busy', '', 0, '', '' }
