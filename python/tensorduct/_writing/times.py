"""Dates and durations, as the numbers that an array's units ask for."""

import datetime
import math
import re
import sys
from typing import Any

from .._errors import ArgumentError, UnsupportedError
from .description import Description, is_packed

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
# Times are counted in Python's integers, which cannot overflow, of NumPy's finest unit.
_TICKS: dict[str, int] = {
    code: 1000**power for power, code in enumerate(["as", "fs", "ps", "ns", "us", "ms", "s"])
}
_TICKS |= {
    code: n * _TICKS["s"] for code, n in {"m": 60, "h": 3600, "D": 86400, "W": 604800}.items()
}
_DATE = re.compile(
    r"(\d+)-(\d+)-(\d+)(?:[ T]+(\d+)(?::(\d+)(?::(\d+)(?:\.(\d+))?)?)?)?\s*(?:Z|UTC|[+-]00:?00)?"
)
# The standard calendar is the Julian one before 1582-10-15.
_FIRST_GREGORIAN_TICK = -141427 * _TICKS["D"]
_GREGORIAN = "standard", "proleptic_gregorian"
NOT_A_TIME = -(1 << 63)


def _is_cftime(value: Any) -> bool:
    return "cftime" in sys.modules and isinstance(value, sys.modules["cftime"].datetime)


def _are_cftime(values: Any) -> bool:
    return bool(values.dtype.hasobject and values.size and all(map(_is_cftime, values.flat)))


def are_times(values: Any) -> bool:
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    return kind in ("M", "m") or (kind == "O" and _are_cftime(values))


def _scalar(value: Any) -> Any:
    import numpy

    if hasattr(value, "to_numpy"):  # pandas has nanoseconds, and NaT
        return value.to_numpy()
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    is_duration = isinstance(value, datetime.timedelta | numpy.timedelta64)
    return numpy.timedelta64(value) if is_duration else numpy.datetime64(value)


def from_objects(values: Any) -> Any:
    """Python's and pandas' times become NumPy's. Other objects stay."""
    import numpy

    kinds = datetime.date, datetime.timedelta, numpy.datetime64, numpy.timedelta64
    if not values.size or not all(isinstance(each, kinds) for each in values.flat):
        return values
    scalars = [_scalar(each) for each in values.flat]
    known = [each for each in scalars if not numpy.isnat(each)] or scalars
    if len({each.dtype.kind for each in known}) > 1:
        raise ArgumentError("the values are both dates and durations")
    common = numpy.result_type(*{each.dtype for each in known})
    if any(each.astype(common).astype(each.dtype) != each for each in known if each == each):
        raise ArgumentError(f"{common} cannot hold all of these times")
    listed = ["NaT" if numpy.isnat(each) else each for each in scalars]
    return numpy.array(listed, common).reshape(values.shape)


def attributes_for(dtype: Any, values: Any) -> dict[str, str]:
    """Those with which xarray reads int64 as this dtype, or as these dates of cftime."""
    import numpy

    if dtype.hasobject:
        return {"units": "microseconds since 1970-01-01", "calendar": values.flat[0].calendar}
    code = numpy.datetime_data(dtype)[0]
    unit = _UNITS.get(code, "days" if code in "YMW" else "nanoseconds")
    if dtype.kind == "M":
        return {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return {"units": unit, "dtype": f"timedelta64[{'s' if code in 'YMWDhm' else _CODES[unit]}]"}


def _ticks(values: Any) -> list[int | None]:
    import numpy

    code, count = numpy.datetime_data(values.dtype)
    if code in ("Y", "M") and values.dtype.kind == "M":
        return _ticks(values.astype("datetime64[D]"))
    if code not in _TICKS and not numpy.isnat(values).all():
        raise ArgumentError(f"{values.dtype} has no fixed length")
    step = count * _TICKS.get(code, 0)
    return [None if n == NOT_A_TIME else n * step for n in values.astype("int64").ravel().tolist()]


def _since(values: Any, epoch: str, calendar: str) -> list[int | None]:
    import numpy

    if not (date := _DATE.fullmatch(epoch.strip())):
        raise UnsupportedError(f"its units count from {epoch!r}; write numbers")
    fields = [int(each or 0) for each in date.groups()[:6]]
    fraction = int((date[7] or "")[:18].ljust(18, "0"))
    try:
        if values.dtype.hasobject:
            origin = sys.modules["cftime"].datetime(*fields, calendar=calendar)
            return [_after(each, origin) - fraction for each in values.flat]
        text = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*fields)
        start = int(numpy.datetime64(text, "s").astype("int64")) * _TICKS["s"] + fraction
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"these dates cannot count from {epoch} ({calendar}): {error}"
        ) from None
    ticks = _ticks(values)
    earliest = min([start, *(each for each in ticks if each is not None)])
    if calendar != "proleptic_gregorian" and (
        calendar not in ("standard", "gregorian") or earliest < _FIRST_GREGORIAN_TICK
    ):
        raise UnsupportedError(
            f"NumPy's dates are not of its calendar {calendar!r}; write cftime's, or numbers"
        )
    return [None if each is None else each - start for each in ticks]


def _after(date: Any, origin: Any) -> int:
    if date.calendar != origin.calendar and {date.calendar, origin.calendar} == set(_GREGORIAN):
        date = date.change_calendar(origin.calendar)
    return int((date - origin) // datetime.timedelta(microseconds=1)) * _TICKS["us"]


def _is_near(number: float, tick: int, step: int, dtype: str) -> bool:
    """No float holds an hour in days, so the error may be far below the time's own precision."""
    if not math.isfinite(number):
        return False
    is_coarse = dtype == "float64" and not tick % _TICKS["s"]
    allowed = _TICKS["ms" if is_coarse else "ns" if tick % _TICKS["us"] else "us"]
    above, below = number.as_integer_ratio()
    return 2 * abs(above * step - tick * below) < allowed * below


def _counted(ticks: list[int], code: str, dtype: str) -> list[Any]:
    import numpy

    from .._frameworks.numpy_adapter import numpy_dtype

    step = _TICKS[code]
    if "float" in dtype:
        with numpy.errstate(over="ignore"):
            floats = numpy.array([each / step for each in ticks]).astype(numpy_dtype(dtype))
        numbers: list[Any] = floats.astype("float64").tolist()
        if not all(_is_near(*pair, step, dtype) for pair in zip(numbers, ticks, strict=True)):
            raise ArgumentError(
                f"{dtype} would round these times. Create it as int64, with units that are fine "
                "enough; xarray and `save` take dtype and units from the variable's encoding"
            )
        return numbers
    if any(each % step for each in ticks):
        finer = next((u for c, u in _UNITS.items() if not any(t % _TICKS[c] for t in ticks)), "")
        raise ArgumentError(
            f"it counts whole {_UNITS[code]}, and these times lie between them. Create it with "
            f"units of {finer or 'less'}; xarray and `save` take them from the variable's "
            "encoding['units']"
        )
    numbers = [each // step for each in ticks]
    if not all(NOT_A_TIME < each < -NOT_A_TIME for each in numbers):
        raise ArgumentError(f"these times are too many {_UNITS[code]} for {dtype}")
    return numbers


def native_dtype(stored_dtype: str) -> str | None:
    """NumPy's name for one of Zarr's own types of time."""
    found = re.fullmatch(r"(?:[<>]?([Mm])8|(datetime|timedelta)64)(\[\w+\])", stored_dtype)
    if not found:
        return None
    return f"{found[1] or ('M' if found[2] == 'datetime' else 'm')}8{found[3]}"


def as_numbers(values: Any, array: Description) -> Any:
    """For an array with CF's units, or with one of Zarr's own types of time."""
    import numpy

    attributes, stored_dtype = array.attributes, array.stored_dtype
    if native := native_dtype(stored_dtype):
        stored = values.astype(native) if native[0] == values.dtype.kind else None
        if stored is None or _ticks(stored) != _ticks(values):
            raise ArgumentError(f"{stored_dtype} cannot hold these {values.dtype}")
        return numpy.asarray(stored).view("int64")
    unit, since, epoch = str(attributes.get("units", "")).partition(" since ")
    code = _CODES.get(unit.strip().lower().removesuffix("s") + "s")
    if not code or bool(since) == (values.dtype.kind == "m"):
        raise ArgumentError(f"its units {attributes.get('units')!r} do not fit {values.dtype}")
    if is_packed(attributes):
        raise UnsupportedError("its times are packed; write numbers, with encode=True")
    calendar = str(attributes.get("calendar", "standard")).lower()
    ticks = _since(values, epoch, calendar) if since else _ticks(values)
    numbers = _counted([each for each in ticks if each is not None], code, array.dtype)
    missing, is_float = array.missing_values(), "float" in array.dtype
    if any(each in missing for each in numbers):
        raise ArgumentError("one of these times would be stored as its _FillValue, and read as NaT")
    stored = numpy.full(
        len(ticks),
        missing[0] if missing else numpy.nan if is_float else NOT_A_TIME,
        "float64" if is_float else "uint64" if missing and missing[0] >> 63 > 0 else "int64",
    )
    stored[numpy.array([each is not None for each in ticks], bool)] = numbers
    return stored.reshape(values.shape)
