"""The measurements of raw files. Each runs in a process of its own, and returns a rate in GB/s."""

import collections
import json
import mmap
import os
import random
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import bare_cufile
import torch
from probes import READ_BYTES, settle

import tensorduct

SMALL_BYTES = 64 << 10
IN_FLIGHT = 256
_ODD_FACTOR = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class Sample:
    """A file in which each 8-byte word follows from its place."""

    path: str
    nbytes: int
    device: str

    def contents(self) -> torch.Tensor:
        return torch.arange(self.nbytes // 8, out=self.blank()).mul_(_ODD_FACTOR)

    def blank(self) -> torch.Tensor:
        if self.device == "cpu":  # aligned and in huge pages, like the plain probes' buffers
            return torch.from_numpy(tensorduct.pinned_buffer(self.nbytes)).view(torch.int64).zero_()
        return torch.zeros(self.nbytes // 8, dtype=torch.int64, device=self.device)

    def check(self, tensor: torch.Tensor) -> None:
        assert tensor.equal(self.contents()), "wrong bytes"

    def generate(self) -> None:
        with open(self.path, "wb") as file:
            for piece in self.contents().split(1 << 23):
                file.write(piece.cpu().numpy())

    def set_cached(self, is_cached: bool) -> None:
        with open(self.path, "rb", buffering=0) as file:
            os.fsync(file.fileno())
            if not is_cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            piece = bytearray(READ_BYTES)
            while is_cached and file.readinto(piece):
                pass

    def rate_of(self, work: Callable[[], object]) -> float:
        start = settle(self.device)
        work()
        return self.nbytes / (settle(self.device) - start) / 1e9

    def read_rate(self, read: Callable[[torch.Tensor], object], is_warm: bool) -> list[float]:
        """After one small read, which pays for opening a driver and starting threads. A warm read
        is so brief that it is repeated."""
        tensor = self.blank()
        self.set_cached(is_warm)
        read(tensor[: 1 << 25])
        if not is_warm:
            self.set_cached(False)
        rates = []
        for _ in range(3 if is_warm else 1):
            tensor.zero_()
            rates.append(self.rate_of(lambda: read(tensor)))
            self.check(tensor)
        return rates


def plain_work(
    stretches: list[tuple[str, range]], is_write: bool, direct: bool
) -> Callable[[], None]:
    """pread or pwrite at each offset, with a thread for each stretch of a file."""
    flags = (os.O_WRONLY if is_write else os.O_RDONLY) | (os.O_DIRECT if direct else 0)
    noise = os.urandom(READ_BYTES)
    buffers = [mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE) for _ in stretches]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(noise)

    def move(buffer: mmap.mmap, stretch: tuple[str, range]) -> None:
        descriptor = os.open(stretch[0], flags)
        call = os.pwritev if is_write else os.preadv
        assert all(call(descriptor, [buffer], offset) == READ_BYTES for offset in stretch[1])
        os.close(descriptor)

    def work() -> None:
        with ThreadPoolExecutor(len(stretches)) as pool:
            list(pool.map(move, buffers, stretches))

    return work


def stretches_of(path: str, nbytes: int, count: int) -> list[tuple[str, range]]:
    length = -(-nbytes // count // READ_BYTES) * READ_BYTES
    starts = range(0, nbytes, length)
    return [(path, range(start, min(nbytes, start + length), READ_BYTES)) for start in starts]


def plain_rate(sample: Sample, is_write: bool, direct: bool) -> float:
    """16 threads. A write is to a new file."""
    path = sample.path + (".plain" if is_write else "")
    move = plain_work(stretches_of(path, sample.nbytes, 16), is_write, direct)

    def write() -> None:
        with open(path, "wb") as file:
            os.posix_fallocate(file.fileno(), 0, sample.nbytes)
            move()
            os.fdatasync(file.fileno())

    sample.set_cached(False)
    rate = sample.rate_of(write if is_write else move)
    if is_write:
        os.unlink(path)
    return rate


def new_file_rate(folder: Path, nbytes: int) -> float:
    (folder / "disk").touch()
    sample = Sample(str(folder / "disk"), -(-nbytes // READ_BYTES) * READ_BYTES, "cpu")
    return plain_rate(sample, True, True)


def our_read_rate(sample: Sample, is_warm: bool, route: str | None = None) -> list[float]:
    with tensorduct.File(sample.path, route=route) as file:
        return sample.read_rate(file.read, is_warm)


def our_write_rate(sample: Sample) -> float:
    tensor, path = sample.contents(), sample.path + ".ours"
    with tensorduct.File(path, "w+") as file:
        rate = sample.rate_of(lambda: file.write(tensor, durable=True))
        file.read(tensor.zero_())
    sample.check(tensor)
    os.unlink(path)
    return rate


def kvikio_rate(sample: Sample, threads: int) -> list[float]:
    """Warm, on its own POSIX path, which is its fastest without GPUDirect Storage."""
    os.environ.update(
        KVIKIO_NTHREADS=str(threads), KVIKIO_COMPAT_MODE="ON", KVIKIO_AUTO_DIRECT_IO_READ="OFF"
    )
    import kvikio

    with kvikio.CuFile(sample.path, "r") as file:
        return sample.read_rate(file.read, True)


def cufile_rate(sample: Sample, library: str, is_warm: bool, request_bytes: int) -> list[float]:
    torch.zeros(1, device=sample.device)
    with bare_cufile.reader(library, sample.path, direct=not is_warm) as read:

        def read_tensor(tensor: torch.Tensor) -> None:
            settle(sample.device)  # cuFile waits for no stream
            read(tensor.data_ptr(), tensor.nbytes, request_bytes)

        return sample.read_rate(read_tensor, is_warm)


def fio_rate(sample: Sample, engine: str, batch: int) -> float:
    """Every small block once, in random order."""
    sample.set_cached(False)
    options = (
        f"--name=random --rw=randread --direct=1 --readonly --output-format=json --bs={SMALL_BYTES}"
    )
    command = [
        "fio",
        *options.split(),
        f"--iodepth={IN_FLIGHT}",
        f"--ioengine={engine}",
        f"--iodepth_batch_submit={batch}",
        f"--iodepth_batch_complete_max={batch}",
        "--filename=" + sample.path.replace(":", r"\:"),
    ]
    # Buffers in huge pages, as ours are. On a virtual disk that nearly triples its rate.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    return (
        json.loads(subprocess.check_output(command, env=environment))["jobs"][0]["read"]["bw_bytes"]
        / 1e9
    )


def our_random_rate(sample: Sample, batch: int) -> float:
    """The same, in futures of `batch` blocks each."""
    tensor = sample.blank()
    ranges = [(row, at * SMALL_BYTES) for at, row in enumerate(tensor.split(SMALL_BYTES // 8))]
    random.Random(1).shuffle(ranges)
    pending: collections.deque[tensorduct.Future[list[int]]] = collections.deque()

    def work() -> None:
        with tensorduct.File(sample.path) as file:
            for first in range(0, len(ranges), batch):
                if len(pending) == IN_FLIGHT // batch:
                    pending.popleft().result()
                pending.append(file.read_batch_async(ranges[first : first + batch]))

    sample.set_cached(False)
    rate = sample.rate_of(work)
    sample.check(tensor)
    return rate
