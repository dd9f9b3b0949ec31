-- When a key expires, in Unix milliseconds or 0 for never, and how far off that may be.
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
