"""A trainer's output folder, in which checkpoints appear and disappear whole."""

import ctypes
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

from transformers.trainer_utils import rotate_checkpoints

from .._saving.background import sync
from ._substitution import with_names

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _sync_tree(folder: Path) -> None:
    for path in *folder.rglob("*"), folder:
        sync(path)  # a file is synced in the same way


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _copy_if_missing(source: str, destination: str) -> None:
    if not os.path.lexists(destination):
        shutil.copy2(source, destination)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        # Pushes to the hub leave out what starts with an underscore.
        self.temporary = Path(path, "_unfinished")
        self.shutil = SimpleNamespace(rmtree=self._remove)
        """For stock code that removes checkpoints."""

    def clean(self) -> None:
        shutil.rmtree(self.temporary, ignore_errors=True)

    def _remove(self, checkpoint: str, ignore_errors: bool = False) -> None:
        removed = self.temporary / f"removed-{Path(checkpoint).name}"
        try:
            self.temporary.mkdir(exist_ok=True)
            os.rename(checkpoint, removed)
            sync(Path(self.path))
            shutil.rmtree(removed)
        except OSError:
            if not ignore_errors:
                raise

    def rotate(self, limit: int | None, best: str | None) -> None:
        rotate = with_names(rotate_checkpoints, shutil=self.shutil)
        rotate(self.path, save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)

    def sync(self, name: str) -> None:
        _sync_tree(self.temporary / name)

    def commit(self, name: str, may_be_gone: bool = False) -> None:
        """Move a synced checkpoint into place. Another node may have, if the folder is shared."""
        new, final = self.temporary / f"whole-{name}", Path(self.path, name)
        try:
            os.rename(self.temporary / name, new)
        except FileNotFoundError:
            if may_be_gone:
                return
            raise
        if not final.exists():
            new.rename(final)
        else:
            # The stock code writes into a folder that exists, so its other files stay.
            shutil.copytree(final, new, copy_function=_copy_if_missing, dirs_exist_ok=True)
            os.utime(new)  # rotation goes by this time
            _sync_tree(new)
            if not _exchange(new, final):
                final.rename(self.temporary / f"replaced-{name}")
                new.rename(final)
        sync(final.parent)
        sync(final.parent.parent)  # the output folder may be new too
