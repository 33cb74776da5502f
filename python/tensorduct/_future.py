"""The result of a load that goes on in the background."""

import atexit
import concurrent.futures
import os
import threading
from typing import Any

from ._errors import CancelledError
from ._job import Job, Result
from ._report import Report

_running: "set[Future[Any]]" = set()


class Future(concurrent.futures.Future[Result]):
    """A concurrent.futures.Future that can also be cancelled while it runs.

    It resolves only when nothing is in flight. Dropping it neither cancels the load nor frees the
    memory being filled. Progress and done callbacks run on a thread of its own.
    """

    def __init__(self, job: Job[Result]) -> None:
        super().__init__()
        self._job = job
        self._process = os.getpid()
        self._watcher = threading.Thread(target=self._watch, name="tensorduct", daemon=True)
        _running.add(self)
        try:
            self._watcher.start()
        except RuntimeError:  # no thread to be had
            _running.discard(self)
            job.stop()
            raise

    def _watch(self) -> None:
        try:
            result = self._job.wait()
        except CancelledError:
            super().cancel()
            self.set_running_or_notify_cancel()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)
        finally:
            _running.discard(self)

    def cancel(self) -> bool:
        """Stop the load, wait until nothing is in flight, and say whether it was cut short."""
        self._job.stop()
        if threading.current_thread() is not self._watcher:
            self._watcher.join()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> Result:
        if self._process != os.getpid() and not self.done():
            raise CancelledError("the load belongs to the parent process")
        try:
            return super().result(timeout)
        except concurrent.futures.CancelledError:
            raise CancelledError("the load was cancelled") from None

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes delivered so far, and the bytes in all."""
        return self._job.poll(0)[1:]

    @property
    def report(self) -> Report | None:
        """None until the load has ended."""
        return self._job.report()


@atexit.register
def _cancel_running() -> None:
    # The frameworks are about to free the memory that these loads write to.
    for future in _running.copy():
        future.cancel()


os.register_at_fork(after_in_child=_running.clear)
