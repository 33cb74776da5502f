"""Saving to MinIO on loopback, also behind a relay that makes it seem far away.

tensorduct gets tensors. The others get the finished file in memory, and send no checksum where that
is faster. Their settings are the best of four tries each, on two busy CPUs and with the delay:
parts of 8 to 64 MiB, and 8 to 32 requests at once or a target of 10 or 100 Gbit/s.
"""

import contextlib
import fcntl
import io
import os
import select
import socket
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from harness import Bench, Contender, Rows, Run, Samples, case, in_group
from workloads import Checkpoint, Tensors, header_of, llama_shapes

BUCKET, KEY = "models", "model.safetensors"
URL = f"s3://{BUCKET}/{KEY}"
MIB = 1 << 20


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
def _delaying(url: str, seconds: float) -> Iterator[str]:
    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                arguments = listener.accept()[0], int(url.rpartition(":")[2]), seconds
                threading.Thread(target=_relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def _boto3(module: Any, _: Tensors, file: bytes, part: int, at_once: int) -> None:
    """The other transfer client, CRT's, ignores the endpoint."""
    settings = module.session.Config(
        max_pool_connections=at_once,
        request_checksum_calculation="when_required",
        s3={"payload_signing_enabled": False},
    )
    client = module.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=settings)
    transfer = module.s3.transfer.TransferConfig(
        multipart_chunksize=part * MIB, max_concurrency=at_once, preferred_transfer_client="classic"
    )
    transfer.max_in_memory_upload_chunks = 2 * at_once
    client.upload_fileobj(io.BytesIO(file), BUCKET, KEY, Config=transfer)


def _obstore(
    module: Any, _: Tensors, file: bytes, part: int, at_once: int, verifies: bool = False
) -> None:
    store = module.S3Store(
        BUCKET, unsigned_payload=not verifies, client_options={"allow_http": True}
    )
    store.put(KEY, file, chunk_size=part * MIB, max_concurrency=at_once)


def _connector(module: Any, _: Tensors, file: bytes, part: int, gigabits: int) -> None:
    settings = module.S3ClientConfig(gigabits, part * MIB, force_path_style=True)
    with module.S3Checkpoint("us-east-1", os.environ["AWS_ENDPOINT_URL"], settings).writer(
        URL
    ) as to:
        to.write(file)


OURS = Contender("tensorduct", "tensorduct", lambda td, tensors, _: td.save(tensors, URL))
RIVALS = [
    Contender("boto3", "boto3", _boto3).at("tuned", part=16, at_once=8),
    Contender("obstore", "obstore.store", _obstore).at("tuned", part=16, at_once=8),
    Contender("obstore", "obstore.store", _obstore).at(
        "with checksums", part=16, at_once=8, verifies=True
    ),
    Contender("s3torchconnector", "s3torchconnector", _connector).at("tuned", part=16, gigabits=10),
]


def _trial(state: Checkpoint, server: str, counts_cpu: bool, save: Run) -> Samples:
    import servers

    import tensorduct

    tensors = dict(state.each_tensor("cpu"))
    values = [each.view(torch.uint8).numpy().data for each in tensors.values()]
    file = b"".join([header_of(state.shapes), *values])
    del values
    os.sync()
    start, cpu_start = time.perf_counter(), time.process_time()
    save(tensors, file)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    del tensors, file
    state.check(tensorduct.load(URL, "cpu", storage_options={"endpoint_url": server}), "cpu")
    servers.s3_client(server).delete_object(Bucket=BUCKET, Key=KEY)
    gigabytes = state.nbytes / 1e9
    return [cpu_seconds / gigabytes if counts_cpu else gigabytes / seconds]


def _compare(bench: Bench, counts_cpu: bool) -> Rows:
    import no_identity  # the tests'
    import servers

    if not servers.find("minio"):
        return []
    no_identity.enforce()
    keys = {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    os.environ.update(keys, AWS_DEFAULT_REGION="us-east-1", no_proxy="*")
    state = Checkpoint(bench.scratch, llama_shapes(4 * bench.scale))
    rows: Rows = []
    with servers.minio(bench.scratch / "minio") as near, _delaying(near, 0.03) as far:
        servers.s3_client(near).create_bucket(Bucket=BUCKET)
        for place, url in {"on loopback": near, "30 ms away": far}.items():
            ours, *rivals = (each.at(place, AWS_ENDPOINT_URL=url) for each in (OURS, *RIVALS))
            trial = partial(_trial, state, near, counts_cpu)
            rows += in_group(place, bench.compare(rivals, [ours], trial))
    return rows


_TARGETS = {"tensorduct, on loopback": 1.0, "tensorduct, 30 ms away": 1.0}


@case("upload", "saving 4 GB to MinIO", _TARGETS)
def upload(bench: Bench) -> Rows:
    return _compare(bench, counts_cpu=False)


@case("upload-cpu", "saving 4 GB to MinIO: the client's CPU seconds for each GB", is_cost=True)
def upload_cpu(bench: Bench) -> Rows:
    return _compare(bench, counts_cpu=True)
