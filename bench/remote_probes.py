"""Loading from an object store on loopback, and a relay that makes it seem far away."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator

import torch
from checkpoints import Checkpoint
from probes import repeated_rates

import tensorduct

PIPE_BYTES = 1 << 20
# With no limit on its memory the streamer's tensors stay valid, and need not be copied.
_UNLIMITED = {"RUNAI_STREAMER_MEMORY_LIMIT": "-1"}
STREAMER_SETTINGS = {
    "Run:ai Model Streamer": _UNLIMITED,
    "Run:ai Model Streamer, concurrency 2": _UNLIMITED | {"RUNAI_STREAMER_CONCURRENCY": "2"},
    "Run:ai Model Streamer, 32 MiB requests": _UNLIMITED
    | {"RUNAI_STREAMER_CHUNK_BYTESIZE": str(32 << 20)},
}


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
def delaying(url: str, seconds: float) -> Iterator[str]:
    """Yields a URL that leads to the same server, and holds each request back."""

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                arguments = listener.accept()[0], int(url.rpartition(":")[2]), seconds
                threading.Thread(target=_relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def model_rates(
    model: Checkpoint,
    endpoint: str,
    streamer_settings: dict[str, str] | None,
    device: str,
    calls: int,
) -> list[float]:
    """Without the settings, tensorduct's."""
    import servers

    os.environ.update(
        streamer_settings or {},
        AWS_ACCESS_KEY_ID=servers.KEY,
        AWS_SECRET_ACCESS_KEY=servers.SECRET,
        AWS_ENDPOINT_URL=endpoint,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        no_proxy="*",
    )

    def load() -> dict[str, torch.Tensor]:
        if streamer_settings is None:
            return tensorduct.load("s3://models/", device)
        from runai_model_streamer import SafetensorsStreamer

        with SafetensorsStreamer() as streamer:
            streamer.stream_files([f"s3://models/{os.path.basename(each)}" for each in model.files])
            return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}

    return repeated_rates(load, model.check, model.nbytes, device, calls)
