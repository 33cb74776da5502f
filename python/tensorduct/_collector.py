"""Keeping Python's cycle collector out of a burst of allocations."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new objects set off a full collection, which with torch imported takes as long
    as loading 6 GB, and finds nothing: none of them is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
