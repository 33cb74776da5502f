"""Finding each of a model's tensors in a checkpoint."""

from collections.abc import Sequence

import torch

from .._errors import ArgumentError, Error, UnsupportedError
from .._in_place.held_tensors import held_tensors
from .._in_place.matching import Rename, listing, renamed
from .._in_place.meta_tensors import META_ADVICE
from .._loading import name_rules
from .._loading.catalog import Catalog
from .._loading.tensor_specs import narrowed
from .install import Slot
from .tensor import OffloadedTensor
from .weight import Weight


def weight_of(catalog: Catalog, name: str, like: torch.Tensor, device: torch.device) -> Weight:
    """The stored tensor, with the dtype and the strides of `like`."""
    _, stored, shape, _ = catalog.entry(name)
    dtype = name_rules.dtype_name(like.dtype)
    try:
        if shape != like.shape or not name_rules.can_deliver(stored, dtype):
            raise ArgumentError(
                f"it is {stored} {list(shape)}, but the model's is {dtype} {list(like.shape)}"
            )
        if dtype != stored:
            name_rules.check_implied_cast(catalog, name, dtype)
    except Error as error:
        raise catalog.with_tensor(name, error) from None
    dense = torch.empty_like(like, device="meta").stride()
    strides = None if dense == torch.empty(shape, device="meta").stride() else dense
    return Weight(catalog, narrowed(catalog, name, ..., dtype, device), device, strides)


def _check_plain(slot: Slot) -> None:
    tensor, name = slot.tensor, slot.names[0]
    if isinstance(tensor, OffloadedTensor):
        raise ArgumentError(f"the model's {name!r} is offloaded already")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise UnsupportedError(f"the model's {name!r} is a {type(tensor).__name__} of its own kind")


def _check_no_hidden_state(model: torch.nn.Module, slots: Sequence[Slot]) -> None:
    """Each kind would keep its old values, or have none, unnoticed."""
    for path, module in model.named_modules():
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            raise UnsupportedError(f"the module {path!r} has extra state, which is not loaded")
    stored = {each.tensor.untyped_storage()._cdata: each for each in slots if each.weight}
    own = {id(getattr(module, name)) for each in slots for module, name in each.places}
    for name, tensor in held_tensors(model):
        if id(tensor) in own:  # it keeps its identity
            continue
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        has_storage = is_plain and tensor.layout == torch.strided
        if has_storage and (slot := stored.get(tensor.untyped_storage()._cdata)):
            raise UnsupportedError(
                f"{name!r} holds a tensor that is a view of {slot.names[0]!r}, and would keep the "
                "old values; make the view in forward, or after offloading"
            )
        if tensor.is_meta:
            raise ArgumentError(
                f"{name!r} holds a tensor on the meta device that is neither a parameter nor a "
                f"buffer, so no file holds it; {META_ADVICE}"
            )


def _is_saved(slot: Slot) -> bool:
    return any(name not in module._non_persistent_buffers_set for module, name in slot.places)


def pair(
    model: torch.nn.Module,
    slots: Sequence[Slot],
    catalog: Catalog,
    device: torch.device,
    strict: bool,
    rename: Rename,
) -> None:
    """Gives each slot its weight. Of tied names the last wins, as in `load_state_dict`."""
    stored_as = renamed(catalog, rename)
    for slot in slots:
        _check_plain(slot)
        names = [stored_as[name] for name in slot.names if name in stored_as]
        if names and (_is_saved(slot) or slot.tensor.is_meta):
            slot.weight = weight_of(catalog, names[-1], slot.tensor, device)
    absent = [each for each in slots if each.weight is None]
    missing = [each.names[0] for each in absent if strict and _is_saved(each)]
    if missing:
        raise ArgumentError(
            f"{catalog.path}: the names do not match: {listing('missing', missing)}"
        )
    if empty := [each.names[0] for each in absent if each.tensor.is_meta]:
        raise ArgumentError(
            f"{catalog.path}: the model has tensors on the meta device that no file holds: "
            f"{listing('in all', empty)}; {META_ADVICE}"
        )
    _check_no_hidden_state(model, slots)
