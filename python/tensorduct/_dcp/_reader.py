"""Reading a distributed checkpoint. Each of its tensors is a torch.save archive inside a file."""

import dataclasses
import itertools
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from .. import _frameworks
from .._engine.job import Tally
from .._errors import FormatError, UnsupportedError
from .._in_place import destinations
from .._in_place.destinations import Fill
from .._integration.torch_crcs import check_archive
from .._loading import name_rules
from .._loading.catalog import Catalog, EmbeddedArchives
from .._loading.indexing import select
from .._loading.options import LoadOptions
from .._loading.stored_tensor import StoredTensor
from ._place import Placed, with_keywords


def _resolves_in_place(planner: LoadPlanner) -> bool:
    """Another planner may hand out a temporary tensor for each item, or the same one for all."""
    steps = "resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor"
    default = DefaultLoadPlanner
    return all(getattr(type(planner), step, None) is getattr(default, step) for step in steps)


def _is_fillable(target: torch.Tensor, dtype: str) -> bool:
    try:
        destination = _frameworks.describe(target, None)
    except UnsupportedError:
        return False
    return name_rules.can_deliver(dtype, destination.dtype)


def _index_of(stored: StoredTensor, item: ReadItem, target: torch.Tensor) -> tuple[slice, ...]:
    # A scalar has the offsets and lengths of one element.
    spans = list(zip(item.storage_offsets, item.lengths, strict=True))[: len(stored.shape)]
    index = tuple(slice(start, start + length) for start, length in spans)
    if (shape := select(stored.shape, index).shape) != target.shape:
        raise FormatError(
            f"{stored.file}: tensor {item.storage_index.fqn!r}: the stored part is {list(shape)}, "
            f"but the destination is {list(target.shape)}"
        )
    return index


def _read(parts: Catalog, items: list[tuple[str, ReadItem]], planner: LoadPlanner) -> None:
    targets = [planner.resolve_tensor(item).detach() for _, item in items]
    fills: list[Fill] = []
    for (name, item), target in zip(items, targets, strict=True):
        stored = StoredTensor(parts, name)
        index = _index_of(stored, item, target)
        if _is_fillable(target, stored.dtype):
            fills += destinations.describe(parts, name, index, target, None, True)
        else:  # a cast of integers, say, or a wrapper
            target.copy_(stored.read(index, target.device if target.is_cuda else "cpu"))
    destinations.run(parts, destinations.resolve_overlaps(parts, fills), LoadOptions(), Tally())
    for (_, item), target in zip(items, targets, strict=True):
        planner.commit_tensor(item, target)


class FileSystemReader(Placed, filesystem.FileSystemReader):
    """Reads only each destination's own part of a stored tensor, straight into it.

    The path may be a URL, with `storage_options` as for `tensorduct.load`.
    """

    __signature__ = with_keywords(filesystem.FileSystemReader, "storage_options")

    def _place(self, item: ReadItem) -> tuple[str, int, int] | None:
        """None for what is no plain archive."""
        info = self.storage_data[item.storage_index]
        if (
            item.type != LoadItemType.TENSOR
            or getattr(info, "transform_descriptors", None)
            or not info.length
        ):
            return None
        return self._folder.path_of(info.relative_path), info.offset, info.length

    def _read_plain(self, items: list[ReadItem], planner: LoadPlanner) -> list[ReadItem]:
        """Returns the items that are left for the stock reader."""
        places = [self._place(item) for item in items]
        names = {
            place: str(number) for number, place in enumerate(sorted(set(filter(None, places))))
        }
        if not names:
            return items
        archives = [(*place, name) for place, name in names.items()]
        with EmbeddedArchives(archives, self._folder.storage_options) as parts:
            ours, left = [], []
            for item, place in zip(items, places, strict=True):
                name = names.get(place) if place else None
                stored = StoredTensor(parts, name) if name and name in parts.entries else None
                if stored and stored.stored_dtype == stored.dtype:
                    ours.append((stored.name, item))
                else:
                    left.append(item)
            for wave in [ours] if _resolves_in_place(planner) else ([each] for each in ours):
                _read(parts, wave, planner)
        return left

    def _check(self, items: list[ReadItem]) -> None:
        """The stock reader compares no CRCs. What is left to it is mostly small."""
        places = sorted(
            (info.relative_path, info.offset, info.length)
            for info in (self.storage_data[item.storage_index] for item in items)
            if not getattr(info, "transform_descriptors", None)
        )
        for name, in_file in itertools.groupby(places, lambda place: place[0]):
            path = self.fs.concat_path(self.path, name)
            with self.fs.create_stream(path, "rb") as stream:
                for _, offset, length in in_file:
                    stream.seek(offset)
                    check_archive(str(path), stream.read(length))

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[Any]:
        left = self._read_plain(plan.items, planner)
        self._check(left)
        return super().read_data(dataclasses.replace(plan, items=left), planner)
