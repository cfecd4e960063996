"""How responses lie in Redis, and the Lua functions with which every script reaches them.

Under the prefix:

    TENANT:ID        a hash: state, fence, parent, response, input and output; for a background
                     response also request, checkpoint, length, and its log as the fields 0, 1, ...
    TENANT:expiries  a sorted set of ids, by when each expires
    TENANT:sizes     a hash of each id's bytes, and their total
    tenants          a sorted set of tenants, by that total
    leases-CLUSTER   a sorted set of each running TENANT:ID, by when its lease ends; 0 if released

Each cluster has its own leases, because another's routers could adopt a response but not finish it.

The limits hold over all tenants, so one write may touch any key. The prefix's hash tag therefore
puts them all in one slot of a Redis Cluster. Every time is Redis's own, so the routers' clocks need
not agree.
"""

from splitserve.router.api.responses.store.port import BATCH_BYTES, ENTRY_BYTES, OVERHEAD_BYTES

PREFIX = "splitserve:v1:{responses}:"

# A script's one key is the prefix. Its first arguments are the `Limits`, in milliseconds and bytes,
# and the cluster's id.
RECORDS = f"""
local prefix, overhead = KEYS[1], {OVERHEAD_BYTES}
local entry_bytes, batch_bytes = {ENTRY_BYTES}, {BATCH_BYTES}
local ttl_ms, lease_ms, tenant_bytes, total_bytes, read_bytes, read_turns = unpack(ARGV, 1, 6)
local cluster, taken = ARGV[7], 7
local function take(count)
  taken = taken + count
  return unpack(ARGV, taken - count + 1, taken)
end
local clock = redis.call('TIME')
local now_us = clock[1] * 1e6 + clock[2]
local tenants, leases = prefix .. 'tenants', prefix .. 'leases-' .. cluster
local function key(tenant, name) return prefix .. tenant .. ':' .. name end

local function find(tenant, id, ...)
  local found = redis.call('HMGET', key(tenant, id), 'state', ...)
  return {{id, found[1] or 'missing', (found[2] or '') .. (found[3] or '')}}
end

local function status(tenant, id)
  local found = redis.call('HMGET', key(tenant, id), 'state', 'fence', 'length')
  return found[1] or 'missing', tonumber(found[2] or 0), tonumber(found[3] or 0)
end

local function parent_of(tenant, id)
  local parent = redis.call('HGET', key(tenant, id), 'parent')
  return parent ~= '' and parent
end

local function touch(tenant, id)
  if redis.call('PEXPIRE', key(tenant, id), ttl_ms) == 1 then
    redis.call('ZADD', key(tenant, 'expiries'), now_us + ttl_ms * 1e3, id)
  end
end

local function keep_accounts(tenant)
  for _, name in ipairs({{key(tenant, 'expiries'), key(tenant, 'sizes'), tenants, leases}}) do
    redis.call('PEXPIRE', name, ttl_ms)
  end
end

local function size_of(tenant, id)
  return tonumber(redis.call('HGET', key(tenant, 'sizes'), id) or 0)
end

local function resize(tenant, id, size)
  local sizes = key(tenant, 'sizes')
  local change = string.format('%d', size - size_of(tenant, id))
  local total = redis.call('HINCRBY', sizes, 'total', change)
  if size > 0 then redis.call('HSET', sizes, id, size) else redis.call('HDEL', sizes, id) end
  redis.call('ZADD', tenants, total, tenant)
end

local function lease(tenant, id)
  redis.call('ZADD', leases, now_us + lease_ms * 1e3, tenant .. ':' .. id)
end

local function end_lease(tenant, id) redis.call('ZREM', leases, tenant .. ':' .. id) end

local function erase(tenant, id)
  redis.call('UNLINK', key(tenant, id))  -- first, because a full Redis refuses other writes
  end_lease(tenant, id)
  redis.call('HSET', key(tenant, id), 'state', 'deleted')
  resize(tenant, id, overhead)
  touch(tenant, id)
  keep_accounts(tenant)
end
"""

READING_TURNS = """
local function read_turns_from(tenant, id, with_input, next_id)
  local found, size = {}, 0
  while id and size <= tonumber(read_bytes) and #found <= tonumber(read_turns) do
    found[#found + 1] = with_input and find(tenant, id, 'input', 'output')
      or find(tenant, id, 'output')
    size = size + #found[#found][3]
    touch(tenant, id)
    id = next_id(id)
  end
  keep_accounts(tenant)
  return found
end
"""

WRITING = """
local function take_progress()
  local fence, checkpoint, start, count = take(4)
  local progress = {fence = tonumber(fence), checkpoint = checkpoint, start = tonumber(start)}
  for i = 1, tonumber(count) do progress[i] = take(1) end
  return progress
end

-- It passes over the entries that the log has, so a write may be sent twice. Returns the new bytes.
local function extend(tenant, id, length, progress)
  local size, last = 0, progress.start + #progress
  for place = length, last - 1 do
    local entry = progress[place - progress.start + 1]
    redis.call('HSET', key(tenant, id), place, entry)
    size = size + entry_bytes + #entry
  end
  if last > length then
    redis.call('HSET', key(tenant, id), 'length', last, 'checkpoint', progress.checkpoint)
  end
  return size
end

-- Returns false if there is nothing to drop. Redis's own eviction may have taken the accounts.
local function drop_oldest(holder, latest_us)
  local expiries = key(holder, 'expiries')
  local oldest = redis.call('ZRANGEBYSCORE', expiries, '-inf', latest_us, 'LIMIT', 0, 1)[1]
  if oldest and status(holder, oldest) == 'running' then
    erase(holder, oldest)
  elseif oldest then
    redis.call('UNLINK', key(holder, oldest))
    redis.call('ZREM', expiries, oldest)
    resize(holder, oldest, 0)
  end
  if redis.call('EXISTS', expiries) == 0 then
    redis.call('UNLINK', key(holder, 'sizes'))
    redis.call('ZREM', tenants, holder)
  end
  return oldest
end

local function drop_expired(holder)
  for _ = 1, 64 do if not drop_oldest(holder, now_us) then return end end
end

local function held_by(holder) return tonumber(redis.call('ZSCORE', tenants, holder) or 0) end

local function held_by_all()
  local total, listed = 0, redis.call('ZRANGE', tenants, 0, -1, 'WITHSCORES')
  for i = 2, #listed, 2 do total = total + listed[i] end
  return total
end

-- Half of a bounded Redis is left to the prefix directory. An account may be barred from INFO.
local room, info = tonumber(total_bytes), redis.pcall('INFO', 'memory')
local maxmemory = type(info) == 'string' and tonumber(string.match(info, '\\nmaxmemory:(%d+)'))
if maxmemory and maxmemory > 0 then room = math.min(room, maxmemory / 2) end

local function make_room(writer)
  while held_by(writer) > tonumber(tenant_bytes) do drop_oldest(writer, '+inf') end
  if held_by_all() <= room then return end
  for _, holder in ipairs(redis.call('ZRANGE', tenants, 0, -1)) do drop_expired(holder) end
  local excess = held_by_all() - room
  while excess > 0 do
    local largest = redis.call('ZRANGE', tenants, -1, -1)[1]
    local held = held_by(largest)
    drop_oldest(largest, '+inf')
    excess = excess - (held - held_by(largest))
  end
end
"""
