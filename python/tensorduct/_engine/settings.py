"""The engine's settings. docs/settings.md explains each."""

import enum
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._errors import ArgumentError
from . import queues
from .sizes import Size, size_in_bytes

# By duct_switch, duct_log_level and duct_decode_on.
_SWITCHES = (None, False, True)
_LEVELS = (None, "off", "warning", "info")
_SIDES = (None, "auto", "host", "gpu")


@dataclass(frozen=True)
class Settings:
    """The values in force."""

    staging_bytes: int
    block_bytes: int
    threads: int
    queue_depth: int
    route: str
    cache: str
    io_uring: bool
    log: str
    gds: str
    gds_threshold_bytes: int
    local_ranks: int
    chunk_cache_bytes: int
    checksums: bool = True
    decode_on: str = "auto"
    gpu_scratch_bytes: int = 512 << 20
    upload_bytes: int = 1 << 30


class _Keep(enum.Enum):
    KEEP = enum.auto()


_chosen: dict[str, Any] = {}
_lock = threading.Lock()


def _size(values: dict[str, Any], name: str) -> int:
    return 0 if values.get(name) is None else size_in_bytes(name, values[name], 1)


def _count(values: dict[str, Any], name: str) -> int:
    if values.get(name) is None:
        return 0
    amount = operator.index(values[name])
    if not 0 < amount < 1 << 32:
        raise ArgumentError(f"{name} is {amount}, which is out of range")
    return amount


def _choice(values: dict[str, Any], name: str, choices: tuple[object, ...]) -> int:
    if values.get(name) not in choices:
        known = ", ".join(map(str, choices[1:]))
        raise ArgumentError(f"{name} is {values[name]!r}, but must be one of {known}")
    return choices.index(values.get(name))


def engine_options(**changes: Any) -> "_native.EngineOptions":
    """What has been configured, with these changes."""
    values = _chosen | changes
    return (
        _size(values, "staging_bytes"),
        _size(values, "block_bytes"),
        _count(values, "threads"),
        _count(values, "queue_depth"),
        values.get("route"),
        values.get("cache"),
        _choice(values, "io_uring", _SWITCHES),
        _choice(values, "log", _LEVELS),
        values.get("gds"),
        _size(values, "gds_threshold_bytes"),
        _count(values, "local_ranks"),
        _size(values, "chunk_cache_bytes"),
        _choice(values, "checksums", _SWITCHES),
        _choice(values, "decode_on", _SIDES),
        _size(values, "gpu_scratch_bytes"),
        _size(values, "upload_bytes"),
    )


def configure(
    *,
    staging_bytes: Size | _Keep = _Keep.KEEP,
    block_bytes: Size | _Keep = _Keep.KEEP,
    threads: int | _Keep | None = _Keep.KEEP,
    queue_depth: int | _Keep | None = _Keep.KEEP,
    route: str | _Keep | None = _Keep.KEEP,
    cache: str | _Keep | None = _Keep.KEEP,
    io_uring: bool | _Keep | None = _Keep.KEEP,
    log: str | _Keep | None = _Keep.KEEP,
    gds: str | _Keep | None = _Keep.KEEP,
    gds_threshold_bytes: Size | _Keep = _Keep.KEEP,
    local_ranks: int | _Keep | None = _Keep.KEEP,
    chunk_cache_bytes: Size | _Keep = _Keep.KEEP,
    checksums: bool | _Keep | None = _Keep.KEEP,
    decode_on: str | _Keep | None = _Keep.KEEP,
    gpu_scratch_bytes: Size | _Keep = _Keep.KEEP,
    upload_bytes: Size | _Keep = _Keep.KEEP,
) -> None:
    """Change the named settings for later transfers, after waiting for those in progress.

    None returns a setting to its environment variable, or else to its default. Sizes may be text
    such as "512MB".
    """
    given = {name: value for name, value in locals().items() if value is not _Keep.KEEP}
    with _lock:
        _native.configure(engine_options(**given))
        _chosen.update(given)


@contextmanager
def temporarily(**changes: Any) -> Iterator[None]:
    """Like any change of the settings, the end of this gives the staging memory back."""
    before = {name: _chosen.get(name) for name in changes}
    configure(**changes)
    try:
        yield
    finally:
        configure(**before)


def settings() -> Settings:
    """The values in force."""
    values = _native.settings()
    io_uring, checksums = bool(_SWITCHES[values[6]]), bool(_SWITCHES[values[12]])
    log, decode_on = str(_LEVELS[values[7]]), str(_SIDES[values[13]])
    return Settings(*values[:6], io_uring, log, *values[8:12], checksums, decode_on, *values[14:])


def trim() -> None:
    """Wait for transfers in progress, then give back threads, pinned memory and cached chunks."""
    _native.trim()
    queues.trim()


def _renew_lock() -> None:
    """A thread that a forked child lacks may hold it."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
