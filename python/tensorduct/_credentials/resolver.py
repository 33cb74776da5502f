"""Adds to the storage options the credentials that their URLs need."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import AccessError, ArgumentError, UnsupportedError
from . import aws, azure, google, source
from .source import Found, Options, Source

_SERVICES = aws, google, azure
_NESTED = "client_kwargs", "config_kwargs", "s3"
# These describe the store, not how to reach it, so they add to the variable's options.
_DESCRIBING = {"immutable", "consolidated"}


def flattened(options: Mapping[str, Any]) -> Options:
    flat: Options = {}
    for name, value in options.items():
        if name in _NESTED and isinstance(value, Mapping):
            flat.update(flattened(value))
        elif value is not None and value != "":
            flat[name] = dict(value) if isinstance(value, Mapping) else value
    return flat


def with_environment(given: Mapping[str, Any] | None) -> Options:
    if given is not None and not (given and given.keys() <= _DESCRIBING):
        return flattened(given)
    try:
        common = json.loads(os.environ.get("TENSORDUCT_STORAGE_OPTIONS") or "{}")
    except ValueError:
        common = None
    if not isinstance(common, dict):
        raise ArgumentError("TENSORDUCT_STORAGE_OPTIONS: the storage options must be a JSON object")
    return {**flattened(common), **flattened(given or {}), "_from_environment": True}


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, AccessError) else f"{type(error).__name__}: {text}"


class Resolver:
    """For one open or save. Its first call finds the credentials, and later calls renew them."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._urls = {
            service: urls
            for service in _SERVICES
            if (urls := [path for path in paths if service.serves(path)])
        }
        self._last: dict[str, Found] = {}

    @property
    def has_buckets(self) -> bool:
        return bool(self._urls)

    @property
    def can_renew(self) -> bool:
        return bool(self._last)

    def _get(self, origin: Source, url: str) -> Found | None:
        """None if the library is missing and C is to decide."""
        last = self._last.get(origin.name)
        subject = origin.name if last else f"{url.partition('?')[0]}: {origin.name}"
        try:
            return source.get(origin, last)
        except Exception as error:
            if not isinstance(error, ModuleNotFoundError):
                raise AccessError(f"{subject} cannot be used: {describe(error)}") from error
            if origin.is_default:
                return None
            raise UnsupportedError(
                f"{subject} needs {error.name}: pip install 'tensorduct[{origin.extra}]'"
            ) from error

    def resolve(self, given: Mapping[str, Any] | None) -> Options:
        options = with_environment(given)
        options["_searched"] = True
        for service, urls in self._urls.items():
            origin = service.prepare(options, urls)
            found = origin and self._get(origin, urls[0])
            if origin and not found:
                options["_searched"] = False
            if origin and found:
                self._last[origin.name] = found
                options = {**found.options, **options}
                if found.expires:
                    other = options.get("expires")
                    is_earlier = isinstance(other, int | float) and other < found.expires
                    options["expires"] = other if is_earlier else found.expires
        return options
