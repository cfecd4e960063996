"""The only code that touches responses in Redis. `port.py` says what each script does."""

from splitserve.kv_transfer.redis_client.client import Script
from splitserve.router.api.responses.store.layout import READING_TURNS, RECORDS, WRITING

PUT = Script(f"""{RECORDS}{WRITING}
local tenant, id, state, parent, response, input, output, request = take(8)
local progress = take_progress()
local before, fence = status(tenant, id)
if fence > progress.fence then return 'fenced' end
if before ~= 'missing' and before ~= 'running' and before ~= state then return before end
local size = overhead + #response + #input + #output + #request
for _, entry in ipairs(progress) do size = size + entry_bytes + #entry end
if size > math.min(room, tonumber(tenant_bytes)) then return 'missing' end

drop_expired(tenant)
local ancestor = parent ~= '' and parent
while ancestor do
  touch(tenant, ancestor)
  ancestor = parent_of(tenant, ancestor)
end
now_us = now_us + 1  -- so that it is the last to be dropped
redis.call('UNLINK', key(tenant, id))
redis.call('HSET', key(tenant, id), 'state', state, 'fence', progress.fence, 'parent', parent,
  'response', response, 'input', input, 'output', output, 'request', request)
extend(tenant, id, 0, progress)
resize(tenant, id, size)
if state == 'running' then lease(tenant, id) else end_lease(tenant, id) end
touch(tenant, id)
keep_accounts(tenant)
make_room(tenant)
return (status(tenant, id))
""")

GET = Script(f"""{RECORDS}
local tenant, id = take(2)
return find(tenant, id, 'response')
""")

CHAIN = Script(f"""{RECORDS}{READING_TURNS}
local tenant, last = take(2)
return read_turns_from(tenant, last, true, function(id) return parent_of(tenant, id) end)
""")

TURNS = Script(f"""{RECORDS}{READING_TURNS}
local tenant, with_input, first = take(3)
return read_turns_from(tenant, first, with_input == '1', function() return take(1) end)
""")

CANCEL = Script(f"""{RECORDS}
local tenant, id = take(2)
if status(tenant, id) == 'running' then
  end_lease(tenant, id)
  redis.call('HSET', key(tenant, id), 'state', 'cancelled')
end
return find(tenant, id, 'response')
""")

DELETE = Script(f"""{RECORDS}
local tenant, id = take(2)
local state = status(tenant, id)
if state == 'missing' or state == 'deleted' then return 0 end
erase(tenant, id)
return 1
""")

RENEW = Script(f"""{RECORDS}{WRITING}
local states, writers = {{}}, {{}}
while taken < #ARGV do
  local tenant, id = take(2)
  local progress = take_progress()
  local state, fence, length = status(tenant, id)
  if fence > progress.fence then
    state = 'fenced'
  elseif state == 'running' and (fence < progress.fence or length < progress.start) then
    state = 'missing'  -- a replica has taken over, and it lacked the latest writes
  elseif state == 'running' then
    local added = extend(tenant, id, length, progress)
    if added > 0 then resize(tenant, id, size_of(tenant, id) + added) end
    lease(tenant, id)
    touch(tenant, id)
    writers[tenant] = true
  end
  states[#states + 1] = state
end
for tenant in pairs(writers) do
  keep_accounts(tenant)
  make_room(tenant)
end
return states
""")

READ_LOGS = Script(f"""{RECORDS}
local pages, size = {{}}, 0
while taken < #ARGV do
  local tenant, id, start = take(3)
  local state, _, length = status(tenant, id)
  local entries = {{}}
  for place = tonumber(start), length - 1 do
    if size > batch_bytes then break end
    entries[#entries + 1] = redis.call('HGET', key(tenant, id), place)
    size = size + #entries[#entries]
  end
  pages[#pages + 1] = {{state, length, entries}}
end
return pages
""")

RELEASE = Script(f"""{RECORDS}
local tenant, id, own_fence = take(3)
local state, fence = status(tenant, id)
if state == 'running' and fence == tonumber(own_fence) then
  redis.call('ZADD', leases, 0, tenant .. ':' .. id)
end
""")

ADOPT = Script(f"""{RECORDS}
local most, only_released = take(2)
local latest_us = only_released == '1' and 0 or now_us
local orphans, size = {{}}, 0
for _, name in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, latest_us, 'LIMIT', 0, most)) do
  if size > batch_bytes then break end
  local tenant, id = string.match(name, '^(.*):([^:]*)$')
  local state, _, length = status(tenant, id)
  if state == 'running' then
    local hash, entries = key(tenant, id), {{}}
    local fence = redis.call('HINCRBY', hash, 'fence', 1)
    lease(tenant, id)
    for place = 0, length - 1 do entries[place + 1] = redis.call('HGET', hash, place) end
    local record = redis.call('HMGET', hash, 'parent', 'response', 'input', 'output', 'request')
    local checkpoint = redis.call('HGET', hash, 'checkpoint') or ''
    orphans[#orphans + 1] = {{tenant, id, record, fence, checkpoint, entries}}
    size = size + size_of(tenant, id)
  else
    end_lease(tenant, id)
  end
end
return orphans
""")
