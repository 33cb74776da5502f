"""The attributes of a node that is open for writing."""

import base64
import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._errors import ArgumentError

_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _fill_value(value: Any, dtype: str, is_v2: bool) -> Any:
    """In version 3, xarray opens a float's _FillValue only as the base64 of a double."""
    if isinstance(value, str | list) or value is None:
        return value
    if "complex" in dtype:
        return [_fill_value(part, "float", is_v2) for part in (value.real, value.imag)]
    if "float" not in dtype:
        return value
    if not is_v2:
        return base64.b64encode(struct.pack("<d", value)).decode()
    return value if math.isfinite(value) else _WORDS[str(float(value))]


def text_of(path: str, attributes: Mapping[str, Any], dtype: str, is_v2: bool) -> str:
    """`dtype` is empty for a group. NaN is refused, since it is no JSON that tensorstore reads."""
    try:
        given = dict(attributes)
        if not all(isinstance(name, str) for name in given):
            raise TypeError("their names must be strings")
        if "_FillValue" in given:
            given["_FillValue"] = _fill_value(given["_FillValue"], dtype, is_v2)
        return json.dumps(given, default=_plain, allow_nan=False)
    except (TypeError, ValueError, struct.error) as error:
        raise ArgumentError(f"{path}: the attributes cannot be stored: {error}") from None


class Attributes(dict[str, Any]):
    """A dictionary that stores each change at once. A copy or a pickle is a plain one."""

    def __init__(
        self, stored: Mapping[str, Any], store: Callable[[dict[str, Any], tuple[str, ...]], None]
    ) -> None:
        super().__init__(stored)
        self._store = store

    def _change(self, changed: dict[str, Any], removed: Iterable[str] = ()) -> None:
        names = tuple(removed)
        self._store(changed, names)
        super().update(changed)
        for name in names:
            super().__delitem__(name)

    def replace_with(self, attributes: Mapping[str, Any]) -> None:
        kept = {*attributes, "_ARRAY_DIMENSIONS"}  # version 2's dimension names
        self._change(dict(attributes), [name for name in self if name not in kept])

    def update(self, *others: Any, **more: Any) -> None:
        self._change(dict(*others, **more))

    def __setitem__(self, name: str, value: Any) -> None:
        self._change({name: value})

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        value = self[name]
        self._change({}, [name])
        return value

    def popitem(self) -> tuple[str, Any]:
        name = next(reversed(self), "")
        return name, self.pop(name)

    def clear(self) -> None:
        self.replace_with({})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
