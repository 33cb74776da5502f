"""The tensor that takes an offloaded weight's place in a model.

Every operator that is given one comes here, whichever module calls it, so no hook has to guess
where a weight is used. A view of it is again such a tensor and holds no memory. That includes the
views that autograd saves, so a backward pass reads the weights again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from .._errors import UnsupportedError
from .weight import Weight, joined

_C: Any = torch._C
_aten: Any = torch.ops.aten
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
# These views only set a flag, which a tensor without memory would lose.
_FLAG_VIEWS = _aten._conj.default, _aten._neg_view.default
_JOINS = _aten.cat.default, _aten.stack.default
# With this, code that bypasses the dispatcher gets an error, and not a null address. Some builds of
# torch lack it.
_forbid_address = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_NO_ADDRESS = "an offloaded tensor has no address; clone() gives an ordinary tensor"

Step = Callable[[torch.Tensor], torch.Tensor]


class _Operator(NamedTuple):
    written: list[tuple[int, str]]
    """The position and the name of each argument that it changes."""
    is_view: bool
    is_composite: bool


@functools.cache
def _describe(func: Any) -> _Operator:
    arguments = enumerate(func._schema.arguments)
    written = [
        (at, own.name) for at, own in arguments if own.alias_info and own.alias_info.is_write
    ]
    is_composite = _C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)
    return _Operator(written, func.is_view, is_composite)


class OffloadedTensor(torch.Tensor):
    """Read-only. It has the device, dtype, shape and strides of the values that it stands for."""

    offloaded: Weight
    steps: tuple[Step, ...]
    """They lead from the weight to this view of it."""
    blank: torch.Tensor
    """The same view on the meta device."""

    # With an override, torch's modules would leave their fused kernels, and round differently.
    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = _describe(func)
        for position, name in operator.written:
            target = args[position] if position < len(args) else kwargs.get(name)
            for each in target if isinstance(target, list | tuple) else [target]:
                if isinstance(each, OffloadedTensor):
                    each.refuse(f"{func} cannot change it")
        if operator.is_view and operator.is_composite:  # such as reshape, which may also copy
            return func._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view and isinstance(args[0], OffloadedTensor):
            return args[0].viewed(func, args[1:], kwargs)
        if func in _JOINS and (lazy := _joined_lazily(func, *args, **kwargs)) is not None:
            return lazy
        if func is _aten._to_copy.default:
            _stop_autocast_caching()
        if operator.is_composite:
            # Only inference mode brings these here. matmul chooses its kernel by whether its
            # operand requires a gradient, and a view inherits that only with this key.
            with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
                return _run(func, args, kwargs, True)
        return _run(func, args, kwargs, False)

    def read(self) -> torch.Tensor:
        tensor = self.offloaded.value()
        for step in self.steps:
            tensor = step(tensor)
        return tensor

    def viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _FLAG_VIEWS:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                return func(self.read().clone())
        if func is _aten.detach.default:
            return self._derived(self.blank, ())

        def step(tensor: torch.Tensor) -> Any:
            return func(tensor, *args, **kwargs)

        def step_to(index: int) -> Step:
            return lambda tensor: step(tensor)[index]

        blanks = step(self.blank)
        if isinstance(blanks, torch.Tensor):
            return self._derived(blanks, (step,))
        return [self._derived(each, (step_to(index),)) for index, each in enumerate(blanks)]

    def _derived(self, blank: torch.Tensor, steps: tuple[Step, ...]) -> OffloadedTensor:
        is_inference = self.is_inference()
        if is_inference == torch.is_inference_mode_enabled():
            return stand_in(self.offloaded, blank, self.steps + steps)
        with torch.inference_mode(is_inference):  # a view must be of its base's kind
            return stand_in(self.offloaded, blank, self.steps + steps)

    def refuse(self, consequence: str) -> NoReturn:
        weight = self.offloaded
        raise UnsupportedError(
            f"{weight.catalog.path}: tensor {weight.spec.name!r} is offloaded, so {consequence}; "
            "clone() gives an ordinary tensor"
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        # While it loads a model, transformers replaces the values of some biases.
        is_loading = self.offloaded.fetch is None and isinstance(self, torch.nn.Parameter)
        if is_loading and not isinstance(new, OffloadedTensor):
            ordinary = torch.nn.Parameter(new.detach(), self.requires_grad)
            vars(ordinary).update(foreign_attributes(self))
            torch.utils.swap_tensors(self, ordinary)  # type: ignore[no-untyped-call]
            return
        is_same = isinstance(new, OffloadedTensor) and new.offloaded is self.offloaded
        if not is_same or vars(new)["steps"] != self.steps:
            self.refuse("it cannot be replaced, moved or cast")

    def data_ptr(self) -> NoReturn:
        self.refuse("it has no address")

    def untyped_storage(self) -> NoReturn:
        self.refuse("it has no storage")

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse("it has no address")

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        return copy.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = self.offloaded.spec.name
        return f"<offloaded {name!r}: {self.dtype} {list(self.shape)} on {self.device}>"


def foreign_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """The marks that libraries have left on a parameter."""
    own = "offloaded", "steps", "blank", "_is_param"
    return {name: each for name, each in vars(tensor).items() if name not in own}


def stand_in(
    weight: Weight, blank: torch.Tensor | None = None, steps: tuple[Step, ...] = ()
) -> OffloadedTensor:
    blank = weight.blank() if blank is None else blank
    tensor: OffloadedTensor = torch.Tensor._make_wrapper_subclass(
        OffloadedTensor,
        blank.shape,
        blank.stride(),
        blank.storage_offset(),
        dtype=blank.dtype,
        device=weight.device,
    )
    tensor.offloaded, tensor.steps, tensor.blank = weight, steps, blank
    if _forbid_address:
        _forbid_address(_C.TensorBase.untyped_storage(tensor)._cdata, _NO_ADDRESS)
    return tensor


def _joined_lazily(func: Any, tensors: Any, dim: int = 0) -> OffloadedTensor | None:
    """transformers fuses experts as it loads them. Once a model runs, the result has values."""
    for each in tensors:
        if not isinstance(each, OffloadedTensor) or each.steps or each.offloaded.fetch:
            return None
    shape = tuple(func([each.blank for each in tensors], dim).shape)
    weight = joined([each.offloaded for each in tensors], dim % len(shape), shape)
    return stand_in(weight) if weight else None


def _stop_autocast_caching() -> None:
    """autocast would keep a copy of every weight. It restores the setting when its block ends.
    Its cache cannot be cleared from here, since autocast holds the cache's lock during a cast."""
    _C.autocast_increment_nesting()
    if _C.autocast_decrement_nesting():
        _C.set_autocast_cache_enabled(False)


def _run(func: Any, args: Any, kwargs: dict[str, Any], keeps_requires_grad: bool) -> Any:
    used: list[torch.Tensor] = []
    args = _with_values(args, used, keeps_requires_grad)
    kwargs = {name: _with_values(each, used, keeps_requires_grad) for name, each in kwargs.items()}
    return _unshared(func(*args, **kwargs), used)


def _with_values(argument: Any, used: list[torch.Tensor], keeps_requires_grad: bool) -> Any:
    if isinstance(argument, OffloadedTensor):
        tensor = argument.read()
        used.append(tensor)
        if keeps_requires_grad and argument.requires_grad:
            return tensor.detach().requires_grad_()
        return tensor
    if type(argument) in (list, tuple):
        return [_with_values(each, used, keeps_requires_grad) for each in argument]
    return argument


def _unshared(result: Any, weights: list[torch.Tensor]) -> Any:
    """A few operators return their input's memory without being views. A write to that memory
    would change the weight until it is next read."""
    if type(result) in (list, tuple):
        return type(result)(_unshared(each, weights) for each in result)
    if type(result) is torch.Tensor and any(_C._is_alias_of(result, each) for each in weights):
        return result.clone()
    return result
