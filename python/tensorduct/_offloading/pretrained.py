"""`budget=` of `from_pretrained`.

The library's loader is given offloaded tensors in place of values. So it still renames, casts and
ties them, and the model that it returns tells which stored tensor each parameter is.
"""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._engine.sizes import size_in_bytes
from .._errors import ArgumentError, UnsupportedError
from .._frameworks.torch_adapter import resolve_device
from .._loading import name_rules
from .._loading.catalog import Catalog
from .._loading.tensor_specs import narrowed
from . import whole_changes
from .install import Slot, install, slots_of
from .quantised import keep_compressed
from .tensor import OffloadedTensor, stand_in
from .weight import Weight

# A pipeline's own code lies between its call and the calls for its models.
_active: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("on", default=None)


def is_active() -> bool:
    """Whether this thread is within a call that has a budget."""
    return _active.get() is not None


def refuse_if_active(name: Any, reason: object) -> None:
    """For a model that the stock code would have to read."""
    if is_active():
        raise UnsupportedError(f"{name}: the weights cannot stay in their files: {reason}")


def stored_tensor(catalog: Catalog, name: str, dtype: Any) -> torch.Tensor:
    """Offloaded, unless only torch can cast it to `dtype`, which may be None."""
    device, stored = _active.get(), catalog.entry(name)[1]
    assert device is not None
    wanted = stored if dtype is None else name_rules.dtype_name(dtype)
    # Some versions of torch round a float64 twice, and the result is to equal theirs.
    is_served = stored != "float64" and name_rules.can_deliver(stored, wanted)
    spec = narrowed(catalog, name, ..., wanted if is_served else stored, device)
    tensor = stand_in(Weight(catalog, spec, device)).to(dtype=dtype)
    return tensor.clone() if name.endswith(".qzeros") else tensor  # GPTQ's loader changes these


def _only_device(device_map: Any) -> torch.device:
    devices = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if len(devices) != 1 or devices & {"auto", "balanced", "balanced_low_0", "sequential", "disk"}:
        raise ArgumentError(
            f'device_map is {device_map!r}, but with a budget it must be one device, such as "cuda"'
        )
    (device,) = devices
    return resolve_device("cpu" if device is None else device)


def _is_new(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, OffloadedTensor) and tensor.offloaded.fetch is None


def _new_models(outcome: Any) -> list[torch.nn.Module]:
    """A pipeline's components that the caller gave are left as they are."""
    first = outcome[0] if isinstance(outcome, tuple) else outcome  # with output_loading_info
    parts = [first] if isinstance(first, torch.nn.Module) else first.components.values()
    models = dict.fromkeys(each for each in parts if isinstance(each, torch.nn.Module))
    return [each for each in models if any(map(_is_new, [*each.parameters(), *each.buffers()]))]


def _paired(slot: Slot) -> Slot:
    if isinstance(slot.tensor, OffloadedTensor) and not slot.tensor.steps:
        slot.weight = slot.tensor.offloaded
    return slot


def with_budget(
    load: Callable[[], Any], budget: int | str | None, pinned: int | str, device_map: Any
) -> Any:
    """What `load` returns: a model, or a pipeline whose models share the budget."""
    pinned_bytes = size_in_bytes("pinned", pinned, 0)
    if budget is None:
        if pinned_bytes:
            raise ArgumentError(f"pinned is {pinned!r}, but there is no budget")
        return load()
    nbytes, device = size_in_bytes("budget", budget, 0), _only_device(device_map)
    token = _active.set(device)
    try:
        outcome = load()
    finally:
        _active.reset(token)
    models = _new_models(outcome)
    slots = [_paired(slot) for each in models for slot in slots_of(each)]
    if scheduler := install(models, slots, device, nbytes, pinned_bytes):
        for model in models:
            keep_compressed(model)
        if hasattr(outcome, "components"):
            whole_changes.guard_pipeline(outcome)
        scheduler.forget_uses()
    return outcome
