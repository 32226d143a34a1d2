-- Every step of the journal, each atomic. A run is one hash, so that Redis cannot evict a part of it.
-- KEYS: the format, the index, the metadata, and the runs. ARGV: the step, our format, and its arguments.
-- losses.py explains how lost data is noticed.

local format_key, index, meta, run = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local format = redis.call('GET', format_key)
if format and format ~= ARGV[2] then
  return {'format', format}
end

local function info(section, pattern)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text:match(pattern)
end

local function run_id()
  return info('server', 'run_id:(%x+)')
end

-- Before version 7, which added this constant, a script could outlive its server.
local can_use_marker = redis.REDIS_VERSION_NUM

-- It changes when Redis restarts, or another server takes over. It is empty if there is no telling.
local function server_id()
  return run_id() or can_use_marker and redis.call('HGET', meta, 'marker') or ''
end

local function is_owned(key)
  return (tonumber(redis.call('HGET', key, 'expires')) or 0) > now
end

local function absence(id)
  return redis.call('ZSCORE', index, id) and {'vanished'} or {'unknown'}
end

local function touch(id, status)
  local synced = redis.call('HGET', meta, 'synced') or ''
  redis.call('HSET', run, 'status', status, 'updated', now, 'server', server_id(), 'synced', synced)
  redis.call('ZADD', index, now, id)
end

-- Whether the run is marked as lost, or lacks the last entry that the caller has seen.
local function is_lost(seen)
  if redis.call('HEXISTS', run, 'lost') == 1 then
    return true
  end
  local updated, number, checksum = seen:match('(%S+) (%d+) (%d+)')
  local may_be_pruned = updated and tonumber(updated) <= (tonumber(redis.call('HGET', meta, 'pruned')) or 0)
  return updated and not may_be_pruned and (redis.call('HGET', run, number) or ''):match('%d+') ~= checksum
end

-- Even a reader leaves the mark, or another process would start the run afresh. If Redis is full, or the user
-- may only read, the loss is still reported.
local function mark_lost(id)
  if redis.pcall('HSETNX', run, 'lost', 1) == 1 then
    redis.call('HSETNX', run, 'created', now)
    touch(id, 'running')
  end
  return {'lost'}
end

-- Why the run may lack entries that nobody here has seen, if it may.
local function doubt(lease, synced)
  local holder, status, writer, was_synced = unpack(redis.call('HMGET', run, 'lease', 'status', 'server', 'synced'))
  local server = server_id()
  if status == 'finished' or (writer == server and (server ~= '' or holder == lease)) then
    return nil
  elseif info('replication', 'master_replid2:0*[1-9a-f]') then -- only a former replica has a second id
    return 'failed over'
  elseif synced ~= 'yes' or was_synced == 'no' then -- settings corrected afterwards bring nothing back
    return (writer == '' or server == '') and 'unidentified' or 'restarted'
  end
end

local steps = {}

-- Of the processes that find a marker stale, only the first replaces it.
function steps.replace_marker(stale, fresh)
  if (redis.call('HGET', meta, 'marker') or '') == stale then
    redis.call('HSET', meta, 'marker', fresh)
  end
  return {'ok', redis.call('HGET', meta, 'marker')}
end

function steps.read(id, seen)
  if is_lost(seen) then
    return mark_lost(id)
  end
  local fields = redis.call('HGETALL', run)
  return #fields > 0 and {'ok', fields} or absence(id)
end

function steps.claim(id, seen, marker_checked, lease, seconds, trusted, synced, question, first_entry)
  if is_lost(seen) then
    return mark_lost(id)
  elseif marker_checked ~= '1' and can_use_marker and not run_id() then -- a script cannot look into the cache
    return {'check marker', server_id()}
  elseif redis.call('EXISTS', run) == 0 then
    local absent = absence(id)
    if absent[1] == 'vanished' or not question then
      return absent
    end
    redis.call('SET', format_key, ARGV[2])
    redis.call('HSET', meta, 'synced', synced)
    redis.call('HSET', run, 'question', question, 'created', now, 'length', 1, '0', first_entry, 'lease', lease)
    touch(id, 'running')
  end
  -- This comes before "busy", since a snapshot also brings back the leases of its time.
  local reason = trusted ~= '1' and doubt(lease, synced)
  if reason then
    return {reason}
  elseif redis.call('HGET', run, 'lease') ~= lease and is_owned(run) then
    return {'busy'}
  end
  redis.call('HSET', meta, 'synced', synced)
  redis.call('HSET', run, 'lease', lease, 'expires', now + seconds)
  return {'ok', redis.call('HGETALL', run)}
end

-- A lease that has run out still serves, as long as nobody else has claimed the run.
function steps.append(id, seen, lease, seconds, write, length, status)
  local holder, last_write, found = unpack(redis.call('HMGET', run, 'lease', 'write', 'length'))
  if is_lost(seen) or (tonumber(found) or 0) < tonumber(length) then
    return mark_lost(id)
  elseif holder ~= lease then
    return {'taken'}
  elseif last_write ~= write then -- or else it was stored, and the reply went missing
    if found ~= length then
      return {'diverged'}
    end
    for position = 10, #ARGV do
      redis.call('HSET', run, length + position - 10, ARGV[position])
    end
    redis.call('HSET', run, 'length', length + #ARGV - 9, 'write', write, 'expires', now + seconds)
    touch(id, status)
  end
  return {'ok', redis.call('HGET', run, 'updated')}
end

-- The steps below take many runs, and one argument for each after their own.
local function for_each_run(own_arguments, visit)
  local results = {}
  for position = 4, #KEYS do
    results[#results + 1] = visit(KEYS[position], ARGV[position - 1 + own_arguments])
  end
  return {'ok', results}
end

-- Gives the leases that Redis no longer has.
function steps.renew(seconds)
  return for_each_run(1, function(key, lease)
    if redis.call('HGET', key, 'lease') ~= lease then
      return lease
    end
    redis.call('HSET', key, 'expires', now + seconds)
  end)
end

function steps.release(lease)
  if redis.call('HGET', run, 'lease') == lease then
    redis.call('HDEL', run, 'lease', 'expires')
  end
  return {'ok'}
end

function steps.describe()
  return for_each_run(0, function(key, id)
    if redis.call('ZSCORE', index, id) then
      return {id, is_owned(key) and 1 or 0, redis.call('HMGET', key, 'question', 'status', 'created', 'updated')}
    end
  end)
end

function steps.prune(seconds, unfinished)
  return for_each_run(2, function(key, id)
    local updated, status = tonumber(redis.call('ZSCORE', index, id)), redis.call('HGET', key, 'status')
    local ended = status and status ~= 'running' and status ~= 'paused'
    if updated and updated <= now - seconds and (ended or unfinished == '1') and not is_owned(key) then
      redis.call('DEL', key)
      redis.call('ZREM', index, id)
      redis.call('HSET', meta, 'pruned', math.max(updated, tonumber(redis.call('HGET', meta, 'pruned')) or 0))
      return 1
    end
  end)
end

return steps[ARGV[1]](unpack(ARGV, 3, math.min(#ARGV, 11)))
