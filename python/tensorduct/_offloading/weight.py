"""A stored tensor as a model wants it, and the loads that bring such tensors into memory."""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from .. import _native
from .._engine.job import Job
from .._errors import UnsupportedError
from .._frameworks.torch_adapter import Allocator, torch_dtype
from .._loading.catalog import Catalog
from .._loading.new_tensors import allocate, request_for
from .._loading.options import LoadOptions
from .._loading.tensor_specs import TensorSpec
from . import pinned

_LEAST_MAPPED_BYTES = 1 << 20


class Keeper(Protocol):
    """The part of a scheduler that keeps changed weights."""

    def check_room(self, modules: Collection[int], growth: int, action: str) -> None: ...
    def keep(self, modules: set[int], action: str) -> None: ...
    def replace(self, weight: Weight, nbytes: int) -> None: ...


class Place(NamedTuple):
    scheduler: Keeper
    module: int
    position: int


@dataclass(eq=False)
class Weight:
    catalog: Catalog
    spec: TensorSpec
    device: torch.device
    strides: tuple[int, ...] | None = None
    """None for C order. torch chooses kernels by strides, so a weight keeps the model's."""
    parts: Sequence[tuple[TensorSpec, int]] = ()
    """If it joins several stored tensors, each with its offset in bytes."""
    fetch: Callable[[], torch.Tensor] | None = None
    """Set by the scheduler that serves it."""
    pinned_bytes: torch.Tensor | None = None
    """If set, it is copied from here, and not read."""
    place: Place | None = None
    is_cast: bool = False
    """Whether `fetch` casts another weight."""
    casts: weakref.WeakSet[Weight] | None = None
    """Those that are cast from this one, and need values of their own before it changes."""
    is_writable: bool = False
    """Whether `fetch` gives the same memory from now on."""

    def blank(self) -> torch.Tensor:
        shape, dtype = self.spec.shape, torch_dtype(self.spec.dtype)
        strides = self.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def value(self) -> torch.Tensor:
        return self.fetch() if self.fetch else Load([self]).wait()[0]

    def hold(self, value: torch.Tensor) -> None:
        self.fetch, self.place, self.is_writable = lambda: value, None, True


def make_writable(weights: Sequence[Weight], action: str, growth: int = 0) -> None:
    """Keeps them in memory for good. Nothing changes unless the budget holds all of them, and
    `growth` more bytes. `action` is what needs them, for the error."""
    weights = [each for each in weights if growth or not each.is_writable]
    modules: dict[Keeper, set[int]] = {}
    for weight in weights:
        if weight.place:
            modules.setdefault(weight.place.scheduler, set()).add(weight.place.module)
        elif not weight.is_cast and not weight.is_writable:
            raise UnsupportedError(
                f"{weight.catalog.path}: tensor {weight.spec.name!r} is offloaded and is being "
                f"loaded or dequantised, so {action} cannot have its memory; clone() gives an "
                "ordinary tensor"
            )
    for scheduler, own in modules.items():
        scheduler.check_room(own, growth, action)
    for scheduler, own in modules.items():
        scheduler.keep(own, action)
    for weight in weights:
        make_writable(list(weight.casts or ()), action)
        if weight.is_cast:
            with torch.inference_mode(False), torch.no_grad():
                weight.hold(weight.value())
        weight.is_writable = True


def joined(weights: Sequence[Weight], axis: int, shape: tuple[int, ...]) -> Weight | None:
    """Their concatenation or stack along an axis, which has this shape. None unless each stored
    tensor is one run of bytes in it."""
    first = weights[0]
    rows = math.prod(shape[:axis])
    nbytes = sum(each.spec.nbytes for each in weights)
    parts, column = [], 0
    for each in weights:
        is_alike = each.catalog is first.catalog and each.spec.dtype == first.spec.dtype
        if not is_alike or each.strides or not each.spec.nbytes:
            return None
        width = each.spec.nbytes // rows
        for spec, offset in each.parts or [(each.spec, 0)]:
            row, within = divmod(offset, width)
            if within + spec.nbytes > width:
                return None
            parts.append((spec, row * (nbytes // rows) + column + within))
        column += width
    spec = first.spec._replace(shape=shape, nbytes=nbytes)
    return Weight(first.catalog, spec, first.device, parts=parts)


class _Allocator(Allocator):
    """Maps large host tensors itself. malloc keeps freed blocks of up to 32 MiB, and with weights
    of mixed sizes the process would grow to twice the budget."""

    def empty(self, shape: tuple[int, ...], dtype: str, nbytes: int) -> tuple[Any, int]:
        if self.on_gpu or nbytes < _LEAST_MAPPED_BYTES:
            return super().empty(shape, dtype, nbytes)
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(memory, dtype=torch_dtype(dtype)).view(shape).detach()
        _native.advise_huge_pages(tensor.data_ptr(), nbytes)
        return tensor, tensor.data_ptr()


def _start(targets: Sequence[tuple[Weight, torch.Tensor]], allocator: Allocator) -> list[Job[None]]:
    requests: dict[Catalog, list[Any]] = {}
    for weight, tensor in targets:
        requests.setdefault(weight.catalog, []).extend(
            request_for(allocator, spec, tensor, tensor.data_ptr() + offset)
            for spec, offset in weight.parts or [(weight.spec, 0)]
        )
    return [catalog.start(own, LoadOptions(), None) for catalog, own in requests.items()]


def pin(weights: Sequence[Weight]) -> None:
    """Reads them into pinned memory, which lives as long as they do."""
    buffers = pinned.buffers([each.spec.nbytes for each in weights], weights[0].device)
    targets = list(zip(weights, buffers, strict=True))
    for job in _start(targets, Allocator("cpu", None)):
        job.wait()
    for weight, buffer in targets:
        weight.pinned_bytes = buffer


class Load:
    """Reads weights of one device into new tensors.

    No buffer is ever refilled. torch's allocator reuses a block only when nothing refers to it, and
    only on the stream that it was allocated on. Jobs and copies wait for the work queued on that
    stream, which includes every kernel that read the block's last weight.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        allocator = _Allocator(weights[0].device, None)
        self.stream = allocator.stream
        with torch.inference_mode(False), allocator.active():  # for use in any mode
            self._tensors = [allocate(each.catalog, allocator, each.spec)[0] for each in weights]
            read, copied = [], []
            for weight, tensor in zip(weights, self._tensors, strict=True):
                if weight.pinned_bytes is None:
                    read.append((weight, tensor))
                else:
                    copied.append((tensor, weight.pinned_bytes))
            self._copies = pinned.Copies(copied) if copied else None
        self._jobs = _start(read, allocator)

    def wait(self) -> list[torch.Tensor]:
        """Call it once. The tensors are ready on every stream."""
        try:
            for job in self._jobs:
                job.wait()
            if self._copies:
                self._copies.wait()
            pairs = zip(self.weights, self._tensors, strict=True)
            return [self._laid_out(tensor, weight.strides) for weight, tensor in pairs]
        finally:
            self.cancel()

    def cancel(self) -> None:
        for job in self._jobs:
            job.abandon()
        if self._copies:
            self._copies.wait()
        self._tensors = []

    def _laid_out(self, tensor: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
        """Rearranges it within its own memory, which so stays on the stream of its allocation."""
        if strides is None:
            return tensor
        with torch.inference_mode(False):
            arranged = tensor.as_strided(tensor.shape, strides).copy_(tensor.clone())
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
        return arranged
