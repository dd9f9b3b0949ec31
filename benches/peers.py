"""The redis-py scripts that people use today, as peers for the benchmarks.

Usage: peers.py PORT SCRIPT PATTERN COUNT. Prints a line when it is about to begin, so that
Python's start is not timed.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import redis

Script = Callable[[Any, str, int], None]

LUA_PAGE = """
local page = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])
if #page[2] > 0 then redis.call('UNLINK', unpack(page[2])) end
return page[1]
"""


def pages(client: Any, pattern: str, count: int) -> Iterator[list[bytes]]:
    cursor = 0
    while True:
        cursor, keys = client.scan(cursor, match=pattern, count=count)
        if keys:
            yield keys
        if cursor == 0:
            return


def pipeline_del(client: Any, pattern: str, count: int) -> None:
    pipeline = client.pipeline(transaction=False)
    for key in client.scan_iter(match=pattern, count=count):
        pipeline.delete(key)
        if len(pipeline) >= count:
            pipeline.execute()
    pipeline.execute()


def scan_unlink(client: Any, pattern: str, count: int) -> None:
    for keys in pages(client, pattern, count):
        client.unlink(*keys)


def lua_unlink(client: Any, pattern: str, count: int) -> None:
    script = client.register_script(LUA_PAGE)
    cursor = script(args=[0, pattern, count])
    while cursor != b"0":
        cursor = script(args=[cursor, pattern, count])


def ttl_then_del(client: Any, pattern: str, count: int) -> None:
    for key in client.scan_iter(match=pattern, count=count):
        if client.ttl(key) == -1:
            client.delete(key)


def random_keys(client: Any, _pattern: str, count: int) -> None:
    sizes = []
    for _ in range(count):
        key = client.randomkey()
        if client.type(key) == b"string":
            sizes.append((client.object("idletime", key), client.ttl(key), client.strlen(key)))


def pipeline_restore(client: Any, pattern: str, count: int) -> None:
    """Makes a million keys from one dump, so that reading a backup costs this peer nothing."""
    dump = client.dump("live:0")
    pipeline = client.pipeline(transaction=False)
    for number in range(1_000_000):
        pipeline.restore(pattern.replace("*", str(number)), 0, dump)
        if len(pipeline) >= count:
            pipeline.execute()
    pipeline.execute()


SCRIPTS: list[Script] = [
    pipeline_del,
    scan_unlink,
    lua_unlink,
    ttl_then_del,
    random_keys,
    pipeline_restore,
]


def main() -> None:
    port, name, pattern, count = sys.argv[1:]
    script = {script.__name__: script for script in SCRIPTS}[name]
    client = redis.Redis(host="127.0.0.1", port=int(port), protocol=2)
    client.ping()
    print("ready", flush=True)
    script(client, pattern, int(count))


if __name__ == "__main__":
    main()
