-- Starts a back-off for the site's Retry-After, or for a pause that doubles. With no arguments,
-- ends the doubling. Responses that arrive during a back-off neither double the pause nor end it.
--
-- The field `rest` holds the end of the back-off, and `pause` the last pause.
local key, retry_after = KEYS[1], ARGV[1]
local min_pause, max_pause = tonumber(ARGV[2]), tonumber(ARGV[3])

local state = redis.call('HMGET', key, 'rest', 'pause')
local ends, pause = tonumber(state[1]) or 0, tonumber(state[2]) or 0
local is_active = ends > now
if not retry_after then
  if not is_active then
    redis.call('HDEL', key, 'pause')
  end
  return
end

local wait = tonumber(retry_after)
if not wait then
  wait = math.min(math.max(is_active and pause or 2 * pause, min_pause), max_pause)
  redis.call('HSET', key, 'pause', digits(wait))
end
ends = math.max(ends, now + wait)
redis.call('HSET', key, 'rest', digits(ends))
keep_for(key, ends - now + max_pause)
