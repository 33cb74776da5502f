"""A trainer's output folder, in which checkpoints appear and disappear whole."""

import ctypes
import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from .._integration.substitution import with_names
from .._saving.background import sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

Stamps = dict[Path, object]
"""For each file of a folder, something that changes when the file does."""


def _sync_tree(folder: Path) -> None:
    for path in *folder.rglob("*"), folder:
        sync(path)  # a file is synced in the same way


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _stamp(path: Path) -> object:
    try:
        about = path.lstat()
    except FileNotFoundError:
        return None
    return about.st_ino, about.st_mtime_ns, about.st_size


def _stamps(folder: Path) -> Stamps:
    """Of files, links and empty folders."""
    paths = []
    for parent, folders, files in os.walk(folder):
        paths += [Path(parent, each) for each in files]
        paths += filter(Path.is_symlink, (Path(parent, each) for each in folders))
        if not folders and not files and Path(parent) != folder:
            paths.append(Path(parent))
    return {path.relative_to(folder): _stamp(path) for path in paths}


def _link(source: Path, target: Path) -> None:
    """Never replaces anything. Unlike a copy, a link gets what is still being written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError, FileNotFoundError):
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:  # a folder, or the file system has no links
            if source.is_dir() and not source.is_symlink():
                target.mkdir()
            elif not os.path.lexists(target):
                shutil.copy2(source, target, follow_symlinks=False)


def _move(source: Path, target: Path, replaceable: object) -> None:
    """A target that no longer has the stamp `replaceable` was written later, and stays."""
    if replaceable is not None and _stamp(target) == replaceable and not target.is_dir():
        source.replace(target)
    else:
        _link(source, target)


def _place(new: Path, final: Path, before: Stamps) -> None:
    """A folder that exists stays where it is, since a callback may be writing into it."""
    if not os.path.lexists(final):
        try:
            new.rename(final)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    # Without the trainer's state, nothing resumes from the folder.
    for name in sorted(_stamps(new), key=lambda each: each.name == TRAINER_STATE_NAME):
        _move(new / name, final / name, before.get(name))
    for parent, _, _ in os.walk(final):
        with suppress(FileNotFoundError):
            sync(parent)


def _replace(new: Path, final: Path, before: Stamps) -> None:
    """In one step. As with the stock code, other files stay, and so do those written since."""
    carried = _stamps(final).keys() - _stamps(new).keys()
    for name in carried:
        _link(final / name, new / name)
    os.utime(new)  # rotation goes by this time
    _sync_tree(new)
    placed, old = _stamps(new), new
    if not _exchange(new, final):
        old = final.rename(new.with_name(f"replaced-{final.name}"))
        _place(new, final, {})
    left = _stamps(old)
    for name, stamp in left.items():
        if stamp != before.get(name):
            _move(old / name, final / name, placed.get(name))
    for name in carried - left.keys():  # removed or renamed in the meantime
        if _stamp(final / name) == placed.get(name) and not (final / name).is_dir():
            (final / name).unlink(missing_ok=True)
    sync(final)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = os.fspath(Path(path).absolute())  # the working directory may change
        # Pushes to the hub leave out what starts with an underscore.
        self.temporary = Path(self.path, "_unfinished", "tensorduct")
        self.shutil = SimpleNamespace(rmtree=self._remove)
        """For stock code that removes checkpoints."""

    def clean(self) -> None:
        shutil.rmtree(self.temporary, ignore_errors=True)
        with suppress(OSError):  # it holds the user's files
            self.temporary.parent.rmdir()

    def stamps(self, name: str) -> Stamps:
        return _stamps(Path(self.path, name))

    def _remove(self, checkpoint: str, ignore_errors: bool = False) -> None:
        removed = self.temporary / f"removed-{Path(checkpoint).name}"
        try:
            self.temporary.mkdir(parents=True, exist_ok=True)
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

    def commit(self, name: str, before: Stamps, may_be_gone: bool = False) -> None:
        """Move a synced checkpoint into place. Another node may have, if the folder is shared.

        `before` is what the checkpoint's folder held when the save began.
        """
        new, final = self.temporary / f"whole-{name}", Path(self.path, name)
        try:
            os.rename(self.temporary / name, new)
        except FileNotFoundError:
            if may_be_gone:
                return
            raise
        # Only the first node may have the trainer's state, but each has random states.
        was_whole = any(each.name.startswith((TRAINER_STATE_NAME, "rng_state")) for each in before)
        if was_whole and final.exists():
            _replace(new, final, before)
        else:
            _place(new, final, before)
        sync(final.parent)
        sync(final.parent.parent)  # the output folder may be new too
