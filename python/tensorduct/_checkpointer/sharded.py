"""Saving and loading one checkpoint through `torch.distributed.checkpoint`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from .._dcp._reader import FileSystemReader
from .._dcp._writer import FileSystemWriter
from .._errors import ArgumentError, TensorChangedError

dcp: Any = torch.distributed.checkpoint


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises one rank's error, the same on every rank. dcp's own is not even an `Exception`."""
    try:
        yield
    except dcp.CheckpointException as failure:
        errors = [error for _, (error, _) in sorted(failure.failures.items())]
        raise min(errors, key=lambda each: isinstance(each, TensorChangedError)) from failure


class _FailingPlanner(DefaultSavePlanner):
    """Tells the other ranks of an error in staging. They would otherwise wait for this rank."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self._error = error

    def create_local_plan(self) -> Any:
        raise self._error


def start_save(path: Path, state: Any, optimizer: Any, group: Any) -> Callable[[], None]:
    """Returns a function that waits for the commit."""
    try:
        writer = FileSystemWriter(path, optimizer=optimizer)
        future = dcp.async_save(state, storage_writer=writer, process_group=group)
    except Exception as error:
        writer, planner = FileSystemWriter(path), _FailingPlanner(error)
        future = dcp.async_save({}, storage_writer=writer, planner=planner, process_group=group)

    def wait() -> None:
        with _plain_errors():
            getattr(future, "upload_completion", future).result()

    return wait


class _CompletePlanner(DefaultLoadPlanner):
    """dcp loads only what the destination has, so it would skip the state of a new optimizer."""

    def create_local_plan(self) -> Any:
        plan = super().create_local_plan()
        stored = self.metadata.planner_data if self.metadata else None
        for name, keys in (stored or {}).items():
            if "state" in keys[1:] and _has_empty_state(self.original_state_dict, keys):
                raise ArgumentError(
                    f"the checkpoint has {name!r}, but that state is empty in `into`; take it from "
                    "torch.distributed.checkpoint.state_dict.get_state_dict, which creates it"
                )
        return plan


def _has_empty_state(state: Any, keys: tuple[Any, ...]) -> bool:
    """Whether the first "state" among a stored value's keys leads to an empty dictionary."""
    try:
        for key in keys[: keys.index("state", 1) + 1]:
            state = state[key]
    except (LookupError, TypeError):
        return False
    return isinstance(state, dict) and not state


def _load(state: Any, reader: FileSystemReader, group: Any) -> None:
    with _plain_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # said even with `no_dist`
        options = {"process_group": group, "no_dist": group is None}
        dcp.load(state, storage_reader=reader, planner=_CompletePlanner(), **options)


def load_into(path: Path, state: Any, group: Any) -> Any:
    _load(state, FileSystemReader(path), group)
    return state


def _repair_optimizers(state: Any) -> None:
    """dcp drops empty dictionaries, and turns keys into text. An optimizer's `load_state_dict`
    would silently ignore the state under such keys."""
    if isinstance(state, dict) and isinstance(groups := state.get("param_groups"), list):
        keys = {str(key): key for group in groups for key in group.get("params", ())}
        state["state"] = {keys.get(key, key): each for key, each in state.get("state", {}).items()}
    elif isinstance(state, dict | list):
        for each in state.values() if isinstance(state, dict) else state:
            _repair_optimizers(each)


def load_whole(path: Path, device: Any) -> Any:
    """Every tensor in full, with no collectives."""
    reader = FileSystemReader(path)
    metadata = reader.read_metadata()
    flat = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype, device=device)
        if isinstance(stored, TensorStorageMetadata)
        else None
        for name, stored in metadata.state_dict_metadata.items()
    }
    _load(flat, reader, None)
    state = unflatten_state_dict(flat, metadata.planner_data) if metadata.planner_data else flat
    _repair_optimizers(state)
    return state
