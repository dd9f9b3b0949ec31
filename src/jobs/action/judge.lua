-- Checks each key's conditions and changes it, in one atomic step.
-- No shebang: with one, a server over maxmemory would refuse the script.
--
-- Gives one letter a key: t taken, m missing, u unfit, s shares its idle clock with other keys,
-- p taken as a plain string, g too large to copy, a left for another call, c changed since its copy.
local step, wanted_type, ttl_over = ARGV[1], ARGV[2], tonumber(ARGV[3])
local idle_over, idle_is_trusted = tonumber(ARGV[4]), ARGV[5] == '1'
local size_over, size_samples = tonumber(ARGV[6]), ARGV[7]
local longest_plain, idle_at_most = tonumber(ARGV[10]), tonumber(ARGV[11])
-- ARGV[8] and ARGV[9] depend on the step. From FIRST_COPY on, each key has a copy and an expiry, and
-- copy_kinds has its letter.
local FIRST_COPY, copy_kinds = 14, ARGV[13]
local try, type = redis.pcall, type

local FORBIDDEN = {'Unknown Redis command', 'nknown command', 'nknown subcommand', "can't run", 'permissions to run'}

-- A failed call gives a table. Its error is passed on, naming the command if that is forbidden.
local function failure(reply, command)
  for _, sign in ipairs(FORBIDDEN) do
    if string.find(reply.err, sign, 1, true) then
      return {err = 'SLACKTIDE_NEEDS this job needs ' .. command .. ', which the server forbids: ' .. reply.err}
    end
  end
  -- Redis 6.2 puts the script's line before the error's code.
  return {err = string.match(reply.err, '^@user_script: *%d+: %-?(.*)') or string.match(reply.err, '^%-?(.*)')}
end

local function verdict(key)
  -- ttl_over is -1 for "no TTL". Above that, a longer TTL also qualifies.
  if ttl_over then
    local ttl = try('PTTL', key)
    if ttl ~= -1 then
      if type(ttl) == 'table' then return nil, failure(ttl, 'PTTL') end
      if ttl == -2 then return 'm' end
      if ttl_over == -1 or ttl <= ttl_over then return 'u' end
    end
  end
  if wanted_type ~= '' then
    local found = try('TYPE', key)
    if found.err then return nil, failure(found, 'TYPE') end
    if found.ok ~= wanted_type then return found.ok == 'none' and 'm' or 'u' end
  end
  if idle_over then
    local idle = try('OBJECT', 'IDLETIME', key)
    if not idle then return 'm' end
    if type(idle) == 'table' then return nil, failure(idle, 'OBJECT IDLETIME') end
    if idle_at_most and idle > idle_at_most then
      return nil, {err = 'ERR idle times cannot be trusted: a key shows more idle time than the server has been up, '
        .. 'as after a switch away from an LFU policy; --trust-idle goes on regardless'}
    end
    if idle <= idle_over then return 'u' end
  end
  if size_over then
    local size = try('MEMORY', 'USAGE', key, 'SAMPLES', size_samples)
    if not size then return 'm' end
    if type(size) == 'table' then return nil, failure(size, 'MEMORY USAGE') end
    if size <= size_over then return 'u' end
  end
  if idle_over and not idle_is_trusted then
    local owners = try('OBJECT', 'REFCOUNT', key)
    if type(owners) == 'table' then return nil, failure(owners, 'OBJECT REFCOUNT') end
    if owners and owners > 1000 then return 's' end
  end
  return 't'
end

-- In Unix milliseconds, 0 for never, and how far off that may be.
local function expiry(key)
  local ttl = try('PTTL', key)
  if type(ttl) == 'table' then return nil, nil, failure(ttl, 'PTTL') end
  if ttl < 0 then return 0, 0 end
  local at = try('PEXPIRETIME', key)
  if type(at) == 'number' then return at, 0 end
  local now = try('TIME')
  if now.err then return nil, nil, failure(now, 'TIME') end
  return now[1] * 1000 + math.floor(now[2] / 1000) + ttl, 5
end

-- One call copies about this many bytes at most, so that large keys do not add up to a stall.
local copies, bytes_left, largest_copy = {''}, 65536, tonumber(ARGV[8])

-- Short strings are read by one MGET, at a fraction of the cost of DUMP. STRLEN of another type counts
-- as an error on the server, so it is tried only after a string, and not again once it has failed.
local KEY_OVERHEAD = 100
local expects_plain, plain_keys, plain_places, plain_count = nil, {}, {}, 0

local function is_plain(key)
  local length = try('STRLEN', key)
  expects_plain = type(length) == 'number'
  if not expects_plain or length == 0 or length > longest_plain then return false end
  local size = length + #key + KEY_OVERHEAD
  if size > largest_copy then return false end
  bytes_left = bytes_left - length
  return true
end

local function copy(key, index)
  local place, letter = #copies + 1, 'p'
  if expects_plain and is_plain(key) then
    plain_count = plain_count + 1
    plain_keys[plain_count], plain_places[plain_count], copies[place] = key, place, ''
  else
    local size = try('MEMORY', 'USAGE', key, 'SAMPLES', ARGV[9])
    if not size then return 'm' end
    if type(size) == 'table' then return nil, failure(size, 'MEMORY USAGE') end
    if size > largest_copy then return 'g' end
    bytes_left = bytes_left - size
    local dump = try('DUMP', key)
    if not dump then return 'm' end
    if type(dump) == 'table' then return nil, failure(dump, 'DUMP') end
    copies[place], letter = dump, 't'
    if expects_plain == nil and KEYS[index + 1] and size <= longest_plain and string.byte(dump) == 0 then
      expects_plain = not try('MGET', key).err
    end
  end
  local at, _, problem = expiry(key)
  copies[place + 1] = at
  return letter, problem
end

local values, PLAIN = nil, string.byte('p')
if string.find(copy_kinds, 'p', 1, true) then
  values = try('MGET', unpack(KEYS))
  if values.err then return failure(values, 'MGET') end
end

local function compare(key, index)
  local found
  if values and string.byte(copy_kinds, index) == PLAIN then
    found = values[index]
  else
    found = try('DUMP', key)
    if not found then return 'm' end
    if type(found) == 'table' then return nil, failure(found, 'DUMP') end
  end
  local at, slack, problem = expiry(key)
  if problem then return nil, problem end
  local place = FIRST_COPY + 2 * (index - 1)
  local copied_at = ARGV[place + 1]
  local is_same_expiry = at == 0 and copied_at == '0' or math.abs(at - copied_at) <= slack
  return (found == ARGV[place] and is_same_expiry) and 't' or 'c'
end

local has_conditions = ttl_over or wanted_type ~= '' or idle_over or size_over
local also = step == 'copy' and copy or step == 'unlink-if-same' and compare
local letters, taken, count = {}, {}, 0
for index, key in ipairs(KEYS) do
  local letter, problem = bytes_left > 0 and 't' or 'a', nil
  if has_conditions and letter == 't' then letter, problem = verdict(key) end
  if also and letter == 't' then letter, problem = also(key, index) end
  if problem then return problem end
  letters[index] = letter
  if letter == 't' then
    count = count + 1
    taken[count] = key
  end
end

if step == 'copy' then
  if plain_count > 0 then
    values = try('MGET', unpack(plain_keys))
    if values.err then return failure(values, 'MGET') end
    -- Before Redis 7, a key can expire in the middle of a script. The comparison will find it gone.
    for index = 1, plain_count do copies[plain_places[index]] = values[index] or '' end
  end
  copies[1] = table.concat(letters)
  return copies
elseif step == 'expire' then
  local ttl, spread, turn = tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[12])
  for index = 1, count do
    -- Steps of the golden ratio fill the spread evenly, however many keys there are.
    turn = (turn + 0.6180339887) % 1
    local reply = try('PEXPIRE', taken[index], string.format('%d', ttl + spread * turn))
    if type(reply) == 'table' then return failure(reply, 'PEXPIRE') end
  end
elseif step ~= 'look' and count > 0 then
  local reply = try('UNLINK', unpack(taken))
  if type(reply) == 'table' then return failure(reply, 'UNLINK') end
end
return table.concat(letters)
