-- Gives each key that is taken a TTL of `least` to `least + spread` milliseconds.
local least, spread, turn = tonumber(option.least), tonumber(option.spread), tonumber(option.turn)
local format = string.format
for index = 1, #KEYS do
  if letters[index] == 't' then
    -- Steps of the golden ratio fill the spread evenly, however many keys there are.
    turn = (turn + 0.6180339887) % 1
    local reply = try('PEXPIRE', KEYS[index], format('%d', least + spread * turn))
    if type(reply) == 'table' then return failure(reply, 'PEXPIRE') end
  end
end
return table.concat(letters)
