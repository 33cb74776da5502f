"""Values that say what their axes and numbers mean: xarray's, and stored tensors."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._errors import ArgumentError
from .._loading.stored_tensor import StoredTensor
from . import times
from .attributes import with_held_masks
from .description import MASK_KEYS, Description, numbers_of

_DEFAULT_NAME = re.compile(r"(.*_)?dim_\d+")
_PACKING = {"scale_factor": 1, "add_offset": 0}


class Labelled(NamedTuple):
    data: Any
    names: tuple[Any, ...] | None
    attributes: Mapping[str, Any]

    def transposed(self, names: Sequence[Any]) -> "Labelled":
        order = [(self.names or ()).index(each) for each in names]
        data = self.data if order == sorted(order) else self.data.transpose(order)
        return Labelled(data, tuple(names), self.attributes)


def _of_stored(tensor: StoredTensor) -> Labelled:
    import numpy

    attributes = dict(tensor.attributes)
    attributes.pop("_ARRAY_DIMENSIONS", None)
    catalog, fill = tensor._catalog, tensor.fill_value
    may_mask = (
        catalog.format in ("zarr", "kerchunk") and tensor.dimension_names and fill is not None
    )
    if may_mask and f"{tensor.name}/.zarray".lstrip("/") in _native.documents(catalog.handle()):
        attributes["_FillValue"] = fill.item()  # which is what xarray masks in version 2
    data = numpy.asarray(tensor)
    if time := times.native_dtype(tensor.stored_dtype):
        data = data.view(time)
    return Labelled(data, tensor.dimension_names, attributes)


def labelled(value: Any) -> Any:
    """A value without labels is returned as it is."""
    if isinstance(value, StoredTensor):
        return _of_stored(value)
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(value, xarray.DataArray | xarray.Variable):
        return value
    links = {key: value.encoding[key] for key in ["coordinates"] if value.encoding.get(key)}
    return Labelled(value.data, value.dims, links | value.attrs)


def are_made_up(names: Sequence[Any] | None) -> bool:
    return all(not each or _DEFAULT_NAME.fullmatch(str(each)) for each in names or ())


def aligned(value: Labelled, names: Sequence[Any], wanted: tuple[Any, ...]) -> Any:
    """Its data, on the axes of a region of an array that has `names`."""
    own, shape = value.names or (), value.data.shape
    if own == wanted:
        return value.data
    fixed = [
        n in names and n not in wanted and size == 1 for n, size in zip(own, shape, strict=True)
    ]
    kept = tuple(n for n, is_fixed in zip(own, fixed, strict=True) if not is_fixed)
    if any(wanted.count(n) != 1 or kept.count(n) != 1 for n in kept):
        raise ArgumentError(
            f"the value has the dimensions {kept}, but the region has {wanted}. Rename "
            "them, or write its plain values to go by position"
        )
    squeezed = value.data[(*(0 if each else slice(None) for each in fixed), ...)]
    ordered = Labelled(squeezed, kept, {}).transposed([n for n in wanted if n in kept]).data
    return ordered[(*(slice(None) if n in kept else None for n in wanted), ...)]


def _counting(attributes: Mapping[str, Any]) -> tuple[str, str]:
    calendar = str(attributes.get("calendar", "standard")).lower()
    return str(attributes.get("units", "")), "standard" if calendar == "gregorian" else calendar


def check_encoding(value: Labelled, array: Description, encode: bool | None) -> None:
    """Numbers that are still encoded must be encoded as the array's are."""
    given, own = value.attributes, array.attributes
    differing: list[tuple[str, Any, Any]] = []
    if " since " in str(given.get("units", "")) and not times.are_times(value.data):
        differing.append(("units and calendar", _counting(given), _counting(own)))
    if not encode and given.keys() & {*_PACKING, "_Unsigned"}:
        for key, neutral in _PACKING.items():
            theirs, ours = (numbers_of(each.get(key, neutral), "") for each in (given, own))
            differing.append((key, theirs, ours))
        differing.append(("_Unsigned", given.get("_Unsigned"), own.get("_Unsigned")))
    masked = [] if encode else array.missing_values()
    for key in MASK_KEYS:
        stated = numbers_of(with_held_masks(given, array.dtype).get(key), array.dtype)
        if any(n == n and n not in masked for n in stated):
            differing.append((key, stated, masked))
    for key, theirs, ours in differing:
        if theirs != ours:
            raise ArgumentError(
                f"the value is still encoded, with the {key} {theirs} where the array has {ours}. "
                "Decode it first, with read(decode=True) or xarray.decode_cf"
            )
