"""What xarray was asked to open, as a path that the library keeps open for it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from xarray.backends import CachingFileManager

from .._engine.paths import names_url, path_text
from .._errors import ArgumentError
from .._loading import hub_urls, remote_options
from .._loading.catalog import Catalog
from .._loading.remote_options import StorageOptions

_OWN_URL = re.compile(r"(https?|s3|gs|gcs|az|abfss?|hf)://", re.IGNORECASE)
_FSSPEC_CHAIN = re.compile(r"\w+::|.*::\w+://")
# The library takes the options of these file systems by the same names.
_SCHEMES = {
    "fsspec.LocalFileSystem": "",
    "fsspec.HTTPFileSystem": "",
    "s3fs.S3FileSystem": "s3://",
    "gcsfs.GCSFileSystem": "gs://",
    "adlfs.AzureBlobFileSystem": "az://",
}


def _kind(thing: object) -> str:
    """A subclass has another kind, since it may give other bytes."""
    return f"{type(thing).__module__.partition('.')[0]}.{type(thing).__name__}"


def _in_file_system(system: Any, path: str) -> tuple[str, StorageOptions] | None:
    system = getattr(system, "sync_fs", system)
    if (scheme := _SCHEMES.get(_kind(system))) is None or system.storage_args:
        return None
    options = {key: each for key, each in system.storage_options.items() if key != "asynchronous"}
    return scheme + path, options if names_url(scheme + path) and options else None


def _place_of(store: Any) -> tuple[str, StorageOptions] | None:
    match _kind(store):
        case "fsspec.FSMap":
            return _in_file_system(store.fs, store.root)
        case "zarr.FsspecStore":
            return _in_file_system(store.fs, store.path)
        case "zarr.LocalStore":
            return os.fspath(store.root), None
        case "zarr.ZipStore" if store.read_only:  # otherwise its directory may not be written yet
            return os.fspath(store.path), None
    return None


@dataclasses.dataclass(frozen=True)
class _Place:
    """xarray's cache of open files hashes it."""

    path: str
    options: StorageOptions = dataclasses.field(compare=False, repr=False)
    commits: dict[str, str] = dataclasses.field(compare=False, default_factory=dict)


class Opened:
    """What xarray's cache holds. Closing only lets go of it, so reads under way can finish."""

    netcdf: Any = None
    """An h5netcdf.File of the same file, once one has been needed."""

    def __init__(self, place: _Place, mode: str) -> None:
        """xarray passes a mode once its manager has been pickled, so it is always given one."""
        path = hub_urls.pinned(place.path, place.commits)
        self.catalog = Catalog(path, framework="numpy", storage_options=place.options)
        place.commits.update(self.catalog.commits)

    def close(self) -> None:
        pass


Source = CachingFileManager[Opened]
"""Opens it again after a close, and once in each process that it is sent to."""


def _open(path: str, options: StorageOptions, consolidated: bool | None) -> Source:
    if isinstance(options, Mapping):
        options = dict(options)
    if consolidated is not None:
        options = remote_options.extended(options, {"consolidated": bool(consolidated)})
    whole = path if names_url(path) else os.path.join(os.getcwd(), path)
    source = CachingFileManager(Opened, _Place(whole, options), mode="r")
    source.acquire()
    return source


def in_other_files(catalog: Catalog) -> dict[str, str]:
    """The nodes of an HDF5 file that h5py can follow only if it has opened the file by its path."""
    omitted = catalog.omitted if catalog.format == "hdf5" else {}
    return {name: why for name, why in omitted.items() if re.search("other file|virtual", why)}


def references_store(given: Any, options: Any) -> Any:
    """For kerchunk references in a dict or in fsspec's mapper, a store that zarr-python reads."""
    is_mapper = _kind(given) == "fsspec.FSMap" and _kind(given.fs) == "fsspec.ReferenceFileSystem"
    is_dict = isinstance(given, dict) and all(
        isinstance(each, str | bytes | list | tuple | dict | int) for each in given.values()
    )
    if not is_mapper and not is_dict:
        return None
    import fsspec  # type: ignore[import-untyped]
    from zarr.storage import FsspecStore

    own = {"fo": given} if is_dict else given.fs.storage_options
    keywords = {**own, **(options or {}), "asynchronous": True}
    keywords["remote_options"] = {**(keywords.get("remote_options") or {}), "asynchronous": True}
    system = fsspec.filesystem("reference", *(() if is_dict else given.fs.storage_args), **keywords)
    return FsspecStore(system, read_only=True, path="" if is_dict else given.root)


def open_source(given: Any, options: StorageOptions, consolidated: bool | None) -> Source | None:
    """None for what only another library can reach."""
    if isinstance(given, str | os.PathLike):
        path = path_text(given)
        is_foreign = _FSSPEC_CHAIN.match(path) or (names_url(path) and not _OWN_URL.match(path))
        return None if is_foreign else _open(path, options, consolidated)
    if options is not None or not (place := _place_of(given)):
        return None
    try:
        return _open(*place, consolidated)
    except ArgumentError:  # its file system has an option that the library does not know
        return None
