import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .. import _errors, _native
from .._errors import ArgumentError, DeviceError, Error, UnsupportedError
from . import base, torch_segments
from .base import Shape
from .view import (
    CUDA_MEMORY,
    HOST_MEMORY,
    PINNED_MEMORY,
    Span,
    SpanFields,
    View,
    host_memory,
    spare_bytes,
)

# From this size NumPy asks for huge pages. torch does not, and then its page faults take longer
# than the read.
_HUGE_TENSOR_BYTES = 4 << 20


class OutOfMemoryError(_errors.OutOfMemoryError, torch.cuda.OutOfMemoryError):
    """Is also caught by code that expects torch's own."""


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, name, None)
    if dtype is None:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}")
    return dtype


def _check_device_type(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"tensors can go to the CPU or a CUDA GPU, not to '{device}'")


@functools.lru_cache(maxsize=64, typed=True)
def _parse_device(device: Any) -> tuple[torch.device, bool]:
    """Also whether it is a GPU. torch takes a microsecond to parse a name or tell a type."""
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return parsed, parsed.type == "cuda"


def resolve_device(device: Any) -> torch.device:
    try:
        parsed, is_gpu = _parse_device(torch.empty(0).device if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device is {device!r}: {error}") from None
    if not is_gpu:
        _check_device_type(parsed)
        return parsed
    number, count = parsed.index, torch.cuda.device_count()
    if (number or 0) >= count:
        raise DeviceError(f"there is no GPU {number or 0}: torch sees {count}")
    return _parse_device(torch.cuda.current_device())[0] if number is None else parsed


def current_stream(gpu: int) -> int:
    # The public call builds a Stream object, which takes longer than submitting a transfer.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    if quick is None or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return int(torch.cuda.current_stream(gpu).cuda_stream)
    return int(quick(gpu))


def _stream_for(device: torch.device, stream: Any) -> torch.cuda.Stream:
    if stream is None:
        return torch.cuda.current_stream(device)
    if isinstance(stream, torch.cuda.Stream):
        if stream.device != device:
            raise ArgumentError(f"the stream is on {stream.device}, not on {device}")
        return stream
    handle = base.stream_handle(stream)
    external: Any = torch.cuda.ExternalStream
    return external(handle, device) if handle else torch.cuda.default_stream(device)


class Allocator(base.Allocator):
    def __init__(self, device: Any, stream: Any) -> None:
        self.device = resolve_device(device)
        self.on_gpu = _parse_device(self.device)[1]
        self._given_stream = None
        self._patterns: dict[tuple[Shape, str], torch.Tensor] = {}
        if self.on_gpu and stream is None:
            self.stream = current_stream(self.device.index)
        elif self.on_gpu:
            self._given_stream = _stream_for(self.device, stream)
            self.stream = self._given_stream.cuda_stream

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._patterns.clear()

    @contextmanager
    def _on_given_stream(self) -> Iterator[None]:
        # torch reuses a freed block on the stream that it was allocated on, so that is the one
        # whose queued work the engine must wait for.
        with self, torch.cuda.stream(self._given_stream):
            yield

    def active(self) -> AbstractContextManager[Any]:
        return self if self._given_stream is None else self._on_given_stream()

    def reserving(self, tensors: Iterable[base.Planned]) -> Iterable[base.Planned]:
        has_segments = self.on_gpu and torch.cuda.get_allocator_backend() == "native"
        return torch_segments.reserving(self.device, tensors) if has_segments else tensors

    def empty(self, shape: Shape, dtype: str, nbytes: int) -> tuple[Any, int]:
        # empty_like has no arguments to parse, which saves a quarter of the time on small tensors.
        pattern = self._patterns.get((shape, dtype))
        if pattern is None:
            tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)
            self._patterns[shape, dtype] = tensor
        else:
            tensor = torch.empty_like(pattern)
        if nbytes >= _HUGE_TENSOR_BYTES and not self.on_gpu:
            _native.advise_huge_pages(tensor.data_ptr(), nbytes)
        return tensor, tensor.data_ptr()

    def error_for(self, error: Exception) -> type[Error]:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            return OutOfMemoryError
        return super().error_for(error)


def _on_stream(tensor: torch.Tensor, stream: Any) -> AbstractContextManager[Any]:
    if not tensor.is_cuda:
        return nullcontext()
    return torch.cuda.stream(_stream_for(tensor.device, stream))


def _is_pinned(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu and torch.cuda.is_initialized()):  # type: ignore[no-untyped-call]
        return False
    # A lazy conjugate or negation would answer for a copy of itself.
    return (tensor.untyped_storage() if tensor.is_conj() or tensor.is_neg() else tensor).is_pinned()


def _await_stream_if_pinned(tensor: torch.Tensor, stream: Any) -> None:
    """For torch's own copies on the host, which wait for no stream."""
    if _is_pinned(tensor):
        is_torchs = isinstance(stream, torch.cuda.Stream)
        (stream if is_torchs else _stream_for(resolve_device("cuda"), stream)).synchronize()


def _copy(tensor: torch.Tensor, dense: torch.Tensor, stream: Any) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), _on_stream(tensor, stream):
        tensor.copy_(dense)
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()


def assign(tensor: torch.Tensor, dense: torch.Tensor, stream: Any) -> None:
    """Returns once it is ready on every stream."""
    _await_stream_if_pinned(tensor, stream)
    _copy(tensor, dense, stream)


def _check_plain(role: str, tensor: torch.Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        _check_device_type(tensor.device)
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor
    is_wrapper = is_subclass and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and hasattr(tensor, "offloaded"):
        raise UnsupportedError(
            f"the {role} is offloaded, and has no memory of its own; copy the model's files with "
            'tensorduct.convert, save tensor.to("cpu", copy=True), or use load_state_dict'
        )
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(f"the {role} is a {kind.__name__} of no plain layout")
    if is_subclass and torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(f"the {role} is a lazy parameter, which has no memory yet")


def free_bytes(gpu: torch.device) -> int:
    """What lies idle in torch's cache counts too."""
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return cached + torch.cuda.mem_get_info(gpu)[0]


def _note_writes(tensors: Sequence[torch.Tensor]) -> None:
    """So that autograd refuses a backward pass through the old values."""
    try:
        torch.autograd.graph.increment_version(tensors)
    except (TypeError, RuntimeError):  # older versions take one, and none from inference mode
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


class _View(View):
    """Its owner is the storage, since the tensor's `.data` may be replaced meanwhile."""

    __slots__ = ()

    @property
    def can_copy(self) -> bool:
        return self.tensor is not self.owner  # as it is for a storage

    def temporary(self) -> tuple[View, Callable[[], None]]:
        tensor, stream = self.tensor, self.given_stream
        if self.on_gpu:  # the assignment may run on a thread with another current stream
            stream = _stream_for(tensor.device, stream)
        # Pinned if the tensor is, so that the engine waits for the stream.
        with _on_stream(tensor, stream):
            dense = torch.empty(
                self.shape, dtype=tensor.dtype, device=tensor.device, pin_memory=_is_pinned(tensor)
            )
        return view("destination", dense, stream), lambda: _copy(tensor, dense, stream)

    def dense_copy(self) -> View:
        _await_stream_if_pinned(self.tensor, self.given_stream)
        with _on_stream(self.tensor, self.given_stream):
            dense = self.tensor.detach().resolve_conj().resolve_neg().contiguous()
        return view("source", dense, self.given_stream)

    def lend(self, wanted: int) -> Span:
        """From torch's own cache if that has it, as it has from the second save on."""
        device, stream = self.owner.device, self.given_stream
        with torch.cuda.stream(_stream_for(device, stream)):
            nbytes = spare_bytes(wanted, free_bytes(device))
            while True:
                try:
                    spare = torch.empty(nbytes, dtype=torch.uint8, device=device)
                    return view("buffer", spare, stream).span
                except torch.cuda.OutOfMemoryError:  # what is free may lie in pieces
                    nbytes //= 2

    def note_write(self) -> None:
        if self.tensor is not self.owner:
            _note_writes([self.tensor])

    def check_writable(self, role: str) -> None:
        # torch forgets that memory which it took from others, such as a mapped file, is read-only.
        if not self.owner.resizable() and self.nbytes and not self.on_gpu:
            self.is_read_only = _native.is_read_only(self.address)
            super().check_writable(role)


def _memory_of(device: torch.device | None, stream: Any) -> tuple[int, int]:
    """The kind of memory and the stream, for a GPU or else the host."""
    if device is not None:
        if stream is None:
            return CUDA_MEMORY, current_stream(device.index)
        return CUDA_MEMORY, _stream_for(device, stream).cuda_stream
    if stream is not None:
        return host_memory(stream)
    # A pinned tensor may be awaiting a copy.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return PINNED_MEMORY, current_stream(torch.cuda.current_device())
    return HOST_MEMORY, 0


@functools.lru_cache(maxsize=1024)
def _layout(dtype: torch.dtype, size: Shape) -> tuple[str, int, Shape, int]:
    """The dtype's name and bytes, the shape, and its bytes. Most tensors share these."""
    name = str(dtype).removeprefix("torch.")
    return name, dtype.itemsize, tuple(size), math.prod(size) * dtype.itemsize


def _storage_view(given: Any, stream: Any) -> View:
    storage = given.untyped()
    device = storage.device
    _check_device_type(device)
    memory, handle = _memory_of(device if device.type == "cuda" else None, stream)
    name, _, shape, nbytes = _layout(torch.uint8, (storage.nbytes(),))
    address = storage.data_ptr()
    return _View(address, name, 1, shape, None, nbytes, memory, handle, storage, storage, stream)


def view(role: str, tensor: Any, stream: Any) -> View:
    if not isinstance(tensor, torch.Tensor):
        return _storage_view(tensor, stream)
    _check_plain(role, tensor)
    name, item_bytes, shape, nbytes = _layout(tensor.dtype, tensor.shape)
    memory, handle = _memory_of(tensor.device if tensor.is_cuda else None, stream)
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return _View(
        start + int(tensor.storage_offset()) * item_bytes if nbytes and start else 0,
        name,
        item_bytes,
        shape,
        None if tensor.is_contiguous() else tuple(step * item_bytes for step in tensor.stride()),
        nbytes,
        memory,
        handle,
        storage,
        tensor,
        stream,
        start + storage.nbytes(),
        tensor.is_conj() or tensor.is_neg(),
    )


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )


def is_dense_in_its_storage(tensor: Any) -> bool:
    """A quick test for the usual tensor. If it fails, `view` finds what is wrong."""
    try:
        if not ((tensor.is_cuda or tensor.is_cpu) and _is_ordinary(tensor)):
            return False
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        return bool(start and tensor.data_ptr() + tensor.nbytes <= start + storage.nbytes())
    except RuntimeError:
        return False


def plain_spans(tensors: Sequence[Any], stream: Any, is_filled: bool) -> list[SpanFields] | None:
    """None unless all are contiguous, in memory of torch's own. `view` then finds what is wrong."""
    spans: list[SpanFields] = []
    last = None
    try:
        for tensor in tensors:
            if not _is_ordinary(tensor):
                return None
            storage = tensor.untyped_storage()
            if storage is not last:  # a batch is often parts of one tensor
                last, start, is_cuda = storage, storage.data_ptr(), tensor.is_cuda
                if not start or not (is_cuda or (tensor.is_cpu and storage.resizable())):
                    return None
                limit = start + storage.nbytes()
                memory, handle = _memory_of(tensor.device if is_cuda else None, stream)
            address, nbytes = tensor.data_ptr(), tensor.nbytes
            if not nbytes or address + nbytes > limit:
                return None
            spans.append((address, nbytes, memory, handle, storage))
    except (RuntimeError, TypeError, ValueError):
        return None
    if is_filled:
        _note_writes(tensors)
    return spans
