"""What the adapters provide, and what they share."""

import abc
import math
import re
import struct
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from .._errors import ArgumentError, DeviceError, Error, OutOfMemoryError
from .._job import Request
from .._selection import Selection, Shape

# As duct_memory.
HOST_MEMORY, PINNED_MEMORY, CUDA_MEMORY = 1, 2, 3

# A GPU takes rows at even distances in one call. These make such calls worth their cost.
_LEAST_ROW_BYTES, _LEAST_RECTANGLE_BYTES = 128, 32 << 10


class Span(NamedTuple):
    """A contiguous buffer as plain bytes."""

    address: int
    nbytes: int
    memory: int
    stream: int
    owner: object


def host_span(address: int, nbytes: int, stream: Any, owner: object) -> Span:
    """Host memory waits for a stream only if one is named, and the memory is pinned."""
    if stream is None:
        return Span(address, nbytes, HOST_MEMORY, 0, owner)
    return Span(address, nbytes, PINNED_MEMORY, stream_handle(stream), owner)


class Source(NamedTuple):
    """A tensor to save, whose bytes are its values."""

    dtype: str
    shape: Shape
    strides: Shape | None
    """In bytes; None for C order."""
    span: Span
    """With the address of its first element, and the bytes of all."""
    lend: "Callable[[int], Span] | None" = None
    """Allocates at most so many bytes beside it on its GPU, leaving room to go on working."""


def spare_bytes(wanted: int, free: int) -> int:
    """What a snapshot may take of a GPU's free memory."""
    return min(wanted, free * 9 // 10)


def check_buffer(is_contiguous: bool, is_read_only: bool, is_filled: bool) -> None:
    if not is_contiguous:
        raise ArgumentError("the buffer is not contiguous in C order")
    if is_read_only and is_filled:
        raise ArgumentError("the buffer is read-only")


def storage_dtype(dtype: str) -> str:
    """Only torch has a type for packed 4-bit values; the others get the bytes."""
    return "uint8" if dtype == "float4_e2m1fn_x2" else dtype


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Planned = TypeVar("Planned", bound=_Sized)
"""A tensor that is yet to be allocated."""


class Allocator(abc.ABC):
    """Makes a framework's tensors on one device, for one stream."""

    device: Any
    on_gpu = False
    stream = 0

    def active(self) -> AbstractContextManager[Any]:
        """`empty` is called within this."""
        return nullcontext()

    def reserving(self, tensors: Iterable[Planned]) -> Iterable[Planned]:
        """The same tensors, for a caller that allocates each before it takes the next."""
        return tensors

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: str, nbytes: int) -> tuple[Any, int]:
        """A new contiguous tensor, and its address."""

    def error_for(self, error: Exception) -> type[Error]:
        """Our class for what `empty` raised."""
        ran_out = re.search("out of memory|can't allocate|RESOURCE_EXHAUSTED", str(error))
        return OutOfMemoryError if ran_out or isinstance(error, MemoryError) else DeviceError


@dataclass
class Destination:
    """A caller's tensor. Host and GPU addresses lie in one space, so they can be compared."""

    address: int
    dtype: str
    item_bytes: int
    shape: Shape
    strides: Shape | None
    """In bytes; None for C order."""
    owner: object
    on_gpu: bool = False
    stream: int = 0
    is_plain: bool = True
    """False if its values are not simply its bytes, as with a swapped byte order."""
    held_as: Callable[[str], str] = storage_dtype
    """The dtype in which its framework holds a stored one."""
    stand_in: "Callable[[], tuple[Destination, Callable[[], None]]] | None" = None
    """Makes a dense tensor to load instead, and a call that then assigns it to this one."""
    note_write: Callable[[], None] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def is_dense(self) -> bool:
        """Whether the stored bytes can be written to it as they are."""
        expected = self.item_bytes
        for length, stride in zip(reversed(self.shape), reversed(self.strides or ()), strict=False):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return self.is_plain

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The length and the stride of each axis longer than 1, the last first. Those that simply
        go on from the one before are joined to it."""
        if self.strides is None:
            return [(math.prod(self.shape), self.item_bytes)]
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == math.prod(axes[-1]):
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length > 1:
                axes.append((length, stride))
        return axes

    @property
    def is_quick_to_fill(self) -> bool:
        """Whether the engine is quicker than a dense tensor and the framework's copy would be."""
        if not self.on_gpu or self.is_dense or not self.is_plain or not self.axes:
            return self.is_plain
        (length, stride), *outer = self.axes
        if stride != self.item_bytes or length * stride < _LEAST_ROW_BYTES or outer[0][1] < 0:
            return False
        return len(outer) == 1 or length * stride * outer[0][0] >= _LEAST_RECTANGLE_BYTES

    @property
    def is_broadcast(self) -> bool:
        steps = zip(self.shape, self.strides or (), strict=False)
        return self.nbytes > 0 and any(length > 1 and not stride for length, stride in steps)

    def _reach(self, direction: Callable[[int, int], int]) -> int:
        steps = zip(self.shape, self.strides or (), strict=False)
        return self.address + sum(direction(0, (length - 1) * stride) for length, stride in steps)

    @property
    def start(self) -> int:
        return self._reach(min)

    @property
    def end(self) -> int:
        return self._reach(max) + (self.nbytes if self.strides is None else self.item_bytes)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for tied tensors."""
        return self.address, self.dtype, self.shape, self.is_dense or self.strides, self.is_plain

    def covers(self, other: "Destination") -> bool:
        """Whether filling this fills all of `other`."""
        if not self.address <= other.address < self.address + self.nbytes or not other.nbytes:
            return False
        inside = self.is_dense and self.start <= other.start and other.end <= self.end
        return inside or self.identity == other.identity

    def request(self, name: str, selection: Selection | None, dtype: str) -> Request:
        slices, packed = b"" if selection is None else selection.packed, None
        if self.strides is not None and not self.is_dense:
            strides = self.strides if selection is None else selection.stored_strides(self.strides)
            packed = struct.pack(f"{len(strides)}q", *strides)
        place = self.address, self.nbytes, self.on_gpu, self.stream
        return name, *place, slices, dtype, packed, self.owner


def gpu_number(device: Any) -> int | None:
    """For 1, "cuda:1" or "gpu:1"; -1 for a bare "cuda"; None for "cpu"."""
    if isinstance(device, int) and device >= 0:
        return device
    if str(device) == "cpu":
        return None
    match = re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", str(device))
    if not match:
        raise ArgumentError(f'device is {device!r}, but must be "cpu", "cuda" or "cuda:N"')
    return int(match[1] or -1)


def stream_handle(stream: Any) -> int:
    """The CUstream of any framework's stream object."""
    if isinstance(stream, int):
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise ArgumentError(f"{stream!r} is not a CUDA stream")
