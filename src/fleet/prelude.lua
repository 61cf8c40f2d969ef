-- Times are microseconds on the server's clock, so gates need not agree on theirs.
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local SECOND, DAY = 1e6, 86400e6

-- Lua writes large numbers with an exponent, which loses digits.
local function digits(number)
  return string.format('%.0f', number)
end

local function keep_for(key, duration)
  local millis = math.ceil(duration / 1000)
  if redis.call('PTTL', key) < millis then
    redis.call('PEXPIRE', key, digits(millis))
  end
end

-- A full server refuses a script's first write if that write could take memory, but allows all later
-- ones. So a script begins with this removal of nothing, which also fails on a replica's old data.
local function write_even_if_full(remove_member, key)
  redis.call(remove_member, key, '')
end

