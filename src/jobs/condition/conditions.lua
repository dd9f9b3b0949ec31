-- The start of every script: it reads the arguments, and checks each key's conditions.
-- No shebang: with one, a server over maxmemory would refuse the script.
--
-- ARGV is names and values. Each `unless` is a condition: `fact(detail) low high` rules out a key
-- whose reading lies in that range. The name `per_key` ends them, and values for each key follow.
--
-- `letters` gets one letter a key: t taken, m missing, or A, B and so on for the condition that
-- ruled it out.
local try, type, KEYS = redis.pcall, type, KEYS
local option, conditions, first_per_key = {}, {}, nil
for place = 1, #ARGV, 2 do
  local name = ARGV[place]
  if name == 'unless' then
    conditions[#conditions + 1] = ARGV[place + 1]
  elseif name == 'per_key' then
    first_per_key = place + 1
    break
  else
    option[name] = ARGV[place + 1]
  end
end

-- A failed call gives a table. Its error is passed on, naming the command if that is forbidden.
local function failure(reply, command)
  local signs = {'Unknown Redis command', 'nknown command', 'nknown subcommand', "can't run", 'permissions to run',
    'Wrong number of args'}
  for _, sign in ipairs(signs) do
    if string.find(reply.err, sign, 1, true) then
      local needs = 'SLACKTIDE_NEEDS this job needs ' .. command
      return {err = needs .. ', which the server forbids or lacks: ' .. reply.err}
    end
  end
  -- Redis 6.2 puts the script's line before the error's code.
  return {err = string.match(reply.err, '^@user_script: *%d+: %-?(.*)') or string.match(reply.err, '^%-?(.*)')}
end

-- 0 if the key lasts, 1 if it is a hash whose fields all have TTLs, 2 if it has too many to tell.
local function read_fields(key, counts)
  local found = try('TYPE', key)
  if found.ok ~= 'hash' then return found.err and found or 0, 'TYPE' end
  for count in string.gmatch(counts, '%d+') do
    local fields = try('HRANDFIELD', key, count)
    if fields.err then return fields, 'HRANDFIELD' end
    if #fields == 0 then return false end
    local ttls = try('HPTTL', key, 'FIELDS', #fields, unpack(fields))
    if ttls.err then return ttls, 'HPTTL' end
    for _, ttl in ipairs(ttls) do
      if ttl == -1 then return 0 end
    end
    if #fields < tonumber(count) then return 1 end
  end
  return 2
end

local function has_no_field_ttls()
  local keyspace = option.counted_db and try('INFO', 'keyspace')
  local line = type(keyspace) == 'string' and string.match(keyspace, '\ndb' .. option.counted_db .. ':[^\r]*')
  return line and (string.find(line, 'subexpiry=0') or string.find(line, 'volatile_items=0'))
end

-- A number, false for a key that is missing, or an error with its command.
local function read(fact, detail, key)
  if fact == 'type' then
    local found = try('TYPE', key)
    if found.err then return found, 'TYPE' end
    return found.ok ~= 'none' and ((found.ok == detail or string.lower(found.ok) == detail) and 1 or 0)
  elseif fact == 'idle' then
    return try('OBJECT', 'IDLETIME', key), 'OBJECT IDLETIME'
  elseif fact == 'memory' then
    return try('MEMORY', 'USAGE', key, 'SAMPLES', detail), 'MEMORY USAGE'
  elseif fact == 'owners' then
    return try('OBJECT', 'REFCOUNT', key), 'OBJECT REFCOUNT'
  end
  local reading, command = read_fields(key, detail)
  -- A login needs no right to look for what the db does not have.
  if type(reading) == 'table' and has_no_field_ttls() then return 0 end
  return reading, command
end

-- A copy of KEYS has its full size at once, where a table that grows is copied again and again.
local letters = {unpack(KEYS)}
for index = 1, #KEYS do letters[index] = 't' end

-- One INFO costs about as much as TYPE of this many keys.
local KEYS_PER_INFO = 8
-- Conditions that follow each other on one fact share its readings.
local readings, last_fact, is_moot = {unpack(KEYS)}, nil, false
for number, condition in ipairs(conditions) do
  local fact, detail, low, high = string.match(condition, '^(%a+)%((.*)%) (%d+) (%d+)$')
  low, high = tonumber(low), tonumber(high)
  local is_read = fact == last_fact
  if not is_read then
    last_fact, is_moot = fact, fact == 'fields' and #KEYS >= KEYS_PER_INFO and has_no_field_ttls()
  end
  local letter = string.char(string.byte('A') + number - 1)
  for index = 1, is_moot and 0 or #KEYS do
    if letters[index] == 't' then
      local reading, command
      if is_read then
        reading = readings[index]
      elseif fact == 'ttl' then
        -- The most common fact is read without the cost of a function call.
        reading, command = try('PTTL', KEYS[index]), 'PTTL'
        reading = reading ~= -2 and reading
      else
        reading, command = read(fact, detail, KEYS[index])
      end
      readings[index] = reading
      if not reading then
        letters[index] = 'm'
      elseif type(reading) == 'table' then
        return failure(reading, command)
      elseif reading >= low and reading <= high then
        letters[index] = letter
      end
    end
  end
end
