"""What a service's module says of where credentials come from, and the cache of what it gave."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Options = dict[str, Any]

# Twice the margin at which C renews, so that an open never starts with credentials that are due.
_MARGIN_SECONDS = 600
# A refusal may be for want of a permission, which no new credentials will mend.
_SECONDS_BETWEEN_RENEWALS = 30
_MOST_CACHED = 64


@dataclass
class Found:
    options: Options = field(default_factory=dict, repr=False)
    """To add to the storage options. Empty if there is no identity."""
    expires: float | None = None
    kind: str = ""
    """Such as an instance role. A renewal must give the same."""
    time: float = field(default_factory=time.time)
    is_renewal: bool = False

    def is_fresh(self) -> bool:
        if self.expires is None:
            return True
        return time.time() < self.expires - min(_MARGIN_SECONDS, (self.expires - self.time) / 2)


@dataclass
class Source:
    name: str
    extra: str
    """The package's extra that installs its library."""
    fetch: Callable[[bool], Found] = field(repr=False)
    """The argument says that the last credentials will not do."""
    key: tuple[object, ...] | None = field(default=None, repr=False)
    """All that the result depends on. None for the user's own objects, which have their caches."""
    is_default: bool = False
    """Nobody asked for it, so C decides if its library is missing."""


def settings(prefixes: tuple[str, ...], files: Iterable[str]) -> tuple[object, ...]:
    """For a key: the variables with these prefixes, and the versions of these files."""
    found: list[object] = []
    found += sorted(each for each in os.environ.items() if each[0].startswith(prefixes))
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(file))
            found.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(found)


def has_authorization(options: Options) -> bool:
    headers = options.get("headers")
    return isinstance(headers, dict) and "authorization" in (str(name).lower() for name in headers)


# Only plain data is kept. A fork would share the connections and locks of a library's session.
_cache: dict[object, Found] = {}
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def _will_do(cached: Found, last: Found | None) -> bool:
    age = time.time() - cached.time if cached.is_renewal else math.inf
    return cached.is_fresh() and (cached is not last or age < _SECONDS_BETWEEN_RENEWALS)


def _fetch(source: Source, last: Found | None) -> Found:
    found = source.fetch(last is not None)
    found.is_renewal = last is not None
    return found


def _check_kind(found: Found, last: Found | None) -> Found:
    if last and last.kind and found.kind != last.kind:
        raise LookupError(f"the identity that was found before ({last.kind}) is gone")
    return found


def get(source: Source, last: Found | None) -> Found:
    """`last` is what the caller had, if that was refused or is about to expire. That there is no
    identity is cached too, since the metadata addresses take seconds to time out."""
    if source.key is None:
        return _fetch(source, last)
    key = source.name, source.key
    with _lock:
        cached = _cache.get(key)
        if cached and _will_do(cached, last):
            return _check_kind(cached, last)
        found = _check_kind(_fetch(source, last), last or cached)
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        _cache[key] = found
        return found
