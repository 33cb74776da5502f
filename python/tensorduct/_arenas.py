"""Pinned memory for staged state dicts, kept from one save to the next: pinning is slow."""

import gc
import os
import weakref
from typing import Any

from ._buffers import pinned_buffer

# Only appended to and popped from, since a finaliser may run between any two lines.
_idle: list[Any] = []
_lent: "weakref.WeakSet[_Loan]" = weakref.WeakSet()


class _Loan:
    """Every view of the memory keeps this alive, and its end gives the memory back."""

    def __init__(self, arena: Any) -> None:
        self.__array_interface__ = arena.__array_interface__
        weakref.finalize(self, _idle.append, arena).atexit = False


def _reuse(nbytes: int) -> Any:
    """Drops those that are too small, so that no more is held than is needed at once."""
    try:
        while (arena := _idle.pop()).nbytes < nbytes:
            pass
    except IndexError:
        return None
    return arena


def borrow(nbytes: int) -> Any:
    """A NumPy array of at least so many bytes."""
    import numpy

    arena = _reuse(nbytes)
    if arena is None and _lent:  # a finished save's tensors may be garbage by now
        gc.collect()
        arena = _reuse(nbytes)
    loan = _Loan(pinned_buffer(nbytes) if arena is None else arena)
    _lent.add(loan)
    return numpy.asarray(loan)


def trim() -> None:
    _idle.clear()


# Pinned memory is of no use to a child, and must not be freed by it.
_inherited: list[Any] = []
os.register_at_fork(after_in_child=lambda: (_inherited.extend(_idle), _idle.clear()))
