"""Fills a table from an HDF5 or NetCDF-4 file, by asking h5py."""

from __future__ import annotations

import functools
import json
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import h5py
from h5py import h5l

from .._errors import Error, FormatError
from . import hdf5_attributes
from .hdf5_dataset import Dataset, UnreadableError
from .hdf5_dimensions import NON_COORDINATE, Dimensions, Identity, identity_of, is_only_dimension
from .source_file import SourceFile
from .table import Chunks, Table

_GROUP = {"zarr_format": 3, "node_type": "group"}
# A few groups that each link twice to the next have more paths than could ever be listed.
_MOST_REPEATED_NAMES = 10_000
# h5py raises these for a damaged file.
_DAMAGE = OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, IndexError


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{path}: HDF5 cannot read it: {error}") from error


class Variable(NamedTuple):
    dataset: Any
    dimension_names: list[str | None] | None
    shape: tuple[int, ...] | None


class Hdf5File:
    """It stays open as long as the checkpoint, to list each dataset's chunks on its first read."""

    file: Any
    """The h5py.File, which reads the same version of the file as the table does."""
    variables: dict[str, Variable]
    """By their paths, whether they are omitted or not."""
    groups: dict[str, Any]
    scales: dict[str, int]
    """The length of each dimension, by its path."""

    def __init__(self, table: Table) -> None:
        self._source = SourceFile(table)
        self.variables, self.groups, self.scales = {}, {}, {}
        self._datasets: list[tuple[str, Any, Identity]] = []
        self._problems: list[tuple[str, str]] = []
        with _naming_damage(table.path):
            self.file = h5py.File(self._source, "r", rdcc_nbytes=0)
            # Otherwise HDF5 would close it after Python has shut down, and call into Python.
            weakref.finalize(self, self.file.close)
            self._walk()
            self._fill(table)

    def _walk(self) -> None:
        root = self.file["/"]
        queue: deque[tuple[str, Any, tuple[Identity, ...]]] = deque()
        queue.append(("", root, (identity_of(root.id),)))
        seen: set[Identity] = set()
        repeated = 0
        while queue:
            path, group, ancestors = queue.popleft()
            if ancestors[-1] in seen and (repeated := repeated + len(group)) > _MOST_REPEATED_NAMES:
                self._problems.append((path, "it is one of too many links to the same groups"))
                continue
            seen.add(ancestors[-1])
            self.groups[path] = group
            for name in group:
                inner = f"{path}/{hdf5_attributes.text_of(name)}".removeprefix("/")
                try:
                    member, identity = self._follow(group, name, ancestors[0])
                except UnreadableError as problem:
                    self._problems.append((inner, str(problem)))
                    continue
                if isinstance(member, h5py.Dataset):
                    self._datasets.append((inner, member, identity))
                elif isinstance(member, h5py.Group) and identity not in ancestors:
                    queue.append((inner, member, (*ancestors, identity)))

    def _follow(self, group: Any, name: str | bytes, root: Identity) -> tuple[Any, Identity]:
        """h5py would take our file object for any other file that a link names."""
        kind = group.id.links.get_info(name if isinstance(name, bytes) else name.encode()).type
        elsewhere = UnreadableError("it is a link to another file")
        if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
            raise elsewhere
        try:
            member = group[name]
        except (KeyError, RuntimeError) as error:
            if kind == h5l.TYPE_HARD or isinstance(error, Error):
                raise
            raise UnreadableError("it is a link that leads nowhere in this file") from None
        if (identity := identity_of(member.id))[0] != root[0]:
            raise elsewhere
        return member, identity

    def _fill(self, table: Table) -> None:
        for path, group in self.groups.items():
            values, types = hdf5_attributes.read(group)
            table.add(path, json.dumps(_GROUP | {"attributes": values}), attribute_types=types)
        for path, problem in self._problems:
            table.add(path, None, problem=problem)
        dimensions = Dimensions(self._datasets, "_NCProperties" in self.file.attrs)
        for path, dataset, identity in self._datasets:
            if dimensions.is_scale(identity) and (shape := dimensions.shape_of(dataset, identity)):
                self.scales[path] = shape[0]
            if not (dimensions.is_scale(identity) and is_only_dimension(dataset)):
                self._add_dataset(table, path, dataset, identity, dimensions)

    def _add_dataset(
        self, table: Table, path: str, stored: Any, identity: Identity, dimensions: Dimensions
    ) -> None:
        folder, slash, name = path.rpartition("/")
        path = folder + slash + name.removeprefix(NON_COORDINATE)
        values, types = hdf5_attributes.read(stored, dimensions.is_scale(identity))
        names, shape = dimensions.names_of(identity), dimensions.shape_of(stored, identity)
        self.variables[path] = Variable(stored, names, shape)
        try:
            dataset = Dataset(stored, self._source, shape)
            metadata = dataset.metadata(names)
        except UnreadableError as problem:
            table.add(path, None, json.dumps(values), attribute_types=types, problem=str(problem))
            return
        is_lazy = dataset.is_chunked or not stored.dtype.isnative
        table.add(
            path,
            json.dumps(metadata | {"attributes": values}),
            attribute_types=types,
            chunks=functools.partial(self._chunks_of, dataset) if is_lazy else dataset.chunks(),
            is_contiguous=not dataset.is_chunked,
        )

    def _chunks_of(self, dataset: Dataset) -> Chunks:
        with _naming_damage(self._source.name):
            return dataset.chunks()
