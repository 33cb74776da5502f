"""Turns xarray's objects into the sources and members of a save, by xarray's own encoders."""

import contextlib
import json
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import xarray
from xarray.backends.api import DATAARRAY_NAME, DATAARRAY_VARIABLE
from xarray.backends.zarr import FillValueCoder, encode_zarr_variable
from xarray.conventions import encode_dataset_coordinates
from xarray.core.indexing import ExplicitlyIndexed

from .._errors import ArgumentError, Error
from . import members, sources
from .lazy_values import LazyValues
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


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
        raise ArgumentError(f"{subject}: {error}") from error


def _lengths(variable: Any, key: str) -> tuple[int, ...] | None:
    """Like xarray, it passes over an encoding that dates from when there were other axes."""
    lengths = variable.encoding.get(key)
    if isinstance(lengths, int | numpy.integer):
        lengths = (lengths,) * variable.ndim
    if lengths is None or len(lengths) != variable.ndim:
        return None
    pairs = zip(map(operator.index, lengths), variable.shape, strict=True)
    return tuple(max(whole, 1) if n == -1 else max(n, not whole) for n, whole in pairs)


def _chunks(variable: Any) -> tuple[int, ...] | None:
    of_dask = variable.chunks and tuple(max(*each, 1) for each in variable.chunks)
    stated = _lengths(variable, "chunks") or of_dask
    return stated or _lengths(variable, "shards") or _lengths(variable, "chunksizes")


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


def _describe(variable: Any, encoded: Any) -> Description:
    attributes = dict(encoded.attrs)
    if (mask := attributes.pop("_FillValue", None)) is not None:
        attributes["_FillValue"] = FillValueCoder.encode(mask, encoded.dtype)
    return Description(
        variable.dims,
        members.as_json(attributes),
        _fill_value(encoded),
        _packed(_chunks(variable)),
        _packed(_lengths(variable, "shards")),
    )


def _encode(name: str, variable: Any, lazy: LazyValues) -> tuple[Any, Any]:
    """A variable with the encoded attributes and dtype, and all of the encoded values."""

    def encode(part: Any) -> Any:
        return encode_zarr_variable(part.copy(deep=False), name=name, zarr_format=3)

    is_unread = isinstance(variable._data, ExplicitlyIndexed) and not variable._in_memory
    # Numbers are encoded one by one. The units of times, and the type of objects, depend on all.
    if is_unread and variable.dtype.kind in "biufc":
        encoded = encode(variable[(slice(0, 1),) * variable.ndim].compute())
        preferred = variable.encoding.get("preferred_chunks", {})
        chunks = [int(numpy.max(preferred.get(each, 1))) for each in variable.dims]
        return encoded, lazy.read(
            variable.shape, encoded.dtype, chunks, lambda at: encode(variable[at].compute()).data
        )
    encoded = encode(variable.compute() if variable.dtype.kind in "SUT" else variable)
    if encoded.dtype.kind in "OSUT":
        return encoded, encoded.values
    if hasattr(encoded.data, "__dask_graph__"):
        return encoded, lazy.compute_later(encoded.data)
    values = encoded.data if encoded.chunks is None else encoded.values
    return encoded, values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def _check_names(name: Any, variable: Any) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError("its name must be a string without '/'; rename it")
    if not all(isinstance(each, str) for each in variable.dims):
        raise ValueError(f"the names of its dimensions {variable.dims} must be strings")


def take(path: str, labelled: Any, options: Options, stream: Any) -> tuple[Named, Options]:
    lazy = LazyValues(path)
    tensors, descriptions, metadata = {}, [], json.loads(options.metadata or "{}")
    others: list[members.Member] = []
    for group, dataset in _groups(labelled):
        with _naming(f"{path}: the attributes of group '/{group}'"):
            variables, attributes = encode_dataset_coordinates(dataset)
            if group:
                others.append(members.group(group, attributes))
            else:
                options = options._replace(metadata=members.as_json(attributes | metadata))
        for key, variable in variables.items():
            name = f"{group}/{key}" if group else str(key)
            with _naming(f"{path}: variable {name!r}"):
                _check_names(key, variable)
                encoded, values = _encode(str(key), variable, lazy)
                if encoded.dtype.kind in "OSUT":
                    chunks = _chunks(variable)
                    others += members.strings(name, values, encoded.dims, encoded.attrs, chunks)
                    continue
                is_on_gpu = hasattr(values, "__cuda_array_interface__")
                if stream is not None and is_on_gpu and values is not variable.data:
                    raise ValueError("it is encoded on the current stream, so leave out `stream`")
                tensors[name] = values
                descriptions.append(_describe(variable, encoded))
    lazy.finish()
    options = options._replace(members=tuple(others), descriptions=tuple(descriptions))
    return sources.describe(path, tensors.items(), stream), options
