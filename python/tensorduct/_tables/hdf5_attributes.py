"""An HDF5 object's attributes, as values that JSON can hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import h5py
import numpy

from .._errors import Error

_NETCDF = {"_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict", "_NCProperties"}
_OF_DIMENSIONS = {"DIMENSION_LIST", "REFERENCE_LIST"}
_PLAIN_CLASSES = h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING
_OF_SCALE = {"CLASS", "NAME"}


class Attributes(NamedTuple):
    values: dict[str, Any]
    types: dict[str, str]
    """The dtypes of the numbers, which JSON does not keep."""


def text_of(name: str | bytes) -> str:
    """h5py gives what is not UTF-8 as bytes, or with surrogates. It is most often Latin-1."""
    data = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _plain(value: Any) -> Any:
    """Raises TypeError for what JSON cannot hold, such as a reference."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        is_wide = value.dtype.kind == "f" and value.dtype.itemsize > 8
        value = (value.astype(float) if is_wide else value).tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, str | bytes):
        return text_of(value)
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, int | float):
        return value
    raise TypeError


def _value_of(stored: Any) -> Any:
    """netCDF has no scalar attributes, so one element stands for itself."""
    if isinstance(stored, h5py.Empty):
        return "" if stored.dtype.kind in "SO" else []
    return _plain(stored[0] if getattr(stored, "shape", None) == (1,) else stored)


def read(node: Any, is_scale: bool = False) -> Attributes:
    hidden = _NETCDF | _OF_DIMENSIONS | (_OF_SCALE if is_scale else set())
    values, types = {}, {}
    attributes = node.attrs
    for name in attributes:
        if name in hidden:
            continue
        try:
            stored = attributes[name]
            values[text_of(name)] = _value_of(stored)
        except Error:
            raise
        except TypeError:
            continue
        except OSError:  # HDF5 has no conversion for some types, but numbers and text are damaged
            if attributes.get_id(name).get_type().get_class() in _PLAIN_CLASSES:
                raise
            continue
        if hasattr(stored, "dtype") and stored.dtype.kind in "biufc":
            types[text_of(name)] = stored.dtype.name
    return Attributes(values, types)


def left_out(node: Any) -> list[str]:
    """The attributes that JSON cannot hold, besides those that only describe dimensions."""
    kept = read(node).values.keys() | _NETCDF | _OF_DIMENSIONS
    return [name for name in map(text_of, node.attrs) if name not in kept]
