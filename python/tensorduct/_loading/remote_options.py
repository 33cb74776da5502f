"""From the `storage_options` argument to what the library takes."""

import atexit
import datetime
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _native
from .._credentials.resolver import Resolver, describe
from .._errors import ArgumentError

StorageOptions = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
"""The keys are in docs/cloud.md. A function is called again when they expire or are refused."""

atexit.register(_native.stop_renewing)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.datetime):
        return value.timestamp()
    raise ArgumentError(f"storage_options cannot hold a {type(value).__name__}")


def _text(resolver: Resolver, options: StorageOptions) -> str | None:
    given = options() if callable(options) else options
    if options is not None and not isinstance(given, Mapping):
        raise ArgumentError(f"storage_options must be a mapping, not a {type(given).__name__}")
    if resolver.has_buckets:
        given = resolver.resolve(given)
    return None if given is None else json.dumps(given, default=_plain)


def _renew(resolver: Resolver, options: StorageOptions) -> bytes | str:
    """The new options, or else the reason, which C adds to the error of a refused request."""
    try:
        return str(_text(resolver, options)).encode()
    except Exception as error:
        return describe(error).encode(errors="backslashreplace").decode()


def _call_with(function: Callable[[], Mapping[str, Any]], more: dict[str, Any]) -> Any:
    return extended(function(), more)


def extended(options: StorageOptions, more: dict[str, Any]) -> StorageOptions:
    """With `more`, which only describes the store, and so would not replace the environment's."""
    if callable(options):
        return functools.partial(_call_with, options, more)
    if options is None:
        return more
    return {"anon": None, **options, **more} if isinstance(options, Mapping) else options


class Resolved:
    """Storage options for many calls on one place. Only making this looks for credentials, which
    may take requests. After that the library renews them, on the threads that send its requests."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._text, self._renew = arguments([url], options)

    def _renew_for_all(self, renew: Callable[[], bytes | str]) -> bytes | str:
        if isinstance(renewed := renew(), bytes):
            self._text = renewed.decode()
        return renewed

    def arguments(self) -> tuple[str | None, Callable[[], bytes | str] | None]:
        return self._text, self._renew and functools.partial(self._renew_for_all, self._renew)


def arguments(
    paths: Sequence[str], options: StorageOptions
) -> tuple[str | None, Callable[[], bytes | str] | None]:
    """The options as JSON and the function that renews them, for a load or a save of `paths`."""
    if isinstance(options, Resolved):
        return options.arguments()
    resolver = Resolver(paths)
    options = dict(options) if isinstance(options, Mapping) else options
    text = _text(resolver, options)
    can_renew = callable(options) or resolver.can_renew
    return text, functools.partial(_renew, resolver, options) if can_renew else None
