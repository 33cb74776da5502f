"""Pairing a checkpoint's tensors with the destinations of `load_into`."""

import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _frameworks
from .._errors import ArgumentError
from .._frameworks import ties
from .._loading import name_rules, tensor_specs
from .._loading.catalog import Catalog
from .._loading.new_tensors import allocate
from .._loading.options import LoadOptions
from . import destinations, module_versions
from .destinations import Fill

if TYPE_CHECKING:
    from .module_hooks import Loader

Rename = Callable[[str], str | None] | Mapping[str, str | None] | None


class UnmatchedNames(NamedTuple):
    """What `load_into` could not pair up."""

    missing: list[str]
    """Destinations that the checkpoint did not fill."""
    unexpected: list[str]
    """Stored tensors that had no destination."""


class Rules(NamedTuple):
    """How stored tensors are paired with destinations."""

    strict: bool
    rename: Rename
    cast: bool


def state_of(target: Any) -> Mapping[str, Any]:
    if not isinstance(target, Mapping) and not hasattr(target, "state_dict"):
        raise ArgumentError(f"tensors must be a mapping or a module, not {type(target)}")
    return target if isinstance(target, Mapping) else target.state_dict()


def renamed(catalog: Catalog, rename: Rename) -> dict[str, str]:
    """The stored names, by their new ones."""
    catalog.check_complete()
    stored_as: dict[str, str] = {}
    for stored in catalog.entries:
        name = rename(stored) if callable(rename) else (rename or {}).get(stored, stored)
        if name is not None and stored_as.setdefault(name, stored) != stored:
            raise ArgumentError(
                f"{catalog.path}: {stored_as[name]!r} and {stored!r} are both renamed to {name!r}"
            )
    return stored_as


def listing(label: str, names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
    return f"{len(names)} {label} ({shown})" if names else f"0 {label}"


def _parts_holding(catalog: Catalog, names: list[str]) -> list[str]:
    """The parts that have the most of these names, if that is at least half of them."""
    wanted = set(names)
    counts = Counter(
        stored[: separator.start()]
        for stored in catalog.entries
        for separator in re.finditer("[./]", stored)
        if stored[separator.end() :] in wanted
    )
    most = max(counts.values(), default=0)
    return [part for part, count in counts.items() if part and count == most >= len(wanted) / 2]


def _advice_on_parts(catalog: Catalog, names: list[str]) -> str:
    outer = f"{catalog.part.rstrip('./')}." if catalog.part else ""
    choices = " or ".join(f"part={outer + part!r}" for part in _parts_holding(catalog, names)[:4])
    return choices and f"; the stored names have a prefix, so pass {choices}"


def _is_extra_state(name: Any) -> bool:
    return isinstance(name, str) and (name == "_extra_state" or name.endswith("._extra_state"))


def _loader_for(target: Any) -> "Loader | None":
    module_class: Any = getattr(sys.modules.get("torch.nn"), "Module", ())
    if not isinstance(target, module_class):
        return None
    from .module_hooks import Loader

    return Loader(target)


def _shape_of(tensor: Any) -> tuple[int, ...] | None:
    """None for what is no tensor, or a lazy one."""
    try:
        return tuple(tensor.shape)
    except (AttributeError, RuntimeError):
        return None


class Match:
    """Checks everything when it is made. Call `conclude` once `fills` are done."""

    def __init__(
        self,
        catalog: Catalog,
        target: Any,
        state: Mapping[str, Any],
        rules: Rules,
        options: LoadOptions,
    ) -> None:
        self._catalog, self._target, self._state = catalog, target, state
        self._rules, self._stream = rules, options.stream
        self._index_of = name_rules.index_rule(catalog, options.slices)
        self._stored_as = renamed(catalog, rules.rename)
        self._loader = _loader_for(target)
        self._loaded = {name: each for name, each in state.items() if name in self._stored_as}
        self._missing = ties.unfilled_names(state, self._loaded)
        unpaired = [name for name in self._stored_as if name not in self._loaded]
        self._present_versions = getattr(state, "_metadata", None) or {}
        self._versions = self._stored_versions()
        self._adapted = self._parts_to_adapt(unpaired)
        self._check_extra_state()
        self._check_kinds()
        for name in [*self._loaded, *unpaired] if self._loader else ():
            if self._needs_new_tensor(name):
                self._loaded[name] = self._new_tensor(name)
        fills = [fill for name, each in self._loaded.items() for fill in self._describe(name, each)]
        self._unmatched = UnmatchedNames(
            [name for name in self._missing if not self._is_adapted(name)],
            [self._stored_as[name] for name in unpaired if name not in self._loaded],
        )
        self._check_names(self._unmatched)
        self.fills = destinations.resolve_overlaps(catalog, fills)

    @property
    def missing(self) -> list[str]:
        """As far as is known before the module's own loading code has run."""
        return self._unmatched.missing

    def _describe(self, name: str, tensor: Any) -> list[Fill]:
        stored, may_cast = self._stored_as[name], self._rules.cast
        index = self._index_of(stored)
        return destinations.describe(self._catalog, stored, index, tensor, self._stream, may_cast)

    def _spec(self, name: str) -> tensor_specs.TensorSpec:
        stored = self._stored_as[name]
        return tensor_specs.narrowed(self._catalog, stored, self._index_of(stored), None, None)

    def _stored_versions(self) -> module_versions.Versions:
        """Empty where no code would read them."""
        loader = self._loader
        is_read = loader.can_adapt if loader else self._target is not self._state
        return module_versions.stored_in(self._catalog, self._stored_as) if is_read else {}

    def _versions_to_give(self) -> module_versions.Versions:
        """Where none is stored, a module that the checkpoint fits is taken to be up to date."""
        present = self._present_versions.items()
        fitting = {path: each for path, each in present if not self._is_adapted(f"{path}.")}
        return fitting | self._versions

    def _parts_to_adapt(self, unpaired: list[str]) -> set[str]:
        """The submodules that the checkpoint does not fit, by names, shapes or versions, and whose
        own code may make it fit."""
        loader = self._loader
        if loader is None or not loader.can_adapt:
            return set()
        reshaped = [
            name
            for name, tensor in self._loaded.items()
            if loader.adapter_of(name) is not None
            and not _is_extra_state(name)
            and _shape_of(tensor) != self._spec(name).shape
        ]
        outdated = [
            f"{path}."
            for path, present in self._present_versions.items()
            if self._versions.get(path, present) != present
        ]
        parts = map(loader.adapter_of, [*self._missing, *unpaired, *reshaped, *outdated])
        return {part for part in parts if part is not None}

    def _is_adapted(self, name: str) -> bool:
        return bool(
            self._adapted and self._loader and self._loader.adapter_of(name) in self._adapted
        )

    def _needs_new_tensor(self, name: str) -> bool:
        """Extra state may have any shape. Code that adapts a checkpoint may move values between
        names, so it must not be given the memory that it is to fill."""
        if name in self._state and _is_extra_state(name):
            return True
        return self._is_adapted(name) and not _frameworks.is_sharded(self._state.get(name))

    def _new_tensor(self, name: str) -> Any:
        spec = self._spec(name)
        present: Any = self._state.get(name)
        is_extra = _is_extra_state(name)
        if not is_extra and _shape_of(present) == spec.shape:
            self._describe(name, present)  # for its checks
        device = present.device if is_extra and getattr(present, "is_cuda", False) else "cpu"
        allocator = _frameworks.allocator_for("torch", device, self._stream)
        return allocate(self._catalog, allocator, spec)[0]

    def _check_extra_state(self) -> None:
        is_state_dict = self._target is self._state and hasattr(self._state, "_metadata")
        if name := is_state_dict and next(filter(_is_extra_state, self._loaded), None):
            raise ArgumentError(
                f"{self._catalog.path}: {name!r} is only a copy of a module's extra state; "
                "pass the module and not its state_dict(), so that set_extra_state is called"
            )

    def _check_kinds(self) -> None:
        """Names the cause where a destination is missing because it is no plain tensor."""
        for name in self._missing:
            value = self._state[name]
            is_quantised = getattr(value, "is_quantized", False)
            if _is_extra_state(name) or (hasattr(value, "shape") and not is_quantised):
                continue
            is_nested = isinstance(value, Mapping | list | tuple)
            if not (is_nested or is_quantised) or not (
                self._rules.strict or self._is_adapted(name)
            ):
                continue
            part = next((each for each in self._stored_as if each.startswith(f"{name}.")), None)
            if part is None:
                continue
            kind = "quantised tensor" if is_quantised else type(value).__name__
            advice = "use tensorduct.torch.load and load_state_dict"
            if self._target is self._state and is_nested:
                advice = f"give each tensor under its full name, or {advice}"
            raise ArgumentError(
                f"{self._catalog.path}: {name!r} is a {kind}, which is stored in parts such as "
                f"{self._stored_as[part]!r}, but load_into fills only plain tensors; {advice}"
            )

    def _check_names(self, unmatched: UnmatchedNames) -> None:
        if not self._rules.strict or not any(unmatched):
            return
        advice = ""
        if any(map(_is_extra_state, unmatched.missing)):
            advice = (
                "; extra state that is no tensor needs tensorduct.torch.load and load_state_dict"
            )
        if self._rules.rename is None and len(self._missing) > len(self._state) / 2:
            advice = _advice_on_parts(self._catalog, list(self._state)) or advice
        raise ArgumentError(
            f"{self._catalog.path}: the names do not match: "
            f"{listing('missing', unmatched.missing)}, "
            f"{listing('unexpected', unmatched.unexpected)}{advice}"
        )

    def conclude(self) -> UnmatchedNames:
        """Give a module what was loaded, if filling its tensors was not all."""
        loader = self._loader
        if loader is None:
            if self._target is not self._state and hasattr(self._target, "load_state_dict"):
                given: Any = self._state
                if self._versions:
                    given = OrderedDict(given)
                    given._metadata = self._versions_to_give()
                self._target.load_state_dict(given)
            return self._unmatched
        if not loader.is_needed and not self._adapted:
            return self._unmatched
        try:
            missing, unexpected = loader.deliver(self._loaded, self._versions_to_give())
        except (RuntimeError, KeyError) as error:  # a shape that no hook has adapted, say
            cause = str(error)
            if isinstance(error, KeyError):
                cause = f"the module's loading code needs {error}, which is no stored tensor"
            raise ArgumentError(f"{self._catalog.path}: load_state_dict failed: {cause}") from error
        tied = self._state.keys() - self._loaded.keys() - set(self._missing)
        unmatched = UnmatchedNames(
            self._unmatched.missing
            + [each for each in missing if self._is_adapted(each) and each not in tied],
            self._unmatched.unexpected + [self._stored_as.get(name, name) for name in unexpected],
        )
        self._check_names(unmatched)
        return unmatched
