"""Our decoders beside nvCOMP's, on the same chunks, which are already on the GPU. Both are called
through C with their lists and work space ready, and a time ends when the GPU is idle."""

import ctypes
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from harness import Bench, Contender, Rows, Run, Samples, case, in_group, now

from .arrays import SLAB, WEATHER

IN_FLIGHT_BYTES = 256 << 20
PIECE_BYTES = 128 << 10
ALIGNMENT = 256
CALLS = 10
# numcodecs puts the decoded size before an LZ4 block. We read that form, and nvCOMP the bare block.
LZ4_PREFIX_BYTES = 4
KERNELS = Path(__file__).parents[2] / "build" / "bench" / "kernel_calls.so"

Decode = Callable[[], None]


@dataclass(frozen=True)
class Batch:
    codec: str
    frames: list[bytes]
    decoded: torch.Tensor
    """On the GPU, with a row for each frame."""

    def upload(self, skipped: int = 0) -> tuple[torch.Tensor, list[int], list[int]]:
        """The frames' memory on the GPU, their addresses and their lengths."""
        frames = [each[skipped:] for each in self.frames]
        padded = [each + bytes(-len(each) % ALIGNMENT) for each in frames]
        joined = torch.frombuffer(bytearray().join(padded), dtype=torch.uint8)
        memory = joined.to(self.decoded.device)
        addresses = itertools.accumulate(map(len, padded[:-1]), initial=memory.data_ptr())
        return memory, list(addresses), [len(each) for each in frames]


def _pointer(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _ours(_: Any, batch: Batch) -> tuple[Decode, object]:
    path = Path(os.environ.get("TENSORDUCT_BENCH_KERNELS", KERNELS)).absolute()
    if not path.exists():
        raise ImportError(f"there is no {path}: run `cmake --build build --target kernel_calls`")
    library = ctypes.CDLL(str(path))
    library.prepare_batch.restype = library.decode_batch.restype = ctypes.c_char_p
    memory, addresses, lengths = batch.upload()
    count, size = batch.decoded.shape
    lists = [(ctypes.c_uint64 * count)(*each) for each in (addresses, lengths)]
    codec = batch.codec.encode()
    problem = library.prepare_batch(codec, count, *lists, _pointer(batch.decoded), size)
    assert not problem, problem

    def decode() -> None:
        problem = library.decode_batch()
        assert not problem, problem

    return decode, memory


class _Options(ctypes.Structure):
    """nvCOMP's options for decoding either codec. Zeros are the defaults."""

    _fields_ = (("words", ctypes.c_int * 16),)


def _nvcomp(module: Any, batch: Batch) -> tuple[Decode, object]:
    """By its batched C interface, which unlike its Python one has no cost for each chunk."""
    library, is_lz4 = module.load_library(), batch.codec == "lz4"
    prefix = f"nvcompBatched{'LZ4' if is_lz4 else 'Zstd'}Decompress"
    memory, addresses, lengths = batch.upload(LZ4_PREFIX_BYTES * is_lz4)
    (count, size), device = batch.decoded.shape, batch.decoded.device
    wide, options, stream, needed = ctypes.c_size_t, _Options(), None, ctypes.c_size_t()
    status = library[f"{prefix}GetTempSize"](
        wide(count), wide(size), options, ctypes.byref(needed), wide(count * size), stream
    )
    assert status == 0, f"nvCOMP's status is {status}"
    temporary = torch.empty(max(needed.value, 1), dtype=torch.uint8, device=device)
    outputs = [batch.decoded.data_ptr() + index * size for index in range(count)]
    lists = [addresses, lengths, [size] * count, [0] * count, outputs, [0] * count]
    on_gpu = torch.tensor(lists, dtype=torch.int64, device=device)
    *inputs, output_list, statuses = map(_pointer, on_gpu)
    function = library[f"{prefix}Async"]
    arguments = (*inputs, wide(count), _pointer(temporary), needed, output_list, options, statuses)

    def decode() -> None:
        status = function(*arguments, stream)
        assert status == 0, f"nvCOMP's status is {status}"

    return decode, (memory, temporary, on_gpu)


def _weather_chunks(nbytes: float, device: str) -> torch.Tensor:
    """The field's first chunks, each as a row of bytes."""
    (depth, height, width), (_, rows, columns) = WEATHER.chunks, WEATHER.shape
    count = max(1, int(nbytes) // (4 * depth * height * width))
    in_slab = SLAB * rows * columns // (depth * height * width)
    slabs = [WEATHER.slab(SLAB * index, device) for index in range(math.ceil(count / in_slab))]
    grid = torch.cat(slabs).view(-1, depth, rows // height, height, columns // width, width)
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(0, 2)[:count].view(torch.uint8)


def _shuffled_pieces(chunks: torch.Tensor) -> torch.Tensor:
    whole = chunks.flatten()[: chunks.numel() // PIECE_BYTES * PIECE_BYTES]
    return whole.view(-1, PIECE_BYTES // 4, 4).transpose(1, 2).flatten(1)


def _trial(bench: Bench, codec: str, is_shuffled: bool, prepare: Run) -> Samples:
    import numcodecs

    expected = _weather_chunks(IN_FLIGHT_BYTES * bench.scale, bench.device)
    expected = (_shuffled_pieces(expected) if is_shuffled else expected).contiguous()
    encoder = numcodecs.LZ4() if codec == "lz4" else numcodecs.Zstd(3)
    with ThreadPoolExecutor() as pool:
        frames = list(pool.map(encoder.encode, numpy.asarray(expected.cpu())))
    batch = Batch(codec, frames, torch.empty_like(expected))
    decode, _memory_in_use = prepare(batch)
    rates = []
    for _ in range(1 + CALLS):
        batch.decoded.zero_()
        start = now()
        decode()
        rates.append(expected.numel() / (now() - start) / 1e9)
        assert batch.decoded.equal(expected), "wrong bytes"
    return rates[1:]


KINDS = {
    "zstd, 4 MB": ("zstd", False),
    "zstd, shuffled, 128 KiB": ("zstd", True),
    "LZ4, shuffled, 128 KiB": ("lz4", True),
}


@case(
    "decoders",
    "256 MiB of weather chunks that are on the GPU",
    {f"tensorduct, {kind}": 1 for kind in KINDS},
)
def decoders(bench: Bench) -> Rows:
    rival = Contender("nvCOMP", "nvidia.libnvcomp", _nvcomp, needs_gpu=True)
    ours = Contender("tensorduct", "ctypes", _ours, needs_gpu=True)
    rows = []
    for kind, form in KINDS.items():
        trial = partial(_trial, bench, *form)
        rows += in_group(kind, bench.compare([rival.at(kind)], [ours.at(kind)], trial, once=True))
    return rows
