"""netCDF's dimensions, which HDF5 stores as dimension scales."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from h5py import h5g, h5r

from .hdf5_attributes import text_of

NON_COORDINATE = "_nc4_non_coord_"
"""Starts the name of a variable that is called like a dimension, but is not its coordinate."""

Identity = tuple[Any, Any]


def identity_of(handle: Any) -> Identity:
    """The file and the address. Asking for a name searches the file, and h5o.get_info walks the
    whole index of chunks."""
    about = h5g.get_objinfo(handle, b".")
    return about.fileno, about.objno


def _attribute_text(dataset: Any, name: str) -> str:
    value = dataset.attrs[name] if name in dataset.attrs else None  # noqa: SIM401, get hides errors
    return text_of(value) if isinstance(value, str | bytes) else ""


def is_scale(dataset: Any) -> bool:
    return _attribute_text(dataset, "CLASS") == "DIMENSION_SCALE"


def is_only_dimension(scale: Any) -> bool:
    return _attribute_text(scale, "NAME").startswith("This is a netCDF dimension but not a netCDF")


class Dimensions:
    """Of one file. `datasets` has each one's path, object and identity."""

    def __init__(self, datasets: Iterable[tuple[str, Any, Identity]], is_netcdf: bool) -> None:
        self._names: dict[Identity, str] = {}
        self._by_number: dict[int, Identity] = {}
        self._lengths: dict[Identity, int] = {}  # of the unlimited ones
        distinct: dict[Identity, Any] = {}
        for path, dataset, identity in datasets:
            if identity not in distinct and is_scale(dataset):
                self._add_scale(path, dataset, identity, is_netcdf)
            distinct[identity] = dataset
        self._axes = {each: self._find_axes(dataset, each) for each, dataset in distinct.items()}
        for identity, dataset in distinct.items():
            for axis, length in zip(self._axes[identity], dataset.shape or (), strict=False):
                if axis in self._lengths:
                    self._lengths[axis] = max(self._lengths[axis], length)

    def _add_scale(self, path: str, scale: Any, identity: Identity, is_netcdf: bool) -> None:
        self._names[identity] = path.rpartition("/")[2]
        has_number = "_Netcdf4Dimid" in scale.attrs
        if has_number:
            self._by_number[int(scale.attrs["_Netcdf4Dimid"].item())] = identity
        if (is_netcdf or has_number) and scale.shape and scale.maxshape[0] is None:
            self._lengths[identity] = 0

    def _find_axes(self, dataset: Any, identity: Identity) -> list[Identity | None]:
        """A scale cannot have scales, so netCDF numbers the dimensions of one with several axes."""
        rank, attributes = len(dataset.shape or ()), dataset.attrs
        axes: list[Identity | None] = []
        if identity in self._names and rank > 1 and "_Netcdf4Coordinates" in attributes:
            axes = [self._by_number.get(each) for each in attributes["_Netcdf4Coordinates"].flat]
        elif identity in self._names:
            axes = [identity, *[None] * (rank - 1)]
        elif "DIMENSION_LIST" in attributes:
            axes = [_last_scale(dataset, each) for each in attributes["DIMENSION_LIST"]]
        return axes if len(axes) == rank else []

    def is_scale(self, identity: Identity) -> bool:
        return identity in self._names

    def names_of(self, identity: Identity) -> list[str | None] | None:
        names = [self._names.get(axis) if axis else None for axis in self._axes[identity]]
        return names if any(names) else None

    def shape_of(self, dataset: Any, identity: Identity) -> tuple[int, ...] | None:
        """An unlimited dimension is as long as the longest of its variables."""
        shape: tuple[int, ...] | None = dataset.shape
        if not shape or not self._axes[identity] or not dataset.chunks:
            return shape
        pairs = zip(self._axes[identity], shape, strict=True)
        return tuple(self._lengths.get(axis, length) if axis else length for axis, length in pairs)


def _last_scale(dataset: Any, references: Any) -> Identity | None:
    """Tools that copy or edit files leave references that lead nowhere."""
    try:
        scale = h5r.dereference(references[-1], dataset.id)
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    return identity_of(scale) if scale else None
