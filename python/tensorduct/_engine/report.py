"""Which way the bytes of a transfer went, and why."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from .. import _native

_Key = TypeVar("_Key")


def _amount(nbytes: int) -> str:
    return f"{nbytes / 1e9:.3f} GB" if nbytes >= 1e8 else f"{nbytes / 1e6:.3f} MB"


def _totals(amounts: Iterable[tuple[_Key, int]]) -> dict[_Key, int]:
    totals: dict[_Key, int] = {}
    for key, nbytes in amounts:
        totals[key] = totals.get(key, 0) + nbytes
    return totals


@dataclass(frozen=True)
class Reason:
    """The bytes that took one route for one reason."""

    route: str
    bytes: int
    dma: str
    """Whether storage reached GPU memory directly: "yes", "no" or "unknown"."""
    via: str
    """Who asked the storage: "worker", "io_uring", "threads" or "gpu_ring"."""
    code: str
    """Stable, for scripts."""
    text: str


@dataclass(frozen=True)
class Decoding:
    """The bytes that were decoded on one side for one reason."""

    side: str
    """Either "host" or "gpu"."""
    bytes: int
    code: str
    """Stable, for scripts."""
    text: str


@dataclass(frozen=True)
class Report:
    """What a transfer moved. A load's time includes allocation, but not opening."""

    bytes: int
    seconds: float
    pinned_bytes: int
    reasons: tuple[Reason, ...]
    snapshot_bytes: int = 0
    """Of `save_async`. The rest was written while the caller waited."""
    unchecked_bytes: int = 0
    """Of whole tensors that are too small a part of what a stored checksum covers to compare it."""
    decodings: tuple[Decoding, ...] = ()
    """The bytes of `reasons` again, by where they were decoded. Plain copies are left out."""
    deferred_bytes: int = 0
    """Of `save_async` with `optimizer`: what was read after the call had returned."""
    deferred_direct_bytes: int = 0
    """Of those, what the snapshot had no room for, so that the next step waited for the disk."""

    @property
    def routes(self) -> dict[str, int]:
        """Bytes by route."""
        return _totals((each.route, each.bytes) for each in self.reasons)

    @property
    def decoded_on(self) -> dict[str, int]:
        """Bytes by the side that decoded them: "host" or "gpu"."""
        return _totals((each.side, each.bytes) for each in self.decodings)

    def __str__(self) -> str:
        rate = self.bytes / self.seconds / 1e9 if self.seconds else 0.0
        parts = [f"{_amount(self.bytes)} in {self.seconds:.3f} s ({rate:.2f} GB/s)"]
        parts += [f"{_amount(each.bytes)} {each.route}: {each.text}" for each in self.reasons]
        for each in self.decodings:
            parts.append(f"{_amount(each.bytes)} decoded on {each.side}: {each.text}")
        if self.unchecked_bytes:
            parts.append(f"{_amount(self.unchecked_bytes)} unchecked: no CRC was compared")
        if self.deferred_bytes:
            parts.append(f"{_amount(self.deferred_bytes)} read while training went on")
        if direct := self.deferred_direct_bytes:
            parts.append(
                f"{_amount(direct)} did not fit the snapshot: the step waited for the disk"
            )
        return "; ".join(parts)


def report_of(fields: "_native.ReportFields | None") -> Report | None:
    if fields is None:
        return None
    reasons = tuple(Reason(*each) for each in fields[3])
    decodings = tuple(Decoding(*each) for each in fields[6])
    return Report(*fields[:3], reasons, *fields[4:6], decodings, *fields[7:9])


_Share = TypeVar("_Share", Reason, Decoding)


def _merged(shares: tuple[_Share, ...]) -> tuple[_Share, ...]:
    totals = _totals((replace(each, bytes=0), each.bytes) for each in shares)
    return tuple(replace(kind, bytes=nbytes) for kind, nbytes in totals.items())


def summed(first: Report, second: Report, seconds: float) -> Report:
    return Report(
        first.bytes + second.bytes,
        seconds,
        second.pinned_bytes,
        _merged(first.reasons + second.reasons),
        unchecked_bytes=first.unchecked_bytes + second.unchecked_bytes,
        decodings=_merged(first.decodings + second.decodings),
    )


class _Latest(threading.local):
    job: "_native.JobHandle | Report | None" = None
    """Or the sum of several."""


latest = _Latest()


def last_report() -> Report | None:
    """The report of this thread's latest blocking transfer. A future has its own."""
    job = latest.job
    return job if job is None or isinstance(job, Report) else report_of(_native.job_report(job))
