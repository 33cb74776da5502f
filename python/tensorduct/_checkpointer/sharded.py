"""Saving and loading one checkpoint through `torch.distributed.checkpoint`."""

import dataclasses
import functools
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful

from .._dcp._reader import FileSystemReader
from .._dcp._writer import FileSystemWriter
from .._errors import TensorChangedError
from .._loading.bucket import Bucket
from . import structure

dcp: Any = torch.distributed.checkpoint

# An attribute of dcp's metadata, which other readers ignore: each rank's outline, pickled.
_OUTLINES = "tensorduct_outlines"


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


class _OutliningPlanner(DefaultSavePlanner):
    """Runs in the background, on the staged state."""

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self._outline = pickle.dumps(structure.outline_of(state_dict))
        super().set_up_planner(state_dict, storage_meta, is_coordinator)

    def create_local_plan(self) -> Any:
        plan = super().create_local_plan()
        return dataclasses.replace(plan, planner_data=(plan.planner_data, self._outline))

    def create_global_plan(self, all_plans: list[Any]) -> Any:
        stock = [dataclasses.replace(each, planner_data=each.planner_data[0]) for each in all_plans]
        plans, metadata = super().create_global_plan(stock)
        distinct: dict[bytes, bytes] = {}  # pickle stores one object once
        outlines = [each.planner_data[1] for each in all_plans]
        setattr(metadata, _OUTLINES, [distinct.setdefault(each, each) for each in outlines])
        return plans, metadata


def start_save(path: Path | Bucket, state: Any, optimizer: Any, group: Any) -> Callable[[], None]:
    """Returns a function that waits for the commit."""
    try:
        writer = FileSystemWriter(path, optimizer=optimizer)
        planner: Any = _OutliningPlanner()
        future = dcp.async_save(state, storage_writer=writer, planner=planner, process_group=group)
    except Exception as error:
        writer, planner = FileSystemWriter(path), _FailingPlanner(error)
        future = dcp.async_save({}, storage_writer=writer, planner=planner, process_group=group)

    def wait() -> None:
        with _plain_errors():
            getattr(future, "upload_completion", future).result()

    return wait


class _FailingLoadPlanner(DefaultLoadPlanner):
    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self._error = error

    def create_local_plan(self) -> Any:
        raise self._error


class _Reader(FileSystemReader):
    """Gives `dcp.load` the metadata that was read before, or an empty one if that failed. dcp would
    turn a failure of its own read into an AssertionError."""

    _metadata: Metadata | None = None

    def fetch_metadata(self) -> Metadata:
        self._metadata = super().read_metadata()
        return self._metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata or Metadata({}, storage_data={})


def _outline(metadata: Any, group: Any) -> tuple[Any, set[str]]:
    """Of all ranks together, and the names in it that are only other ranks'."""
    names = {name: name for name in metadata.state_dict_metadata}
    if not (pickles := getattr(metadata, _OUTLINES, None)):
        paths = metadata.planner_data
        return unflatten_state_dict(names, paths) if paths else names, set()
    outlines = {each: pickle.loads(each) for each in dict.fromkeys(pickles)}
    is_same_job = group is not None and group.size() == len(pickles)
    own = [outlines[pickles[group.rank()]]] if is_same_job else outlines.values()
    common = set.intersection(*(set(structure.names_in(each)) for each in own))
    return functools.reduce(structure.merged, outlines.values()), names.keys() - common


def _destination(stored: Any, given: Any, device: Any) -> Any:
    if not isinstance(stored, TensorStorageMetadata):
        return None
    if isinstance(given, torch.Tensor):
        return given
    return torch.empty(stored.size, dtype=stored.properties.dtype, device=device)


def _load(path: Path | Bucket, into: Any, device: Any, group: Any) -> Any:
    reader, planner = _Reader(path), None
    values: dict[str, Any] = {}
    try:
        metadata = reader.fetch_metadata()
        outline, optional = _outline(metadata, group)
        restoration = structure.Restoration(optional)
        finish, values = restoration.match(outline, into), restoration.values
        for name, given in values.items():
            values[name] = _destination(metadata.state_dict_metadata[name], given, device)
    except Exception as error:  # the other ranks must hear of it
        values, planner = {}, _FailingLoadPlanner(error)
    with _plain_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # said even with `no_dist`
        options = {"process_group": group, "no_dist": group is None}
        dcp.load(values, storage_reader=reader, planner=planner, **options)
    state = finish()
    if into is None and not hasattr(metadata, _OUTLINES):
        _repair_optimizers(state)
    return state


def load_into(path: Path | Bucket, state: Any, device: Any, group: Any) -> Any:
    """Saved tensors that have no place within an entry of `state` are made on the device."""
    owners = {key: each for key, each in state.items() if isinstance(each, Stateful)}
    plain = {**state, **{key: each.state_dict() for key, each in owners.items()}}
    for key, loaded in _load(path, plain, device, group).items():
        if key in owners:
            owners[key].load_state_dict(loaded)
        else:
            state[key] = loaded
    return state


def _repair_optimizers(state: Any) -> None:
    """For a folder that dcp alone wrote. An optimizer's `load_state_dict` would silently ignore
    the state under keys that have become text."""
    if isinstance(state, dict) and isinstance(groups := state.get("param_groups"), list):
        keys = {str(key): key for group in groups for key in group.get("params", ())}
        state["state"] = {keys.get(key, key): each for key, each in state.get("state", {}).items()}
    elif isinstance(state, dict | list):
        for each in state.values() if isinstance(state, dict) else state:
            _repair_optimizers(each)


def load_whole(path: Path | Bucket, device: Any) -> Any:
    """Every tensor in full, with no collectives."""
    return _load(path, None, device, None)
