-- Tells the gates, at their next heartbeat, to forget an origin, or '*' for all.
local clears, origin = KEYS[1], ARGV[1]
redis.call('ZADD', clears, digits(now), origin)
redis.call('ZREMRANGEBYSCORE', clears, '-inf', digits(now - DAY))
keep_for(clears, DAY)
