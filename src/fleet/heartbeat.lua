-- Notices that the server has lost its data, and lists the clears since the caller's last heartbeat.
local state, clears = KEYS[1], KEYS[2]
local known_epoch, new_epoch, since = ARGV[1], ARGV[2], ARGV[3]

-- A write, so that a replica or a full server fails here.
redis.call('HSETNX', state, 'epoch', new_epoch)
keep_for(state, 30 * DAY)
local epoch = redis.call('HGET', state, 'epoch')
if known_epoch ~= '' and known_epoch ~= epoch then
  redis.call('HSETNX', state, 'emptied', digits(now))
end

local cleared = {}
if since ~= '0' then
  cleared = redis.call('ZRANGEBYSCORE', clears, '(' .. since, '+inf')
end
return { epoch, now, tonumber(redis.call('HGET', state, 'emptied')) or 0, cleared }
