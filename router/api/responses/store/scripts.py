"""How responses lie in Redis, and the Lua scripts that are the only code to touch them.

Under the prefix:

    TENANT:ID        a hash: state, parent, response, input, output, and when its router last spoke
    TENANT:expiries  a sorted set of ids, by when each expires
    TENANT:sizes     a hash of each id's bytes, and their total
    tenants          a sorted set of tenants, by that total

Every time is Redis's own, so the routers' clocks need not agree.
"""

from splitserve.router.api.responses.store.port import OVERHEAD_BYTES

PREFIX = "splitserve:v1:responses:"
# Each script's first arguments are the `Limits`, in milliseconds and bytes.
_SHARED = f"""
local prefix, overhead = '{PREFIX}', {OVERHEAD_BYTES}
local ttl_ms, silence_ms, tenant_bytes, total_bytes, read_bytes, read_turns = unpack(ARGV, 1, 6)
local arguments = {{}}
for i = 7, #ARGV do arguments[i - 6] = ARGV[i] end
local clock = redis.call('TIME')
local now_us = clock[1] * 1e6 + clock[2]
local tenants = prefix .. 'tenants'
local function key(tenant, name) return prefix .. tenant .. ':' .. name end

local function find(tenant, id, ...)
  local found = redis.call('HMGET', key(tenant, id), 'state', 'heard_us', ...)
  local state = found[1] or 'missing'
  if state == 'running' and now_us - found[2] > silence_ms * 1e3 then state = 'abandoned' end
  return {{id, state, (found[3] or '') .. (found[4] or '')}}
end

local function touch(tenant, id)
  if redis.call('PEXPIRE', key(tenant, id), ttl_ms) == 1 then
    redis.call('ZADD', key(tenant, 'expiries'), now_us + ttl_ms * 1e3, id)
  end
end

local function keep_accounts(tenant)
  for _, name in ipairs({{key(tenant, 'expiries'), key(tenant, 'sizes'), tenants}}) do
    redis.call('PEXPIRE', name, ttl_ms)
  end
end

local function resize(tenant, id, size)
  local sizes = key(tenant, 'sizes')
  local change = size - (redis.call('HGET', sizes, id) or 0)
  local total = redis.call('HINCRBY', sizes, 'total', string.format('%d', change))
  if size > 0 then redis.call('HSET', sizes, id, size) else redis.call('HDEL', sizes, id) end
  redis.call('ZADD', tenants, total, tenant)
end

local function write(tenant, id, state, parent, response, input, output)
  redis.call('HSET', key(tenant, id), 'state', state, 'heard_us', now_us, 'parent', parent,
    'response', response, 'input', input, 'output', output)
  resize(tenant, id, overhead + #response + #input + #output)
  touch(tenant, id)
  keep_accounts(tenant)
end

local function parent_of(tenant, id)
  local parent = redis.call('HGET', key(tenant, id), 'parent')
  return parent ~= '' and parent
end

local function read_turns_from(tenant, id, with_input, next_id)
  local found, size = {{}}, 0
  while id and size <= tonumber(read_bytes) and #found <= tonumber(read_turns) do
    found[#found + 1] = with_input and find(tenant, id, 'input', 'output')
      or find(tenant, id, 'output')
    size = size + #found[#found][3]
    touch(tenant, id)
    id = next_id(id, #found)
  end
  keep_accounts(tenant)
  return found
end
"""

PUT = f"""{_SHARED}
local tenant, id, state, parent, response, input, output = unpack(arguments)

-- Returns false if there is nothing to drop. Redis's own eviction may have taken the accounts.
local function drop_oldest(holder, latest_us)
  local expiries = key(holder, 'expiries')
  local oldest = redis.call('ZRANGEBYSCORE', expiries, '-inf', latest_us, 'LIMIT', 0, 1)[1]
  if oldest then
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

local before = redis.call('HGET', key(tenant, id), 'state')
if before and before ~= 'running' then return before end
local size = overhead + #response + #input + #output
if size > math.min(room, tonumber(tenant_bytes)) then return 'missing' end

drop_expired(tenant)
local ancestor = parent ~= '' and parent
while ancestor do
  touch(tenant, ancestor)
  ancestor = parent_of(tenant, ancestor)
end
now_us = now_us + 1  -- so that it is the last to be dropped
write(tenant, id, state, parent, response, input, output)

while held_by(tenant) > tonumber(tenant_bytes) do drop_oldest(tenant, '+inf') end
if held_by_all() > room then
  for _, holder in ipairs(redis.call('ZRANGE', tenants, 0, -1)) do drop_expired(holder) end
  local excess = held_by_all() - room
  while excess > 0 do
    local largest = redis.call('ZRANGE', tenants, -1, -1)[1]
    local held = held_by(largest)
    drop_oldest(largest, '+inf')
    excess = excess - (held - held_by(largest))
  end
end
return redis.call('HGET', key(tenant, id), 'state') or 'missing'
"""

GET = f"""{_SHARED}
return find(arguments[1], arguments[2], 'response')
"""

CHAIN = f"""{_SHARED}
local tenant = arguments[1]
return read_turns_from(tenant, arguments[2], true, function(id) return parent_of(tenant, id) end)
"""

TURNS = f"""{_SHARED}
local tenant, with_input = arguments[1], arguments[2] == '1'
return read_turns_from(tenant, arguments[3], with_input, function(_, n) return arguments[n + 3] end)
"""

CANCEL = f"""{_SHARED}
local tenant, id = unpack(arguments)
if redis.call('HGET', key(tenant, id), 'state') == 'running' then
  redis.call('HSET', key(tenant, id), 'state', 'cancelled')
end
return find(tenant, id, 'response')
"""

DELETE = f"""{_SHARED}
local tenant, id = unpack(arguments)
local state = redis.call('HGET', key(tenant, id), 'state')
if not state or state == 'deleted' then return 0 end
redis.call('UNLINK', key(tenant, id))  -- first, because a full Redis refuses other writes
write(tenant, id, 'deleted', '', '', '', '')
return 1
"""

RENEW = f"""{_SHARED}
local states = {{}}
for i = 1, #arguments, 2 do
  local tenant, id = arguments[i], arguments[i + 1]
  local state = redis.call('HGET', key(tenant, id), 'state') or 'missing'
  if state == 'running' then
    touch(tenant, id)
    redis.call('HSET', key(tenant, id), 'heard_us', now_us)
    keep_accounts(tenant)
  end
  states[#states + 1] = state
end
return states
"""
