"""What a conversion from HDF5 to Zarr needs besides the numbers, for xarray to see the same."""

import base64
import json
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import h5py

from .. import _native
from .._errors import UnsupportedError
from .._loading.catalog import Catalog
from .._tables import hdf5_attributes
from .._tables.hdf5_strings import read_padded
from . import members
from .lengths import StringChunks, merged
from .sources import Options


def _dimension_names(file: Any) -> dict[str, list[str]]:
    """xarray needs a name for every axis. Those without get h5netcdf's, by their lengths."""
    known: dict[tuple[str, int], list[str]] = defaultdict(list)
    for path, length in file.scales.items():
        group, _, name = path.rpartition("/")
        known[group, length].append(name)
    needed: dict[str, Counter[int]] = defaultdict(Counter)
    for path, (_, names, shape) in file.variables.items():
        needed[path.rpartition("/")[0]] |= Counter(() if names and all(names) else shape or ())
    count = 0
    for group, lengths in needed.items():
        for length, wanted in lengths.items():
            while len(known[group, length]) < wanted:
                known[group, length].append(f"phony_dim_{count}")
                count += 1
    found = {}
    for path, (_, names, shape) in file.variables.items():
        taken = list(names or [None] * len(shape or ()))
        for axis, length in enumerate(shape or ()):
            free = (each for each in known[path.rpartition("/")[0], length] if each not in taken)
            taken[axis] = taken[axis] or next(free)
        found[path] = taken
    return found


def _with_mask_of_zarr(attributes: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In version 3, xarray takes a float's `_FillValue` only as the base64 of a double."""

    def packed(number: float) -> str:
        return base64.b64encode(struct.pack("<d", number)).decode()

    mask = attributes.get("_FillValue")
    if dtype.startswith("complex") and isinstance(mask, list):
        return attributes | {"_FillValue": list(map(packed, mask))}
    if dtype.startswith("float") and isinstance(mask, int | float):
        return attributes | {"_FillValue": packed(mask)}
    return attributes


def _losses(name: str, node: Any) -> Iterator[str]:
    for attribute in hdf5_attributes.left_out(node):
        yield f"the attribute {attribute!r} of '/{name}'"
    is_enum = isinstance(node, h5py.Dataset) and h5py.check_enum_dtype(node.dtype)
    if is_enum:
        yield f"the names of the values of '/{name}'"


def _chunks(dataset: Any, shape: tuple[int, ...], options: Options) -> tuple[int, ...] | None:
    chunks: tuple[int, ...] | None = dataset.chunks
    if not chunks or options.shards:
        return chunks
    return merged(shape, chunks, dataset.dtype.itemsize, dataset.id.get_num_chunks())


def take(catalog: Catalog, options: Options) -> tuple[Options, list[str]]:
    """The options with the members for the conversion, and phrases for what Zarr cannot hold."""
    file, dimensions = catalog.table, _dimension_names(catalog.table)
    part = (catalog.part or "").rstrip("./")
    found: list[members.Member] = []
    losses: list[str] = []
    strings = StringChunks(options.chunks)

    def path_of(name: str) -> str:
        paths = (f"{part}/{name}", f"{part}.{name}") if part else (name,)
        return next((each for each in paths if each in file.variables), paths[0].rstrip("/"))

    for name, (_, dtype, whole, _) in catalog.entries.items():
        attributes = json.loads(_native.storage(catalog.handle(), name)[-1] or "{}")
        attributes = _with_mask_of_zarr(attributes, dtype)
        dataset = file.variables[path_of(name)].dataset
        chunks = _chunks(dataset, whole, options)
        changed = None if chunks == dataset.chunks else chunks
        found.append(members.description(name, dimensions[path_of(name)], attributes, changed))
        losses += _losses(name, dataset)
    for name, text, problem in catalog.nodes:
        if not problem:
            losses += _losses(name, file.groups[path_of(name)])
            continue
        dataset, _, shape = file.variables.get(path_of(name), (None, None, None))
        if (
            shape is None
            or dataset.id.get_type().get_class() != h5py.h5t.STRING
            or dataset.is_virtual
        ):
            raise UnsupportedError(
                f"{catalog.path}: {name!r} would be lost, since {catalog.omitted[name]}; open the "
                "file with xarray, and `save` the variables that you need"
            )
        values = read_padded(dataset, shape)
        attributes = json.loads(text or "{}")
        names = dimensions[path_of(name)]
        cut = strings.cut(names, shape, _chunks(dataset, shape, options))
        found += members.strings(name, values, names, attributes, cut)
        losses += _losses(name, dataset)
    left = strings.left_for(dimensions[path_of(name)] for name in catalog.entries)
    return options._replace(members=tuple(found), chunks=left), losses
