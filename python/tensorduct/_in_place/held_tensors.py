"""Finding the tensors that a module holds outside its parameters and buffers."""

import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

# These lead to the rest of the program.
_ENDS = type, types.ModuleType, types.FrameType, types.CodeType, weakref.ProxyType
# torch's own tables. An RNN makes its list anew when its parameters have changed.
_TABLES = "_parameters", "_buffers", "_modules", "_flat_weights"


def _parts_of(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:  # but not its globals
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)


def held_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those in attributes, and at any depth in their containers, objects and closures. Each comes
    once, with the name of an attribute that leads to it."""
    modules = dict(model.named_modules())
    seen: dict[int, Any] = {id(each): each for each in modules.values()}
    for path, module in modules.items():
        for name, attribute in vars(module).items():
            if name in _TABLES or _is_recomputed(module, attribute):
                continue
            pending = [attribute]
            while pending:
                value = pending.pop()
                if not gc.is_tracked(value) and not issubclass(type(value), torch.Tensor):
                    continue
                if id(value) in seen or issubclass(type(value), _ENDS):
                    continue
                seen[id(value)] = value
                if issubclass(type(value), torch.Tensor):
                    yield f"{path}.{name}" if path else name, value
                else:
                    pending += _parts_of(value)


def _is_recomputed(module: torch.nn.Module, attribute: Any) -> bool:
    """As weight_norm, spectral_norm and pruning do before each call."""
    if not isinstance(attribute, torch.Tensor):
        return False
    hooks = module._forward_pre_hooks.values()
    names = (getattr(each, key, None) for each in hooks for key in ("name", "_tensor_name"))
    return any(isinstance(name, str) and vars(module).get(name) is attribute for name in names)
