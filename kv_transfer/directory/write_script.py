"""The script with which a worker changes its runs in one shard, and sweeps the shard's index.

It gives 0 if Redis has lost some of the worker's earlier writes. Otherwise it gives the number of
workers after a sweep, and 1 without one.
"""

from splitserve.kv_transfer.directory.layout import CROWD, STEM_BYTES
from splitserve.kv_transfer.redis_client.client import Script

_MOST_LISTED = 8  # of a run's holders; more are a crowd
_MOST_SWEPT = 256
_INDEX = f"""
local holders, crowds, key = KEYS[1], KEYS[2], KEYS[3]
local call, sub, find = redis.call, string.sub, string.find

local function list(stem, boot_id)
  local entry = ' ' .. boot_id .. ' '
  if call('HSETNX', holders, stem, entry) == 1 then return end
  local listed = call('HGET', holders, stem)
  if listed == '{CROWD}' then return call('ZADD', crowds, '0', stem .. boot_id) end
  if find(listed, entry, 1, true) then return end
  listed = listed .. boot_id .. ' '
  if #listed > {_MOST_LISTED} * #entry then
    for each in string.gmatch(listed, '[^ ]+') do call('ZADD', crowds, '0', stem .. each) end
    listed = '{CROWD}'
  end
  call('HSET', holders, stem, listed)
end

local function drop_if_dispersed(stem)
  if not call('ZRANGEBYLEX', crowds, '[' .. stem, '(' .. stem .. '\\255', 'LIMIT', '0', '1')[1] then
    call('HDEL', holders, stem)
  end
end

local function unlist(stem, boot_id)
  local listed = call('HGET', holders, stem) or '{CROWD}'
  local first, last = find(listed, ' ' .. boot_id .. ' ', 1, true)
  if listed == '{CROWD}' then
    call('ZREM', crowds, stem .. boot_id)
    drop_if_dispersed(stem)
  elseif first == 1 and last == #listed then
    call('HDEL', holders, stem)
  elseif first then
    call('HSET', holders, stem, sub(listed, 1, first) .. sub(listed, last + 1))
  end
end
"""
# The worker's field `header` has the number of its last write, and all workers are in its crowd. A
# flush, an expiry, an eviction or an older snapshot shows as a number that is missing or too low.
# The empty field of `holders` has the sweep's two cursors.
_CHANGE = f"""
local header = string.rep('#', {STEM_BYTES})
local boot_id, confirmed, number, ttl_s = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local last = tonumber(call('HGET', key, header)) or 0
if last > tonumber(number) then return 0 end
local is_whole = call('EXPIRE', holders, ttl_s) + call('EXPIRE', crowds, ttl_s) == 2
if not is_whole then call('UNLINK', holders, crowds) end
if confirmed == 0 then
  call('UNLINK', key)
  call('HSETNX', holders, '', '0 0')
  call('ZADD', crowds, '0', header .. boot_id)
  call('EXPIRE', holders, ttl_s)
  call('EXPIRE', crowds, ttl_s)
elseif last < confirmed or not call('ZSCORE', crowds, header .. boot_id) then
  return 0
end
call('HSET', key, header, number)
call('EXPIRE', key, ttl_s)
for at = 6, #ARGV, 2 do
  local stem, run = ARGV[at], ARGV[at + 1]
  if run == '' then
    if call('HDEL', key, stem) == 1 then unlist(stem, boot_id) end
  elseif call('HSET', key, stem, run) == 1 then
    list(stem, boot_id)
  end
end
"""
# Like Redis's own expiry, it tries a few entries, and goes on while many of them are stale.
_SWEEP = f"""
local count, runs = tonumber(ARGV[5]), sub(key, 1, -#boot_id - 1)
if count == 0 then return 1 end
local function sweep_holder(stem, owner)
  if call('HEXISTS', runs .. owner, stem) == 1 then return 0 end
  unlist(stem, owner)
  return 1
end
local function sweep_field(stem, listed)
  local stale = 0
  if stem == '' or listed == '{CROWD}' then return stale end
  for owner in string.gmatch(listed, '[^ ]+') do stale = stale + sweep_holder(stem, owner) end
  return stale
end
local function sweep_member(member)
  return sweep_holder(sub(member, 1, {STEM_BYTES}), sub(member, {STEM_BYTES + 1}))
end
local function sweep(command, scanned, cursor, sweep_entry)
  local tried = count
  repeat
    local page, stale = call(command, scanned, cursor, 'COUNT', tried), 0
    for at = 1, #page[2], 2 do stale = stale + sweep_entry(page[2][at], page[2][at + 1]) end
    local is_clean = 4 * stale < tried
    cursor, tried = page[1], 2 * tried
  until is_clean or cursor == '0' or tried > {_MOST_SWEPT}
  return cursor
end
local in_holders, in_crowds = string.match(call('HGET', holders, ''), '(%d+) (%d+)')
in_holders = sweep('HSCAN', holders, in_holders, sweep_field)
in_crowds = sweep('ZSCAN', crowds, in_crowds, sweep_member)
call('HSET', holders, '', in_holders .. ' ' .. in_crowds)
return call('ZLEXCOUNT', crowds, '[' .. header, '(' .. header .. '\\255')
"""
WRITE = Script(_INDEX + _CHANGE + _SWEEP)
