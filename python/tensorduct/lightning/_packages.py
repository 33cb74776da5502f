"""Lightning comes as two packages with the same code, and neither knows the other's classes."""

import importlib
import importlib.util
import sys
from typing import Any

_NAMES = "lightning.pytorch", "pytorch_lightning"


def imported() -> list[Any]:
    return [sys.modules[name] for name in _NAMES if name in sys.modules]


def _preferred() -> Any:
    is_only_second = not importlib.util.find_spec("lightning") and importlib.util.find_spec(
        _NAMES[1]
    )
    return next(iter(imported()), None) or importlib.import_module(
        _NAMES[1 if is_only_second else 0]
    )


_package = _preferred()
Callback: Any = _package.Callback
TorchCheckpointIO: Any = _package.plugins.TorchCheckpointIO
