"""Arguments that may differ from tensor to tensor: one value, or a rule by name."""

import fnmatch
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from .. import _native
from .._errors import ArgumentError, MissingTensorError
from .catalog import Catalog

ITEM_BYTES = _native.dtype_sizes()
CASTABLE = frozenset(["float64", "float32", "float16", "bfloat16"])
_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


def is_rule(argument: Any) -> bool:
    if argument is None or type(argument) is str:  # the check for a Mapping is slow
        return False
    # NumPy's and JAX's dtypes can be called too.
    return isinstance(argument, Mapping) or (callable(argument) and not isinstance(argument, type))


def _modules_around(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _look_up(rule: Mapping[str, Any], patterns: list[str], name: str) -> Any:
    if name in rule:
        return rule[name]
    keys = [module for module in _modules_around(name) if module in rule]
    keys += [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)]
    return rule[max(keys, key=len)] if keys else None


def _is_pattern(key: str) -> bool:
    return not set(key).isdisjoint("*?[")


def by_name(argument: Any) -> Callable[[str], Any]:
    """Of a mapping's keys, the name itself wins, and then the longest module or pattern."""
    if isinstance(argument, Mapping):
        if not all(isinstance(key, str) for key in argument):
            raise ArgumentError(f"the keys of a rule must be names, unlike {list(argument)}")
        patterns = [key for key in argument if _is_pattern(key)]
        return lambda name: _look_up(argument, patterns, name)
    rule: Callable[[str], Any] = argument if is_rule(argument) else lambda _: argument
    return rule


def dtype_name(dtype: Any) -> str:
    """PyTorch's name for any framework's dtype."""
    name = str(dtype).removeprefix("torch.")
    if name not in ITEM_BYTES and not isinstance(dtype, str):
        import numpy  # not at the top: it is slow to import, and starts threads

        with suppress(TypeError):
            name = numpy.dtype(dtype).name
    if name not in ITEM_BYTES:
        raise ArgumentError(f"dtype is {dtype!r}, but must be a dtype or a name such as 'bfloat16'")
    return name


def can_deliver(stored: str, wanted: str) -> bool:
    return stored == wanted or (stored in CASTABLE and wanted in CASTABLE)


def check_cast(stored: str, wanted: str) -> None:
    """For a cast that is asked of this very tensor."""
    if not can_deliver(stored, wanted) and not (stored in _INTEGERS and wanted in CASTABLE):
        raise ArgumentError(
            f"cannot cast {stored} to {wanted}: "
            "casts are among float64, float32, float16 and bfloat16, and from integers to those"
        )


def _unknown_keys(catalog: Catalog, argument: Any) -> list[str]:
    """The keys that are not patterns, and name neither a stored tensor nor a module around one."""
    keys = argument if isinstance(argument, Mapping) else ()
    others = [key for key in keys if key and key not in catalog.entries and not _is_pattern(key)]
    if not others:
        return []
    parents = {name.rpartition(".")[0] for name in catalog.entries}
    modules = parents.union(*map(_modules_around, parents))
    return [key for key in others if key not in modules]


def _refuse_keys(catalog: Catalog, keyword: str, unknown: list[str]) -> None:
    if unknown:
        cause = catalog.omitted.get(unknown[0], "there is no such tensor or module")
        raise MissingTensorError(f"{catalog.path}: {keyword} names {unknown[0]!r}, but {cause}")


def cast_rule(catalog: Catalog, dtype: Any, is_for_all: bool = False) -> Callable[[str], Any]:
    """What cannot or must not be cast is left alone, unless a mapping names that very tensor."""
    if dtype is not None and not is_rule(dtype):
        try:
            dtype = dtype_name(dtype)
            check_cast("float32", dtype)
        except ArgumentError as error:
            raise catalog.with_path(error) from None
    rule, named = by_name(dtype), dtype if isinstance(dtype, Mapping) else ()
    if dtype is None:
        return rule
    _refuse_keys(catalog, "dtype", _unknown_keys(catalog, dtype))
    if is_for_all:
        return rule
    handle = catalog.handle()

    def may_cast(name: str) -> bool:
        return catalog.entry(name)[1] in CASTABLE and not _native.no_cast_reason(handle, name)

    return lambda name: rule(name) if name in named or may_cast(name) else None


def check_implied_cast(catalog: Catalog, name: str, wanted: str) -> None:
    """For a cast that only a destination's dtype asks for."""
    if reason := _native.no_cast_reason(catalog.handle(), name):
        stored = catalog.entry(name)[1]
        raise ArgumentError(
            f"it is not cast to its {wanted} destination, since {reason}; make the destination "
            f"{stored}, or load it with dtype={{{name!r}: {wanted!r}}}"
        )


def index_rule(catalog: Catalog, slices: Any) -> Callable[[str], Any]:
    rule = by_name(slices)
    _refuse_keys(catalog, "slices", _unknown_keys(catalog, slices))
    return lambda name: ... if (index := rule(name)) is None else index


def device_rule(catalog: Catalog, device: Any) -> Callable[[str], Any]:
    """accelerate's device maps also name modules that store nothing. Such a key is accepted
    if every tensor has a device, and the key overrides no other."""
    rule, unknown = by_name(device), _unknown_keys(catalog, device)
    if unknown and all(rule(name) is not None for name in catalog.entries):
        others = by_name(dict.fromkeys(device.keys() - set(unknown), True))
        unknown = [key for key in unknown if others(key)]
    _refuse_keys(catalog, "device", unknown)
    return rule
