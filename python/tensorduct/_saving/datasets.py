"""Turns xarray's objects into the sources and members of a save, by xarray's own encoders."""

import contextlib
import json
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import xarray
from xarray.backends.api import DATAARRAY_NAME, DATAARRAY_VARIABLE
from xarray.backends.zarr import FillValueCoder
from xarray.conventions import encode_dataset_coordinates

from .._errors import ArgumentError
from . import members, sources
from .encoding import encode, naming, with_given
from .lazy_values import LazyValues
from .lengths import StringChunks, merged
from .sources import Description, Named, Options


def _groups(labelled: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(labelled, xarray.Dataset):
        yield "", labelled
    elif not isinstance(labelled, xarray.DataArray):
        for node in labelled.subtree:
            name = "" if node is labelled else node.relative_to(labelled)
            yield name, node.to_dataset(inherit=node is labelled)
    elif labelled.name is None:
        yield "", labelled.to_dataset(name=DATAARRAY_VARIABLE)
    elif labelled.name in labelled.coords or labelled.name in labelled.dims:
        dataset = labelled.to_dataset(name=DATAARRAY_VARIABLE)
        yield "", dataset.assign_attrs({DATAARRAY_NAME: labelled.name})
    else:
        yield "", labelled.to_dataset()


def _lengths(variable: Any, key: str) -> tuple[int, ...] | None:
    """Like xarray, it passes over an encoding that dates from when there were other axes."""
    lengths = variable.encoding.get(key)
    if isinstance(lengths, int | numpy.integer):
        lengths = (lengths,) * variable.ndim
    if lengths is None or len(lengths) != variable.ndim:
        return None
    pairs = zip(map(operator.index, lengths), variable.shape, strict=True)
    return tuple(max(whole, 1) if n == -1 else max(n, not whole) for n, whole in pairs)


def _chunks(variable: Any, item_bytes: int, options: Options) -> Sequence[int] | None:
    of_dask = variable.chunks and tuple(max(*each, 1) for each in variable.chunks)
    stated, shards = _lengths(variable, "chunks"), _lengths(variable, "shards")
    if stated or shards:
        return stated or of_dask or shards
    inherited = of_dask or _lengths(variable, "chunksizes")
    if not inherited or options.shards:
        return inherited
    return merged(variable.shape, inherited, item_bytes)


def _packed(lengths: Sequence[int] | None) -> bytes | None:
    if lengths and min(lengths) < 1:
        raise ValueError(f"its chunks or shards are {lengths}, but must be positive")
    return struct.pack(f"{len(lengths)}q", *lengths) if lengths else None


def _fill_value(encoded: Any) -> bytes:
    """The first of these that the dtype holds. Masked values often fill whole chunks."""
    dtype = encoded.dtype.newbyteorder("=")
    for value in encoded.encoding.get("fill_value"), encoded.attrs.get("_FillValue"), numpy.nan:
        with (
            contextlib.suppress(TypeError, ValueError, OverflowError),
            numpy.errstate(all="ignore"),
        ):
            if value is not None and (dtype.kind in "fc" or dtype.type(value) == value):
                return bytes(numpy.array(value, dtype).tobytes())
    return bytes(dtype.itemsize)


def _describe(variable: Any, encoded: Any, chunks: Sequence[int] | None) -> Description:
    attributes = dict(encoded.attrs)
    if (mask := attributes.pop("_FillValue", None)) is not None:
        attributes["_FillValue"] = FillValueCoder.encode(mask, encoded.dtype)
    return Description(
        variable.dims,
        members.as_json(attributes),
        _fill_value(encoded),
        _packed(chunks),
        _packed(_lengths(variable, "shards")),
    )


def _check_names(name: Any, variable: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError("its name must be a string without '/'; rename it")
    if not all(isinstance(each, str) for each in variable.dims):
        raise ValueError(f"the names of its dimensions {variable.dims} must be strings")


def _encodings(path: str, labelled: Any, encoding: Any) -> dict[str, Any]:
    """By the variables' paths. A tree's are given by group, as in its `to_zarr`."""
    is_tree = isinstance(labelled, xarray.DataTree)
    by_group = encoding if is_tree else {"": encoding}
    if not isinstance(encoding, Mapping) or not all(
        isinstance(each, Mapping) for each in by_group.values()
    ):
        raise ArgumentError(f"{path}: encoding must map the names of variables to their encodings")
    top = labelled.path if is_tree else ""
    given = {
        f"{str(group).removeprefix(top)}/{key}".lstrip("/"): each
        for group, variables in by_group.items()
        for key, each in variables.items()
    }
    known = {f"{at}/{key}".lstrip("/") for at, each in _groups(labelled) for key in each.variables}
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(f"{path}: encoding names {unknown[0]!r}, which is no variable")
    return given


def take(
    path: str, labelled: Any, options: Options, stream: Any, encoding: Any
) -> tuple[Named, Options]:
    lazy, strings = LazyValues(path), StringChunks(options.chunks)
    given = {} if encoding is None else _encodings(path, labelled, encoding)
    tensors, descriptions, metadata = {}, [], json.loads(options.metadata or "{}")
    others: list[members.Member] = []
    for group, dataset in _groups(labelled):
        with naming(f"{path}: the attributes of group '/{group}'"):
            variables, attributes = encode_dataset_coordinates(dataset)
            if group:
                others.append(members.group(group, attributes))
            else:
                options = options._replace(metadata=members.as_json(attributes | metadata))
        for key, own in variables.items():
            name = f"{group}/{key}" if group else str(key)
            with naming(subject := f"{path}: variable {name!r}"):
                _check_names(key, own)
                variable = with_given(own, given[name]) if name in given else own
                encoded, values = encode(subject, str(key), variable, lazy)
                chunks = _chunks(variable, encoded.dtype.itemsize, options)
                if encoded.dtype.kind in "OSUT":
                    chunks = strings.cut(encoded.dims, values.shape, chunks)
                    others += members.strings(name, values, encoded.dims, encoded.attrs, chunks)
                    continue
                is_on_gpu = hasattr(values, "__cuda_array_interface__")
                if stream is not None and is_on_gpu and values is not variable.data:
                    raise ValueError("it is encoded on the current stream, so leave out `stream`")
                tensors[name] = values
                descriptions.append(_describe(variable, encoded, chunks))
    lazy.finish()
    options = options._replace(chunks=strings.left_for(each[0] for each in descriptions))
    options = options._replace(members=tuple(others), descriptions=tuple(descriptions))
    return sources.describe(path, tensors.items(), stream), options
