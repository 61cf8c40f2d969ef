-- Tells the gates, at their next heartbeat, to forget these origins, or '*' for all. Returns the
-- age of the latest clear, if there has been one within a day. No entry is fresh for longer.
local clears = KEYS[1]

write_even_if_full('ZREM', clears)
for _, origin in ipairs(ARGV) do
  redis.call('ZADD', clears, digits(now), origin)
  keep_for(clears, DAY)
end
redis.call('ZREMRANGEBYSCORE', clears, '-inf', digits(now - DAY))
local latest = redis.call('ZRANGE', clears, -1, -1, 'WITHSCORES')[2]
return latest and math.max(0, now - latest)
