-- One exchange between a process and a shared quota: it reports what it holds and has used, and asks for more.
-- The rules are those of dispatch/limits/meter.py, pause.py and quota.py, on this server's clock.
--
-- The quota is one hash, so that it cannot be lost in part. Its fields are JSON:
--   state    the clock, the pause, each rate's totals, and each process's places and turn, and the latest grants
--   c:<id>   a charge of the last minute
--   q:<n>    the charges in the order of their expiry

local key, request = KEYS[1], cjson.decode(ARGV[1])
local WINDOW, NEVER = request.window, 1e9
local TURN_SECONDS = 2 -- a waiting process that stays silent for this long loses its turn
local GRACE_SECONDS = 1
local RECENT_GRANTS = 64 -- tenants are compared by their cost in these, so nothing grows with their number

local function load(field)
  local json = redis.call('HGET', key, field)
  return json and cjson.decode(json)
end

local function save(field, value)
  redis.call('HSET', key, field, cjson.encode(value))
end

local time = redis.call('TIME')
local real = time[1] + time[2] / 1e6
local state = load('state') or {
  format = request.format, now = 0, real = real, first = 1, last = 0, meters = {}, members = {},
  paused = 0, ramp = 0, next_start = 0, closed = 0, loss_noticed = 0,
}
if state.format ~= request.format then
  return redis.error_reply('the quota is kept in the format of another version of fanjoin')
end
local before, elapsed = state.now, math.max(real - state.real, 0) -- our clock never goes back
local now, meters, members = before + elapsed, state.meters, state.members
local freed = false
state.grants, state.granted = state.grants or {}, state.granted or 0 -- an earlier release keeps neither

-- The last minute

local function charge(id, amounts, at)
  state.last = state.last + 1
  id = id or 'debt' .. state.last
  save('c:' .. id, {amounts = amounts, position = state.last})
  save('q:' .. state.last, {id = id, expiry = at + WINDOW})
  for name, amount in pairs(amounts) do
    meters[name].logged = meters[name].logged + amount
  end
end

-- Nothing if the charge has moved on from this position.
local function amounts_at(position, item)
  local entry = load('c:' .. item.id)
  return entry and entry.position == position and entry.amounts
end

local function remove(id)
  local entry = load('c:' .. id)
  for name, amount in pairs(entry and entry.amounts or {}) do
    meters[name].logged = meters[name].logged - amount
  end
  redis.call('HDEL', key, 'c:' .. id)
end

local function refund(id, used)
  local entry = load('c:' .. id)
  if not entry then return end
  for name, amount in pairs(entry.amounts) do
    local meter, kept = meters[name], math.min(used[name] or amount, amount)
    meter.logged = meter.logged - (amount - kept)
    meter.level = math.max(meter.level - math.max(math.min(amount, meter.burst) - kept, 0), 0)
    entry.amounts[name], freed = kept, freed or kept < amount
  end
  save('c:' .. id, entry)
end

-- Overruns take the log's room as it comes free, ahead of any call.
local function pay_debts(at)
  for name, meter in pairs(meters) do
    local paid = math.min(meter.debt, meter.limit - meter.logged)
    if paid > 0 then
      meter.debt = meter.debt - paid
      charge(nil, {[name] = paid}, at)
    end
  end
end

local function pass_time()
  for _, meter in pairs(meters) do
    meter.level = math.max(meter.level - elapsed * meter.limit / 60, 0)
  end
  while state.first <= state.last do
    local item = load('q:' .. state.first)
    if item.expiry > now then break end
    if amounts_at(state.first, item) then remove(item.id) end
    redis.call('HDEL', key, 'q:' .. state.first)
    state.first = state.first + 1
    pay_debts(item.expiry)
  end
  for id, member in pairs(members) do
    -- After a general silence Redis itself may have been away, and the holders get a moment to come back.
    if elapsed > GRACE_SECONDS and member.heard == member.renewed and member.expires > before then
      member.expires, member.renewed = math.max(member.expires, now + GRACE_SECONDS), nil
    end
    if member.expires <= now then member.held = 0 end
    if member.heard + TURN_SECONDS <= now then member.wants = nil end
    if member.held == 0 and member.heard + 2 * WINDOW <= now then members[id] = nil end
  end
end

-- Seconds until the log has room for `excess` more of a rate. A long log is searched only so far.
local function room_in(name, excess)
  local seconds = NEVER
  for position = state.first, math.min(state.last, state.first + 500) do
    local item = load('q:' .. position)
    excess, seconds = excess - ((amounts_at(position, item) or {})[name] or 0), item.expiry - now
    if excess <= 0 then break end
  end
  return seconds
end

-- What the process reports

local function hear()
  for name, rate in pairs(request.rates) do
    meters[name] = meters[name] or {logged = 0, level = 0, debt = 0}
    meters[name].limit, meters[name].burst = rate.limit, rate.burst
  end
  local me = members[request.member] or {serial = 0, held = 0}
  -- If Redis has forgotten an exchange, nobody knows what was used or is held. That has to run out.
  local forgotten = request.answered and me.serial < request.answered.serial
  if forgotten and state.loss_noticed < request.answered.at then
    local longest = next(request.rates) and WINDOW or 0
    state.closed = now + math.max(longest, request.concurrency and request.lease or 0)
    state.loss_noticed = real
  end
  if me.serial >= request.serial then return nil end -- it was overtaken by its own retry
  freed = request.held < me.held
  me.serial, me.held, me.heard, me.renewed, me.expires = request.serial, request.held, now, now, now + request.lease
  members[request.member] = me

  for _, report in ipairs(request.reports) do
    if report.postponed then
      remove(report.id)
      for name in pairs(report.postponed) do
        if not meters[name] then report.postponed[name] = nil end
      end
      charge(report.id, report.postponed, now)
    else
      refund(report.id, report.used)
      for name, amount in pairs(report.overrun) do
        if meters[name] then meters[name].debt = meters[name].debt + amount end
      end
    end
  end
  pay_debts(now)
  if request.pause > 0 and now + request.pause > state.paused then
    state.paused, state.next_start, state.ramp = now + request.pause, now + request.pause, math.min(request.pause, 1)
  end
  return me, forgotten
end

-- What it asks for

local function places_in_use()
  local count = 0
  for _, member in pairs(members) do count = count + member.held end
  return count
end

local function usage_of(group)
  local usage = 0
  for _, grant in ipairs(state.grants) do
    if grant.group == group then usage = usage + (grant.seconds > 0 and grant.seconds or 1) end
  end
  return usage
end

-- A call that is coming back goes first. Then it is by priority, by the tenant that has had least, and in turn.
local function is_ahead(member, claim, turn)
  local priority = member.priority or 0
  if member.turn >= 0 and turn >= 0 then
    if priority ~= claim.priority then return priority > claim.priority end
    local lead = member.group and member.group ~= claim.group and usage_of(claim.group) - usage_of(member.group)
    if lead and lead ~= 0 then return lead > 0 end
  end
  return member.turn < turn
end

-- What the processes ahead are waiting for is kept for them, so a large request cannot starve.
local function kept_for_others(me, claim, turn)
  local kept = {places = 0, logged = {}, level = {}}
  for _, member in pairs(members) do
    if member ~= me and member.wants and is_ahead(member, claim, turn) then
      kept.places = kept.places + 1
      for name, amount in pairs(member.wants) do
        kept.logged[name] = (kept.logged[name] or 0) + amount
        kept.level[name] = (kept.level[name] or 0) + math.min(amount, meters[name].burst)
      end
    end
  end
  return kept
end

-- Gives the seconds to wait, how many such claims there is room for, and whether its deadline is too near.
local function judge(claim, kept)
  local in_use = places_in_use()
  local room = (request.concurrency or NEVER) - in_use - kept.places
  local wait, hopeless = room < 1 and NEVER or 0, false
  wait = math.max(wait, state.closed - now, claim.returning and 0 or state.next_start - now)
  for name, amount in pairs(claim.amounts) do
    local meter = meters[name]
    local due = math.min(amount, meter.burst)
    if claim.priority < state.top_priority and 2 * meter.logged > meter.limit then
      due = due + request.burst_left * (meter.burst - due)
    end
    local unlogged = meter.limit - meter.logged - (kept.logged[name] or 0)
    local unpaced = meter.burst - meter.level - (kept.level[name] or 0)
    if amount > unlogged then
      local excess = meter.logged + amount - meter.limit
      local seconds = excess > 0 and room_in(name, excess) or NEVER
      hopeless = hopeless or (excess > 0 and in_use == 0 and seconds > claim.seconds_left)
      wait = math.max(wait, seconds)
    end
    wait = math.max(wait, (due - unpaced - 1e-6) * 60 / meter.limit)
    if amount > 0 then room = math.min(room, unlogged / amount, 1 + (unpaced - due) / math.min(amount, due)) end
  end
  return wait, room, hopeless
end

-- A call costs its tenant the seconds' worth of the rate that it weighs on most. Without rates, calls count alike.
local function note_grant(claim)
  local seconds = 0
  for name, amount in pairs(claim.amounts) do seconds = math.max(seconds, 60 * amount / meters[name].limit) end
  state.granted = state.granted + 1
  table.insert(state.grants, {member = request.member, group = claim.group, seconds = seconds})
  if #state.grants > RECENT_GRANTS then table.remove(state.grants, 1) end
end

local function grant(me, claim)
  me.held = me.held + 1
  if claim.returning then return end
  note_grant(claim)
  if next(claim.amounts) then charge(claim.id, claim.amounts, now) end
  for name, amount in pairs(claim.amounts) do
    meters[name].level = meters[name].level + math.min(amount, meters[name].burst)
  end
  local ramp = request.ramp
  local halvings = state.ramp > 0 and (now - state.paused) / (ramp.half_life * state.ramp) or NEVER
  if halvings < ramp.halvings then state.next_start = now + ramp.first_gap * state.ramp / 2 ^ halvings end
end

local function serve(me)
  local reply = {granted = 0, room = 0, wait = NEVER, hopeless = false}
  local waited, turn = me.wants, me.wants and me.turn or now
  me.wants = nil
  for _, claim in ipairs(request.claims) do
    refund(claim.id, {rpm = 0, tpm = 0, input_tpm = 0, output_tpm = 0}) -- if the last reply went missing
    if not claim.returning and (now >= (state.top_until or 0) or claim.priority >= state.top_priority) then
      state.top_priority, state.top_until = claim.priority, now + request.priority_memory
    end
    local wait, room, hopeless = judge(claim, kept_for_others(me, claim, claim.returning and -1 or turn))
    if wait > 0 then
      reply.wait, reply.room, reply.hopeless = wait, 0, hopeless
      me.wants, me.turn = claim.amounts, claim.returning and -1 or (turn < 0 and now or turn)
      freed = freed or (waited and me.group ~= claim.group) -- another process may now be first
      me.priority, me.group = claim.priority, claim.group
      break
    end
    grant(me, claim)
    reply.granted, reply.room, turn = reply.granted + 1, math.floor(room) - 1, now
  end
  freed = freed or (waited and #request.claims == 0)
  return reply
end

-- Those since the process last asked, so that its own queue can count them against their tenants.
local function grants_to_others(me)
  local grants = {}
  for index = math.max(#state.grants - state.granted + (me.seen or state.granted), 0) + 1, #state.grants do
    local grant = state.grants[index]
    if grant.member ~= request.member then table.insert(grants, grant) end
  end
  me.seen = state.granted
  return grants
end

local function keep()
  state.now, state.real = now, string.format('%.6f', real)
  save('state', state)
  local seconds, others_wait = math.max(state.paused - now, 0), false
  for _, meter in pairs(meters) do seconds = math.max(seconds, WINDOW * meter.debt / meter.limit) end
  for id, member in pairs(members) do
    seconds = math.max(seconds, member.expires - now)
    others_wait = others_wait or (member.wants and id ~= request.member)
  end
  redis.call('EXPIRE', key, math.ceil(math.min(seconds, NEVER) + 2 * WINDOW))
  -- Waiters also ask again by themselves, so a user who may not publish is only slower.
  if freed and others_wait then redis.pcall('PUBLISH', key, request.member) end
end

pass_time()
local me, forgotten = hear()
local reply = me and serve(me) or {}
reply.grants = me and grants_to_others(me) or {}
reply.at, reply.forgotten, reply.paused, reply.closed = real, forgotten or false, state.paused - now, state.closed - now
keep()
return cjson.encode(reply)
