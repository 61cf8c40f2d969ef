-- Ends a lease, and stores the entry if there is one and the server has room. Returns whether the
-- lease was the caller's. An empty holder stands for a lease that nobody has. That caller is late,
-- and may not replace an entry that another gate has fetched since its lease began.
local entry, lease = KEYS[1], KEYS[2]
local holder, stamp, age, record, file, keep, lease_age = unpack(ARGV)

if (redis.call('GET', lease) or '') ~= holder then
  return 0
end
if holder == '' then
  local found = redis.call('HMGET', entry, 'stamp', 'at')
  if found[1] ~= stamp and (tonumber(found[2]) or 0) > now - lease_age then
    return 0
  end
end
if record then
  local stored = redis.pcall('HSET', entry, 'stamp', stamp, 'at', digits(now - age), 'record', record, 'file', file)
  if type(stored) == 'number' then
    redis.call('PEXPIRE', entry, digits(math.ceil(keep / 1000)))
  end
end
redis.call('DEL', lease)
return 1
