// ioredis and node-redis, unchanged, against the proxy on the given port.

import assert from "node:assert/strict";
import { once } from "node:events";
import Redis from "ioredis";
import { createClient } from "redis";

const port = Number(process.argv[2]);

const [io, subscriber] = [new Redis(port, "127.0.0.1"), new Redis(port, "127.0.0.1")];
assert.deepEqual(await io.multi().set("io", "1").incr("io").exec(), [[null, "OK"], [null, 2]]);
await subscriber.subscribe("news");
const message = once(subscriber, "message");
await io.publish("news", "hello");
assert.deepEqual(await message, ["news", "hello"]);
[io, subscriber].forEach((client) => client.disconnect());

for (const RESP of [2, 3]) {
  const client = await createClient({ RESP, socket: { host: "127.0.0.1", port } }).connect();
  const counts = await Promise.all(Array.from({ length: 1000 }, () => client.incr(`node:${RESP}`)));
  assert.deepEqual(counts, counts.map((_, index) => index + 1));
  await client.hSet(`hash:${RESP}`, "field", "value");
  assert.deepEqual({ ...(await client.hGetAll(`hash:${RESP}`)) }, { field: "value" });
  await client.close();
}
