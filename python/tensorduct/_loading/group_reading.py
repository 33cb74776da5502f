"""Giving every rank of a group every tensor, while each byte is read by one of them.

The tensors are laid end to end, and that is cut into rounds. In each round every rank reads an
equal share, regardless of where tensors end, and one all-gather spreads them.
"""

import bisect
import collections
import hashlib
import itertools
from collections.abc import Callable, Iterator

import torch

from .. import _native
from .._engine.job import Job, Progress, Request, Tally
from .._engine.settings import settings
from .._errors import ArgumentError, UnsupportedError
from . import name_rules, new_tensors
from .indexing import select_flat
from .process_group import Ranks, as_bytes
from .stream_plan import StreamPlan
from .tensor_specs import Pairs, TensorSpec

# The widest element, so that no share cuts one.
_ALIGNMENT = 16
# A round costs two waits for the slowest rank, which a share of this size makes up for.
_MOST_SHARE_BYTES = 64 << 20
_LEAST_SHARE_BYTES = 64 << 10
_SHARES_AHEAD = 4
# Staging takes a quarter of the budget, and the tensors the rest.
_STAGING_PART_OF_BUDGET = 4


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class _Layout:
    """The tensors, end to end."""

    def __init__(self, specs: list[TensorSpec]) -> None:
        self._specs = specs
        self._starts = [0, *itertools.accumulate(_aligned(each.nbytes) for each in specs)]
        self.nbytes = self._starts[-1]

    def rounds(self, share_bytes: int, ranks: int) -> list[range]:
        """Where each rank's share starts. The step is a share's size."""
        starts = range(0, self.nbytes, share_bytes * ranks)
        shares = (min(share_bytes, _aligned(-((start - self.nbytes) // ranks))) for start in starts)
        return [
            range(start, start + share * ranks, share)
            for start, share in zip(starts, shares, strict=True)
        ]

    def count_within(self, end: int) -> int:
        """How many tensors lie wholly before `end`."""
        return bisect.bisect_right(self._starts, end) - 1

    def pieces(self, start: int, end: int) -> Iterator[tuple[TensorSpec, range, int]]:
        """Each tensor there, which of its bytes, and how far from `start` those lie."""
        for index in range(self.count_within(start), len(self._specs)):
            own, spec = self._starts[index], self._specs[index]
            if own >= end:
                return
            if part := range(max(start - own, 0), min(end - own, spec.nbytes)):
                yield spec, part, own + part.start - start


class _Rounds:
    def __init__(self, ranks: Ranks, plan: StreamPlan, budget: int, tally: Tally) -> None:
        self._ranks, self._plan, self._tally = ranks, plan, tally
        self.layout = _Layout(plan.specs)
        share = budget // _STAGING_PART_OF_BUDGET // (_SHARES_AHEAD + ranks.size)
        share = _aligned(min(max(share, _LEAST_SHARE_BYTES), _MOST_SHARE_BYTES))
        self.all = self.layout.rounds(share, ranks.size)
        self._unstarted = collections.deque(self.all)
        self._reading: collections.deque[tuple[Job[None], torch.Tensor]] = collections.deque()
        self._staging = plan.allocators.on(ranks.send_device)
        self._free_buffers: list[torch.Tensor] = []
        self.tensors: dict[str, torch.Tensor] = {}

    def _allocate(self, spec: TensorSpec) -> torch.Tensor:
        allocator = self._plan.allocators.on(spec.device)
        tensor: torch.Tensor = new_tensors.allocate(self._plan.catalog, allocator, spec)[0]
        return tensor

    def _buffer(self, nbytes: int) -> torch.Tensor:
        return self._allocate(
            TensorSpec("staging", "uint8", (nbytes,), nbytes, b"", self._ranks.send_device)
        )

    def _requests(self, start: int, share: torch.Tensor) -> Iterator[Request]:
        place = self._staging.on_gpu, self._staging.stream
        for spec, part, offset in self.layout.pieces(start, start + len(share)):
            size, address = name_rules.ITEM_BYTES[spec.dtype], share.data_ptr() + offset
            for slices, count in select_flat(spec.shape, part.start // size, part.stop // size):
                yield spec.name, address, count * size, *place, slices, spec.dtype, None, share
                address += count * size

    def _read_ahead(self) -> None:
        while self._unstarted and len(self._reading) < _SHARES_AHEAD:
            shares = self._unstarted.popleft()
            share = (
                self._free_buffers.pop()[: shares.step]
                if self._free_buffers
                else self._buffer(shares.step)
            )
            requests = list(self._requests(shares[self._ranks.rank], share))
            job = self._plan.catalog.start(requests, self._plan.options, None)
            self._reading.append((job, share))

    def run(self, shares: range, gathered: torch.Tensor | None) -> torch.Tensor:
        """Returns the buffer to gather the next round in."""
        self._read_ahead()
        nbytes = shares.stop - shares.start
        gathered = self._buffer(nbytes) if gathered is None else gathered[:nbytes]
        pieces = list(self.layout.pieces(shares.start, shares.stop))
        for spec, part, _ in pieces:
            if not part.start:
                self.tensors[spec.name] = self._allocate(spec)
        job, share = self._reading.popleft()
        self._tally.wait(job)
        self._ranks.confirm()
        with self._staging.active():
            self._ranks.gather(share, gathered)
        self._spread(pieces, gathered)
        self._free_buffers.append(share)
        return gathered

    def _spread(self, pieces: list[tuple[TensorSpec, range, int]], gathered: torch.Tensor) -> None:
        """Returns once they are ready on every stream."""
        on = self._plan.allocators.on
        for allocator, run in itertools.groupby(pieces, lambda piece: on(piece[0].device)):
            with self._staging.active(), allocator.active():
                for spec, part, offset in run:
                    target = as_bytes(self.tensors[spec.name])[part.start : part.stop]
                    target.copy_(gathered[offset : offset + len(part)])
                for device in {gathered.device, allocator.device}:
                    if device.type == "cuda":
                        torch.cuda.current_stream(device).synchronize()

    def take(self, spec: TensorSpec) -> tuple[str, torch.Tensor]:
        self._tally.advance(spec.nbytes)
        tensor = self.tensors.pop(spec.name) if spec.nbytes else self._allocate(spec)
        return spec.name, tensor

    def stop_reading(self) -> None:
        while self._reading:
            self._reading.pop()[0].abandon()
        self._free_buffers.clear()


def _agree(ranks: Ranks, plan: StreamPlan) -> int:
    """Returns the least of the ranks' budgets."""
    path = plan.catalog.path
    if (plan.options.framework or plan.catalog.framework) != "torch":
        raise UnsupportedError(f"{path}: a group shares torch tensors only")
    if any(spec.slices for spec in plan.specs):
        raise ArgumentError(f"{path}: a group shares whole tensors; read slices without one")
    digest = hashlib.sha256(repr([spec[:3] for spec in plan.specs]).encode()).hexdigest()
    digests, budgets = zip(*ranks.confirm([digest, plan.budget]), strict=True)
    if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise ArgumentError(
            f"{path}: rank {odd[0]} of the group asks for other names, shapes or dtypes than rank 0"
        )
    if ranks.size > 1:
        # All have opened it by now. A save may have come between the first and the last.
        _native.check_in_place(plan.catalog.handle())
    return int(min(budgets))


def _check_crcs(ranks: Ranks, plan: StreamPlan) -> None:
    """The shares cut the tensors, so no rank reads all that a CRC covers. Each checks some."""
    if ranks.size > 1 and plan.catalog.format in ("torch", "npz", "dcp") and settings().checksums:
        names = tuple(spec.name for spec in plan.specs)
        share = names, ranks.rank, ranks.size, plan.options.route, plan.options.cache
        handle = _native.verify_share(plan.catalog.handle(), *share)
        Job(handle, lambda: None, None).outcome()


def _share(ranks: Ranks, prepare: Callable[[], StreamPlan], progress: Progress) -> Pairs:
    rounds = gathered = None
    try:
        with ranks.together():
            plan = prepare()
            tally = Tally(progress, sum(spec.nbytes for spec in plan.specs))
            rounds = _Rounds(ranks, plan, _agree(ranks, plan), tally)
            _check_crcs(ranks, plan)
            yield "", None
            taken = 0
            for shares in rounds.all:
                arrived = rounds.layout.count_within(shares.start)
                yield from map(rounds.take, plan.specs[taken:arrived])
                taken = arrived
                gathered = rounds.run(shares, gathered)
        # No collective is left, so a rank may now stop where it likes.
        gathered = None
        rounds.stop_reading()
        yield from map(rounds.take, plan.specs[taken:])
    finally:
        gathered = None
        if rounds is not None:
            rounds.stop_reading()
            rounds.tensors.clear()


def share(ranks: Ranks, prepare: Callable[[], StreamPlan], progress: Progress) -> Pairs:
    """If `prepare` fails on one rank, this call does on all."""
    pairs = _share(ranks, prepare, progress)
    # Only a generator that has started can tell the others when it is dropped.
    next(pairs)
    return pairs
