"""Weights that are kept in pinned host memory, from where the GPU copies them with no CPU work."""

import functools
import os
from collections.abc import Sequence

import torch

from .._frameworks.pinned import pinned_buffer

_ALIGNMENT = 256


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def buffers(sizes: Sequence[int], device: torch.device) -> list[torch.Tensor]:
    """Parts of one allocation, since the driver rounds each allocation up."""
    with torch.cuda.device(-1 if device.index is None else device.index):
        whole = torch.from_numpy(pinned_buffer(sum(map(padded, sizes))))
    parts = whole.split_with_sizes([padded(each) for each in sizes])
    return [part[:nbytes] for part, nbytes in zip(parts, sizes, strict=True)]


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Copies:
    """Fills each tensor with its pinned bytes, after the work queued on the current stream.

    It holds both until the copies have ended. With `record_stream` instead, a freed tensor's memory
    would stay unusable until all later copies had ended too, and so would exceed the budget.
    """

    def __init__(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._pairs, self._process = pairs, os.getpid()
        self._end = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        stream = _copy_stream(pairs[0][0].device)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        try:
            with torch.cuda.stream(stream):
                for tensor, source in pairs:
                    tensor.view(-1).view(torch.uint8).copy_(source, non_blocking=True)
        finally:
            self._end.record(stream)

    def wait(self) -> None:
        if self._pairs and self._process == os.getpid():  # a forked child cannot use CUDA
            self._end.synchronize()
            self._pairs = ()

    def __del__(self) -> None:
        self.wait()
