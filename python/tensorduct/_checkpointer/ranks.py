"""How the ranks of a Checkpointer agree."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import ArgumentError

Result = TypeVar("Result")


class Ranks:
    """A gloo group of its own, for one thread. Collectives that two threads make on one group are
    matched in any order, and then hang."""

    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"group is a {type(group).__name__}, not a process group")
        members = dist.get_process_group_ranks(group)
        is_part = len(members) < dist.get_world_size()  # the other ranks do not make this call
        self.group: Any = dist.new_group(members, backend="gloo", use_local_synchronization=is_part)

    @property
    def is_first(self) -> bool:
        return dist.get_rank(self.group) == 0

    def all(self, is_true: bool) -> bool:
        vote = torch.tensor([int(is_true)], device="cpu")
        dist.all_reduce(vote, dist.ReduceOp.MIN, self.group)
        return bool(vote)

    def on_first(self, function: Callable[[], Result]) -> Result:
        """Only the first rank calls it. Every rank gets its result, or raises its error."""
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, dist.get_global_rank(self.group, 0), self.group)
        if outcome[1] is not None:
            raise outcome[1]
        result: Result = outcome[0]
        return result

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self.group)
