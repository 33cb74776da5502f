"""A model in MinIO on loopback, also behind a relay that makes it seem far away."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from contenders import Pairs
from harness import Bench, Contender, Rows, case
from workloads import Checkpoint, model

from .loads import load_rates

PIPE_BYTES = 1 << 20


def _pass_answers(server: socket.socket, client: socket.socket) -> None:
    """By splice, so that the relay takes little of the CPUs that are being measured."""
    reading, writing = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with contextlib.suppress(OSError):
        while left := os.splice(server.fileno(), writing, PIPE_BYTES):
            while left:
                left -= os.splice(reading, client.fileno(), left)
    os.close(reading)
    os.close(writing)


def _relay(client: socket.socket, port: int, seconds: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=_pass_answers, args=(server, client), daemon=True)
        answers.start()
        with contextlib.suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(seconds)
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        answers.join()


@contextlib.contextmanager
def _delaying(url: str, seconds: float) -> Iterator[str]:
    """Yields a URL that leads to the same server, and holds each request back."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                arguments = listener.accept()[0], int(url.rpartition(":")[2]), seconds
                threading.Thread(target=_relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def _streamer(module: Any, source: Checkpoint, device: str) -> Pairs:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://models/{Path(each).name}" for each in source.files])
        yield from ((name, tensor.to(device)) for name, tensor in streamer.get_tensors())


OURS = Contender("tensorduct", "tensorduct", lambda td, _, device: td.load("s3://models/", device))
# With no limit on its memory the streamer's tensors stay valid, and need not be copied.
STREAMER = Contender("Run:ai Model Streamer", "runai_model_streamer", _streamer).at(
    "tuned",
    RUNAI_STREAMER_MEMORY_LIMIT=-1,
    RUNAI_STREAMER_CONCURRENCY=2,
    RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING=0,
)


@case("minio", "4 GB of safetensors from MinIO on loopback, later calls")
def minio(bench: Bench) -> Rows:
    import no_identity  # the tests'
    import servers

    if not servers.find("minio"):
        return []
    no_identity.enforce()
    source = model(bench, 4)
    keys = {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    keys |= {"AWS_DEFAULT_REGION": "us-east-1"}
    os.environ.update(keys, no_proxy="*")
    with servers.minio(bench.scratch / "minio") as near, _delaying(near, 0.03) as far:
        client = servers.s3_client(near)
        client.create_bucket(Bucket="models")
        for file in source.path.iterdir():
            client.upload_file(str(file), "models", file.name)
        os.sync()
        ours, *others = (
            each.at(suffix, AWS_ENDPOINT_URL=url)
            for suffix, url in {"": near, "30 ms away": far}.items()
            for each in (OURS, STREAMER)
        )
        trial = partial(load_rates, bench, source, later=True)
        return bench.compare([ours], others, trial, once=True)
