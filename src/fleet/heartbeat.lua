-- Notices that the server is full or has lost data, and lists the clears since the caller's last
-- heartbeat. The script writes, so it fails on a replica.
local state, clears = KEYS[1], KEYS[2]
local seen, since, has_reconnected, overlap = tonumber(ARGV[1]), ARGV[2], ARGV[3] == '1', ARGV[4]

local probe = redis.pcall('HINCRBY', state, 'beats', 0)
local is_full = type(probe) == 'table' and probe.err:find('OOM') ~= nil
write_even_if_full('HDEL', state)

-- A snapshot or a replica can lack a send that came after the last heartbeat, so every other
-- process counts as having lost data. Where that cannot be told, every new connection does.
local info = redis.pcall('INFO', 'server')
local process = type(info) == 'string' and info:match('run_id:(%x+)')
local beats, last_process = unpack(redis.call('HMGET', state, 'beats', 'process'))
local is_other_process = has_reconnected
if process and last_process then
  is_other_process = process ~= last_process
end
beats = tonumber(beats) or 0
if is_other_process or beats < seen then
  redis.call('HSET', state, 'emptied', digits(now + overlap))
end
beats = math.max(beats, seen) + 1
redis.call('HSET', state, 'beats', digits(beats))
if process then
  redis.call('HSET', state, 'process', process)
end
keep_for(state, 30 * DAY)

local cleared = {}
if since ~= '0' then
  cleared = redis.call('ZRANGEBYSCORE', clears, '(' .. since, '+inf')
end
local emptied = tonumber(redis.call('HGET', state, 'emptied')) or 0
return { beats, now, emptied, is_full and 1 or 0, cleared }
