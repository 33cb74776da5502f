"""One thread that hears of every resolved job: a thread for each costs more than a small read."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable

from . import _native

_tokens = itertools.count()
_calls: dict[int, Callable[[], None]] = {}
_doorbell: int | None = None
_starting = threading.Lock()


def _serve(doorbell: int) -> None:
    while os.eventfd_read(doorbell):
        for token in reversed(_native.take_notices()):
            # A token may be the parent process's. An exit in a callback would end only this thread.
            if token in _calls:
                with contextlib.suppress(SystemExit):
                    _calls.pop(token)()


def _start() -> int:
    global _doorbell
    with _starting:
        if _doorbell is None:
            doorbell = os.eventfd(0)
            try:
                threading.Thread(
                    target=_serve, args=[doorbell], name="tensorduct", daemon=True
                ).start()
            except RuntimeError:  # no thread to be had
                os.close(doorbell)
                raise
            _doorbell = doorbell
        return _doorbell


def when_resolved(job: "_native.JobHandle", call: Callable[[], None]) -> None:
    doorbell = _start() if _doorbell is None else _doorbell
    token = next(_tokens)
    _calls[token] = call
    _native.job_notify(job, token, doorbell)


def _forget_parent() -> None:
    global _doorbell, _starting
    if _doorbell is not None:
        os.close(_doorbell)
    _doorbell, _starting = None, threading.Lock()
    _calls.clear()


os.register_at_fork(after_in_child=_forget_parent)
