"""From the `storage_options` argument to what the library takes."""

import atexit
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _native
from .._errors import ArgumentError

StorageOptions = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
"""The keys are in docs/cloud.md. A function is called again whenever a server refuses them."""

atexit.register(_native.stop_renewing)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise ArgumentError(f"storage_options cannot hold a {type(value).__name__}")


def _text(options: object) -> str:
    if not isinstance(options, Mapping):
        raise ArgumentError(f"storage_options must be a mapping, not a {type(options).__name__}")
    return json.dumps(options, default=_plain)


def _call_with(function: Callable[[], Mapping[str, Any]], more: dict[str, Any]) -> Any:
    return extended(function(), more)


def extended(options: StorageOptions, more: dict[str, Any]) -> StorageOptions:
    """With `more`, which only describes the store, and so would not replace the environment's."""
    if callable(options):
        return functools.partial(_call_with, options, more)
    if options is None:
        return more
    return {"anon": None, **options, **more} if isinstance(options, Mapping) else options


def arguments(
    paths: Sequence[str], options: StorageOptions
) -> tuple[str | None, Callable[[], bytes] | None]:
    """The options as JSON and the function that renews them, for a load or a save of `paths`."""
    if callable(options):
        return _text(options()), lambda: _text(options()).encode()
    return None if options is None else _text(options), None
