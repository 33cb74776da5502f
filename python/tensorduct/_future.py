"""The result of a transfer that goes on in the background."""

import atexit
import concurrent.futures
import math
import os
import threading
import time
import warnings
from typing import Any

from . import _watcher
from ._errors import CancelledError
from ._job import POLL_SECONDS, Job, Result
from ._report import Report

# Dictionaries for their order.
_running: "dict[Future[Any], None]" = {}
_unheard: "dict[Future[Any], None]" = {}
"""Failed writes whose error nobody has asked for."""


class Future(concurrent.futures.Future[Result]):
    """A concurrent.futures.Future that can also be cancelled while it runs.

    It resolves only when nothing is in flight. Dropping it neither cancels the transfer nor frees
    its memory. Done callbacks run on a background thread, or on one that waits for the future, and
    should be brief.
    """

    def __init__(self, job: Job[Result], origin: object = None, is_write: bool = False) -> None:
        super().__init__()
        self._job = job
        self._origin = origin
        self._is_write = is_write
        self._process = os.getpid()
        self._claim = threading.Lock()
        self._settler: int | None = None
        _running[self] = None
        try:
            if job.progress is None:
                _watcher.when_resolved(job.handle, self._settle)
            else:
                threading.Thread(target=self._settle, name="tensorduct", daemon=True).start()
        except BaseException:
            _running.pop(self, None)
            job.stop()
            raise

    def _settle(self) -> None:
        """Pass the job's outcome on. The first thread to come does it."""
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._settler = threading.get_ident()
            result = self._job.outcome()
        except CancelledError:
            super().cancel()
            self.set_running_or_notify_cancel()
        except BaseException as error:
            if self._is_write:
                _unheard[self] = None
            self.set_exception(error)
        else:
            self.set_result(result)
        finally:
            _running.pop(self, None)

    def _await(self, timeout: float | None) -> float | None:
        """Settle it here if it resolves in time, since the watcher may be running our caller.

        Returns the time left.
        """
        if self._process != os.getpid() and not self.done():
            raise CancelledError("the transfer belongs to the parent process")
        if self._job.progress is not None or self.done():
            return timeout
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._job.poll(min(POLL_SECONDS, deadline - time.monotonic()))[0]:
            if time.monotonic() >= deadline:
                return 0
        self._settle()
        return None

    def _join(self) -> None:
        if self._settler != threading.get_ident():  # as in its own progress callback
            self._await(None)
            concurrent.futures.wait([self])

    def cancel(self) -> bool:
        """Stop the transfer, wait until nothing is in flight, and say whether it was cut short."""
        self._job.stop()
        if self._process == os.getpid():
            self._join()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        left = self._await(timeout)
        try:
            error = super().exception(left)
        except concurrent.futures.CancelledError:
            raise CancelledError("the transfer was cancelled") from None
        _unheard.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes moved so far, and the bytes in all."""
        return self._job.poll(0)[1:]

    @property
    def report(self) -> Report | None:
        """None until the transfer has ended."""
        return self._job.report()


def _warn_of(future: Future[Any]) -> None:
    warnings.warn(f"a write failed unnoticed: {future.exception()}", RuntimeWarning, 1)


def in_background(save: Job[None]) -> Future[None]:
    """The future of a save. A training run may never ask, so it hears of earlier failures now."""
    future = Future(save, in_background, is_write=True)
    try:
        # A process waits for this thread, also one of multiprocessing's, which skips atexit.
        threading.Thread(target=future._join, name="tensorduct-save", daemon=False).start()
    except RuntimeError:  # the interpreter is exiting already
        future._join()
    for earlier in list(_unheard):
        if earlier._origin is in_background and earlier is not future:
            _warn_of(earlier)
    return future


def drain(origin: object) -> None:
    """Wait for the futures of one origin. Raise the first error of a write that nobody has seen."""
    for future in list(_running):
        if future._origin is origin:
            future._join()
    errors = [future.exception() for future in list(_unheard) if future._origin is origin]
    if errors and errors[0]:
        raise errors[0]


@atexit.register
def _end_running() -> None:
    # The frameworks are about to free the memory. A write must not be lost, but a read may be.
    for future in list(_running):
        if future._is_write:
            future._join()
        else:
            future.cancel()
    for future in list(_unheard):
        _warn_of(future)


os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_unheard.clear)
