"""Other libraries' tensors, by the CUDA array interface, DLPack or the buffer protocol."""

from typing import Any

import numpy

from .. import _native
from .._errors import ArgumentError, UnsupportedError
from . import base, numpy_adapter

_LEGACY_STREAM = 1

# DLPack's device types: host and pinned host memory; CUDA and managed memory.
_HOST_DEVICES = (1, 3)
_GPU_DEVICES = (2, 13)

# DLPack's type codes.
_SIZED_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_PACKED_FLOAT4 = (17, 4, 2)


def _from_cuda_interface(tensor: Any, stream: Any, is_filled: bool) -> base.Destination:
    interface = tensor.__cuda_array_interface__
    address, read_only = interface["data"]
    if read_only and is_filled:
        raise ArgumentError("the destination is read-only")
    dtype = numpy.dtype(interface["typestr"])
    strides = interface.get("strides")
    return base.Destination(
        address,
        dtype.name,
        dtype.itemsize,
        tuple(interface["shape"]),
        None if strides is None else tuple(strides),
        tensor,
        on_gpu=True,
        stream=interface.get("stream") or 0 if stream is None else base.stream_handle(stream),
        is_plain=dtype.isnative,
    )


def _dlpack_dtype(code: int, bits: int, lanes: int) -> str:
    if (code, bits, lanes) == _PACKED_FLOAT4:
        return "float4_e2m1fn_x2"
    if lanes == 1 and code in _SIZED_KINDS:
        return f"{_SIZED_KINDS[code]}{bits}"
    if lanes == 1 and code in _WHOLE_NAMES:
        return _WHOLE_NAMES[code]
    raise UnsupportedError(f"the tensor has DLPack type {code}, {bits} bits, {lanes} lanes")


def _from_dlpack(tensor: Any, stream: Any, is_filled: bool) -> base.Destination:
    device_type = tensor.__dlpack_device__()[0]
    if device_type not in _HOST_DEVICES + _GPU_DEVICES:
        raise UnsupportedError(f"the tensor is on DLPack device type {device_type}")
    on_gpu = device_type in _GPU_DEVICES
    # The producer makes this stream wait for its own.
    handle = (0 if stream is None else base.stream_handle(stream)) or _LEGACY_STREAM
    try:
        capsule = tensor.__dlpack__(stream=handle if on_gpu else None, max_version=(1, 0))
    except TypeError:
        capsule = tensor.__dlpack__(stream=handle if on_gpu else None)
    address, (code, bits, lanes), shape, strides, writable = _native.dlpack_view(capsule)
    if is_filled and not writable:
        raise ArgumentError("the destination is read-only")
    item_bytes = bits * lanes // 8
    return base.Destination(
        address,
        _dlpack_dtype(code, bits, lanes),
        item_bytes,
        shape,
        None if strides is None else tuple(stride * item_bytes for stride in strides),
        (capsule, tensor),
        on_gpu=on_gpu,
        stream=handle,
    )


def _from_protocols(tensor: Any, stream: Any, is_filled: bool) -> base.Destination | None:
    # DLPack first, since only it can name bfloat16.
    if hasattr(tensor, "__dlpack__"):
        return _from_dlpack(tensor, stream, is_filled)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _from_cuda_interface(tensor, stream, is_filled)
    return None


def _view_of(role: str, tensor: Any) -> "numpy.ndarray[Any, Any]":
    try:
        return numpy.asarray(memoryview(tensor))
    except TypeError:
        raise ArgumentError(f"the {role} is a {type(tensor).__name__}, not a tensor") from None


def describe(tensor: Any, stream: Any) -> base.Destination:
    found = _from_protocols(tensor, stream, True)
    return found or numpy_adapter.describe(_view_of("destination", tensor), stream)


def _span_of(found: base.Destination, stream: Any) -> base.Span:
    if found.on_gpu:
        return base.Span(found.address, found.nbytes, base.CUDA_MEMORY, found.stream, found.owner)
    return base.host_span(found.address, found.nbytes, stream, found.owner)


def span(buffer: Any, stream: Any, is_filled: bool) -> base.Span:
    found = _from_protocols(buffer, stream, is_filled)
    if found is None:
        return numpy_adapter.span(_view_of("buffer", buffer), stream, is_filled)
    found.is_plain = True  # bytes have no order
    base.check_buffer(found.is_dense or not found.nbytes, False, is_filled)
    return _span_of(found, stream)


def source(tensor: Any, stream: Any) -> base.Source:
    found = _from_protocols(tensor, stream, False)
    if found is None:
        return numpy_adapter.source(_view_of("source", tensor), stream)
    if not found.is_plain:
        raise UnsupportedError("the source has the other byte order")
    return base.Source(found.dtype, found.shape, found.strides, _span_of(found, stream))
