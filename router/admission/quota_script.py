"""The script with which a router reports to Redis, and is given its leases.

All of a cluster's counts are in one hash, so Redis Cluster needs one slot, and a Redis that evicts
or restarts loses all or nothing. Its fields, in MessagePack:

    routers         for each router, when it counts as dead, and the number of its last report
    queued          for each tenant, its places in the queue
    all/TENANT      requests counted and held, places counted and held, tokens owed, and when
    ROUTER/TENANT   the router's part of the first four
"""

from splitserve.kv_transfer.redis_client.client import Script

_KEPT_MS = 3_600_000  # after the last report, so that a debt outlasts a restart of every router

# The arguments are the router's id, the report's number, the router's time to live, and the
# `Report`s as JSON. The reply is `Answers` as JSON.
REPORT = Script(f"""
local key, me, serial, alive_ms = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

local function read(first, second)
  local packed = redis.call('HMGET', key, first, second)
  return packed[1] and cmsgpack.unpack(packed[1]), packed[2] and cmsgpack.unpack(packed[2])
end

local routers, queued = read('routers', 'queued')
routers, queued = routers or {{}}, queued or {{}}

local function forget(router)
  for _, field in ipairs(redis.call('HKEYS', key)) do
    if field:sub(1, #router + 1) == router .. '/' then
      local tenant = field:sub(#router + 2)
      local all, own = read('all/' .. tenant, field)
      for i = 1, 4 do all[i] = all[i] - own[i] end
      queued[tenant] = all[3] > 0 and all[3] or nil
      redis.call('HSET', key, 'all/' .. tenant, cmsgpack.pack(all))
      redis.call('HDEL', key, field)
    end
  end
  routers[router] = nil
end

local function lease(all, own, i, ask)
  local used, wanted, spare, most_used, most_held = unpack(ask)
  local counted_elsewhere, held_elsewhere = all[i] - own[i], all[i + 1] - own[i + 1]
  local room = math.min(most_used - counted_elsewhere, most_held - held_elsewhere)
  own[i] = math.max(used, math.min(used + wanted, room))
  own[i + 1] = math.max(used, math.min(used + wanted + spare, room))
  all[i], all[i + 1] = counted_elsewhere + own[i], held_elsewhere + own[i + 1]
  return {{own[i], own[i + 1], counted_elsewhere}}
end

local last_serial = routers[me] and routers[me][2] or 0
if serial < last_serial then return false end -- it was given up, and has been overtaken
routers[me] = {{now_ms + alive_ms, serial}}
local count = 0
for router, seen in pairs(routers) do
  if seen[1] < now_ms then forget(router) else count = count + 1 end
end

local answers = {{}}
for index, report in ipairs(cjson.decode(ARGV[4])) do
  local tenant, requests, places, spent_tokens, tokens_per_s = unpack(report)
  local all_field, own_field = 'all/' .. tenant, me .. '/' .. tenant
  local all, own = read(all_field, own_field)
  all, own = all or {{0, 0, 0, 0, 0, now_ms}}, own or {{0, 0, 0, 0}}
  local paid = math.max(now_ms - all[6], 0) * tokens_per_s / 1000
  if serial == last_serial or tokens_per_s == 0 then spent_tokens = 0 end -- it may be sent twice
  all[5], all[6] = math.max(math.max(all[5] - paid, 0) + spent_tokens, 0), now_ms
  answers[index] = {{lease(all, own, 1, requests), lease(all, own, 3, places), all[5]}}
  queued[tenant] = all[3] > 0 and all[3] or nil
  redis.call('HSET', key, all_field, cmsgpack.pack(all), own_field, cmsgpack.pack(own))
end

if alive_ms == 0 then forget(me) end
redis.call('HSET', key, 'routers', cmsgpack.pack(routers), 'queued', cmsgpack.pack(queued))
redis.call('PEXPIRE', key, {_KEPT_MS})
return cjson.encode({{count, queued, answers}})
""")
