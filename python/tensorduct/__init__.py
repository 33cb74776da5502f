"""Move tensors between storage and GPU memory at the speed of the hardware."""

import importlib
import sys
from types import ModuleType

from . import _native, safetensors
from ._checkpointer.checkpointer import Checkpointer
from ._engine.buffers import register_buffer, unregister_buffer
from ._engine.file import File
from ._engine.future import Future
from ._engine.report import Decoding, Reason, Report, last_report
from ._engine.settings import Settings, configure, settings, trim
from ._errors import (
    AccessError,
    ArgumentError,
    CancelledError,
    DeviceError,
    Error,
    ExistingFileError,
    FormatError,
    LimitError,
    MissingFileError,
    MissingTensorError,
    OutOfMemoryError,
    SliceError,
    StorageError,
    TensorChangedError,
    UnsupportedError,
)
from ._frameworks.pinned import pinned_buffer
from ._in_place.load_into import load_into, load_into_async
from ._in_place.matching import UnmatchedNames
from ._loading.checkpoint import Checkpoint
from ._loading.load import load, load_async, stream
from ._loading.stored_tensor import StoredTensor
from ._offloading.offload import offload
from ._saving.save import convert, save, save_async
from ._writing.array import WritableArray
from ._writing.store import Store, open

__version__ = _native.version

__all__ = [
    "AccessError",
    "ArgumentError",
    "CancelledError",
    "Checkpoint",
    "Checkpointer",
    "Decoding",
    "DeviceError",
    "Error",
    "ExistingFileError",
    "File",
    "FormatError",
    "Future",
    "LimitError",
    "MissingFileError",
    "MissingTensorError",
    "OutOfMemoryError",
    "Reason",
    "Report",
    "Settings",
    "SliceError",
    "StorageError",
    "Store",
    "StoredTensor",
    "TensorChangedError",
    "UnmatchedNames",
    "UnsupportedError",
    "WritableArray",
    "configure",
    "convert",
    "last_report",
    "load",
    "load_async",
    "load_into",
    "load_into_async",
    "offload",
    "open",
    "pinned_buffer",
    "register_buffer",
    "safetensors",
    "save",
    "save_async",
    "settings",
    "stream",
    "trim",
    "unregister_buffer",
]


# Users store these, so a pickle names them by their public names. Pickles of version 0.1.0 name
# the private modules below.
for _stored in Decoding, Reason, Report, Settings, UnmatchedNames:
    _stored.__module__ = __name__
for _module in "_matching", "_report", "_settings":
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]

# On first use, since they import their frameworks.
_LAZY_MODULES = (
    "dcp",
    "deepspeed",
    "fastsafetensors",
    "lightning",
    "torch",
    "transformers",
    "vllm",
    "xarray",
)


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
