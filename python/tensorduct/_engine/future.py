"""The result of a transfer that goes on in the background."""

import atexit
import concurrent.futures
import math
import operator
import os
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

from .._errors import CancelledError
from . import watcher
from .job import POLL_SECONDS, Job, Result
from .report import Report

# Dictionaries serve as ordered sets.
_running: "dict[Future[Any], None]" = {}
_unreported: "dict[Future[Any], None]" = {}
"""Failed writes whose error nobody has asked for."""
_is_exiting = False

# How long the main thread leaves a resolved job to the watcher, which may be in a slow callback.
_WATCHER_SECONDS = 0.005


class _Condition(threading.Condition):
    """Enters and exits in C. Ctrl-C within Condition's own methods would leave the lock held."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


def _is_on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Future(concurrent.futures.Future[Result]):
    """A concurrent.futures.Future that can also be cancelled while it runs.

    It resolves only when nothing is in flight. Dropping it neither cancels the transfer nor frees
    its memory. Done callbacks run on a background thread, or on one that waits for the future
    but never the main one, and should be brief.
    """

    def __init__(self, job: Job[Result], origin: object = None, is_write: bool = False) -> None:
        super().__init__()
        self._condition = _Condition()
        self._job = job
        self._origin = origin
        self._is_write = is_write
        self._process = os.getpid()
        self._claim = threading.Lock()
        self._unsettled = threading.Lock()
        self._unsettled.acquire()
        self._settler: int | None = None
        try:
            _running[self] = None
            if job.progress is None:
                watcher.when_resolved(job.handle, self._settle)
            else:
                self._settle_on_a_new_thread()
        except BaseException:
            _running.pop(self, None)
            job.stop()
            raise
        if is_write and _is_exiting:
            self._hold_up_exit()

    def _hold_up_exit(self) -> None:
        """For a write from an exit handler, or from a thread that outlives the main one."""
        if not _is_on_main_thread():
            with suppress(RuntimeError):  # Python may start no more threads
                threading.Thread(target=self._join, name="tensorduct-write", daemon=False).start()
                return
        self._join()

    def _settle(self) -> None:
        """Pass the job's outcome on. Only the first caller does so.

        Never the main thread: a signal's handler may raise there between any two steps, and waiters
        would then never be woken.
        """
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
                _unreported[self] = None
            self.set_exception(error)
        else:
            self.set_result(result)
        finally:
            _running.pop(self, None)
            self._unsettled.release()

    def _settle_on_a_new_thread(self) -> None:
        try:
            threading.Thread(target=self._settle, name="tensorduct", daemon=True).start()
        except RuntimeError:
            if not _is_exiting:  # when Python may start no more threads
                raise
            self._settle()

    def _wait_until_done(self, seconds: float) -> bool:
        """Waits on a plain lock, since Condition.wait can turn Ctrl-C into a RuntimeError."""
        if self._unsettled.acquire(timeout=seconds):
            self._unsettled.release()
        return self.done()

    def _await(self, timeout: float | None) -> None:
        """Returns once it is done, or the time is up. The watcher may be running our caller, or a
        callback that waits for our caller, so this does not count on it."""
        if self.done():
            return
        if self._process != os.getpid():
            raise CancelledError("the transfer belongs to the parent process")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        may_settle = self._job.progress is None and not _is_on_main_thread()
        while True:
            left = max(deadline - time.monotonic(), 0)
            if may_settle and not self._claim.locked():
                if self._job.poll(min(left, POLL_SECONDS))[0]:
                    self._settle()
                    continue
            elif self._wait_until_done(min(left, _WATCHER_SECONDS)):
                return
            elif not self._claim.locked() and self._job.poll(0)[0]:
                self._settle_on_a_new_thread()
            if not left:
                return

    def _join(self) -> None:
        if self._settler != threading.get_ident():  # as in its own progress callback
            self._await(None)

    def cancel(self) -> bool:
        """Stop the transfer, wait until nothing is in flight, and say whether it was cut short."""
        self._job.stop()
        if self._process == os.getpid():
            self._join()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        try:
            error = super().exception(0)
        except concurrent.futures.CancelledError:
            raise CancelledError("the transfer was cancelled") from None
        _unreported.pop(self, None)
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
    """The future of a save. Warns of earlier failed saves, which a run may never check."""
    future = Future(save, in_background, is_write=True)
    for earlier in list(_unreported):
        if earlier._origin is in_background and earlier is not future:
            _warn_of(earlier)
    return future


def wait_for(future: Future[Any]) -> None:
    """Leaves its error unseen. A parent process's future is not waited for."""
    if future in _running:
        future._join()


def drain(origin: object) -> None:
    """Wait for the futures of one origin. Raise the first error of a write that nobody has seen."""
    for future in list(_running):
        if future._origin is origin:
            future._join()
    errors = [future.exception() for future in list(_unreported) if future._origin is origin]
    if errors and errors[0]:
        raise errors[0]


def _finish_writes() -> None:
    for future in list(_running):
        if future._is_write:
            future._join()


def _warn_of_unreported() -> None:
    for future in list(_unreported):
        _warn_of(future)


def _begin_exit() -> None:
    """Runs before Python joins the other threads, also in multiprocessing's children."""
    global _is_exiting
    _is_exiting = True
    _finish_writes()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # it may skip atexit
        _warn_of_unreported()


@atexit.register
def _end_running() -> None:
    """The frameworks are about to free the memory. A write must not be lost, but a read may be."""
    try:
        _finish_writes()
        for future in list(_running):
            future.cancel()
    finally:  # after Ctrl-C too
        for future in list(_running):
            future._job.stop()
    _warn_of_unreported()


def _forget_parent() -> None:
    for future in _running:
        future._condition = _Condition()  # a thread that the child lacks may hold the lock
    _running.clear()
    _unreported.clear()


os.register_at_fork(after_in_child=_forget_parent)
try:
    # As concurrent.futures does. A thread for Python to join would not do: Ctrl-C while it starts
    # can leave it stuck.
    threading._register_atexit(_begin_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True
