-- Gives the letter c to each key that no longer equals its copy. For each key there are two values:
-- p for a plain string or t for a DUMP, followed by its expiry; and then the copy itself.
local values
local PLAIN = string.byte('p')

local function compare(key, index)
  local place = first_per_key + 2 * (index - 1)
  local kind_and_expiry = ARGV[place]
  local found
  if string.byte(kind_and_expiry) == PLAIN then
    values = values or try('MGET', unpack(KEYS))
    if values.err then return nil, failure(values, 'MGET') end
    found = values[index]
  else
    found = try('DUMP', key)
    if not found then return 'm' end
    if type(found) == 'table' then return nil, failure(found, 'DUMP') end
  end
  local at, slack, problem = expiry(key)
  if problem then return nil, problem end
  local is_same_expiry = at == 0 and #kind_and_expiry == 1
    or at ~= 0 and math.abs(at - (tonumber(string.sub(kind_and_expiry, 2)) or 0)) <= slack
  return (found == ARGV[place + 1] and is_same_expiry) and 't' or 'c'
end

for index = 1, #KEYS do
  if letters[index] == 't' then
    local letter, problem = compare(KEYS[index], index)
    if problem then return problem end
    letters[index] = letter
  end
end
