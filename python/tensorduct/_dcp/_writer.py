"""Writing a distributed checkpoint."""

import dataclasses
import math
import os
import pickle
import secrets
from collections.abc import Iterator
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._errors import UnsupportedError
from .._saving import overlap, sources
from . import _stager
from ._bucket_folder import BucketFolder
from ._place import Placed, with_keywords

# The most that we hold at once of the tensors that a planner makes just for the save.
_MADE_BYTES = 1 << 30


def _resolves_in_place(planner: SavePlanner) -> bool:
    steps = "resolve_data", "lookup_object", "transform_object"
    default = DefaultSavePlanner
    return all(getattr(type(planner), step, None) is getattr(default, step) for step in steps)


class FileSystemWriter(Placed, filesystem.FileSystemWriter):
    """Writes from GPU or host memory at the disk's speed, and stages for `async_save`.

    The tensors of `optimizer` are staged while training goes on, as in `save_async`. The path may
    be a bucket's URL, with `storage_options` as for `tensorduct.load`.
    """

    __signature__ = with_keywords(filesystem.FileSystemWriter, "optimizer", "storage_options")

    def __init__(self, *args: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._optimizers = overlap.optimizers_of(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        """For a save by another process, which gets the staged tensors."""
        return vars(self) | {"_optimizers": []}

    def _own_rank(self) -> int | None:
        """Without collectives each rank is its own coordinator, and manages only its own files."""
        return None if getattr(self, "use_collectives", True) else self.rank

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._folder.begin(self._own_rank(), self.overwrite)
        return super().prepare_global_plan(plans)

    def _is_served(self) -> bool:
        stored_as = getattr(self, "serialization_format", None)
        extensions = getattr(getattr(self, "transforms", None), "extensions", ())
        is_torch_save = stored_as is None or stored_as.name == "TORCH_SAVE"
        return is_torch_save and not extensions and self.single_file_per_rank

    def _write_file(self, name: str, tensors: list[tuple[WriteItem, Any]]) -> list[WriteResult]:
        named = [(item.index.fqn, source) for item, source in tensors]
        ends = self._folder.save_parts(name, named, self.sync_files)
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

    def _write_as_stock(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        is_durable: bool = self.sync_files
        # Given a stream that is no file, torch would warn, or sync every disk.
        self.sync_files = is_durable and not isinstance(self._folder, BucketFolder)
        try:
            results = super().write_data(plan, planner).wait()
        finally:
            self.sync_files = is_durable
        # Older stock writers sync before they flush.
        for name in {each.storage_data.relative_path for each in results if is_durable}:
            self._folder.sync(name)
        return results

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Not the plan's token: a planner may cache its plan from one save to the next.
        def fresh_prefix() -> str:
            return f"{plan.storage_data.prefix}{secrets.token_hex(6)}_"

        results: list[WriteResult] = []
        left: list[WriteItem] = []
        self._folder.begin_files(self._own_rank(), plan.storage_data.prefix)
        for tensors in self._files_of(plan.items, planner, left):
            results += self._write_file(f"{fresh_prefix()}0.distcp", tensors)
        if left:
            prefix = filesystem._StoragePrefix(fresh_prefix())
            rest = dataclasses.replace(plan, items=left, storage_data=prefix)
            results += self._write_as_stock(rest, planner)
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {
            result.index: result.storage_data for each in results for result in each
        }
        metadata.storage_meta = self.storage_meta()
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        files = {each.relative_path for each in metadata.storage_data.values()}
        self._folder.commit(self._own_rank(), pickle.dumps(metadata), files, self.sync_files)

    def stage(self, state_dict: Any) -> Any:
        staged = _stager.stage(state_dict, self._optimizers)
        self.per_thread_copy_ahead = 0  # as the stock stager does: nothing is left on a GPU
        return super().stage(state_dict) if staged is None else staged
