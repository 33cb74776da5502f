"""`Checkpointer`."""

import errno
import functools
import importlib
import operator
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from .._engine.paths import Path, path_text
from .._errors import ArgumentError, MissingFileError, StorageError, TensorChangedError
from .._loading.bucket import Bucket, is_url
from .._loading.remote_options import StorageOptions
from .._saving import overlap
from .._saving.background import PendingSave
from .._saving.save import save_async
from .bucket_folder import BucketFolder
from .folder import Entry, Folder
from .local_folder import LocalFolder

Result = TypeVar("Result")


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ArgumentError(f"{name} is {value!r}, but must be an integer of at least {least}")
    return operator.index(value)


class Checkpointer:
    """Keeps a run's checkpoints in a folder. Each appears whole or not at all.

    Args:
        folder: It is created if need be. It is locked from the first save until `close`. For
            a bucket's URL, the first save instead takes the folder from any earlier writer.
        keep: How many checkpoints stay; by default all. One goes only after a newer one is durable.
        optimizer: One or a list. Their tensors are copied while training goes on.
        group: A process group, whose ranks save their shards as a distributed checkpoint.
            They must all see the folder, and make the same calls in the same order.
        storage_options: For a URL, as for `load`.
    """

    def __init__(
        self,
        folder: Path,
        *,
        keep: int | None = None,
        optimizer: Any = None,
        group: Any = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._keep = None if keep is None else _whole_number("keep", keep, 1)
        self._optimizers = overlap.optimizers_of(optimizer)
        path = path_text(folder)
        self._folder: Folder = (
            BucketFolder(Bucket(path, storage_options)) if is_url(path) else LocalFolder(path)
        )
        self._pending: PendingSave | None = None
        self._lost: TensorChangedError | None = None
        """Why the latest save failed, until another has started."""
        self._is_loss_reported = self._is_closed = False
        self._has_loaded = self._has_claimed = self._is_taken_over = False
        self._ranks = self._background_ranks = None
        # What a save needs is imported now, so that the first one is as short as the others.
        if group is None:
            importlib.import_module("tensorduct._saving.torch_pickle")
        else:
            from .ranks import Ranks

            importlib.import_module("tensorduct._checkpointer.sharded")
            self._ranks, self._background_ranks = Ranks(group), Ranks(group)
        overlap.prepare(self._optimizers, in_one_piece=group is not None)

    @property
    def steps(self) -> list[int]:
        """Those of the complete checkpoints, ascending. It does not wait for a pending save."""
        return list(self._folder.checkpoints())

    def save(self, step: int, state: Any) -> Future[None]:
        """Start a save. It first waits for the previous one, and raises that one's error.

        The step becomes the latest: checkpoints of later steps are set aside as abandoned. The
        future is done once the checkpoint is durable and the old ones are removed.
        """
        step = _whole_number("step", step, 0)
        if self._is_closed:
            raise ArgumentError(f"{self._folder.path}: the Checkpointer is closed")
        self._settle()
        if self._is_taken_over:
            raise self._taken_over()
        if not self._has_claimed:
            _once(self._ranks, lambda: self._claim(step))
            self._has_claimed = True
        entry = Entry.of(step, self._ranks is not None)
        place = self._folder.place_of(entry)
        optimizers = self._optimizers or None
        if self._background_ranks:
            from .sharded import start_save

            wait = start_save(place, state, optimizers, self._background_ranks.group)
        else:
            options = self._folder.storage_options
            wait = save_async(state, place, optimizer=optimizers, storage_options=options).result
        self._lost = None
        self._pending = PendingSave(functools.partial(self._finish, entry, wait))
        return self._pending

    def _claim(self, step: int) -> None:
        latest = max(self.steps, default=step)
        if step < latest and not self._has_loaded:
            raise ArgumentError(
                f"{self._folder.path}: saving step {step} would abandon the checkpoints up to step "
                f"{latest}; call load() first to resume or to roll back, or use a new folder"
            )
        self._folder.lock()

    def _taken_over(self) -> ArgumentError:
        return ArgumentError(
            f"{self._folder.path}: another Checkpointer has begun to save into this folder, so "
            "this one saves no more. Ranks that save together need `group`"
        )

    def _finish(self, entry: Entry, wait: Callable[[], None]) -> None:
        """Runs in the background. Every rank ends with the same outcome."""
        ranks, exports = self._background_ranks, []
        if not ranks or ranks.is_first:
            self._folder.clear_leftovers(entry)  # now, since the save may need the room
            exports = self._folder.exports_in(entry)
        try:
            wait()
        except StorageError as error:
            if error.errno != errno.ESTALE or _once(ranks, self._folder.is_locked):
                raise
            self._is_taken_over = True
            raise self._taken_over() from error
        # A save that is committed has succeeded, even if the folder has been taken since.
        self._is_taken_over = not _once(ranks, lambda: self._folder.make_latest(entry, self._keep))
        if exports:
            path = f"{self._folder.path}/{entry.name}"
            message = f"{path}: {', '.join(exports)} is older than this save, and tensorduct.load"
            warnings.warn(f"{message} prefers it; remove it or export again", RuntimeWarning, 1)

    def _settle(self) -> None:
        """Wait for the pending save. Raise its error, unless saving again will help."""
        if self._pending is None:
            return
        error, unseen = self._pending.exception(), self._pending.take_error()
        self._pending = None
        if isinstance(error, TensorChangedError):
            self._optimizers, self._lost = [], error
            self._is_loss_reported = unseen is None
            message = f"{error}; later saves copy every tensor before they return"
            warnings.warn(message, RuntimeWarning, 3)
        elif unseen:
            raise unseen

    def needs_retry(self) -> bool:
        """Whether the latest save was lost to a `TensorChangedError`, so that another is due.

        Call it after each step. It does not wait for the save, and every rank gets the same answer.
        """
        if self._pending is not None:
            is_done = self._pending.done()
            if self._ranks.all(is_done) if self._ranks else is_done:
                self._settle()
        return self._lost is not None

    def wait(self) -> None:
        """Wait for the pending save, and raise if it failed."""
        self._settle()
        if self._lost and not self._is_loss_reported:
            self._is_loss_reported = True
            raise self._lost

    def load(
        self,
        step: int | None = None,
        *,
        into: Any = None,
        map_location: Any = None,
        weights_only: bool | None = None,
    ) -> Any:
        """The state of a step, by default the latest. None if there is no checkpoint at all.

        Args:
            into: For a sharded checkpoint: a state to fill and return, as `dcp.load` takes it. Each
                rank then reads only its shards. Without it, each gets every tensor in full.
            map_location: As for `torch.load`. For a sharded one, a device; by default the CPU.
            weights_only: As for `torch.load`. It does not apply to a sharded checkpoint.
        """
        step = None if step is None else _whole_number("step", step, 0)
        self._settle()
        found = _once(self._ranks, self._folder.checkpoints)
        if step is None and not found:
            return None
        entry = found.get(max(found) if step is None else step)
        if entry is None:
            raise MissingFileError(f"{self._folder.path}: it has steps {list(found)}, not {step}")
        if entry.is_sharded:
            from . import sharded

            place = self._folder.place_of(entry)
            if into is not None:
                group = self._ranks and self._ranks.group
                state = sharded.load_into(place, into, map_location or "cpu", group)
            else:
                state = sharded.load_whole(place, map_location or "cpu")
        elif into is not None:
            path = f"{self._folder.path}/{entry.name}"
            raise ArgumentError(f"{path}: `into` is for checkpoints that were saved with `group`")
        else:
            state = self._folder.load_file(entry, map_location, weights_only)
        if self._ranks:  # or a rank's next save might replace what another still reads
            self._ranks.all(True)
        self._has_loaded = True
        return state

    def close(self) -> None:
        """As `wait`, and no save may follow. `steps` and `load` still work, on each rank alone."""
        try:
            self.wait()
        finally:
            if self._pending is None:  # not after Ctrl-C, when the save still needs its group
                for ranks in filter(None, (self._ranks, self._background_ranks)):
                    ranks.close()
                self._ranks = self._background_ranks = None
                self._is_closed = True
                self._folder.unlock()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            warnings.warn(f"a save failed too: {failure}", RuntimeWarning, 2)


def _once(ranks: Any, function: Callable[[], Result]) -> Result:
    result: Result = ranks.on_first(function) if ranks else function()
    return result
