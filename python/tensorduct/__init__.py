"""Move tensors between storage and GPU memory at the speed of the hardware."""

from . import _native, safetensors
from ._checkpoint import Checkpoint, StoredTensor, open
from ._errors import (
    AccessError,
    ArgumentError,
    CancelledError,
    DeviceError,
    Error,
    FormatError,
    LimitError,
    MissingFileError,
    MissingTensorError,
    OutOfMemoryError,
    SliceError,
    StorageError,
    UnsupportedError,
)
from ._future import Future
from ._load import load, load_async
from ._load_into import UnmatchedNames, load_into, load_into_async
from ._report import Reason, Report, last_report
from ._settings import Settings, configure, settings, trim

__version__ = _native.version

__all__ = [
    "AccessError",
    "ArgumentError",
    "CancelledError",
    "Checkpoint",
    "DeviceError",
    "Error",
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
    "StoredTensor",
    "UnmatchedNames",
    "UnsupportedError",
    "configure",
    "last_report",
    "load",
    "load_async",
    "load_into",
    "load_into_async",
    "open",
    "safetensors",
    "settings",
    "trim",
]
