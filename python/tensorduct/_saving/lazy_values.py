"""Gives lazy variables their values: in memory if they are small, or else in a scratch file.

They are computed before the save and not chunk by chunk during it, since dask would then repeat
whatever its chunks share, such as a mean over time.
"""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

MEMORY_BYTES = 1 << 30
_REGIONS_IN_MEMORY = 8


class _Filled:
    """A target for dask, whose blocks may be on a GPU."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __setitem__(self, region: Any, block: Any) -> None:
        self.values[region] = block.get() if hasattr(block, "__cuda_array_interface__") else block


class LazyValues:
    def __init__(self, path: str) -> None:
        beside = os.path.dirname(os.path.abspath(path))
        is_usable = "://" not in path and os.path.isdir(beside) and not os.environ.get("TMPDIR")
        self._folder = beside if is_usable else None
        self._room = MEMORY_BYTES
        self._queued: list[tuple[Any, _Filled]] = []

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= self._room:
            self._room -= nbytes
            return numpy.empty(shape, dtype.newbyteorder("="))
        with tempfile.TemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # so that a full disk is no SIGBUS
            return numpy.memmap(file, dtype.newbyteorder("="), "r+", shape=shape or (1,)).reshape(
                shape
            )

    @staticmethod
    def _regions(shape: Sequence[int], chunks: Sequence[int], item_bytes: int) -> Iterator[Any]:
        """Whole chunks, so that each is read once."""
        steps = [max(min(pair), 1) for pair in zip(chunks, shape, strict=True)]
        for axis in reversed(range(len(shape))):
            factor = MEMORY_BYTES // _REGIONS_IN_MEMORY // item_bytes // math.prod(steps)
            steps[axis] = min(steps[axis] * max(factor, 1), max(shape[axis], 1))
        cuts = zip(shape, steps, strict=True)
        return itertools.product(*([slice(i, i + n) for i in range(0, end, n)] for end, n in cuts))

    def read(
        self, shape: tuple[int, ...], dtype: Any, chunks: Sequence[int], read: Callable[[Any], Any]
    ) -> Any:
        target = _Filled(self._empty(shape, dtype))
        for region in self._regions(shape, chunks, dtype.itemsize):
            target[region] = read(region)
        return target.values

    def compute_later(self, array: Any) -> Any:
        """The result has the dask array's values after `finish`."""
        import dask.base
        import dask.local
        import dask.threaded

        scheduler = dask.base.get_scheduler(collections=[array])  # type: ignore[no-untyped-call]
        # Other processes would fill a copy of the target.
        if scheduler not in (
            dask.threaded.get,
            dask.local.get_sync,
        ):
            return self.read(
                array.shape, array.dtype, array.chunksize, lambda at: array[at].compute()
            )
        self._queued.append((array, _Filled(self._empty(array.shape, array.dtype))))
        return self._queued[-1][1].values

    def finish(self) -> None:
        if self._queued:
            import dask.array

            arrays, targets = zip(*self._queued, strict=True)
            dask.array.store(list(arrays), list(targets), lock=False)
