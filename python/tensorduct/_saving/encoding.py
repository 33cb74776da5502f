"""Encodes a variable by xarray's own encoders, and refuses what would not read back."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import xarray
from xarray.backends.zarr import encode_zarr_variable
from xarray.core.indexing import ExplicitlyIndexed

from .._errors import ArgumentError, Error
from .encoding_check import MARKS, PACKING, EncodingCheck
from .lazy_values import LazyValues

_KEYS = (
    *("dtype", *PACKING, *MARKS, "_Unsigned", "units", "calendar"),
    *("chunks", "shards", "fill_value"),
)


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, NotImplementedError, OverflowError) as error:
        raise ArgumentError(f"{subject}: {error}") from error


def _with_encoding(variable: Any, encoding: Mapping[Any, Any]) -> Any:
    variable = variable.copy(deep=False)
    variable.encoding = dict(encoding)
    return variable


def with_given(variable: Any, given: Any) -> Any:
    """As in `to_zarr`, it replaces the variable's own, except for what names other variables."""
    if not isinstance(given, Mapping):
        raise TypeError(f"its encoding must be a mapping, not a {type(given).__name__}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise ValueError(
            f"its encoding has {unknown[0]!r}, but takes only {', '.join(_KEYS)}; "
            "`compress=True` compresses all variables"
        )
    own = variable.encoding
    related = {key: own[key] for key in xarray.conventions.CF_RELATED_DATA if key in own}
    return _with_encoding(variable, {**related, **given})


def _mended(variable: Any) -> Any:
    """Mends an encoding that would cut strings short, pack in integers, or round its own marks."""
    encoding = dict(variable.encoding)
    whole = [key for key in PACKING if isinstance(encoding.get(key), int | numpy.integer)]
    encoding |= {key: float(encoding[key]) for key in whole}
    dtype = numpy.dtype(encoding.get("dtype", variable.dtype))
    if dtype.kind in "SU" and dtype != "S1" and "dtype" in encoding:
        needed = variable.values.astype(object).astype(dtype.kind).dtype
        encoding["dtype"] = max(dtype, needed, key=lambda each: each.itemsize)
    elif dtype.kind == "f":
        encoding |= {
            key: dtype.type(encoding[key]) for key in MARKS if encoding.get(key) is not None
        }
    return _with_encoding(variable, encoding)


def _unchecked(name: str, variable: Any) -> Any:
    encoded = encode_zarr_variable(variable.copy(deep=False), name=name, zarr_format=3)
    # xarray stores it only beside a fill value.
    if encoded.dtype.kind in "iu" and encoded.encoding.get("_Unsigned"):
        encoded.attrs["_Unsigned"] = encoded.encoding["_Unsigned"]
    return encoded


def encode(subject: str, name: str, variable: Any, lazy: LazyValues) -> tuple[Any, Any]:
    """A variable with the encoded attributes and dtype, and all of the encoded values."""
    variable = _mended(variable.compute() if variable.dtype.kind in "SUT" else variable)
    # Numbers are encoded one by one. The units of times, and the type of objects, depend on all.
    is_unread = isinstance(variable._data, ExplicitlyIndexed) and not variable._in_memory
    is_unread &= variable.dtype.kind in "biufc"
    sample = variable[(slice(0, 1),) * variable.ndim].compute() if is_unread else variable
    encoded = _unchecked(name, sample)
    if encoded.dtype.kind in "OSUT":
        return encoded, encoded.values
    check = EncodingCheck(variable, encoded)
    chosen = {k: v for k, v in encoded.attrs.items() if k in ("units", "calendar")}
    fixed = {**variable.encoding, "dtype": encoded.dtype}
    fixed |= {key: each for key, each in chosen.items() if key not in variable.attrs}
    dimensions, attributes = variable.dims, variable.attrs

    def encode_part(values: Any) -> Any:
        with naming(subject):
            stored = _unchecked(name, xarray.Variable(dimensions, values, attributes, fixed)).data
            check(values, stored)
        return stored

    if is_unread:
        preferred = variable.encoding.get("preferred_chunks", {})
        chunks = [int(numpy.max(preferred.get(each, 1))) for each in variable.dims]
        return encoded, lazy.read(
            variable.shape, encoded.dtype, chunks, lambda at: encode_part(variable[at].data)
        )
    if hasattr(variable.data, "__dask_graph__"):
        meta = numpy.empty((0,) * variable.ndim, encoded.dtype)
        blocks = variable.data.map_blocks(encode_part, dtype=encoded.dtype, meta=meta)
        return encoded, lazy.compute_later(blocks)
    values = encoded.data if encoded.chunks is None else encoded.values
    check(variable.data if variable.chunks is None else variable.values, values)
    return encoded, values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())
