"""Telling which objects of a distributed checkpoint are in use. This does not import torch."""

from collections.abc import Iterable
from contextlib import suppress

from .._errors import AccessError, MissingFileError
from .._loading.bucket import Bucket, Listed
from ._names import METADATA, files_named_in, is_managed_by


def named_by(folder: Bucket, metadata_names: Iterable[str]) -> set[str]:
    pickles = []
    for name in metadata_names:
        with suppress(MissingFileError):
            pickles.append(folder.read(name))
    return files_named_in(pickles)


def metadata_among(listing: Iterable[Listed], rank: int | None = None) -> set[str]:
    """With a rank, it leaves out the metadata of the other ranks that commit alone."""
    names = {each.name for each in listing if each.name.endswith(METADATA) and "/" not in each.name}
    others = {name for name in names if name.startswith("__") and name != f"__{rank}{METADATA}"}
    return names if rank is None else names - others


def unfinished_uploads(folder: Bucket) -> list[Listed]:
    """Listing them takes a permission of its own, which a save does not need."""
    with suppress(AccessError):
        return folder.listing(uploads=True)
    return []


def withdraw_if_broken(folder: Bucket, name: str) -> bool:
    """Remove metadata that names a missing data file, and say whether it did.

    No condition stops a first commit to a folder that another process is clearing. So both call
    this afterwards, and at least one of them sees what the other has done.
    """
    if not (version := folder.version(name)):
        return False
    named = {each for each in named_by(folder, [name]) if is_managed_by(None, each)}
    is_broken = not named <= set(folder.names()) and folder.version(name) == version
    if is_broken:
        folder.remove([Listed(name)])
    return is_broken
