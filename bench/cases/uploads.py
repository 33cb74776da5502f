"""Saving to MinIO on loopback, also behind a relay that makes it seem far away.

tensorduct gets tensors. The others get the finished file in memory, and send no checksum where that
is faster. Their settings are the best of four tries each, on two busy CPUs and with the delay:
parts of 8 to 64 MiB, and 8 to 32 requests at once or a target of 10 or 100 Gbit/s.
"""

import io
import os
import time
from functools import partial
from typing import Any

import torch
from bucket import BUCKET, delaying, has_minio, minio
from contenders import MIB
from harness import Bench, Contender, Rows, Run, Samples, case, in_group
from workloads import Checkpoint, Tensors, header_of, llama_shapes

KEY = "model.safetensors"
URL = f"s3://{BUCKET}/{KEY}"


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
    if not has_minio():
        return []
    state = Checkpoint(bench.scratch, llama_shapes(4 * bench.scale))
    rows: Rows = []
    with minio(bench) as near, delaying(near, 0.03) as far:
        places = {"on loopback": near} | ({} if counts_cpu else {"30 ms away": far})
        for place, url in places.items():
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
