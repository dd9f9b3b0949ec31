-- Copies the keys that are taken. After the letters come the expiry, memory and DUMP of each t, and
-- the expiry and value of each p, and the size of each g.
--
-- More letters: p taken as a plain string, g too large to copy, u of a type that cannot be dumped,
-- a left for another call.
local largest_copy, longest_plain = tonumber(option.largest_copy), tonumber(option.longest_plain)
-- One call copies about this many bytes at most, so that large keys do not add up to a stall.
local bytes_left = 65536
local KEY_OVERHEAD = 100
local copies, filled = {''}, 1

-- Short strings are read by one MGET, at a fraction of the cost of DUMP. STRLEN of another type counts
-- as an error on the server, so it is tried only after a string, and not again once it has failed.
local expects_plain, plain_keys, plain_places, plain_count = nil, {}, {}, 0

local function is_plain(key)
  local length = try('STRLEN', key)
  expects_plain = type(length) == 'number'
  if not expects_plain or length == 0 or length > longest_plain then return false end
  if length + #key + KEY_OVERHEAD > largest_copy then return false end
  bytes_left = bytes_left - length
  return true
end

-- Without MEMORY, a guess keeps DUMP from a collection that would stall the server.
local COUNTERS = {string = 'STRLEN', list = 'LLEN', set = 'SCARD', zset = 'ZCARD', hash = 'HLEN', stream = 'XLEN'}
local BYTES_PER_ELEMENT = 64

local function weigh(key)
  if option.samples then return try('MEMORY', 'USAGE', key, 'SAMPLES', option.samples), 'MEMORY USAGE' end
  local found = try('TYPE', key)
  if found.err then return found, 'TYPE' end
  local counter = COUNTERS[found.ok]
  if not counter then return found.ok ~= 'none' and 0 end
  local count = try(counter, key)
  if type(count) == 'table' or found.ok == 'string' then return count, counter end
  return count * BYTES_PER_ELEMENT
end

local function too_large(size)
  filled = filled + 1
  copies[filled] = size
  return 'g'
end

local function copy(key, index)
  local at, _, problem = expiry(key)
  if problem then return nil, problem end
  if expects_plain and is_plain(key) then
    copies[filled + 1], copies[filled + 2] = at, ''
    filled, plain_count = filled + 2, plain_count + 1
    plain_keys[plain_count], plain_places[plain_count] = key, filled
    return 'p'
  end
  local size, command = weigh(key)
  if not size then return 'm' end
  if type(size) == 'table' then return nil, failure(size, command) end
  if size > largest_copy then return too_large(size) end
  local dump = try('DUMP', key)
  if not dump then return 'm' end
  if type(dump) == 'table' and string.find(dump.err, 'supported object type', 1, true) then return 'u' end
  if type(dump) == 'table' then return nil, failure(dump, 'DUMP') end
  bytes_left = bytes_left - math.max(size, #dump)
  if #dump > largest_copy + KEY_OVERHEAD then return too_large(#dump) end
  copies[filled + 1], copies[filled + 2], copies[filled + 3] = at, option.samples and size or 0, dump
  filled = filled + 3
  if expects_plain == nil and KEYS[index + 1] and size <= longest_plain and string.byte(dump) == 0 then
    expects_plain = not try('MGET', key).err
  end
  return 't'
end

for index = 1, #KEYS do
  if letters[index] == 't' then
    local letter, problem = 'a', nil
    if bytes_left > 0 then letter, problem = copy(KEYS[index], index) end
    if problem then return problem end
    letters[index] = letter
  end
end
if plain_count > 0 then
  local values = try('MGET', unpack(plain_keys))
  if values.err then return failure(values, 'MGET') end
  -- Before Redis 7, a key can expire in the middle of a script. The comparison will find it gone.
  for index = 1, plain_count do copies[plain_places[index]] = values[index] or '' end
end
copies[1] = table.concat(letters)
return copies
