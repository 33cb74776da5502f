"""What an array's metadata says about its values, and which of them stand for missing ones."""

import base64
import contextlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import ArgumentError

MASK_KEYS = "_FillValue", "missing_value"
_WORDS = "NaN", "Infinity", "-Infinity"


def number_of(stated: Any) -> Any:
    """In version 3, xarray writes a float's _FillValue as the base64 of a double."""
    if isinstance(stated, str):
        with contextlib.suppress(ValueError, struct.error):
            if stated in _WORDS:
                return float(stated)
            return struct.unpack("<d", base64.b64decode(stated, validate=True))[0]
    return stated.tolist() if hasattr(stated, "tolist") else stated


def numbers_of(stated: Any, dtype: str) -> list[Any]:
    """A complex number is stored as a list of its parts."""
    stated = number_of(stated)
    if not isinstance(stated, list | tuple):
        return [] if stated is None else [stated]
    numbers = [number_of(each) for each in stated]
    is_pair = len(numbers) == 2 and all(isinstance(each, int | float) for each in numbers)
    return [complex(*numbers)] if is_pair and "complex" in dtype else numbers


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def element(value: Any, dtype: str) -> Any:
    """As a NumPy array with no axes. Floats are rounded."""
    import numpy

    from .._frameworks.numpy_adapter import numpy_dtype

    try:
        with numpy.errstate(all="ignore"):
            given = numpy.asarray(value).reshape(())
            cast = given.astype(numpy_dtype(dtype))
            fits = given.dtype.kind not in "USO" and (
                numpy.isfinite(cast) == numpy.isfinite(given)
                if is_inexact(dtype)
                else cast.item() == given.item()
            )
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise ArgumentError(f"the fill value {value!r} is no {dtype}")
    return cast


def are_same(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))


def is_packed(attributes: Mapping[str, Any]) -> bool:
    neutral = {"scale_factor": 1, "add_offset": 0}
    return any(n != neutral[key] for key in neutral for n in numbers_of(attributes.get(key), ""))


class Description(NamedTuple):
    dtype: str
    stored_dtype: str
    attributes: Mapping[str, Any]
    fill_value: Any
    """A Python number, or None for version 2's null."""
    dimension_names: tuple[str | None, ...] | None
    is_v2: bool

    def missing_values(self) -> list[Any]:
        """Those that its elements can have. Version 2's fill value takes the _FillValue's place."""
        stated = [self.attributes.get(key) for key in MASK_KEYS]
        if self.is_v2 and self.fill_value is not None:
            stated[0] = self.fill_value
        found = []
        for number in (n for each in stated for n in numbers_of(each, self.dtype)):
            with contextlib.suppress(ArgumentError):
                if are_same(held := element(number, self.dtype).item(), number):
                    found.append(held)
        return found

    def complaint(self) -> str | None:
        """If it is masked or packed, and yet what was never written reads as data."""
        fill, missing = self.fill_value or 0, self.missing_values()
        if fill != fill or fill in missing or not (missing or is_packed(self.attributes)):
            return None
        remedy = f"fill_value={missing[0]!r}" if missing else "a _FillValue and the same fill_value"
        return (
            f"elements that are never written read as real values, since its fill_value {fill!r} "
            f"does not mark a missing one. Write all of it, or lay it out again with {remedy}, "
            "which xarray takes in the variable's encoding"
        )


def agree_on_fill_value(
    fill_value: Any, attributes: dict[str, Any], dtype: str, is_v2: bool
) -> Any:
    """Gives a new array's fill value, and makes a packed one's attributes mask it."""
    is_unmasked = "_FillValue" in attributes and attributes["_FillValue"] is None
    if is_unmasked:
        del attributes["_FillValue"]
    own, others = (numbers_of(attributes.get(key), dtype) for key in MASK_KEYS)
    if fill_value is None and own:
        return own[0]
    if fill_value is None:
        for number in others:
            with contextlib.suppress(ArgumentError):
                return element(number, dtype).item()
    fill = None if fill_value is None else element(number_of(fill_value), dtype).item()
    if own and is_v2 and not are_same(fill, element(own[0], dtype).item()):
        raise ArgumentError(
            f"version 2 masks the fill value {fill!r} in place of the _FillValue {own[0]!r}; "
            "give only one of them"
        )
    if own or is_unmasked or not is_packed(attributes):
        return fill
    if fill is None and not is_inexact(dtype):
        raise ArgumentError(
            "it is packed, so what is never written would read as its add_offset. Give a "
            "fill_value to stand for missing values, or the attribute _FillValue=None to do without"
        )
    fill = float("nan") if fill is None else fill
    if fill not in others:
        attributes["_FillValue"] = fill
    return fill
