"""The nesting of a state, which dcp loses: it turns keys into text, and drops empty dictionaries.

An outline is a state's dictionaries and lists, with dcp's flat name in place of each value.
"""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._errors import ArgumentError


def _is_nested(value: Any) -> bool:
    """As dcp decides it. Anything else is a tensor, or is pickled whole."""
    if isinstance(value, list):
        return any(isinstance(each, torch.Tensor) or _is_nested(each) for each in value)
    return isinstance(value, Mapping)


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _filled(container: Any, items: dict[Any, Any]) -> Any:
    container.clear()
    if isinstance(container, list):
        container.extend(items.values())
    else:
        for key, each in items.items():  # a Counter's `update` would add
            container[key] = each
    return container


def _has_shards(value: Any) -> bool:
    return isinstance(value, DTensor) or any(map(_has_shards, _items(value).values()))


def outline_of(value: Any, prefix: str = "") -> Any:
    if not _is_nested(value):
        if isinstance(value, list | tuple) and _has_shards(value):
            raise ArgumentError(
                f"{prefix[:-1]!r} has a DTensor in a tuple, of which only one rank's shard would "
                "be stored; use a list"
            )
        return prefix[:-1]
    items = {key: outline_of(each, f"{prefix}{key!s}.") for key, each in _items(value).items()}
    if isinstance(value, list):
        return list(items.values())
    is_standard = type(value) in (OrderedDict, Counter) or (
        type(value) is defaultdict and value.default_factory in (int, float, list, dict, set)
    )
    return _filled(copy.copy(value), items) if is_standard else items


def names_in(outline: Any) -> Iterator[str]:
    if isinstance(outline, str):
        yield outline
    for each in _items(outline).values():
        yield from names_in(each)


def merged(first: Any, second: Any) -> Any:
    """Of two ranks' outlines."""
    if isinstance(first, str) or isinstance(first, list) != isinstance(second, list):
        return first
    items = _items(first)
    for key, each in _items(second).items():
        items[key] = merged(items[key], each) if key in items else each
    return _filled(copy.copy(first), items)


class Restoration:
    """Matches an outline with a state to fill, and puts the loaded values in their places."""

    def __init__(self, optional: set[str]) -> None:
        self._optional = optional
        """Other ranks' values, which are loaded only if the state has a place for them."""
        self._filled: set[int] = set()
        self.values: dict[str, Any] = {}
        """By flat name: what the state has there, if anything. Load into this."""

    def _is_optional(self, outline: Any) -> bool:
        names = set(names_in(outline))
        return bool(names) and names <= self._optional

    def match(self, outline: Any, given: Any, prefix: str = "") -> Callable[[], Any]:
        """Returns a function to call after the load. At the top, `given` chooses the entries."""
        if isinstance(outline, str):
            self.values[outline] = given
            return lambda: self.values[outline]
        stored, is_list = _items(outline), isinstance(outline, list)
        places = {str(key): (key, each) for key, each in _items(given).items()}
        if prefix.endswith(".state.") and given == {} and any(map(_items, stored.values())):
            raise ArgumentError(
                f"the checkpoint has {prefix[:-1]!r}, but that state is empty in `into`; take it "
                "from torch.distributed.checkpoint.state_dict.get_state_dict, which creates it"
            )
        may_skip, parts = bool(places) and not is_list, {}
        for key, inner in stored.items():
            if str(key) in places:
                own_key, place = places.pop(str(key))
                # A folder that dcp alone wrote has only text as keys.
                kept = own_key if isinstance(key, str) else key
                parts[kept] = self.match(inner, place, f"{prefix}{key}.")
            elif given is None or (prefix and not (may_skip and self._is_optional(inner))):
                parts[key] = self.match(inner, None, f"{prefix}{key}.")
        for name, (_, place) in places.items():
            if not isinstance(place, Mapping) or place:
                raise ArgumentError(f"`into` has {prefix + name!r}, but the checkpoint does not")
        is_usable = isinstance(given, list if is_list else MutableMapping)
        container = given if is_usable and id(given) not in self._filled else copy.copy(outline)
        self._filled.add(id(container))
        return lambda: _filled(container, {key: part() for key, part in parts.items()})
