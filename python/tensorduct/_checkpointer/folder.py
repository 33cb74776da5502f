"""Which checkpoints a run's folder has and keeps, be it local or in a bucket.

A checkpoint is a file `step-N.pt`, or a folder `step-N` with dcp's `.metadata` in it. A rollback
puts `abandoned-` before the names of the later ones, or `abandoned-2-` and so on if that is in use.
"""

import abc
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_NAME = re.compile(r"(abandoned-(?:[1-9][0-9]*-)?)?step-(0|[1-9][0-9]*)(\.pt)?")
_WEIGHTS = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|ckpt|gguf|np[yz]|zarr|index\.json)")


class Entry(NamedTuple):
    step: int
    is_sharded: bool
    is_abandoned: bool
    name: str

    @classmethod
    def of(cls, step: int, is_sharded: bool) -> "Entry":
        return cls(step, is_sharded, False, f"step-{step}" if is_sharded else f"step-{step}.pt")

    @classmethod
    def named(cls, name: str) -> "Entry | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), not match[3], bool(match[1]), name) if match else None


def abandoned_names(name: str) -> Iterator[str]:
    yield f"abandoned-{name}"
    yield from (f"abandoned-{number}-{name}" for number in itertools.count(2))


class Folder(abc.ABC):
    path: Any
    """For messages."""

    @property
    def storage_options(self) -> Any:
        return None

    @abc.abstractmethod
    def lock(self) -> None:
        """Become the folder's only writer."""

    @abc.abstractmethod
    def unlock(self) -> None: ...

    def is_locked(self) -> bool:
        """False if another writer has taken the folder since `lock`."""
        return True

    @abc.abstractmethod
    def place_of(self, entry: Entry) -> Any:
        """What dcp's reader and writer take for a sharded checkpoint, or a file's path."""

    @abc.abstractmethod
    def load_file(self, entry: Entry, map_location: Any, weights_only: bool | None) -> Any: ...

    @abc.abstractmethod
    def clear_leftovers(self, in_progress: Entry) -> None:
        """Remove what killed saves and removals left. An error stops no save."""

    @abc.abstractmethod
    def _complete(self) -> list[Entry]:
        """Ascending."""

    @abc.abstractmethod
    def _names_in(self, entry: Entry) -> list[str]:
        """Empty if they cannot be listed."""

    @abc.abstractmethod
    def _abandon(self, entry: Entry, is_surplus: bool) -> None:
        """A surplus one is about to be removed, so this may remove it instead."""

    @abc.abstractmethod
    def _remove(self, entry: Entry) -> None: ...

    def _sync(self) -> None:  # noqa: B027 (a bucket needs none)
        """Make the folder's names durable."""

    def checkpoints(self) -> dict[int, Entry]:
        return {each.step: each for each in self._complete() if not each.is_abandoned}

    def exports_in(self, entry: Entry) -> list[str]:
        """The files of weights that someone has put into a sharded checkpoint's folder."""
        return sorted(filter(_WEIGHTS.fullmatch, self._names_in(entry))) if entry.is_sharded else []

    def make_latest(self, saved: Entry, keep: int | None) -> bool:
        """For a checkpoint that has just been committed, and that this never removes. It does
        nothing, and returns False, if another writer has taken the folder."""

        def surplus_among(entries: list[Entry]) -> list[Entry]:
            others = [each for each in entries if each != saved]
            others.sort(key=lambda each: not each.is_abandoned and each.step < saved.step)
            return others[: 0 if keep is None else max(len(others) + 1 - keep, 0)]

        self._sync()  # for the name of a new folder
        entries = self._complete()
        if not self.is_locked():  # after the listing, which then has none of the other's saves
            return False
        surplus = surplus_among(entries)
        # Ascending, so that the latest step changes only with the last rename.
        superseded = [
            each
            for each in entries
            if each.step >= saved.step and each != saved and not each.is_abandoned
        ]
        for entry in superseded:
            self._abandon(entry, entry in surplus)
        if superseded:
            self._sync()
            surplus = surplus_among(self._complete())
            if not self.is_locked():
                return False
        for entry in surplus:
            self._remove(entry)
        return True
