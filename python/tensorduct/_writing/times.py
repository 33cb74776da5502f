"""NumPy's dates and durations, as the numbers that an array's units ask for."""

import re
from collections.abc import Mapping
from typing import Any

from .._errors import ArgumentError, UnsupportedError

_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
_CODES: dict[str, Any] = {name: code for code, name in _UNITS.items()}
_DATE = re.compile(
    r"(\d+)-(\d+)-(\d+)(?:[ T]+(\d+)(?::(\d+)(?::(\d+)(\.\d+)?)?)?)?\s*(?:Z|UTC|[+-]00:?00)?"
)
# The standard calendar is the Julian one before this day.
_FIRST_GREGORIAN_DAY = "1582-10-15"
NOT_A_TIME = -(1 << 63)


def is_time(dtype: Any) -> bool:
    return getattr(dtype, "kind", None) in ("M", "m")


def attributes_for(dtype: Any) -> dict[str, str]:
    """Those with which xarray reads int64 as this dtype."""
    import numpy

    code = numpy.datetime_data(dtype)[0]
    unit = _UNITS.get(code, "days" if code in "YMW" else "nanoseconds")
    if dtype.kind == "M":
        return {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return {"units": unit, "dtype": f"timedelta64[{'s' if code in 'YMWDhm' else _CODES[unit]}]"}


def _since(values: Any, epoch: str, calendar: str) -> Any:
    import numpy

    if not (date := _DATE.fullmatch(epoch.strip())):
        raise UnsupportedError(f"its units count from {epoch!r}; write numbers")
    fields = [int(each or 0) for each in date.groups()[:6]]
    text = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*fields) + (date[7] or "").rstrip("0.")
    start, first = numpy.datetime64(text), numpy.datetime64(_FIRST_GREGORIAN_DAY)
    is_standard = calendar in ("standard", "gregorian") and start >= first
    if calendar != "proleptic_gregorian" and not (
        is_standard and not (values.astype("datetime64[D]") < first).any()
    ):
        raise UnsupportedError(f"NumPy's dates are not of its calendar {calendar!r}; write numbers")
    # In a coarser unit first, since the epoch may be out of the range of nanoseconds.
    seconds = values.astype("datetime64[s]")
    rest = values - seconds
    if not rest[~numpy.isnat(rest)].any():
        values = seconds
    elif start.astype(values.dtype).astype(start.dtype) != start:
        raise ArgumentError(f"{values.dtype} cannot count from {epoch}; use a coarser unit")
    return values - start


def as_numbers(values: Any, dtype: str, stored_dtype: str, attributes: Mapping[str, Any]) -> Any:
    """For an array with CF's units, or with one of Zarr's own types of time."""
    import numpy

    if native := re.fullmatch(r"(?:[<>]?([Mm])8|(datetime|timedelta)64)(\[\w+\])", stored_dtype):
        kind = native[1] or ("M" if native[2] == "datetime" else "m")
        stored = values.astype(f"{kind}8{native[3]}")
        if kind != values.dtype.kind or not numpy.array_equal(
            stored.astype(values.dtype), values, equal_nan=True
        ):
            raise ArgumentError(f"{stored_dtype} cannot hold these {values.dtype}")
        return numpy.asarray(stored).view("int64")
    unit, since, epoch = str(attributes.get("units", "")).partition(" since ")
    code = _CODES.get(unit.strip().lower().removesuffix("s") + "s")
    if not code or bool(since) != (values.dtype.kind == "M"):
        raise ArgumentError(f"its units {attributes.get('units')!r} do not fit {values.dtype}")
    values = numpy.array(values, ndmin=1)
    if since:
        values = _since(values, epoch, str(attributes.get("calendar", "standard")).lower())
    step, is_missing = numpy.timedelta64(1, code), numpy.isnat(values)
    if "float" in dtype:
        return values / step
    numbers, rest = numpy.divmod(numpy.where(is_missing, 0 * step, values), step)
    if rest.any():
        raise ArgumentError(f"it counts whole {_UNITS[code]}, and these times lie between them")
    return numpy.where(is_missing, attributes.get("_FillValue", NOT_A_TIME), numbers)
