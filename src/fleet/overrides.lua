-- Adds overrides to the fleet's set and removes others. Returns the set's stamp, which every change
-- renews, and its members unless the caller has seen that stamp.
--
-- The members to add follow their count, and those to remove come last.
local members, stamp = KEYS[1], KEYS[2]
local seen, token, additions = ARGV[1], ARGV[2], tonumber(ARGV[3])

write_even_if_full('SREM', members)
local changes = 0
for i = 4, #ARGV do
  changes = changes + redis.call(i < 4 + additions and 'SADD' or 'SREM', members, ARGV[i])
end
if changes > 0 or redis.call('EXISTS', stamp) == 0 then
  redis.call('SET', stamp, token)
end
keep_for(members, 30 * DAY)
keep_for(stamp, 30 * DAY)

-- The stamp includes the count, so that a loss of only the members shows too.
local current = redis.call('GET', stamp) .. '/' .. redis.call('SCARD', members)
return { current, current == seen and {} or redis.call('SMEMBERS', members) }
