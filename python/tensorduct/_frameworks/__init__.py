"""One small adapter for each framework, imported when first needed.

An adapter has `Allocator(device, stream)`, and for its own tensors `describe(tensor, stream)`,
`source(tensor, stream)` and `span(tensor, stream, is_filled)`.
"""

import functools
import importlib
import sys
from typing import Any

from .._errors import ArgumentError, UnsupportedError
from .base import Allocator, Destination, Source, Span

# Each framework's classes of tensors.
_TENSOR_CLASSES = {
    "torch": ["Tensor", "UntypedStorage", "TypedStorage"],
    "numpy": ["ndarray"],
    "cupy": ["ndarray"],
    "jax": ["Array"],
}


def _adapter(name: str) -> Any:
    return importlib.import_module(f".{name}_adapter", __name__)


def allocator_for(framework: str, device: Any, stream: Any) -> Allocator:
    if framework not in _TENSOR_CLASSES:
        known = ", ".join(_TENSOR_CLASSES)
        raise ArgumentError(f"framework is {framework!r}, but must be one of {known}")
    try:
        adapter = _adapter(framework)
    except ImportError as error:
        raise UnsupportedError(
            f'cannot import {framework} ({error}); install it, or pass framework="numpy"'
        ) from error
    allocator: Allocator = adapter.Allocator(device, stream)
    return allocator


@functools.lru_cache(maxsize=256)
def _adapter_of_class(kind: type) -> Any:
    for framework, names in _TENSOR_CLASSES.items():
        if any(issubclass(kind, getattr(sys.modules.get(framework), name, ())) for name in names):
            return _adapter(framework)
    return _adapter("protocol")


def _adapter_of(tensor: object) -> Any:
    kind: type = type(tensor)
    return _adapter_of_class(kind)


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor, which it cannot be unless that has been imported."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> Any:
    if not is_sharded(tensor):
        return tensor
    from .torch_shards import local_of

    return local_of(tensor)


def describe(tensor: Any, stream: Any) -> Destination:
    destination: Destination = _adapter_of(tensor).describe(tensor, stream)
    return destination


def source(tensor: Any, stream: Any) -> Source:
    found: Source = _adapter_of(tensor).source(tensor, stream)
    return found


def span(buffer: Any, stream: Any, is_filled: bool) -> Span:
    """The bytes of a contiguous buffer, which a transfer will fill, or else only read."""
    found: Span = _adapter_of(buffer).span(buffer, stream, is_filled)
    return found
