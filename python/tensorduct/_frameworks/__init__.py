"""One small adapter for each framework, imported when first needed.

An adapter has `Allocator(device, stream)`, and `describe(tensor, stream)` for its own tensors.
"""

import importlib
import sys
from typing import Any

from .._errors import ArgumentError, UnsupportedError
from .base import Allocator, Destination

# Each framework's class of tensors.
_TENSOR_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}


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


def describe(tensor: Any, stream: Any) -> Destination:
    owners = (
        framework
        for framework, name in _TENSOR_CLASSES.items()
        if isinstance(tensor, getattr(sys.modules.get(framework), name, ()))
    )
    destination: Destination = _adapter(next(owners, "protocol")).describe(tensor, stream)
    return destination
