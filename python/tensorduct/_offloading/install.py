"""Replacing a model's tensors: most parameters by offloaded tensors, and the rest by values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .._errors import ArgumentError
from . import file_guard, whole_changes
from .scheduler import Scheduler
from .tensor import OffloadedTensor, foreign_attributes, stand_in
from .weight import Load, Weight

# Their fused kernels take the weights of their children too.
_FUSED = torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer
# Vectors cost more to schedule than to keep, so they may take this part of the spare budget.
_VECTORS_SHARE = 1 / 4
# Modules may write to their buffers, so these stay. But matrices that take more of the spare budget
# than this are likely to be weights, as those of quantised models are.
_BUFFERS_SHARE = 1 / 2


@dataclass(eq=False)
class Slot:
    """A parameter or a buffer. A tied one has several places."""

    tensor: torch.Tensor
    owner: torch.nn.Module
    """Its weights are in memory together."""
    may_offload: bool = True
    is_buffer: bool = False
    names: list[str] = field(default_factory=list)
    places: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    weight: Weight | None = None
    """None if it keeps its present values."""


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied tensors."""
    if isinstance(tensor, OffloadedTensor) and not tensor.steps:
        return tensor.offloaded
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def slots_of(model: torch.nn.Module) -> list[Slot]:
    slots: dict[object, Slot] = {}
    owners: dict[torch.nn.Module, torch.nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _FUSED) and module not in owners:
            owners.update(dict.fromkeys(module.modules(), module))
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            slot = slots.setdefault(_identity(tensor), Slot(tensor, owners.get(module, module)))
            slot.names.append(f"{path}.{name}" if path else name)
            slot.places.append((module, name))
            slot.is_buffer |= name in module._buffers
            if isinstance(module, torch.nn.RNNBase):  # cuDNN takes the addresses of its weights
                slot.may_offload = False
    return list(slots.values())


def _bytes_of(slots: Sequence[Slot]) -> int:
    return sum(each.tensor.numel() * each.tensor.element_size() for each in slots)


def _by_owner(slots: Sequence[Slot]) -> list[list[Slot]]:
    modules: dict[torch.nn.Module, list[Slot]] = {}
    for slot in slots:
        modules.setdefault(slot.owner, []).append(slot)
    return list(modules.values())


def _choose_offloaded(slots: Sequence[Slot], budget: int) -> list[Slot]:
    chosen = [each for each in slots if each.weight and each.may_offload and each.tensor.numel()]
    chosen = [each for each in chosen if not each.is_buffer or each.tensor.dim() > 1]
    fixed = _bytes_of(slots) - _bytes_of(chosen)
    largest = max(_by_owner(chosen), key=_bytes_of, default=[])
    least = fixed + _bytes_of(largest)
    if budget < least:
        module = f", that of {largest[0].names[0]!r}," if largest else ""
        raise ArgumentError(
            f"budget is {budget} bytes, but must be at least {least}: the largest module{module} "
            f"takes {least - fixed}, and the tensors that cannot be offloaded take {fixed}. Those "
            "are buffers of one dimension, weights of RNNs, and what no file holds in that form"
        )
    spare, buffer_bytes = budget - least, _bytes_of([each for each in chosen if each.is_buffer])
    if buffer_bytes <= spare * _BUFFERS_SHARE:
        chosen, spare = [each for each in chosen if not each.is_buffer], spare - buffer_bytes
    matrices = [each for each in chosen if each.tensor.dim() > 1]
    vector_bytes = _bytes_of(chosen) - _bytes_of(matrices)
    return matrices if vector_bytes <= spare * _VECTORS_SHARE else chosen


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.clone() if isinstance(tensor, OffloadedTensor) else tensor.to(device)


def _put(slot: Slot, value: torch.Tensor) -> None:
    """Keeps the identity of a tensor where torch can, since other objects may refer to it."""
    for module, name in slot.places:
        old = getattr(module, name)
        new = value.detach()
        if name in module._parameters:
            new = torch.nn.Parameter(new, old.requires_grad)
        vars(new).update(foreign_attributes(old))
        try:
            torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
        except RuntimeError:  # a weak reference or an autograd graph holds it
            for other, other_name in slot.places:
                if getattr(other, other_name) is old:
                    setattr(other, other_name, new)
            if not isinstance(old, OffloadedTensor):  # so that nothing computes with old values
                old.data = old.new_empty(0)


class _EndOfPass:
    """A forward hook. A deep copy of the model has all the values, and so has a pickle."""

    def __init__(self, scheduler: Scheduler | None = None) -> None:
        self._scheduler = scheduler

    def __call__(self, *_: object) -> None:
        if self._scheduler:
            self._scheduler.end_pass()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def install(
    models: Sequence[torch.nn.Module],
    slots: Sequence[Slot],
    device: torch.device,
    budget: int,
    pinned: int,
) -> Scheduler | None:
    """The models share the budget. If it is too small or a read fails, they are left unchanged."""
    offloaded = _choose_offloaded(slots, budget)
    chosen = set(offloaded)
    kept = [each for each in slots if each not in chosen]
    weights = [each.weight for each in kept if each.weight]
    with torch.inference_mode(False), torch.no_grad():
        loaded = iter(Load(weights).wait() if weights else ())
        values = [next(loaded) if each.weight else _moved(each.tensor, device) for each in kept]
        modules = [[each.weight for each in own if each.weight] for own in _by_owner(offloaded)]
        room, pinned = budget - _bytes_of(kept), pinned if device.type == "cuda" else 0
        scheduler = Scheduler(modules, room, pinned) if modules else None
        for slot, value in zip(kept, values, strict=True):
            if value is not slot.tensor:
                _put(slot, value)
        for slot in offloaded:
            assert slot.weight
            _put(slot, stand_in(slot.weight))
    if not scheduler:
        return None
    file_guard.protect(scheduler, {each.catalog for own in modules for each in own})
    hook = _EndOfPass(scheduler)
    for model in models:
        whole_changes.guard(model)
        if not isinstance(model, _FUSED):  # a hook would turn its fused kernel off
            model.register_forward_hook(hook)
    return scheduler
