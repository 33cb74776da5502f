"""Writing a distributed checkpoint. The data files of each save have names of their own, so the old
checkpoint is whole until the coordinator renames the new metadata into place."""

import dataclasses
import inspect
import math
import os
import pickle
import re
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._errors import UnsupportedError
from .._saving import overlap, sources
from .._saving.background import sync
from . import _stager

# The rank, our token if the file is ours, and a number.
_DATA_FILE = re.compile(r"__(\d+)_(?:([0-9a-f]{12})_)?\d+\.distcp")
# pathlib keeps only one of the two slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):(/|$)")
# The most that we hold at once of the tensors that a planner makes just for the save.
_MADE_BYTES = 1 << 30

_saving_writers: "weakref.WeakSet[FileSystemWriter]" = weakref.WeakSet()
"""This process's coordinators between their plan and their commit."""


def _named_files(folder: Path) -> set[str]:
    """The data files that any metadata names. Searched for as text, since unpickling runs code."""
    texts = (path.read_bytes().decode("latin-1") for path in folder.glob("*.metadata"))
    return {match[0] for text in texts for match in _DATA_FILE.finditer(text)}


def _create_like(path: Path, old: Path | None) -> None:
    """Make an empty file with the permissions of the one that it supersedes, if any."""
    if old is None:
        return
    path.touch(0o600)
    with suppress(OSError):  # it then stays private
        about = old.stat()
        os.chown(path, -1, about.st_gid)
        shutil.copystat(old, path)
        os.chown(path, about.st_uid, -1)


class _KeepingPermissions(filesystem.FileSystem):
    """For the files that the stock code writes."""

    def __init__(self, old: Path | None) -> None:
        self._old = old

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        _create_like(Path(path), self._old)
        with super().create_stream(path, mode) as stream:
            yield stream


def _resolves_in_place(planner: SavePlanner) -> bool:
    steps = "resolve_data", "lookup_object", "transform_object"
    default = DefaultSavePlanner
    return all(getattr(type(planner), step, None) is getattr(default, step) for step in steps)


def _with_optimizer(stock: Any) -> inspect.Signature:
    """The stock arguments differ between versions of torch."""
    ours = inspect.Parameter("optimizer", inspect.Parameter.KEYWORD_ONLY, default=None)
    return inspect.Signature([*inspect.signature(stock).parameters.values(), ours])


class FileSystemWriter(filesystem.FileSystemWriter):
    """Writes from GPU or host memory at the disk's speed, and stages for `async_save`.

    The tensors of `optimizer` are staged while training goes on, as in `save_async`.
    """

    __signature__ = _with_optimizer(filesystem.FileSystemWriter)

    def __init__(self, *args: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._optimizers = overlap.optimizers_of(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        """For a save by another process, which gets the staged tensors."""
        return vars(self) | {"_optimizers": []}

    @property
    def path(self) -> Any:
        return self._path

    @path.setter
    def path(self, path: Any) -> None:
        if url := _URL.match(os.fspath(path)):
            raise UnsupportedError(f"{url[1]}://: a URL cannot be written; save to a local folder")
        self._path = path

    def _own_rank(self) -> int | None:
        """Without collectives each rank is its own coordinator, and manages only its own files."""
        return None if getattr(self, "use_collectives", True) else self.rank

    def _own_metadata(self) -> Path:
        rank = self._own_rank()
        return Path(self.path, ".metadata" if rank is None else f"__{rank}.metadata")

    def _old_data_file(self, prefix: str) -> Path | None:
        """One of this rank's, or else the metadata, if the folder holds a checkpoint."""
        metadata = self._own_metadata()
        own = Path(self.path).glob(f"{prefix}*.distcp")
        return next(own, metadata) if metadata.exists() else None

    def _remove_unnamed(self, old: set[str]) -> None:
        """What failed saves of ours left, and the `old` files, unless metadata names them."""
        folder = Path(self.path)
        names = os.listdir(folder)  # first, so that no save can start or commit unseen
        is_alone = not any(
            each is not self and each.path == self.path for each in list(_saving_writers)
        )
        named = _named_files(folder)
        for name in names:
            match = _DATA_FILE.fullmatch(name)
            if not match or name in named or self._own_rank() not in (None, int(match[1])):
                continue
            if name in old or (match[2] and is_alone):
                with suppress(FileNotFoundError):
                    (folder / name).unlink()

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        _saving_writers.add(self)
        self._remove_unnamed(set())
        return super().prepare_global_plan(plans)

    def _is_served(self) -> bool:
        stored_as = getattr(self, "serialization_format", None)
        extensions = getattr(getattr(self, "transforms", None), "extensions", ())
        is_torch_save = stored_as is None or stored_as.name == "TORCH_SAVE"
        return is_torch_save and not extensions and self.single_file_per_rank

    def _write_file(self, name: str, tensors: list[tuple[WriteItem, Any]]) -> list[WriteResult]:
        path = os.path.join(self.path, name)
        named = [(item.index.fqn, source) for item, source in tensors]
        ends = sources.save_parts(path, named, sources.Options(durable=self.sync_files))
        return [
            WriteResult(item.index, end - start, filesystem._StorageInfo(name, start, end - start))
            for (item, _), start, end in zip(tensors, (0, *ends), ends, strict=False)
        ]

    def _files_of(
        self, items: list[WriteItem], planner: SavePlanner, left: list[WriteItem]
    ) -> Iterator[list[tuple[WriteItem, Any]]]:
        """The tensors for each of our files. The other items are put in `left`."""
        limit = math.inf if _resolves_in_place(planner) else _MADE_BYTES
        tensors, nbytes = [], 0
        for item in items:
            try:
                if item.type == WriteItemType.BYTE_IO or not self._is_served():
                    raise UnsupportedError
                tensor = planner.resolve_data(item)
                [(_, source)] = sources.describe(
                    os.fspath(self.path), [(item.index.fqn, tensor)], None
                )
            except UnsupportedError:
                left.append(item)
                continue
            tensors.append((item, source))
            nbytes += source.span.nbytes
            if nbytes >= limit:
                yield tensors
                tensors, nbytes = [], 0
        if tensors:
            yield tensors

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Not the plan's token: a planner may cache its plan from one save to the next.
        def fresh_prefix() -> str:
            return f"{plan.storage_data.prefix}{secrets.token_hex(6)}_"

        results: list[WriteResult] = []
        left: list[WriteItem] = []
        old = self._old_data_file(plan.storage_data.prefix)
        for tensors in self._files_of(plan.items, planner, left):
            name = f"{fresh_prefix()}0.distcp"
            _create_like(Path(self.path, name), old)  # a save keeps those of what it replaces
            results += self._write_file(name, tensors)
        if left:
            prefix = filesystem._StoragePrefix(fresh_prefix())
            rest = dataclasses.replace(plan, items=left, storage_data=prefix)
            self.fs = _KeepingPermissions(old)
            theirs = super().write_data(rest, planner).wait()
            # Older stock writers sync before they flush.
            for name in {each.storage_data.relative_path for each in theirs if self.sync_files}:
                sync(Path(self.path, name))
            results += theirs
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def _commit(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Unlike the stock writer, this does not remove the old metadata before the rename."""
        metadata.storage_data = {
            result.index: result.storage_data for each in results for result in each
        }
        metadata.storage_meta = self.storage_meta()
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        path = self._own_metadata()
        temporary = path.with_name(f"{path.name}.tmp")
        temporary.unlink(missing_ok=True)
        _create_like(temporary, path if path.exists() else None)
        with temporary.open("wb") as file:
            pickle.dump(metadata, file)
            if self.sync_files:
                file.flush()
                os.fsync(file.fileno())
                sync(path.parent)  # for the names of the data files
        temporary.replace(path)
        if self.sync_files:
            sync(path.parent)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        folder = Path(self.path)
        old = _named_files(folder)
        self._commit(metadata, results)
        _saving_writers.discard(self)
        self._remove_unnamed(old)

    def stage(self, state_dict: Any) -> Any:
        staged = _stager.stage(state_dict, self._optimizers)
        self.per_thread_copy_ahead = 0  # as the stock stager does: nothing is left on a GPU
        return super().stage(state_dict) if staged is None else staged
