"""What must follow a save, such as removing older checkpoints, on a thread of its own."""

import atexit
import concurrent.futures
import errno
import os
import threading
import warnings
from collections.abc import Callable

_unreported: "dict[PendingSave, None]" = {}


class PendingSave(concurrent.futures.Future[None]):
    """Runs `finish`, and cannot be cancelled. The process does not exit before it has ended."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        try:
            threading.Thread(
                target=self._run, args=[finish], name="tensorduct", daemon=False
            ).start()
        except RuntimeError:  # at exit, Python may start no more threads
            self._run(finish)
        if not threading.main_thread().is_alive():  # nor would it wait for one then
            self.exception()

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except BaseException as error:
            _unreported[self] = None
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        _unreported.pop(self, None)
        super().result()

    def take_error(self) -> BaseException | None:
        """Waits, and returns an error that has been neither raised nor taken before."""
        error = self.exception()
        is_new = self in _unreported
        _unreported.pop(self, None)
        return error if is_new else None


def sync(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # from a file system that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@atexit.register
def _warn_of_unreported() -> None:
    for pending in list(_unreported):
        warnings.warn(f"a save failed unnoticed: {pending.take_error()}", RuntimeWarning, 1)


os.register_at_fork(after_in_child=_unreported.clear)
