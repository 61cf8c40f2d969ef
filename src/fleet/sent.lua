-- Ends the hold that slot.lua granted, and moves the send to now.
local key, token, agent = KEYS[1], ARGV[1], ARGV[2]

local state = redis.call('HMGET', key, 'holder', 'last', 'full')
if state[1] == token then
  redis.call('HSET', key, 'last', digits(now), 'last:' .. agent, digits(now),
    'full', digits(state[3] + now - state[2]))
  redis.call('HDEL', key, 'hold', 'holder')
end
