"""Calls that change or save many tensors, one after another.

A refusal in the middle of one would leave a model or a folder half changed. So all the weights that
the call needs are made writable before it starts.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import UnsupportedError
from .tensor import OffloadedTensor, weights_of
from .weight import make_writable


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _before_replacing(tensors: Collection[torch.Tensor], action: str, growth: int) -> None:
    for each in tensors:
        if isinstance(each, OffloadedTensor):
            each.check_replaceable()
    make_writable(weights_of(tensors), action, growth)


def _before_conversion(
    module: torch.nn.Module, /, fn: Callable[[Any], Any], *_: Any, **__: Any
) -> None:
    kinds: dict[tuple[Any, ...], list[OffloadedTensor]] = {}
    for each in _tensors(module):
        if isinstance(each, OffloadedTensor):
            kinds.setdefault((each.dtype, each.device, each.dim()), []).append(each)
    changed, growth = [], 0
    for (dtype, device, rank), tensors in kinds.items():
        sample = torch.empty((2,) * rank, dtype=dtype, device=device)
        if (new := fn(sample)) is sample:
            continue
        if new.device != device or not all(isinstance(at, torch.nn.Parameter) for at in tensors):
            raise UnsupportedError(
                "an offloaded model cannot be moved, nor can its offloaded buffers be cast; choose "
                "its device and dtype before it is offloaded"
            )
        changed += tensors
        growth += max(new.itemsize - sample.itemsize, 0) * sum(at.numel() for at in tensors)
    _before_replacing(changed, "a cast after offloading", growth)


def _before_saving(model: Any, /, *_: Any, state_dict: Any = None, **__: Any) -> None:
    if not getattr(model, "_hf_peft_config_loaded", False):  # or it saves only the adapter
        tensors = _tensors(model) if state_dict is None else state_dict.values()
        make_writable(weights_of(tensors), "save_pretrained")


def _before_saving_pipeline(pipeline: Any, /, *_: Any, **__: Any) -> None:
    models = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
    make_writable(weights_of(at for each in models for at in _tensors(each)), "save_pretrained")


def _before_resizing(
    model: Any,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *_: Any,
    **__: Any,
) -> None:
    if new_num_tokens is None and pad_to_multiple_of is None:
        return
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    tensors = {each for table in tables if table is not None for each in table.parameters()}
    growth = 0
    for each in tensors:
        rows = new_num_tokens or len(each)
        rows += -rows % (pad_to_multiple_of or 1)
        growth += max(rows - len(each), 0) * each.nbytes // len(each)
    _before_replacing(tensors, "resize_token_embeddings", growth)


def _before_rescaling(model: Any) -> None:
    """RWKV of transformers scales these whenever it changes between training and inference."""
    ends = "attention.output.weight", "feed_forward.value.weight"
    if getattr(getattr(model, "config", None), "rescale_every", 0) > 0:
        tensors = (each for name, each in model.named_parameters() if name.endswith(ends))
        make_writable(weights_of(tensors), "rescale_every")


_METHODS: dict[str, Callable[..., None]] = {
    "_apply": _before_conversion,
    "save_pretrained": _before_saving,
    "resize_token_embeddings": _before_resizing,
    "_rescale_layers": _before_rescaling,
}


class _Prepared:
    """An instance's own attribute, which serves as its class's method of this name."""

    def __init__(self, owner: Any, name: str, prepare: Callable[..., None]) -> None:
        self._kind, self._state, self._name, self._prepare = type(owner), vars(owner), name, prepare
        # Dropping the model ends the cycle through its attributes, and so frees its memory at once.
        self._reference = weakref.ref(owner, functools.partial(self._state.pop, name))

    def _owner(self) -> Any:
        """In `load().save_pretrained(path)`, only the owner's attributes live until the call."""
        owner = self._reference()
        if owner is None:
            owner = object.__new__(self._kind)
            vars(owner).update(self._state)
        return owner

    @property
    def __wrapped__(self) -> Any:
        """diffusers inspects the signature."""
        owner = self._owner()
        return getattr(type(owner), self._name).__get__(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare(self._owner(), *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self._owner(), self._name, self._prepare)


def _before_loading(
    module: torch.nn.Module, state: Mapping[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    if metadata.get("assign_to_params_buffers"):
        return
    named: Iterable[tuple[str, torch.Tensor]] = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    changed = [
        each
        for name, each in named
        if isinstance(each, OffloadedTensor)
        and not each.is_same_view(state.get(prefix + name, each))
    ]
    make_writable(weights_of(changed), "load_state_dict")


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which makes the gradients
    changed = [
        each
        for group in optimizer.param_groups
        for each in group["params"]
        if isinstance(each, OffloadedTensor)
        and (each.grad is not None or (has_closure and each.requires_grad))
    ]
    make_writable(weights_of(changed), "an optimizer's step")


@functools.cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def guard(model: torch.nn.Module) -> None:
    _guard_optimizers()
    for module in model.modules():
        if module is model or any(isinstance(at, OffloadedTensor) for at in _tensors(module)):
            module.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
            for name, prepare in _METHODS.items():
                if hasattr(type(module), name):
                    vars(module)[name] = _Prepared(module, name, prepare)


def guard_pipeline(pipeline: Any) -> None:
    name = "save_pretrained"
    vars(pipeline)[name] = _Prepared(pipeline, name, _before_saving_pipeline)
