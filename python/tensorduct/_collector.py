"""Keeping Python's cycle collector out of a burst of allocations."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new objects set off a full collection, which with torch imported takes as long
    as loading 6 GB, and finds nothing: none of them is garbage."""
    # Also if another thread has paused it: that one may resume it at any moment.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
