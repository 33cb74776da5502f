import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .. import _errors, _native
from .._errors import ArgumentError, DeviceError, Error, UnsupportedError
from .._selection import Shape
from . import base, torch_segments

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


def resolve_device(device: Any) -> torch.device:
    if device is None:
        device = torch.empty(0).device
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device is {device!r}: {error}") from None
    _check_device_type(resolved)
    if resolved.type == "cpu":
        return resolved
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise DeviceError(f"there is no GPU {resolved.index or 0}: torch sees {count}")
    return torch.device(
        "cuda", torch.cuda.current_device() if resolved.index is None else resolved.index
    )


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
        self.on_gpu = self.device.type == "cuda"
        self._other_stream = None
        self._patterns: dict[tuple[Shape, str], torch.Tensor] = {}
        if self.on_gpu:
            chosen = _stream_for(self.device, stream)
            self.stream = chosen.cuda_stream
            self._other_stream = None if stream is None else chosen

    @contextmanager
    def active(self) -> Iterator[None]:
        # torch reuses a freed block on the stream that it was allocated on, so that is the one
        # whose queued work the engine must wait for.
        stream = self._other_stream
        try:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                yield
        finally:
            self._patterns.clear()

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


def assign(tensor: torch.Tensor, dense: torch.Tensor, stream: Any) -> None:
    """Returns once it is ready on every stream."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.is_cuda:
            tensor.copy_(dense)
            return
        queue = _stream_for(tensor.device, stream)
        with torch.cuda.stream(queue):
            tensor.copy_(dense)
        queue.synchronize()


def _check_plain(role: str, tensor: torch.Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu):
        _check_device_type(tensor.device)
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor
    is_wrapper = is_subclass and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(f"the {role} is a {kind.__name__} of no plain layout")
    if is_subclass and torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(f"the {role} is a lazy parameter, which has no memory yet")


def _note_write(tensor: torch.Tensor) -> None:
    """So that autograd refuses a backward pass through the old values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def describe(tensor: torch.Tensor, stream: Any) -> base.Destination:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError("the destination is a storage, not a tensor")
    _check_plain("destination", tensor)
    queue = _stream_for(tensor.device, stream) if tensor.is_cuda else None
    item_bytes = tensor.element_size()

    def stand_in() -> tuple[base.Destination, Callable[[], None]]:
        with nullcontext() if queue is None else torch.cuda.stream(queue):
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return describe(dense, queue), lambda: assign(tensor, dense, queue)

    return base.Destination(
        tensor.data_ptr(),
        str(tensor.dtype).removeprefix("torch."),
        item_bytes,
        tuple(tensor.shape),
        tuple(stride * item_bytes for stride in tensor.stride()),
        tensor.untyped_storage(),  # not the tensor, whose `.data` may be replaced meanwhile
        on_gpu=tensor.is_cuda,
        stream=0 if queue is None else queue.cuda_stream,
        is_plain=not (tensor.is_conj() or tensor.is_neg()),
        stand_in=stand_in,
        note_write=lambda: _note_write(tensor),
    )


def _current_stream(gpu: int) -> int:
    # The public call builds a Stream object, which takes longer than submitting a transfer.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle: int = quick(gpu) if quick else torch.cuda.current_stream(gpu).cuda_stream
    return handle


def _storage_span(storage: Any, address: int, nbytes: int, stream: Any) -> base.Span:
    device = storage.device
    if device.type == "cuda":
        handle = (
            _current_stream(device.index)
            if stream is None
            else _stream_for(device, stream).cuda_stream
        )
        return base.Span(address, nbytes, base.CUDA_MEMORY, handle, storage)
    # A pinned tensor may be awaiting a copy.
    if stream is None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        stream = _current_stream(torch.cuda.current_device())
    return base.host_span(address, nbytes, stream, storage)


def _tensor_span(role: str, tensor: torch.Tensor, elements_reached: int, stream: Any) -> base.Span:
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    end = (tensor.storage_offset() + elements_reached) * tensor.element_size()
    # As FSDP leaves the tensors whose storage it has freed.
    if nbytes and end > storage.nbytes():
        raise ArgumentError(f"the {role} is larger than its storage")
    return _storage_span(storage, tensor.data_ptr(), nbytes, stream)


def span(buffer: Any, stream: Any, is_filled: bool) -> base.Span:
    if not isinstance(buffer, torch.Tensor):
        storage = buffer.untyped()
        _check_device_type(storage.device)
        return _storage_span(storage, storage.data_ptr(), storage.nbytes(), stream)
    _check_plain("buffer", buffer)
    base.check_buffer(buffer.is_contiguous(), False, is_filled)
    if buffer.is_conj() or buffer.is_neg():
        raise ArgumentError("the buffer is a lazy conjugate or negation; resolve it first")
    if is_filled:
        _note_write(buffer)
    return _tensor_span("buffer", buffer, buffer.numel(), stream)


def free_bytes(gpu: torch.device) -> int:
    """What lies idle in torch's cache counts too."""
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return cached + torch.cuda.mem_get_info(gpu)[0]


def _lend(device: torch.device, stream: Any, wanted: int) -> base.Span:
    """From torch's own cache if that has it, as it has from the second save on."""
    with torch.cuda.stream(_stream_for(device, stream)):
        nbytes = base.spare_bytes(wanted, free_bytes(device))
        while True:
            try:
                return span(torch.empty(nbytes, dtype=torch.uint8, device=device), stream, False)
            except torch.cuda.OutOfMemoryError:  # what is free may lie in pieces
                nbytes //= 2


def source(tensor: Any, stream: Any) -> base.Source:
    lend = functools.partial(_lend, tensor.device, stream)
    if not isinstance(tensor, torch.Tensor):
        found = span(tensor, stream, False)
        return base.Source("uint8", (found.nbytes,), None, found, lend)
    _check_plain("source", tensor)
    if tensor.is_conj() or tensor.is_neg():
        with (
            torch.cuda.stream(_stream_for(tensor.device, stream))
            if tensor.is_cuda
            else nullcontext()
        ):
            tensor = tensor.detach().resolve_conj().resolve_neg()
    shape, strides, reached = tuple(tensor.shape), None, tensor.numel()
    if not tensor.is_contiguous():
        steps = tensor.stride()
        strides = tuple(step * tensor.element_size() for step in steps)
        reached = 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return base.Source(dtype, shape, strides, _tensor_span("source", tensor, reached, stream), lend)
