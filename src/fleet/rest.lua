-- Rests a host for the time that it asked, or for a pause that doubles; or, given no arguments,
-- ends the doubling. Answers that arrive during a rest neither double the pause nor end it.
local key, asked, first, longest = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])

local state = redis.call('HMGET', key, 'rest', 'pause')
local rest, pause = tonumber(state[1]) or 0, tonumber(state[2]) or 0
local resting = rest > now
if not asked then
  if not resting then
    redis.call('HDEL', key, 'pause')
  end
  return
end

local span = tonumber(asked)
if not span then
  span = math.min(math.max(resting and pause or 2 * pause, first), longest)
  redis.call('HSET', key, 'pause', digits(span))
end
rest = math.max(rest, now + span)
redis.call('HSET', key, 'rest', digits(rest))
keep_for(key, rest - now + longest)
