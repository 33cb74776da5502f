"""The attributes of a node that is open for writing."""

import base64
import contextlib
import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from .._errors import ArgumentError
from .description import MASK_KEYS, element, numbers_of

_WORDS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        raise TypeError(f"JSON cannot hold a {value.dtype}; store it as text")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def with_held_masks(attributes: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Rounded as the elements are, since readers mask only those that are exactly equal."""
    held = dict(attributes)
    for key in MASK_KEYS if dtype else ():
        with contextlib.suppress(ArgumentError):
            if numbers := [element(n, dtype).item() for n in numbers_of(held.get(key), dtype)]:
                held[key] = numbers[0] if len(numbers) == 1 else numbers
    return held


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
        given = with_held_masks(attributes, dtype)
        if not all(isinstance(name, str) for name in given):
            raise TypeError("their names must be strings")
        if "_FillValue" in given:
            given["_FillValue"] = _fill_value(given["_FillValue"], dtype, is_v2)
        return json.dumps(given, default=_plain, allow_nan=False)
    except (TypeError, ValueError, struct.error) as error:
        raise ArgumentError(f"{path}: the attributes cannot be stored: {error}") from None


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "this change would not be stored. Assign the whole attribute, as in attributes[name] = "
        "value or groups[group].update(...)"
    )


class _FixedList(list[Any]):
    append = extend = insert = pop = remove = clear = reverse = _refuse
    sort = __setitem__ = __delitem__ = __imul__ = _refuse

    def __iadd__(self, other: Iterable[Any]) -> Any:  # type: ignore[misc]
        return [*self, *other]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FixedDict(dict[str, Any]):
    """It refuses changes, which would be lost. A copy or a pickle is a plain one."""

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = _refuse

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return {**self, **other}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _fixed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return FixedDict({name: _fixed(each) for name, each in value.items()})
    return _FixedList(map(_fixed, value)) if isinstance(value, list) else value


class Attributes(dict[str, Any]):
    """A dictionary that stores each change at once. A copy or a pickle is a plain one."""

    def __init__(
        self, stored: Mapping[str, Any], store: Callable[[dict[str, Any], tuple[str, ...]], None]
    ) -> None:
        super().__init__(_fixed(stored))
        self._store = store

    def _change(self, changed: dict[str, Any], removed: Iterable[str] = ()) -> None:
        names = tuple(removed)
        self._store(changed, names)
        super().update(_fixed(changed))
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
