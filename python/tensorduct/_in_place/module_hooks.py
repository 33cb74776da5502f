"""Loading into a torch module whose state is more than the tensors of its `state_dict`.

Tensors are filled in place, and the module's own `load_state_dict` then gets them, so that its
hooks run. torch does not copy a tensor onto itself.
"""

import functools
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from .. import _frameworks

_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    "get_extra_state",
    "set_extra_state",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
# Their loading code only adapts checkpoints whose names do not match.
_NORMS = "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm"


def _home_of(hook: Any) -> str:
    """The Python module that defines it."""
    hook = getattr(hook, "hook", hook)  # torch's wrapper
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _overrides(kind: type) -> dict[str, str]:
    """Each of its own methods for state, and the Python module that defines it."""
    methods = {name: getattr(kind, name) for name in _STATE_METHODS}
    stock = torch.nn.Module
    return {name: _home_of(own) for name, own in methods.items() if own is not getattr(stock, name)}


def _address(tensor: Any) -> int | None:
    tensor = _frameworks.local_part(tensor)
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else None


class Loader:
    """Knows which parts of a module have loading code of their own."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.is_needed = False
        """Whether filling the tensors of its `state_dict` may not be all."""
        self._adapting: set[str] = set()
        overrides = functools.cache(_overrides)
        for path, part in module.named_modules(remove_duplicate=False):
            kind: type = type(part)
            own = overrides(kind)
            hooks = part._load_state_dict_pre_hooks, part._load_state_dict_post_hooks
            if not (own or any(hooks) or part._state_dict_hooks or part._state_dict_pre_hooks):
                continue
            homes = [_home_of(hook) for each in hooks for hook in each.values()]
            homes += [
                own[name] for name in ("load_state_dict", "_load_from_state_dict") if name in own
            ]
            # FSDP and offloading add hooks for themselves, and adapt no checkpoint.
            if any(not home.startswith(("torch.distributed.", "tensorduct.")) for home in homes):
                self._adapting.add(path)
            is_norm = len(own) == len(homes) == 1 and homes[0] in _NORMS
            if not is_norm or part._state_dict_hooks or part._state_dict_pre_hooks:
                self.is_needed = True

    @property
    def can_adapt(self) -> bool:
        return bool(self._adapting)

    def adapter_of(self, name: str) -> str | None:
        """The path of the outermost part above a name whose code may rename or reshape it."""
        steps = name.split(".")
        paths = (".".join(steps[:depth]) for depth in range(len(steps)))
        return next((path for path in paths if path in self._adapting), None)

    def deliver(
        self, state: Mapping[str, Any], versions: Mapping[str, Any]
    ) -> tuple[list[str], list[str]]:
        """Returns the names that it missed, and those whose values it has not taken."""
        given: Any = OrderedDict(state)
        given._metadata = {path: dict(each) for path, each in versions.items()}
        own = [*self._module.parameters(), *self._module.buffers()]
        gpus = {each.device for each in own if each.is_cuda}
        is_frozen = any(
            not torch.nn.parameter.is_lazy(each) and each.is_inference() for each in own
        )
        _synchronize(gpus)
        with torch.inference_mode() if is_frozen else nullcontext():
            outcome = self._module.load_state_dict(given, strict=False)
        _synchronize(gpus)
        missing, unexpected = outcome or ([], [])
        if unexpected:  # of which those that were filled in the module's own memory have arrived
            now = self._module.state_dict()
            unexpected = [
                name
                for name in unexpected
                if name not in state
                or name not in now
                or _address(now[name]) != _address(state[name])
            ]
        return list(missing), list(unexpected)


def _synchronize(gpus: Collection[torch.device]) -> None:
    """Hooks work on whichever stream they like."""
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
