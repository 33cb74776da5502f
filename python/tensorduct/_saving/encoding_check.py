"""Compares a variable's values with what xarray's encoders made of them, which check nothing.

The arrays are NumPy's or CuPy's, and stay on their device.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy
from xarray.coding import times

MARKS = "_FillValue", "missing_value"
PACKING = "scale_factor", "add_offset"
# The temporaries of a step fit the host's cache. A GPU needs larger steps to be kept busy.
_HOST_STEP, _GPU_STEP = 1 << 16, 1 << 24
_NOT_A_TIME = -(1 << 63)
_UNITS_IN_MICROSECOND = {
    "nanosecond": 1e3,
    "microsecond": 1.0,
    "millisecond": 1e-3,
    "second": 1e-6,
    "minute": 1e-6 / 60,
    "hour": 1e-6 / 3600,
    "day": 1e-6 / 86400,
}


def _unit(units: str) -> str:
    return units.split()[0].lower().removesuffix("s")


def _steps(values: Any, stored: Any, most: int) -> Iterator[tuple[Any, Any]]:
    row = math.prod(values.shape[1:])
    if row > most:
        for index in range(len(values)):
            yield from _steps(values[index], stored[index], most)
    elif row:
        for start in range(0, len(values), most // row):
            yield values[start : start + most // row], stored[start : start + most // row]


class EncodingCheck:
    def __init__(self, variable: Any, encoded: Any) -> None:
        """Only what came from the encoding counts. Attributes describe values that are raw."""
        self._attributes, self._dtype = encoded.attrs, encoded.dtype
        applied = {key: each for key, each in encoded.attrs.items() if key not in variable.attrs}
        self._packing = {key: numpy.ravel(applied[key])[0] for key in PACKING if key in applied}
        self._unsigned = applied.get("_Unsigned")
        marks = [each for key in MARKS for each in numpy.ravel(applied.get(key, ())).tolist()]
        self._marks = [mark for mark in dict.fromkeys(marks) if mark == mark]
        self._is_time = variable.dtype.kind in "MmO" and "units" in applied
        self._is_needed = self._packing or self._marks or variable.dtype != encoded.dtype

    def __call__(self, values: Any, stored: Any) -> None:
        """Raises a ValueError for the first value that would not read back."""
        if self._is_needed:
            most = _GPU_STEP if hasattr(stored, "__cuda_array_interface__") else _HOST_STEP
            with numpy.errstate(all="ignore"):
                for pair in _steps(values[None], stored[None], most):
                    self._check(*pair)

    def _refuse(self, values: Any, is_wrong: Any, problem: str, remedy: str) -> None:
        if is_wrong.any():
            shown = self._packing | {k: v for k, v in self._attributes.items() if k in MARKS}
            if self._is_time:
                shown["units"] = self._attributes["units"]
            terms = "".join(f", {key} {each}" for key, each in shown.items())
            raise ValueError(
                f"the value {values[is_wrong][0]} {problem} in its encoding ({self._dtype.name}"
                f"{terms}); {remedy} with `encoding=`, or save it after `drop_encoding()`"
            )

    def _check(self, values: Any, stored: Any) -> None:
        if values.dtype.kind == "O" and not self._is_time:
            values = numpy.array(values.tolist())
        is_missing, is_marked = values != values, stored != stored
        for mark in self._marks:
            is_marked |= stored == (numpy.float64(mark) if stored.dtype.kind == "f" else mark)
        if self._is_time and stored.dtype.kind == "i" and stored.dtype.itemsize == 8:
            is_marked |= stored == _NOT_A_TIME
        remedy = "give it a `_FillValue` that the dtype holds"
        self._refuse(values, is_missing & ~is_marked, "would not stay missing", remedy)
        if stored.dtype.kind in "iu" and self._unsigned in ("true", "false"):
            stored = stored.astype(f"{'u' if self._unsigned == 'true' else 'i'}{stored.itemsize}")
        if self._is_time:
            is_kept = is_missing.copy()
            is_kept[~is_missing] = self._keeps_times(values[~is_missing], stored[~is_missing])
            remedy = "give it the dtype int64 and units of its own resolution"
        else:
            is_kept = is_missing | self._keeps_numbers(values, stored)
            remedy = "give it another dtype or packing"
        self._refuse(values, ~is_kept, "does not fit", remedy)
        remedy = "make it NaN if it is missing, or else choose another `_FillValue`"
        self._refuse(values, is_marked & ~is_missing, "would read as missing", remedy)

    def _keeps_numbers(self, values: Any, stored: Any) -> Any:
        kinds = values.dtype.kind + stored.dtype.kind
        if kinds in ("cf", "ci", "cu", "cb"):
            return (values.imag == 0) & self._keeps_numbers(values.real, stored)
        if self._packing:
            return self._keeps_packed(values, stored)
        if kinds in ("ff", "fc", "cc"):
            return numpy.isfinite(stored) | ~numpy.isfinite(values)
        # The first sees a change of sign, and the second an integer that a float has rounded.
        return (stored == values) & (stored.real.astype(values.dtype) == values)

    def _keeps_packed(self, values: Any, stored: Any) -> Any:
        """Within half a count, and the rounding of the floats that xarray computes in."""
        scale = float(self._packing.get("scale_factor", 1))
        offset = float(self._packing.get("add_offset", 0))
        dtypes = values.dtype, stored.dtype, *(each.dtype for each in self._packing.values())
        floats = [each for each in dtypes if each.kind in "fc"]
        if values.dtype.kind not in "fc" and values.itemsize <= 2:
            floats.append(numpy.dtype("f4"))
        epsilon = max(float(numpy.finfo(each).eps) for each in ("f8", *floats))
        wide = values.astype("c16" if values.dtype.kind == "c" else "f8")
        exact = (wide - offset) / scale
        slack = (abs(wide) + abs(offset)) * 2 * epsilon / abs(scale)
        slack += 0 if stored.dtype.kind in "fc" else 0.5
        return (stored == exact) | (numpy.isfinite(exact) & (abs(stored - exact) <= slack))

    def _keeps_times(self, values: Any, stored: Any) -> Any:
        if not values.size:
            return True
        units, calendar = self._attributes["units"], self._attributes.get("calendar")
        is_whole = stored.dtype.kind != "f" and not self._packing
        dtype = numpy.dtype("i8" if is_whole else "f8")
        if values.dtype.kind == "m":
            counts, found = times.encode_cf_timedelta(values, units, dtype)
        else:
            counts, found, _ = times.encode_cf_datetime(values, units, calendar, dtype)
        # xarray divides by zero if the units are finer than the values' own resolution.
        is_kept = numpy.isfinite(counts) & (counts != _NOT_A_TIME) & (_unit(found) == _unit(units))
        if is_whole and values.dtype.name.endswith("[ns]") and _unit(units) != "nanosecond":
            is_kept &= values.view("i8") % 1000 == 0  # which it drops if the origin is far away
        if self._packing:
            return is_kept & self._keeps_packed(counts, stored)
        if is_whole:
            return is_kept & self._keeps_numbers(counts, stored)
        microsecond = _UNITS_IN_MICROSECOND.get(_unit(units), 0)
        return is_kept & (abs(stored.astype("f8") - counts) <= microsecond)
