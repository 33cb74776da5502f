"""Which way the bytes of a load went, and why."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """The bytes that took one route for one reason."""

    route: str
    bytes: int
    dma: str
    """Whether storage wrote GPU memory directly: "yes", "no" or "unknown"."""
    reader: str
    """Who read the bytes: "worker", "io_uring" or "threads"."""
    code: str
    """Stable, for scripts."""
    text: str


@dataclass(frozen=True)
class Report:
    """What a load delivered. The time includes allocation, but not opening the checkpoint."""

    bytes: int
    seconds: float
    pinned_bytes: int
    reasons: tuple[Reason, ...]

    @property
    def routes(self) -> dict[str, int]:
        """Bytes by route."""
        totals: dict[str, int] = {}
        for reason in self.reasons:
            totals[reason.route] = totals.get(reason.route, 0) + reason.bytes
        return totals

    def __str__(self) -> str:
        rate = self.bytes / self.seconds / 1e9 if self.seconds else 0.0
        parts = [f"{self.bytes / 1e9:.3f} GB in {self.seconds:.3f} s ({rate:.2f} GB/s)"]
        parts += [f"{each.bytes / 1e9:.3f} GB {each.route}: {each.text}" for each in self.reasons]
        return "; ".join(parts)


class _Latest(threading.local):
    report: Report | None = None


latest = _Latest()


def last_report() -> Report | None:
    """The report of this thread's latest blocking load. A future has its own."""
    return latest.report
