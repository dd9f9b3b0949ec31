"""redis-py and RQ, unchanged, against the proxy. Usage: python_clients.py CHECK PORT"""

import sys
from typing import Any

import redis
import rq


def connect(port: int, protocol: int) -> Any:
    return redis.Redis(host="127.0.0.1", port=port, protocol=protocol)


def plain(port: int) -> None:
    for protocol in (2, 3):
        client = connect(port, protocol)
        assert client.pipeline().set("py", 1).incr("py").execute() == [True, 2]
        assert client.eval("return {KEYS[1], 7}", 1, b"\xff\n") == [b"\xff\n", 7]
        subscriber = client.pubsub()
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=60)["type"] == "subscribe"
        client.publish("news", "hello")
        assert subscriber.get_message(timeout=60)["data"] == b"hello"


def queue(port: int) -> None:
    client = connect(port, 2)
    work = rq.Queue(connection=client)
    jobs = [work.enqueue("math.factorial", 5) for _ in range(50)]
    rq.SimpleWorker([work], connection=client).work(max_jobs=len(jobs), logging_level="ERROR")
    assert [job.return_value(refresh=True) for job in jobs] == [120] * len(jobs)


def cluster(port: int) -> None:
    for protocol in (2, 3):
        client: Any = redis.RedisCluster(host="127.0.0.1", port=port, protocol=protocol)
        assert all(client.set(f"py:{number}", number) for number in range(100))
        print(*(node.port for node in client.get_nodes()))


if __name__ == "__main__":
    {check.__name__: check for check in (plain, queue, cluster)}[sys.argv[1]](int(sys.argv[2]))
