"""The script that finds a chain's holders in one shard, and how much of it each has.

It gives their packed holdings, and their boot ids between spaces.
"""

import struct

from splitserve.core.holding import ON_THE_WAY
from splitserve.kv_transfer.directory.layout import CROWD, SEGMENT_BLOCKS, STEM_BYTES, TAG_BYTES
from splitserve.kv_transfer.redis_client.client import Script

BEST_HOLDERS = 8
HOLDING = struct.Struct("<IIB")
_OF_A_CROWD = 4
# Depths count from 0, and segments from 1.
_CHAIN = f"""
local holders, crowds, runs, chain, turn = KEYS[1], KEYS[2], ARGV[1], ARGV[2], tonumber(ARGV[3])
local call, sub, min, ceil = redis.call, string.sub, math.min, math.ceil
local length = #chain / {STEM_BYTES}
local segments = ceil(length / {SEGMENT_BLOCKS})
local function start(segment) return (segment - 1) * {SEGMENT_BLOCKS} end
local function stem(depth)
  return sub(chain, depth * {STEM_BYTES} + 1, (depth + 1) * {STEM_BYTES})
end

-- A cache evicts tails before their prefixes, so what it holds of a chain can be bisected.
-- Gives the last segment whose stem is in the hash with a value that matches, and that value.
local function last_segment(key, pattern, most, guess)
  local held, last, probe = 0, nil, math.max(1, min(guess, most))
  while held < most do
    local value = call('HGET', key, stem(start(probe)))
    if value and value:find(pattern) then held, last = probe, value else most = probe - 1 end
    probe = probe == guess and held + 1 or ceil((held + most) / 2)
  end
  return held, last
end
"""
_HOLDING_OF = f"""
-- A digit for each leading block of the segment that the worker holds.
local function tiers_in(key, segment, run)
  local tiers, depth = '', start(segment)
  local stop = min(depth + {SEGMENT_BLOCKS}, length)
  run = run or call('HGET', key, stem(depth))
  while run do
    local size = #run / {1 + TAG_BYTES}
    local shared, most = 1, min(size, stop - depth)
    local probe = most
    while shared < most do
      local own, asked = size + (probe - 1) * {TAG_BYTES}, (depth + probe - 1) * {STEM_BYTES}
      local tag = sub(chain, asked + 1, asked + {TAG_BYTES})
      if tag == sub(run, own + 1, own + {TAG_BYTES}) then shared = probe else most = probe - 1 end
      probe = ceil((shared + most) / 2)
    end
    tiers, depth = tiers .. sub(run, 1, shared), depth + shared
    run = depth < stop and call('HGET', key, stem(depth))
  end
  return string.match(tiers, '^%d*')
end

-- A worker that lacks a snapshot where the chains part is searched backwards for one.
local guess, deepest = 0, 0
local function holding_of(boot_id)
  local key, run = runs .. boot_id, nil
  -- Most workers hold the same system prompt and no more, so they end where the last one did.
  local tiers = guess > 0 and tiers_in(key, guess) or ''
  if #tiers % {SEGMENT_BLOCKS} == 0 then
    guess, run = last_segment(key, '', segments, guess)
    tiers = run and tiers_in(key, guess, run)
  end
  for segment = guess, 1, -1 do
    if segment < guess then tiers = tiers_in(key, segment) end
    deepest = math.max(deepest, start(segment) + #tiers)
    local last, tier = string.match(tiers, '^.*()([^{ON_THE_WAY}])')
    if last then
      local blocks, on_device = start(segment) + last, string.match(tiers, '^.*()0')
      if not on_device then
        segment, run = last_segment(key, '^0', segment - 1, 0)
        on_device = run and string.match(tiers_in(key, segment, run), '^.*()0')
      end
      on_device = on_device and start(segment) + on_device or 0
      return struct.pack('{HOLDING.format}', blocks, on_device, tonumber(tier))
    end
  end
end
"""
_HOLDERS = f"""
local holdings, boot_ids, asked, others = {{}}, {{}}, {{}}, 0
local function ask(boot_id)
  local holding = not asked[boot_id] and holding_of(boot_id)
  asked[boot_id] = true
  if holding then holdings[#holdings + 1], boot_ids[#boot_ids + 1] = holding, boot_id end
  return holding
end

-- Asks those that have a run at that depth. Of a crowd it asks a few, from a place that varies.
local function ask_holders(depth)
  local name = stem(depth)
  local listed = call('HGET', holders, name) or ''
  if listed ~= '{CROWD}' then
    for each in string.gmatch(listed, '[^ ]+') do others = others + (ask(each) and 1 or 0) end
    return false
  end
  local count = call('ZLEXCOUNT', crowds, '[' .. name, '(' .. name .. '\\255')
  local first = call('ZLEXCOUNT', crowds, '-', '(' .. name)
  local enough = others + {_OF_A_CROWD}
  for step = 1, min(count, {4 * _OF_A_CROWD}) do
    local rank = first + (turn + step) % count
    local member = call('ZRANGE', crowds, rank, rank)[1]
    others = others + (ask(sub(member, {STEM_BYTES + 1})) and 1 or 0)
    if others == enough then break end
  end
  return true
end

local function is_crowd(segment) return call('HGET', holders, stem(start(segment))) == '{CROWD}' end

-- Whoever leads a crowd by a segment is listed in the first one that has no crowd.
local function ask_past_crowd(crowded, visited)
  local clear = visited
  while clear - crowded > 1 do
    local probe = ceil((crowded + clear) / 2)
    if is_crowd(probe) then crowded = probe else clear = probe end
  end
  if clear < visited then ask_holders(start(clear)) end
end

for at = 4, #ARGV do ask(ARGV[at]) end
local segment, stride = last_segment(holders, '', segments, guess), 1
local visited = segment
while segment > 0 and others < {BEST_HOLDERS} do
  guess = segment
  if ask_holders(start(segment)) then
    ask_past_crowd(segment, visited)
    break
  end
  if segment == 1 then break end
  visited, segment, stride = segment, math.max(segment - stride, 1), 2 * stride
end
-- One of a crowd may hold a branch that leaves the others inside their last segment.
local tried = 0
while tried < deepest and deepest < length and others < {3 * BEST_HOLDERS} do
  tried = deepest
  ask_holders(deepest)
end
return {{table.concat(holdings), table.concat(boot_ids, ' ')}}  -- quicker to parse than rows
"""
LOOK_UP = Script(_CHAIN + _HOLDING_OF + _HOLDERS)
