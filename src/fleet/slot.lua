-- Asks to send now. Returns { wait, backing_off }; a wait of 0 grants the slot.
--
-- A grant holds the host until sent.lua says that the request has left, and gaps count from then.
-- So a slow answer from the server cannot bring two requests closer.
local key = KEYS[1]
local gate, token, agent, unpaced = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local delay, burst, crawl_delay = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local arrived, emptied, hold = now - ARGV[8], tonumber(ARGV[9]), tonumber(ARGV[10])
-- The caller's own last sends, which a server that was away or lags behind may not know of.
local own_send = ARGV[11] == '' and 0 or now - ARGV[11]
local own_agent_send = ARGV[12] == '' and 0 or now - ARGV[12]

local RETRY_INTERVAL, WAITER_TIMEOUT, LINGER = 2000, 250000, 60 * SECOND
local gap, refill = math.max(delay, crawl_delay), math.min(burst * delay, 3650 * DAY)

local state, fields = {}, redis.call('HGETALL', key)
for i = 1, #fields, 2 do
  state[fields[i]] = fields[i + 1]
end
local function number(field)
  return tonumber(state[field]) or 0
end
local backing_off = state.pause and 1 or 0

-- The field `rest` holds the end of the back-off.
local due = number('rest')
if unpaced then
  return { math.max(0, due - now), backing_off }
end

-- An unrecorded send may be as late as `unknown`: when the data was lost, or a hold ran out. A key
-- that should be there and is not shows a loss before the next heartbeat does.
if #fields == 0 and gap > 0 and now - own_send < gap + LINGER / 2 then
  state.emptied = digits(now)
  redis.call('HSET', key, 'emptied', state.emptied)
end
local held = number('hold') > now
local unknown = math.max(emptied, number('emptied'), held and 0 or number('hold'))

-- `full` is when the burst has built up again; a changed quota starts from empty.
local quota = ARGV[5] .. '/' .. ARGV[6]
local full = state.quota == quota and number('full') or number('last') + refill
full = math.max(full, unknown + refill, own_send + delay)
if delay > 0 then
  due = math.max(due, full - refill + delay)
end
if crawl_delay > 0 then
  due = math.max(due, math.max(number('last:' .. agent), unknown, own_agent_send) + crawl_delay)
end
if held and gap > 0 then
  due = math.max(due, now + math.max(RETRY_INTERVAL, (now - number('last')) / 4))
end

-- Each agent's oldest waiting request is recorded under `next:`. Younger ones yield to it when it
-- is due, until its gate has been silent for WAITER_TIMEOUT.
local is_oldest = true
for field, waiter in pairs(state) do
  if string.sub(field, 1, 5) == 'next:' then
    local their_gate, their_arrival, their_due = string.match(waiter, '(%S+) (%d+) (%d+)')
    if their_gate ~= gate and tonumber(their_arrival) < arrived and now < their_due + WAITER_TIMEOUT then
      is_oldest = is_oldest and field ~= 'next:' .. agent
      if gap > 0 and tonumber(their_due) <= now then
        due = math.max(due, now + RETRY_INTERVAL)
      end
    end
  end
end

if due > now then
  if is_oldest then
    redis.call('HSET', key, 'next:' .. agent, gate .. ' ' .. digits(arrived) .. ' ' .. digits(due))
  end
  keep_for(key, due - now + LINGER)
  return { math.ceil(due - now), backing_off }
end

redis.call('HSET', key, 'last', digits(now), 'last:' .. agent, digits(now),
  'quota', quota, 'full', digits(math.max(full, now) + delay), 'emptied', digits(unknown))
if gap > 0 then
  redis.call('HSET', key, 'hold', digits(now + hold), 'holder', token)
end
if is_oldest and state['next:' .. agent] then
  redis.call('HDEL', key, 'next:' .. agent)
end
keep_for(key, hold + math.max(refill, crawl_delay) + LINGER)
return { 0, backing_off }
