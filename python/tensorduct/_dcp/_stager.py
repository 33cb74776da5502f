"""Copying a state dict into the engine's snapshot memory, which is kept from save to save."""

import copy
import gc
import queue
import threading
import weakref
from collections import UserDict
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from .. import _native
from .._engine.future import Future
from .._errors import Error, UnsupportedError
from .._frameworks.pinned import HostBytes
from .._saving import overlap, sources

_RETURN_SECONDS = 0.02

# Both may be changed by a finaliser, which can run between any two lines.
_in_use: set[int] = set()
_returned: queue.SimpleQueue[None] = queue.SimpleQueue()


class _Snapshot:
    """Every staged tensor keeps this alive, and its end gives the memory back to the engine."""

    def __init__(self, owner: object) -> None:
        _in_use.add(id(self))
        weakref.finalize(self, _give_back, id(self), [owner]).atexit = False


def _give_back(key: int, owner: list[object]) -> None:
    owner.clear()
    _returned.put(None)
    _in_use.discard(key)


def _await_return() -> None:
    """A save's future resolves just before its thread lets go of the staged tensors. Waiting for
    that is much faster than pinning new memory."""
    try:
        _returned.get(block=bool(_in_use), timeout=_RETURN_SECONDS)
    except queue.Empty:
        if _in_use:
            gc.collect()
            with suppress(queue.Empty):
                _returned.get_nowait()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and (tensor.is_cuda or tensor.is_cpu)


def _axes_as_stored(tensor: torch.Tensor) -> list[int] | None:
    """None for C order. Copied in this order, a transposed tensor needs no gathering."""
    if tensor.is_contiguous():
        return None
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _tensor_at(snapshot: _Snapshot, address: int, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    if address:
        # A storage for each, or torch.save would write all of them with every tensor.
        memory = numpy.asarray(HostBytes(snapshot, address, like.nbytes))
        tensor.set_(torch.from_numpy(memory).untyped_storage())
    return tensor.view(like.shape)


def _in_place_of(tensor: torch.Tensor, local: torch.Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return local
    staged: Any = tensor.detach()
    staged._local_tensor = local
    return staged


class _Unsavable:
    """Fails the save when it is written, which is where `dcp` tells all ranks of an error."""

    def __init__(self, error: Error) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        raise self._error


class _Arriving(UserDict[Any, Any]):
    """A staged state dict whose copies are under way. Its first reader waits for them."""

    def __init__(self, staged: Any, copies: Future[None], snapshot: object) -> None:
        self._staged, self._lock = staged, threading.Lock()
        self._failure: Error | None = None
        self._pending: tuple[Future[None], object] | None = copies, snapshot

    def _await(self) -> None:
        with self._lock:
            if self._pending:
                try:
                    self._pending[0].result()
                    _native.snapshot_check(self._pending[1])
                except Error as error:
                    self._failure = error
                self._pending = None

    @property
    def data(self) -> Any:  # type: ignore[override]
        self._await()
        if self._failure:
            raise self._failure
        return self._staged

    def items(self) -> Any:
        """`dcp.save` starts with this, and an error here would leave the other ranks waiting."""
        self._await()
        failures = {"tensorduct_failure": _Unsavable(self._failure)} if self._failure else {}
        return {**self._staged, **failures}.items()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce__(self) -> Any:
        return dict, (self.data,)


def stage(state_dict: Any, optimizers: list[Any]) -> Any:
    """A copy with every tensor on the host. None if it holds an unknown kind of tensor."""
    found = overlap.tensors_in(state_dict)
    tensors = list({id(each): each for _, each in found if isinstance(each, torch.Tensor)}.values())
    parts = [_local(tensor) for tensor in tensors]
    if not all(map(_is_plain, parts)):
        return None
    orders = [_axes_as_stored(part) for part in parts]
    parts = [
        part.detach().permute(axes) if axes else part
        for part, axes in zip(parts, orders, strict=True)
    ]
    try:
        named = sources.describe(
            "the state dict", ((str(number), part) for number, part in enumerate(parts)), None
        )
    except UnsupportedError:
        return None
    _await_return()
    deferred = overlap.deferred_among(named, state_dict, optimizers)
    job, owner, addresses = sources.start_snapshot(named, deferred)
    with job:  # the rest happens while the tensors cross the link
        snapshot = _Snapshot(owner)
        staged: dict[int, Any] = {}
        for tensor, part, axes, address in zip(tensors, parts, orders, addresses, strict=True):
            local = _tensor_at(snapshot, address, part)
            if axes:
                local = local.movedim(tuple(range(local.ndim)), tuple(axes))
            staged[id(tensor)] = _in_place_of(tensor, local)
        copied = copy.deepcopy(state_dict, staged)
        if not deferred:
            job.outcome()
            return copied
        overlap.hold_steps(optimizers, job)
        return _Arriving(copied, Future(job, is_write=True), owner)
