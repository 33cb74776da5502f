"""One load, save, read or write on the engine. A load is fed in batches."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from .. import _native
from .report import Report, latest, report_of, summed

Result = TypeVar("Result")

Progress = Callable[[int, int], object] | bool | None
"""Called with the bytes done and the bytes in all. True draws a bar, on a terminal."""

Request = (
    tuple[str, int, int, bool, int, bytes, str, bytes | None, object]
    | tuple[str, int, int, bool, int, bytes, str, bytes | None, object, object, bool]
)
"""Name, address, bytes, whether on a GPU, stream, packed slices, dtype, packed strides, and the
memory's owner; and perhaps the lists of an index, and whether to decode. Host memory with a stream
other than 0 waits for it if it is pinned."""

# The longest delay before Ctrl-C is handled or progress is reported.
POLL_SECONDS = 0.05


def _draw_bar(done: int, total: int) -> None:
    filled = "#" * (24 * done // max(total, 1))
    bar = f"[{filled:<24}] {done / 1e9:.2f} of {total / 1e9:.2f} GB" if done < total else ""
    print(f"\r{bar}\033[K", end="", file=sys.stderr, flush=True)


def reporter(progress: Progress) -> Callable[[int, int], object] | None:
    if isinstance(progress, bool):
        return _draw_bar if progress and sys.stderr and sys.stderr.isatty() else None
    return progress


class Job(Generic[Result]):
    """Leaving its `with` block by an exception cancels it and waits until its memory is safe."""

    def __init__(
        self, handle: _native.JobHandle, conclude: Callable[[], Result], progress: Progress
    ) -> None:
        self.progress = None if progress is None else reporter(progress)
        self._conclude: Callable[[], Result] | None = conclude
        self.handle = handle

    def __enter__(self) -> Job[Result]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.poll(0)
        else:
            self.abandon()

    def abandon(self) -> None:
        """Stop it, and let go of its memory, which a traceback would otherwise keep alive."""
        self.stop()
        self._conclude = None

    def add(self, requests: list[Request]) -> None:
        _native.job_add(self.handle, tuple(requests))

    def poll(self, seconds: float) -> tuple[bool, int, int]:
        """Whether it has resolved, the bytes done, and the bytes in all."""
        return _native.job_poll(self.handle, seconds)

    def stop(self) -> None:
        """Cancel, and wait until the caller's memory will not be touched again."""
        _native.job_stop(self.handle)

    def report(self) -> Report | None:
        return report_of(_native.job_report(self.handle))

    def wait(self) -> Result:
        """`outcome`, for a blocking call."""
        try:
            return self.outcome()
        finally:
            latest.job = self.handle

    def outcome(self) -> Result:
        """Wait, once, for the result."""
        try:
            resolved = False
            while not resolved:
                resolved, done, total = self.poll(POLL_SECONDS)
                if self.progress is not None:
                    self.progress(done, total)
            _native.job_check(self.handle)
            assert self._conclude is not None
            return self._conclude()
        finally:
            self.abandon()


class Tally:
    """The progress and the report of a call that takes several jobs."""

    def __init__(self, progress: Progress = None, total: int = 0) -> None:
        self._progress, self._done, self._total = reporter(progress), 0, total
        self._report = Report(0, 0.0, 0, ())
        self._start = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        self.show(0)

    def show(self, more: int, _: int = 0) -> None:
        """Serves as the progress callback of one of the jobs."""
        if self._progress is not None:
            self._progress(self._done + more, self._total)

    def count(self, report: Report | None) -> None:
        """The sum so far becomes this thread's last report."""
        if report is not None:
            self._report = summed(self._report, report, time.monotonic() - self._start)
        latest.job = self._report

    def wait(self, job: Job[Result]) -> Result:
        try:
            return job.outcome()
        finally:
            self.count(job.report())
