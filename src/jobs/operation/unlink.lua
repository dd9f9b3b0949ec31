-- Deletes the keys that are taken.
local taken, count = {}, 0
for index = 1, #KEYS do
  if letters[index] == 't' then
    count = count + 1
    taken[count] = KEYS[index]
  end
end
if count > 0 then
  local reply = try('UNLINK', unpack(taken))
  if type(reply) == 'table' then return failure(reply, 'UNLINK') end
end
return table.concat(letters)
