"""Giving memory to a module's meta tensors, for `load_into(device=...)`."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, UnsupportedError
from .._frameworks import ties
from .._loading import name_rules
from .._loading.catalog import Catalog
from .._loading.new_tensors import Allocators, allocate
from .._loading.options import LoadOptions
from .._loading.tensor_specs import TensorSpec
from .held_tensors import held_tensors
from .matching import Match, Rules, UnmatchedNames, listing, renamed
from .module_hooks import Loader

_HELD = "held tensor"
META_ADVICE = (
    "a model computes such tensors as it is built, so create them on a real device. accelerate's "
    "init_empty_weights does that, unlike torch.device('meta'), and so does our from_pretrained"
)


class _Attribute(NamedTuple):
    """Where a module keeps a meta tensor."""

    name: str
    table: dict[str, Any]
    key: str
    meta: torch.Tensor
    is_persistent: bool


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _storage_of(tensor: torch.Tensor) -> int:
    """Meta storages have no address, but tied tensors share one all the same."""
    return int(tensor.untyped_storage()._cdata)


def _meta_attributes(module: torch.nn.Module) -> Iterator[_Attribute]:
    found = set()
    for path, part in module.named_modules(remove_duplicate=False):
        tables: list[dict[str, Any]] = [part._parameters, part._buffers, vars(part)]
        for table in tables:
            for key, value in table.items():
                if _is_meta(value) and value.grad_fn is None:
                    is_kept = (
                        table is not vars(part) and key not in part._non_persistent_buffers_set
                    )
                    found.add(id(value))
                    yield _Attribute(f"{path}.{key}" if path else key, table, key, value, is_kept)
    for name, tensor in held_tensors(module):
        if (
            tensor.is_meta and id(tensor) not in found
        ):  # it is filled in place, so it needs no table
            yield _Attribute(name, {_HELD: tensor}, _HELD, tensor, False)


def _check_plain(catalog: Catalog, attribute: _Attribute) -> None:
    meta = attribute.meta
    is_wrapper = type(meta).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or meta.layout != torch.strided or torch.nn.parameter.is_lazy(meta):
        raise UnsupportedError(
            f"{catalog.path}: {attribute.name!r} is a {type(meta).__name__} of no plain layout on "
            "'meta'; give it memory first, as with the module's to_empty"
        )


def _like(meta: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """With the same class, layout and attributes, in the storage of `memory`."""
    data = memory.new_empty(0, dtype=meta.dtype)
    data.set_(memory.untyped_storage(), meta.storage_offset(), meta.shape, meta.stride())
    tensor = torch.Tensor._make_subclass(type(meta), data, meta.requires_grad)
    vars(tensor).update(vars(meta))
    return tensor


def _replacements(metas: list[torch.Tensor], memory: torch.Tensor) -> dict[int, torch.Tensor]:
    """By id. Equal views become one object: under accelerate's init_empty_weights, tying a
    parameter makes a second one, which would get a gradient of its own."""
    made: dict[object, torch.Tensor] = {}
    replacements = {}
    for meta in metas:
        layout = meta.dtype, meta.storage_offset(), meta.shape, meta.stride()
        key = type(meta), meta.requires_grad, layout
        if key not in made:
            made[key] = _like(meta, memory)
        replacements[id(meta)] = made[key]
    return replacements


def _fill_in_place(meta: torch.Tensor, filled: torch.Tensor) -> bool:
    """Other objects may refer to the meta tensor, and torch computes garbage from one. So if it
    cannot take the memory, it loses its elements, and using it is an error."""
    try:
        torch.utils.swap_tensors(meta, _like(meta, filled))  # type: ignore[no-untyped-call]
    except RuntimeError:  # a weak reference or an autograd graph holds it
        meta.data = meta.new_empty(0)
        return False
    return True


class MetaMatch:
    """A `Match` for a module with meta tensors. They are replaced only by `conclude`, so a load
    that fails leaves no uninitialised memory in the module."""

    def __init__(self, catalog: Catalog, module: Any, rules: Rules, options: LoadOptions) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ArgumentError(
                f"{catalog.path}: device is for the meta tensors of a torch module, "
                f"but tensors is a {type(module).__name__}"
            )
        self._catalog, self._is_strict = catalog, rules.strict
        self._attributes = list(_meta_attributes(module))
        for attribute in self._attributes:
            _check_plain(catalog, attribute)
        self._new: dict[int, torch.Tensor] = {}  # by the id of the meta tensor
        try:
            self._make_tensors(module, renamed(catalog, rules.rename), options)
            self._install()
            self._state = module.state_dict()
            self._match = Match(catalog, module, self._state, rules, options)
            self._check(self._left_empty(self._match.missing))
        except BaseException:
            vars(self).pop("_state", None)
            vars(self).pop("_match", None)
            self._new.clear()  # the traceback holds this object, and a retry needs the memory
            raise
        finally:
            self._restore(self._attributes)
        self.fills = self._match.fills

    def _make_tensors(
        self, module: torch.nn.Module, stored: Collection[str], options: LoadOptions
    ) -> None:
        """For what is stored, and for what the module's own loading code may fill."""
        state, loader = module.state_dict(), Loader(module)
        loaded = {_storage_of(state[name]) for name in stored if _is_meta(state.get(name))}
        sharing: dict[int, list[_Attribute]] = {}
        for each in self._attributes:
            if each.meta.grad_fn is None:  # one that was computed from parameters stays empty
                sharing.setdefault(_storage_of(each.meta), []).append(each)
        device_of = name_rules.by_name(options.device)
        specs, groups = [], {}
        for storage, group in sharing.items():
            adaptable = (each.is_persistent and loader.adapter_of(each.name) for each in group)
            if storage in loaded or any(isinstance(path, str) for path in adaptable):
                name, nbytes = group[0].name, group[0].meta.untyped_storage().nbytes()
                specs.append(TensorSpec(name, "uint8", (nbytes,), nbytes, b"", device_of(name)))
                groups[name] = group
        allocators = Allocators(self._catalog, options)
        for device, run in itertools.groupby(specs, lambda spec: spec.device):
            allocator = allocators.on(device)
            with allocator.active():
                for spec in allocator.reserving(run):
                    memory = allocate(self._catalog, allocator, spec)[0]
                    group = groups[spec.name]
                    if _storage_of(group[0].meta) not in loaded:
                        memory.zero_()  # loading code may keep it, as BatchNorm does its counter
                    self._new |= _replacements([each.meta for each in group], memory)

    def _install(self) -> None:
        for each in self._attributes:
            each.table[each.key] = self._new.get(id(each.meta), each.meta)

    @staticmethod
    def _restore(attributes: list[_Attribute]) -> None:
        for each in attributes:
            if each.table.get(each.key) is not None:
                each.table[each.key] = each.meta

    def _left_empty(self, missing: Collection[str]) -> list[_Attribute]:
        """Call it while the new tensors are installed."""
        absent = set(missing)
        state: Mapping[str, Any] = self._state
        filled = {name: each for name, each in state.items() if name not in absent}
        plain = {name: each for name, each in state.items() if type(each) is torch.Tensor}
        whole = {_storage_of(each) for name, each in plain.items() if name not in absent}
        whole -= {_storage_of(each) for name, each in plain.items() if name in absent}

        def is_filled(attribute: _Attribute) -> bool:
            present = attribute.table.get(attribute.key)
            if present is not self._new.get(id(attribute.meta)):  # unless a hook has set it
                return not _is_meta(present)
            # state_dict may give it other names, or give it in parts.
            return present is None or (attribute.is_persistent and _storage_of(present) in whole)

        doubtful = {each.name: each for each in self._attributes if not is_filled(each)}
        tensors = {name: each.table[each.key] for name, each in doubtful.items()}
        names = ties.unfilled_names(filled | tensors, filled)
        return [each for name, each in doubtful.items() if name in names or tensors[name].is_meta]

    def _check(self, empty: list[_Attribute]) -> None:
        if self._is_strict and empty:
            raise ArgumentError(
                f"{self._catalog.path}: the checkpoint has no values for "
                f"{listing('on the meta device', [each.name for each in empty])}; "
                f"{META_ADVICE}. Or pass strict=False, and set them afterwards"
            )

    def _keep_identities(self, attributes: list[_Attribute]) -> None:
        filled = [
            each
            for each in attributes
            if id(each.meta) in self._new and each.table.get(each.key) is self._new[id(each.meta)]
        ]
        metas = {id(each.meta): each.meta for each in filled}
        kept: dict[int, torch.Tensor] = {}  # by the id of the new tensor
        # Views come first, since each holds its base.
        for meta in sorted(metas.values(), key=lambda each: each._base is None):
            new = self._new[id(meta)]
            with torch.inference_mode(new.is_inference()):
                if _fill_in_place(meta, new):
                    kept.setdefault(id(new), meta)
        for each in filled:
            new = each.table[each.key]
            each.table[each.key] = kept.get(id(new), new)

    def conclude(self) -> UnmatchedNames:
        try:
            self._install()
            missing, unexpected = self._match.conclude()
            empty = self._left_empty(missing)
            self._check(empty)
        except BaseException:
            self._restore(self._attributes)
            raise
        self._restore(empty)
        self._keep_identities(self._attributes)
        names = dict.fromkeys([*missing, *(each.name for each in empty)])
        return UnmatchedNames(list(names), unexpected)
