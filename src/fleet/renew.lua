-- Starts a lease's time anew, if the lease is still the caller's.
local lease, token, lease_millis = KEYS[1], ARGV[1], ARGV[2]

if redis.call('GET', lease) == token then
  redis.call('PEXPIRE', lease, lease_millis)
end
return 0
