"""Reading a distributed checkpoint. Each of its tensors is a torch.save archive inside a file."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from . import _frameworks, _native
from ._checkpoint import Checkpoint, Parts
from ._errors import FormatError, UnsupportedError
from ._job import Job, Request
from ._selection import select

# The most that lies in our own tensors, on its way to destinations that need a cast or a scatter.
_STAND_IN_BYTES = 256 << 20


def _resolves_in_place(planner: LoadPlanner) -> bool:
    """Another planner may hand out a temporary tensor for each item, or the same one for all."""
    steps = "resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"
    default = DefaultLoadPlanner
    return all(getattr(type(planner), step, None) is getattr(default, step) for step in steps)


@dataclasses.dataclass
class _Read:
    item: ReadItem
    target: torch.Tensor
    landing: torch.Tensor
    """The target, or a dense tensor of the stored dtype."""
    request: Request


def _is_fillable(target: torch.Tensor, dtype: str) -> bool:
    try:
        destination = _frameworks.describe(target, None)
    except UnsupportedError:
        return False
    return destination.is_dense and destination.dtype == dtype


def _plan_read(parts: Checkpoint, name: str, item: ReadItem, planner: LoadPlanner) -> _Read:
    stored = parts[name]
    # A scalar has the offsets and lengths of one element.
    spans = list(zip(item.storage_offsets, item.lengths, strict=True))[: len(stored.shape)]
    slices, shape = select(
        stored.shape, tuple(slice(start, start + length) for start, length in spans)
    )
    target = planner.resolve_tensor(item).detach()
    if shape != target.shape:
        raise FormatError(
            f"{stored.file}: tensor {item.storage_index.fqn!r}: the stored part is {list(shape)}, "
            f"but the destination is {list(target.shape)}"
        )
    landing = target
    if not _is_fillable(target, stored.dtype):
        device = target.device if target.is_cuda else "cpu"
        landing = torch.empty(shape, dtype=getattr(torch, stored.dtype), device=device)
    destination = _frameworks.describe(landing, None)
    if destination.note_write:
        destination.note_write()
    return _Read(item, target, landing, destination.request(name, slices))


def _waves(reads: Iterator[_Read], is_one_by_one: bool) -> Iterator[list[_Read]]:
    wave: list[_Read] = []
    stand_in_bytes = 0
    for read in reads:
        wave.append(read)
        stand_in_bytes += 0 if read.landing is read.target else read.landing.nbytes
        if is_one_by_one or stand_in_bytes >= _STAND_IN_BYTES:
            yield wave
            wave, stand_in_bytes = [], 0
    if wave:
        yield wave


def _run(parts: Checkpoint, wave: list[_Read], planner: LoadPlanner) -> None:
    # Of tied destinations the last counts, as when they are copied in turn.
    requests = {read.request[1:3]: read.request for read in wave}
    with Job(_native.job_begin(parts._open_handle(), None, None), lambda: None, None) as job:
        job.add(list(requests.values()))
    job.wait()
    for read in wave:
        if read.landing is not read.target:
            read.target.copy_(read.landing)
        planner.commit_tensor(read.item, read.target)


class FileSystemReader(filesystem.FileSystemReader):
    """Reads only each destination's own part of a stored tensor, straight into it."""

    def _place(self, item: ReadItem) -> tuple[str, int, int] | None:
        """None for what is no plain archive."""
        info = self.storage_data[item.storage_index]
        if (
            item.type != LoadItemType.TENSOR
            or getattr(info, "transform_descriptors", None)
            or not info.length
        ):
            return None
        return os.path.join(self.path, info.relative_path), info.offset, info.length

    def _read_plain(self, items: list[ReadItem], planner: LoadPlanner) -> list[ReadItem]:
        """Returns the items that are left for the stock reader."""
        places = [self._place(item) for item in items]
        names = {
            place: str(number) for number, place in enumerate(sorted(set(filter(None, places))))
        }
        if not names:
            return items
        with Parts([(*place, name) for place, name in names.items()]) as parts:
            ours, left = [], []
            for item, place in zip(items, places, strict=True):
                name = names.get(place) if place else None
                if (
                    name is not None
                    and name in parts
                    and parts[name].stored_dtype == parts[name].dtype
                ):
                    ours.append((name, item))
                else:
                    left.append(item)
            reads = (_plan_read(parts, name, item, planner) for name, item in ours)
            for wave in _waves(reads, not _resolves_in_place(planner)):
                _run(parts, wave, planner)
        return left

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[Any]:
        left = self._read_plain(plan.items, planner)
        return super().read_data(dataclasses.replace(plan, items=left), planner)
