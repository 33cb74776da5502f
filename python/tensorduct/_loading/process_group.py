"""The ranks of one torch.distributed group, which succeed or fail together."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as distributed

from .. import _errors
from .._errors import ArgumentError, CancelledError, Error
from .._frameworks import torch_adapter
from . import name_rules

# With a fixed size, one collective carries either a value or an error.
_MESSAGE_BYTES = 2048


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor. NCCL and gloo each refuse some dtypes."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def _own_gpu(device: Any) -> torch.device | None:
    """The GPU that `device` names. One that is wrong is reported later, to all ranks."""
    try:
        resolved = torch_adapter.resolve_device("cuda" if name_rules.is_rule(device) else device)
    except Error:
        return None
    return resolved if resolved.type == "cuda" else None


def _send_device(group: Any, device: Any) -> torch.device:
    pairs = (pair.partition(":") for pair in distributed.get_backend_config(group).split(","))
    backends = {kind: name for kind, _, name in pairs}
    gpu = _own_gpu(device)
    if "cpu" in backends and (gpu is None or backends.get("cuda", "gloo") == "gloo"):
        return torch.device("cpu")
    return gpu or torch.device("cuda", torch.cuda.current_device())


def _describe(failure: BaseException) -> dict[str, Any]:
    if isinstance(failure, GeneratorExit):
        return {"kind": CancelledError.__name__, "text": "it left the stream early"}
    kinds = (kind.__name__ for kind in type(failure).__mro__ if kind.__module__ == Error.__module__)
    text = str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"
    return {"kind": next(kinds, Error.__name__), "text": text}


def _encode(message: dict[str, Any]) -> bytearray:
    while len(text := json.dumps(message)) > _MESSAGE_BYTES:
        message = message | {"text": message["text"][: len(message["text"]) * 3 // 4]}
    return bytearray(text.ljust(_MESSAGE_BYTES), "ascii")


class Ranks:
    """Every method is a collective, on that group alone and on this rank's own device."""

    def __init__(self, group: Any, device: Any) -> None:
        if not isinstance(group, distributed.ProcessGroup):
            raise ArgumentError(f"group is {group!r}, but must be a process group with this rank")
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.send_device = _send_device(group, device)
        """The device whose tensors the group's back end can send."""
        self._is_over = False

    def _on_send_device(self) -> AbstractContextManager[Any]:
        return (
            torch.cuda.device(self.send_device)
            if self.send_device.type == "cuda"
            else nullcontext()
        )

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """After a collective has failed, another could hang."""
        self._is_over = True
        with self._on_send_device():
            yield
        self._is_over = False

    def gather(self, own: torch.Tensor, everyones: torch.Tensor) -> None:
        gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        with self._collective():
            gather(everyones, own, group=self.group)

    def broadcast(self, data: torch.Tensor, source: int) -> None:
        with self._collective():
            distributed.broadcast(data, self._global(source), self.group)

    def scatter(self, own: torch.Tensor, parts: list[torch.Tensor] | None, source: int) -> None:
        with self._collective():
            distributed.scatter(own, parts, self._global(source), self.group)

    def pass_on(self, data: torch.Tensor, source: int, target: int) -> None:
        """Only those two call it."""
        with self._collective():
            if self.rank == source:
                distributed.send(data, self._global(target), self.group)
            else:
                distributed.recv(data, self._global(source), self.group)

    def _global(self, rank: int) -> int:
        return distributed.get_global_rank(self.group, rank)

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        own = torch.frombuffer(_encode(message), dtype=torch.uint8).to(self.send_device)
        everyones = own.new_empty(self.size * _MESSAGE_BYTES)
        self.gather(own, everyones)
        return [json.loads(row.tobytes()) for row in everyones.view(self.size, -1).cpu().numpy()]

    def confirm(self, value: Any = None) -> list[Any]:
        """Raise what another rank has raised, or else return each rank's small value."""
        messages = self._exchange({"value": value})
        for rank, message in enumerate(messages):
            if "kind" in message:
                self._is_over = True
                raise _errors.named(message["kind"], f"rank {rank} of the group: {message['text']}")
        return [message["value"] for message in messages]

    def agree_on(self, commits: dict[str, str]) -> dict[str, str]:
        """A branch on the hub may move while the ranks open it. The lowest rank's commit wins."""
        everyones = self.confirm(commits)
        return {key: next(each[key] for each in everyones if key in each) for key in commits}

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception within is raised by the other ranks too, at their next `confirm`. Every
        other collective within must come straight after a `confirm`."""
        self._is_over = False
        try:
            yield
        except BaseException as failure:
            if not self._is_over and not sys.is_finalizing() and distributed.is_initialized():
                with suppress(RuntimeError):  # the group has failed too, and tells them itself
                    self._exchange(_describe(failure))
                self._is_over = True
            raise
        self.confirm()


def ranks_of(group: Any, device: Any) -> Ranks | None:
    """None for a rank that is alone."""
    return None if group is None or group.size() == 1 else Ranks(group, device)


def together(ranks: Ranks | None) -> AbstractContextManager[Any]:
    return nullcontext() if ranks is None else ranks.together()
