-- Checks each key's conditions and changes it, in one atomic step.
-- No shebang: with one, a server over maxmemory would refuse the script.
-- Gives one letter a key: t taken, m missing, u unfit, s shares its idle clock with other keys.
local change, wanted_type, ttl_over = ARGV[1], ARGV[2], tonumber(ARGV[3])
local idle_over, idle_at_most, idle_is_trusted = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6] == '1'
local size_over, size_samples = tonumber(ARGV[7]), ARGV[8]
local pcall, type = redis.pcall, type

-- A failed call gives a table. Its error is passed on as it is, with the command if that is missing.
local function failure(reply, command)
  if string.find(reply.err, 'LFU') or not (string.find(reply.err, '[Uu]nknown') or string.find(reply.err, 'ACL')
      or string.find(reply.err, "can't run") or string.find(reply.err, 'NOPERM') or string.find(reply.err, 'not allowed')) then
    return reply
  end
  return {err = 'NOPERM this job needs ' .. command .. ', which the server forbids: ' .. reply.err}
end

local function verdict(key)
  -- ttl_over is -1 for "no TTL"; above that, a longer TTL also qualifies.
  if ttl_over then
    local ttl = pcall('PTTL', key)
    if ttl ~= -1 then
      if type(ttl) == 'table' then return nil, failure(ttl, 'PTTL') end
      if ttl == -2 then return 'm' end
      if ttl_over == -1 or ttl <= ttl_over then return 'u' end
    end
  end
  if wanted_type ~= '' then
    local found = pcall('TYPE', key)
    if found.err then return nil, failure(found, 'TYPE') end
    if found.ok ~= wanted_type then return found.ok == 'none' and 'm' or 'u' end
  end
  if idle_over then
    local idle = pcall('OBJECT', 'IDLETIME', key)
    if not idle then return 'm' end
    if type(idle) == 'table' then return nil, failure(idle, 'OBJECT IDLETIME') end
    if idle_at_most and idle > idle_at_most then
      return nil, {err = 'ERR idle times cannot be trusted: a key shows more idle time than the server has been up, '
        .. 'as after a switch away from an LFU policy; --trust-idle goes on regardless'}
    end
    if idle <= idle_over then return 'u' end
  end
  if size_over then
    local size = pcall('MEMORY', 'USAGE', key, 'SAMPLES', size_samples)
    if not size then return 'm' end
    if type(size) == 'table' then return nil, failure(size, 'MEMORY USAGE') end
    if size <= size_over then return 'u' end
  end
  if idle_over and not idle_is_trusted then
    local owners = pcall('OBJECT', 'REFCOUNT', key)
    if type(owners) == 'table' then return nil, failure(owners, 'OBJECT REFCOUNT') end
    if owners and owners > 1000 then return 's' end
  end
  return 't'
end

local verdicts, taken, count = {}, {}, 0
for index, key in ipairs(KEYS) do
  local letter, error = verdict(key)
  if error then return error end
  verdicts[index] = letter
  if letter == 't' then
    count = count + 1
    taken[count] = key
  end
end

if change == 'unlink' and count > 0 then
  local reply = pcall('UNLINK', unpack(taken))
  if type(reply) == 'table' then return failure(reply, 'UNLINK') end
elseif change == 'expire' then
  local ttl, spread, turn = tonumber(ARGV[9]), tonumber(ARGV[10]), tonumber(ARGV[11])
  for index = 1, count do
    -- Steps of the golden ratio fill the spread evenly, however many keys there are.
    turn = (turn + 0.6180339887) % 1
    local reply = pcall('PEXPIRE', taken[index], string.format('%d', ttl + spread * turn))
    if type(reply) == 'table' then return failure(reply, 'PEXPIRE') end
  end
end
return table.concat(verdicts)
