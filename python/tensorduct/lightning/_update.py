"""What one ModelCheckpoint does to its folder at one step."""

import functools
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from .._saving.background import PendingSave, sync
from .._saving.save import save_async

# ModelCheckpoint's record of its files. It keeps `last_model_path`, or it would pick a new name.
_RECORD = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "current_score",
    "kth_best_model_path",
    "kth_value",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)


def _replace(path: str, create: Callable[[str], None]) -> None:
    """The temporary name is fixed, so that the next run clears what a killed one left."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.tmp")
    try:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        create(temporary)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    sync(folder)


def _copy(source: str, replaced: str, path: str) -> None:
    """Not a hard link: stock Lightning may later write `last.ckpt` in place."""
    with open(path, "xb") as file:
        shutil.copymode(replaced if os.path.exists(replaced) else source, path)
        shutil.copyfile(source, path)
        os.fsync(file.fileno())


def _link(source: str, replaced: str, path: str) -> None:
    try:
        os.symlink(os.path.relpath(source, os.path.dirname(path)), path)
    except OSError:  # as Lightning does, where there are no links
        _copy(source, replaced, path)


class Update:
    """Saves start at once. Links follow when all of them are durable, and removals come last."""

    def __init__(self, callback: Any, step: int, optimizers: list[Any]) -> None:
        self.callback, self.step = callback, step
        self.exists: dict[str, bool] = {}
        """Whether each path that this changes will exist afterwards."""
        self.pending: PendingSave | None = None
        self._optimizers = optimizers
        self._record = {name: getattr(callback, name) for name in _RECORD}
        self._record["best_k_models"] = dict(callback.best_k_models)
        self._saves: list[Future[None]] = []
        self._links: list[Callable[[], None]] = []
        self._removals: list[Callable[[], None]] = []
        self._first: tuple[str, str] | None = None
        """The first save's path, and the `last_model_path` that is stored in it."""

    def save(self, checkpoint: Any, path: str) -> None:
        last = self.callback.last_model_path
        if self._first and self._first[0] != path and self._first[1] == last == path:
            self.link(self._first[0], path, _copy)  # the same content needs no second snapshot
            return
        optimizers = self._optimizers or None
        self._saves.append(save_async(checkpoint, path, format="torch", optimizer=optimizers))
        self._first = self._first or (path, last)
        self.exists[path] = True

    def link(self, source: str, path: str, create: Callable[..., None] = _link) -> None:
        self._links.append(lambda: _replace(path, functools.partial(create, source, path)))
        self.exists[path] = True

    def remove(self, path: str, remove: Callable[[str], None]) -> None:
        self._removals.append(lambda: remove(path))
        self.exists[path] = False

    def start(self, earlier: list["Update"]) -> None:
        """It fails if an earlier update of its callback does, since it builds on that."""
        before = [
            each.pending for each in earlier if each.callback is self.callback and each.pending
        ]

        def finish() -> None:
            wait(self._saves)
            errors = [each.exception() for each in (*before, *self._saves)]
            if error := next(filter(None, errors), None):
                raise error
            for action in self._links + self._removals:
                action()

        self.pending = PendingSave(finish)

    def roll_back(self) -> None:
        """Make the callback forget the files that were not written."""
        vars(self.callback).update(self._record)
