"""The tensor that takes an offloaded weight's place in a model.

Every operator that is given one comes here, whichever module calls it, so no hook has to guess
where a weight is used. A view of it is again such a tensor and holds no memory. That includes the
views that autograd saves, so a backward pass reads the weights again. A weight that is written
to stays in memory from then on.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch

from .._errors import UnsupportedError
from .._loading.name_rules import dtype_name
from .weight import Weight, joined, make_writable

_C: Any = torch._C
_aten: Any = torch.ops.aten
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
# These views only set a flag, which a tensor without memory would lose.
_FLAG_VIEWS = _aten._conj.default, _aten._neg_view.default
_JOINS = _aten.cat.default, _aten.stack.default
_AUTOCAST_DTYPES = torch.float16, torch.bfloat16
# Normalisations update these unless a flag is off, though their schemas do not say so.
_STATISTICS, _UPDATE_FLAGS = ("running_mean", "running_var"), ("training", "use_input_stats")
# With this, code that bypasses the dispatcher gets an error, and not a null address. Some builds of
# torch lack it.
_forbid_address = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_NO_ADDRESS = "an offloaded tensor has no address; clone() gives an ordinary tensor"
_HELD = "it cannot be replaced while a view, an autograd graph or a weak reference holds it"

Step = Callable[[torch.Tensor], torch.Tensor]
_Used = list[tuple["OffloadedTensor", torch.Tensor]]


class _Operator(NamedTuple):
    written: list[tuple[int, str]]
    """The position and the name of each argument that it changes."""
    flag: int | None
    """The position of an argument that turns those changes off if it is false."""
    is_view: bool
    is_composite: bool


@functools.cache
def _describe(func: Any) -> _Operator:
    arguments = list(enumerate(func._schema.arguments))
    written = [
        (at, own.name) for at, own in arguments if own.alias_info and own.alias_info.is_write
    ]
    flag = None
    if not written and not any(each in func.name() for each in ("backward", "no_", "functional")):
        written = [(at, own.name) for at, own in arguments if own.name in _STATISTICS]
        flag = next((at for at, own in arguments if own.name in _UPDATE_FLAGS), None)
    if func.overloadpacket is _aten.set_:  # its source can then be written through another tensor
        written.append((1, "source"))
    is_composite = _C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)
    return _Operator(written, flag, func.is_view, is_composite)


def _targets(operator: _Operator, args: Any, kwargs: Any) -> list[OffloadedTensor]:
    if operator.flag is not None and operator.flag < len(args) and not args[operator.flag]:
        return []
    targets = []
    for position, name in operator.written:
        given = args[position] if position < len(args) else kwargs.get(name)
        for each in given if isinstance(given, list | tuple) else [given]:
            if isinstance(each, OffloadedTensor):
                targets.append(each)
    return targets


class OffloadedTensor(torch.Tensor):
    """It has the device, dtype, shape and strides of the values that it stands for."""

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
        if operator.written and (targets := _targets(operator, args, kwargs)):
            return _write(func, targets, args, kwargs)
        if operator.is_view and operator.is_composite:  # such as reshape, which may also copy
            return func._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view and isinstance(args[0], OffloadedTensor):
            return args[0].viewed(func, args[1:], kwargs)
        if func in _JOINS and (lazy := _joined_lazily(func, *args, **kwargs)) is not None:
            return lazy
        is_autocast = func is _aten._to_copy.default and _stop_autocast_caching()
        if is_autocast and (lazy := args[0].cast_lazily(kwargs)) is not None:
            return lazy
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

    def cast_lazily(self, options: dict[str, Any]) -> OffloadedTensor | None:
        """autograd would keep each weight that autocast has cast until the backward pass."""
        source, dtype = self.offloaded, options.get("dtype")
        if not torch.is_grad_enabled() or dtype not in _AUTOCAST_DTYPES:
            return None
        is_moved = options.get("device", self.device) != self.device or options.get("pin_memory")
        if is_moved or source.is_writable or not source.fetch:
            return None
        cast, view = _aten._to_copy.default, self._derived(self.blank, ())
        blank = cast(self.blank, **options | {"device": self.blank.device})
        shape = tuple(blank.shape)
        spec = source.spec._replace(dtype=dtype_name(dtype), shape=shape, nbytes=blank.nbytes)
        weight = Weight(source.catalog, spec, source.device, is_cast=True)
        weight.fetch = lambda: cast(view.read(), **options)
        if source.casts is None:
            source.casts = weakref.WeakSet()
        source.casts.add(weight)
        return stand_in(weight, blank)

    def alias_like(self, alias: torch.Tensor) -> OffloadedTensor:
        """Stands for a tensor that shares the memory of its values."""
        layout = alias.shape, alias.stride(), alias.storage_offset()
        view: OffloadedTensor = self.viewed(_aten.as_strided.default, layout, {})
        return view

    def is_same_view(self, other: object) -> bool:
        is_alias = isinstance(other, OffloadedTensor) and other.offloaded is self.offloaded
        return is_alias and vars(other)["steps"] == self.steps

    def check_replaceable(self) -> None:
        if self._use_count() > 1 or weakref.getweakrefs(self):
            self.refuse(_HELD)

    def writable(self, action: str) -> torch.Tensor:
        make_writable([self.offloaded], action)
        return self.read()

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
        if self.is_same_view(new):
            return
        if not isinstance(self, torch.nn.Parameter) or self.steps or new.device != self.device:
            self.refuse("it cannot be replaced or moved")
        weight, action = self.offloaded, "replacing it"
        with torch.inference_mode(False):
            if weight.fetch is None:  # transformers replaces some biases as it loads a model
                values = new
            else:
                sources = [weight, *weights_of([new])]
                make_writable(sources, action, max(new.nbytes - self.nbytes, 0))
                values = self.read()
            ordinary = torch.nn.Parameter(values.detach(), self.requires_grad)
        ordinary.grad = self.grad
        ordinary.data = new.writable(action) if isinstance(new, OffloadedTensor) else new
        vars(ordinary).update(foreign_attributes(self))
        try:
            torch.utils.swap_tensors(self, ordinary)  # type: ignore[no-untyped-call]
        except RuntimeError:
            self.refuse(_HELD)
        if weight.place:
            weight.place.scheduler.replace(weight, new.nbytes)

    def data_ptr(self) -> int:
        return self.writable("taking its address").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # Compiled code would bypass the dispatcher. With an error, torch.compile leaves it out.
        if torch.compiler.is_compiling() or torch._guards.CompileContext.try_get():
            self.refuse("it has no storage")
        return self.writable("taking its storage").untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.writable("taking its address").__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = self.is_cuda  # otherwise a write is meant for the weight
        return array

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        weight = self.offloaded
        if id(weight) not in memo:  # so that tied tensors stay tied
            memo[id(weight)] = weight.value().clone() if weight.fetch else stand_in(weight)
        copy: torch.Tensor = memo[id(weight)]
        for step in self.steps:
            copy = step(copy)
        copy = copy.detach().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        vars(copy).update(foreign_attributes(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        return copy.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = self.offloaded.spec.name
        return f"<offloaded {name!r}: {self.dtype} {list(self.shape)} on {self.device}>"


def weights_of(tensors: Iterable[object]) -> list[Weight]:
    return [each.offloaded for each in tensors if isinstance(each, OffloadedTensor)]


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


def _stop_autocast_caching() -> bool:
    """Returns whether this is within autocast, which would keep a copy of every weight. It restores
    the setting when its block ends. Its cache cannot be cleared from here, since autocast holds the
    cache's lock during a cast."""
    _C.autocast_increment_nesting()
    is_within = bool(_C.autocast_decrement_nesting())
    if is_within:
        _C.set_autocast_cache_enabled(False)
    return is_within


def _write(func: Any, targets: list[OffloadedTensor], args: Any, kwargs: dict[str, Any]) -> Any:
    first = targets[0]
    # A parametrization sets a weight to itself.
    is_assignment = func in (_aten.set_.source_Tensor, _aten.copy_.default)
    if is_assignment and first is args[0] and first.is_same_view(args[1]):
        return first
    if torch.Tag.inplace_view in func.tags and first is args[0]:
        first.refuse(f"{func} cannot change its shape or its storage")
    if first is kwargs.get("out") and not first.is_same_view(args[0]):
        first.refuse("it cannot be the `out` of other tensors, which may resize it; use copy_")
    make_writable(weights_of(targets), str(func))
    if func.overloadpacket is _aten.set_:
        return func(args[0], args[1].read(), *args[2:], **kwargs)
    return _run(func, args, kwargs, False)


def _run(func: Any, args: Any, kwargs: dict[str, Any], keeps_requires_grad: bool) -> Any:
    used: _Used = []
    args = _with_values(args, used, keeps_requires_grad)
    kwargs = {name: _with_values(each, used, keeps_requires_grad) for name, each in kwargs.items()}
    return _unshared(func(*args, **kwargs), used)


def _with_values(argument: Any, used: _Used, keeps_requires_grad: bool) -> Any:
    if isinstance(argument, OffloadedTensor):
        tensor = argument.read()
        used.append((argument, tensor))
        if keeps_requires_grad and argument.requires_grad:
            return tensor.detach().requires_grad_()
        return tensor
    if type(argument) in (list, tuple):
        return [_with_values(each, used, keeps_requires_grad) for each in argument]
    return argument


def _unshared(result: Any, used: _Used) -> Any:
    """A few operators return their input's memory without being views. A write to that memory
    would last only until the weight is next read."""
    if type(result) in (list, tuple):
        return type(result)(_unshared(each, used) for each in result)
    if type(result) is torch.Tensor:
        for argument, values in used:
            if _C._is_alias_of(result, values):
                is_plain = result.dtype == values.dtype and not result.is_conj()
                return argument.alias_like(result) if is_plain else result.clone()
    return result
