"""MinIO on loopback, and a relay that makes it seem far away."""

import contextlib
import fcntl
import importlib
import os
import select
import socket
import threading
import time
from collections.abc import Iterator

from contenders import MIB
from harness import Bench

BUCKET = "models"


def has_minio() -> bool:
    return bool(importlib.import_module("servers").find("minio"))


@contextlib.contextmanager
def minio(bench: Bench) -> Iterator[str]:
    """Yields its URL. Its keys go into the environment, and it has the empty `BUCKET`."""
    import no_identity  # the tests'
    import servers

    no_identity.enforce()
    keys = {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    os.environ.update(keys, AWS_DEFAULT_REGION="us-east-1", no_proxy="*")
    (bench.scratch / "data" / BUCKET).mkdir(parents=True)
    with servers.minio(bench.scratch) as url:
        yield url


def _relay(client: socket.socket, port: int, seconds: float) -> None:
    """Holds the start of each request back. It splices, and so takes little of the CPUs."""
    reading, writing = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, MIB)
    server = socket.create_connection(("127.0.0.1", port))
    with client, server, contextlib.suppress(OSError):
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        last = server
        while source := select.select([client, server], [], [])[0][0]:
            if source is client and last is server:
                time.sleep(seconds)
            last, target = source, server if source is client else client
            if not (left := os.splice(source.fileno(), writing, MIB)):
                break
            while left:
                left -= os.splice(reading, target.fileno(), left)
    os.close(reading)
    os.close(writing)


@contextlib.contextmanager
def delaying(url: str, seconds: float) -> Iterator[str]:
    """Yields a URL that leads to the same server."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                arguments = listener.accept()[0], int(url.rpartition(":")[2]), seconds
                threading.Thread(target=_relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
