"""A run's folder in a bucket, which has neither renaming nor locks.

A killed job cannot give a lock back, and its successor must not wait. So the newest writer takes
the folder, by writing a token of its own, and the older one stops when it finds that. It looks
just before each commit.

A sharded checkpoint is abandoned by renaming only its metadata, to `abandoned-step.metadata`,
since its data files have names that no later save uses.
"""

import re
import secrets
from collections import defaultdict
from contextlib import suppress
from typing import Any

from .._dcp._bucket_files import metadata_among, named_by, unfinished_uploads, withdraw_if_broken
from .._dcp._names import METADATA, REMOVED_METADATA, is_ours
from .._errors import Error, MissingFileError
from .._loading.bucket import Bucket, Listed
from .._saving.sources import Guarded
from .folder import Entry, Folder, abandoned_names

_WRITER = ".tensorduct-writer"
_ABANDONED_METADATA = re.compile(r"abandoned-(?:[1-9][0-9]*-)?step\.metadata")
# Unfinished data that is younger may belong to a save that is still running.
_DEAD_SECONDS = 3600


def _entry_of(name: str) -> Entry | None:
    """For the object that commits a checkpoint. An abandoned folder's name has its metadata's."""
    first, slash, rest = name.partition("/")
    entry = Entry.named(first)
    if entry is None or entry.is_sharded != bool(slash):
        return None
    if _ABANDONED_METADATA.fullmatch(rest):
        return entry._replace(is_abandoned=True, name=name)
    return entry if not slash or rest == METADATA else None


def _clear(folder: Bucket, listing: list[Listed], is_dead: bool) -> None:
    """Finish a removal. With `is_dead`, all of our files that no metadata names go too."""
    is_removing = any(each.name == REMOVED_METADATA for each in listing)
    removed = named_by(folder, [REMOVED_METADATA] if is_removing else [])
    going = [each for each in listing if each.name in removed or (is_dead and is_ours(each.name))]
    kept = named_by(folder, metadata_among(listing)) if going else set()
    if going := [each for each in going if each.upload or each.name not in kept]:
        folder.remove(going)
        withdraw_if_broken(folder, METADATA)
    if is_removing:
        folder.remove([Listed(REMOVED_METADATA)])


class BucketFolder(Folder):
    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self.path = bucket, str(bucket)
        self._token: bytes | None = None

    @property
    def storage_options(self) -> Any:
        options, guard = self._bucket.storage_options, self._bucket.guard
        return Guarded(options, guard) if guard else options

    def lock(self) -> None:
        self._token = secrets.token_hex().encode()
        self._bucket.write(_WRITER, self._token)
        version = self._bucket.version(_WRITER)  # ours, if the token still is after that
        self._bucket.guard = _WRITER, version if self.is_locked() else b"/taken"

    def is_locked(self) -> bool:
        with suppress(MissingFileError):
            return self._bucket.read(_WRITER) == self._token
        return False

    def unlock(self) -> None:
        with suppress(Error):  # a token that stays stops nobody
            if self._token and self.is_locked():
                self._bucket.remove([Listed(_WRITER)])
        self._token = None

    def place_of(self, entry: Entry) -> Any:
        return (self._bucket.inside if entry.is_sharded else self._bucket.url_of)(entry.name)

    def load_file(self, entry: Entry, map_location: Any, weights_only: bool | None) -> Any:
        from .._integration.torch_load import load_object

        return load_object(self._bucket, entry.name, map_location, weights_only)

    def _complete(self) -> list[Entry]:
        return sorted(filter(None, map(_entry_of, self._bucket.names())))

    def _names_in(self, entry: Entry) -> list[str]:
        with suppress(Error):
            return list({name.partition("/")[0] for name in self.place_of(entry).names()})
        return []

    def _unfinished(self) -> dict[Entry, list[Listed]]:
        """By the file or folder: the objects and uploads in it. Those of a file have no name."""
        found = defaultdict(list)
        for each in self._bucket.listing() + unfinished_uploads(self._bucket):
            first, slash, rest = each.name.partition("/")
            entry = Entry.named(first)
            if entry and entry.is_sharded == bool(slash) and (slash or each.upload):
                found[entry].append(each._replace(name=rest))
        return found

    def clear_leftovers(self, in_progress: Entry) -> None:
        with suppress(Error):
            found = self._unfinished()
            for entry, listing in found.items() if self.is_locked() else ():
                is_old = min(each.age for each in listing) > _DEAD_SECONDS
                if entry == in_progress:
                    continue
                with suppress(Error):
                    if entry.is_sharded:
                        # Beside metadata, only a commit can tell that no save is running.
                        is_dead = is_old and all(each.name != METADATA for each in listing)
                        _clear(self.place_of(entry), listing, is_dead)
                    elif is_old:
                        self._bucket.remove(each._replace(name=entry.name) for each in listing)

    def _abandon(self, entry: Entry, is_surplus: bool) -> None:
        if is_surplus:
            self._remove(entry)
            return
        folder = self.place_of(entry) if entry.is_sharded else self._bucket
        source, stem = (METADATA, f"step{METADATA}") if entry.is_sharded else (entry.name,) * 2
        folder.move(
            source, next(each for each in abandoned_names(stem) if not folder.version(each))
        )

    def _remove(self, entry: Entry) -> None:
        if not entry.is_sharded:
            self._bucket.remove([Listed(entry.name)])
            return
        name, _, metadata = entry.name.partition("/")
        folder = self._bucket.inside(name)
        folder.move(metadata or METADATA, REMOVED_METADATA)
        _clear(folder, folder.listing(), False)
