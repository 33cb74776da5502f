"""A model in MinIO on loopback, also behind a relay that makes it seem far away."""

import contextlib
import functools
import importlib
import io
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from bucket import BUCKET, delaying, has_minio, minio
from contenders import MIB, Pairs
from harness import Bench, Contender, Rows, Samples, case, in_group, now
from workloads import Checkpoint, model

from .loads import load_rates

FAR = "30 ms away"

Fill = Callable[[str, memoryview], object]


def _streamer(module: Any, source: Checkpoint, device: str) -> Pairs:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://{BUCKET}/{Path(each).name}" for each in source.files])
        yield from ((name, tensor.to(device)) for name, tensor in streamer.get_tensors())


def _from_whole_files(source: Checkpoint, device: str, fill: Fill) -> Pairs:
    """For clients that know no format. They are told the files' names and sizes, and their tensors
    are views of one buffer for each file, which is the least that a user would have to do."""
    for path in map(Path, source.files):
        whole = torch.from_numpy(numpy.empty(path.stat().st_size, "u1"))  # in huge pages
        fill(path.name, whole.numpy().data)
        start = 8 + int(whole[:8].view(torch.int64))
        header = json.loads(whole[8:start].numpy().tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            data = whole[start:][slice(*entry["data_offsets"])]
            yield name, data.view(torch.bfloat16).view(entry["shape"]).to(device)


def _in_parts(
    to: memoryview, threads: int, mib: int, fill: Callable[[int, memoryview], Any]
) -> None:
    with ThreadPoolExecutor(threads) as pool:
        starts = range(0, len(to), mib * MIB)
        list(pool.map(lambda start: fill(start, to[start : start + mib * MIB]), starts))


class _MemoryFile(io.RawIOBase):
    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position
        return position

    def write(self, data: Any) -> int:
        _copy(self._memory[self._position :], data)
        self._position += len(data)
        return len(data)


def _copy(to: memoryview, data: Any) -> None:
    """By NumPy, which releases the GIL."""
    numpy.frombuffer(to, "u1")[: len(data)] = numpy.frombuffer(data, "u1")


@functools.cache
def _boto3_client(module: Any, connections: int) -> Any:
    config = importlib.import_module("botocore.config").Config(
        max_pool_connections=connections, response_checksum_validation="when_required"
    )
    return module.client("s3", config=config)


def _boto3(module: Any, source: Checkpoint, device: str, threads: int, mib: int) -> Pairs:
    config = importlib.import_module("boto3.s3.transfer").TransferConfig(
        max_concurrency=threads, multipart_chunksize=mib * MIB, io_chunksize=MIB
    )
    download = partial(_boto3_client(module, threads).download_fileobj, BUCKET, Config=config)
    return _from_whole_files(source, device, lambda name, to: download(name, _MemoryFile(to)))


@functools.cache
def _obstore_client(module: Any) -> Any:
    return module.store.S3Store(BUCKET, client_options={"allow_http": True})


def _obstore(module: Any, source: Checkpoint, device: str, threads: int, mib: int) -> Pairs:
    def fill_part(name: str, start: int, to: memoryview) -> None:
        answer = _obstore_client(module).get(name, options={"range": (start, start + len(to))})
        for data in answer.stream(min_chunk_size=0):
            _copy(to, data)
            to = to[len(data) :]

    return _from_whole_files(
        source, device, lambda name, to: _in_parts(to, threads, mib, partial(fill_part, name))
    )


@functools.cache
def _connector_client(module: Any, gbps: int, mib: int) -> Any:
    config = module.S3ClientConfig(gbps, mib * MIB, force_path_style=True)
    return module.S3Client(
        "us-east-1", endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config
    )


def _connector(
    module: Any, source: Checkpoint, device: str, threads: int, gbps: int, mib: int
) -> Pairs:
    """Its reader by ranges fills a buffer directly, with requests of `mib` each."""
    ranged = importlib.import_module("s3torchconnector").S3ReaderConstructor.range_based(0)

    def fill_part(name: str, start: int, to: memoryview) -> None:
        client = _connector_client(module, gbps, mib)
        reader = client.get_object(BUCKET, name, reader_constructor=ranged)
        reader.seek(start)
        reader.readinto(to)

    def fill(name: str, to: memoryview) -> None:
        _in_parts(to, threads, -(-len(to) // (threads * MIB)), partial(fill_part, name))

    return _from_whole_files(source, device, fill)


OURS = Contender(
    "tensorduct", "tensorduct", lambda td, _, device: td.load(f"s3://{BUCKET}/", device)
)
# The best of four settings each, by the CPU time of the client and MinIO together on 2 CPUs.
BOTO3 = Contender("boto3, tuned", "boto3", _boto3, {"threads": 8, "mib": 64})
OBSTORE = Contender("obstore, tuned", "obstore", _obstore, {"threads": 16, "mib": 16})
CONNECTOR = Contender(
    "s3torchconnector, tuned",
    "s3torchconnector._s3client",
    _connector,
    {"threads": 4, "gbps": 10, "mib": 16},
)
# With no limit on its memory the streamer's tensors stay valid, and need not be copied.
STREAMER = Contender("Run:ai Model Streamer", "runai_model_streamer", _streamer).at(
    "tuned",
    RUNAI_STREAMER_MEMORY_LIMIT=-1,
    RUNAI_STREAMER_CONCURRENCY=2,
    RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING=0,
)
RIVALS = BOTO3, OBSTORE, CONNECTOR, STREAMER


@contextlib.contextmanager
def _serving(bench: Bench, source: Checkpoint) -> Iterator[str]:
    import servers  # the tests'

    with minio(bench) as url:
        client = servers.s3_client(url)
        for file in source.path.iterdir():
            client.upload_file(str(file), BUCKET, file.name)
        os.sync()
        yield url


@case("minio", "4 GB of safetensors from MinIO on loopback, later calls")
def from_minio(bench: Bench) -> Rows:
    if not has_minio():
        return []
    source, rows = model(bench, 4), []
    with _serving(bench, source) as near, delaying(near, 0.03) as far:
        trial = partial(load_rates, bench, source, later=True)
        for place, url in {"": near, FAR: far}.items():
            ours, *rivals = (each.at(place, AWS_ENDPOINT_URL=url) for each in (OURS, *RIVALS))
            rows += in_group(place, bench.compare([ours], rivals, trial))
    return rows


@case("minio-delay", "the same through one relay, in turns", {f"tensorduct, {FAR}": 0.95})
def delay(bench: Bench) -> Rows:
    """The relay costs CPU time, so the delay is judged against the same relay without one. The
    loads alternate in one process, because the machine drifts by more than they differ."""

    def measure(module: Any) -> Samples:
        rates: dict[str, list[float]] = {name: [] for name in urls}
        for name in [*urls] * (1 + 2 * bench.calls):
            start = now()
            options = {"endpoint_url": urls[name]}
            tensors = module.load(f"s3://{BUCKET}/", bench.device, storage_options=options)
            rates[name].append(source.nbytes / (now() - start) / 1e9)
            source.check(tensors, bench.device)
            del tensors
        return {name: each[1:] for name, each in rates.items()}

    if not has_minio():
        return []
    source = model(bench, 4)
    with _serving(bench, source) as near, delaying(near, 0) as at_once, delaying(near, 0.03) as far:
        urls = {", no delay": at_once, f", {FAR}": far}
        rows = bench.compare([], [replace(OURS, run=measure)], once=True)
    return [row | {"is_baseline": row is rows[0]} for row in rows]
