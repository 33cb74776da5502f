"""Copying an optimizer's tensors while training goes on. Its next step waits for that."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .. import _native
from .._engine.future import Future, in_background
from .._engine.job import POLL_SECONDS, Job, Progress
from .._errors import ArgumentError
from . import sources
from .sources import Deferred, Named, Options

# Copying less takes no longer than summing it. Step counts are among these.
_LEAST_DEFERRED_BYTES = 64 << 10
# Adam's two moments, for an optimizer that has taken no step yet.
_USUAL_STATES = 2
_CONTAINERS = dict, list, tuple

_pending: "weakref.WeakKeyDictionary[Any, list[Job[None]]]" = weakref.WeakKeyDictionary()
"""The copies that each optimizer's next step waits for. Those that are listed have our hook."""


def optimizers_of(given: Any) -> list[Any]:
    """Accelerate and Lightning wrap theirs, and hooks run only on the inner one."""
    if isinstance(given, list | tuple):
        return [inner for each in given for inner in optimizers_of(each)]
    if given is None:
        return []
    if (inner := getattr(given, "optimizer", None)) is not None and inner is not given:
        return optimizers_of(inner)
    if not hasattr(given, "register_step_pre_hook"):
        raise ArgumentError(f"optimizer is a {type(given).__name__}, not a torch optimizer")
    return [given]


def _collect(value: Any, path: str, found: list[tuple[str, Any]]) -> None:
    for key, each in value.items() if hasattr(value, "items") else enumerate(value):
        if hasattr(each, "untyped_storage"):
            found.append((f"{path}{key}", each))
        elif isinstance(each, _CONTAINERS):
            _collect(each, f"{path}{key}.", found)


def tensors_in(value: Any) -> list[tuple[str, Any]]:
    """The tensors within a dictionary, list or tuple, and their paths."""
    found: list[tuple[str, Any]] = []
    if isinstance(value, _CONTAINERS):
        _collect(value, "", found)
    return found


def _local(tensor: Any) -> Any:
    """Of a DTensor. `to_local` takes ten times as long."""
    return getattr(tensor, "_local_tensor", tensor)


def _address_on_gpu(tensor: Any) -> int:
    """Of its storage. 0 if it has none there, as a sparse tensor or a wrapper has not."""
    try:
        return int(_local(tensor).untyped_storage().data_ptr()) if tensor.is_cuda else 0
    except RuntimeError:
        return 0


def _owned_by(optimizer: Any) -> list[Any]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return parameters + [each for _, each in tensors_in(list(optimizer.state.values()))]


def deferred_among(named: Named, state: Any, optimizers: list[Any]) -> Deferred:
    """`state` is what the caller gave, which has the names that the caller knows."""
    owned = {_address_on_gpu(each) for optimizer in optimizers for each in _owned_by(optimizer)}
    owned.discard(0)
    if not owned:
        return {}
    labels = {_address_on_gpu(tensor): path for path, tensor in tensors_in(state)}
    deferred = {}
    for name, source in named:
        is_large = source.on_gpu and source.nbytes >= _LEAST_DEFERRED_BYTES
        address = source.owner.data_ptr() if is_large and hasattr(source.owner, "data_ptr") else 0
        if address in owned:
            label = labels.get(address, name)
            deferred[name] = label if label.isprintable() else ascii(label)
    return deferred


def _await(jobs: list[Job[None]]) -> None:
    while jobs:
        if jobs[-1].poll(POLL_SECONDS)[0]:
            jobs.pop()


def _then_await(
    jobs: list[Job[None]], closure: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    loss = closure(*args, **kwargs)
    _await(jobs)
    return loss


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure is the forward and the backward pass, so the wait comes after it."""
    jobs = _pending.get(optimizer)
    if jobs and callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_then_await, jobs, kwargs["closure"])}
    if jobs and len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_then_await, jobs, args[1])), kwargs
    _await(jobs or [])
    return None


def hold_steps(optimizers: list[Any], copies: Job[None]) -> None:
    for optimizer in optimizers:
        if optimizer not in _pending:
            optimizer.register_step_pre_hook(_before_step)
        jobs = _pending.setdefault(optimizer, [])
        jobs[:] = [*(job for job in jobs if not job.poll(0)[0]), copies]


def start(
    path: str, named: Named, options: Options, state: Any, optimizer: Any, progress: Progress = None
) -> Future[None]:
    """A save in the background."""
    optimizers = optimizers_of(optimizer)
    deferred = deferred_among(named, state, optimizers)
    save, copies = sources.start_deferring(path, named, deferred, options, progress)
    future = in_background(save)
    if copies:
        hold_steps(optimizers, copies)
        Future(copies)  # lets go of the tensors as soon as they are copied
    return future


def prepare(optimizer: Any, in_one_piece: bool = False) -> Future[None] | None:
    """Pin memory for a snapshot, and load the kernels. `dcp` needs each tensor in one piece."""
    sizes, gpu = [], 0
    for each in optimizers_of(optimizer):
        for tensor in map(_local, _owned_by(each)):
            if tensor.is_cuda:
                sizes += [tensor.nbytes] * (1 if each.state else 1 + _USUAL_STATES)
                gpu = tensor.device.index
    if not sizes:
        return None
    # Alignment and the tensors that no optimizer owns take a little more.
    nbytes = sum(sizes) + sum(sizes) // 100
    handle = _native.snapshot_prepare(gpu, nbytes, max(sizes) if in_one_piece else 0)
    return Future(Job(handle, lambda: None, None))
