"""`save`, `save_async` and `convert`."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .. import _native
from .._engine.future import Future
from .._engine.job import Job, Progress
from .._engine.paths import Path, path_text
from .._engine.sizes import Size, size_in_bytes
from .._errors import ArgumentError, UnsupportedError
from .._in_place import module_versions
from .._loading import name_rules
from .._loading.catalog import opened
from .._loading.checkpoint import Source, unwrapped
from .._loading.remote_options import StorageOptions
from . import overlap, sides, sources
from .lengths import Lengths, with_lengths
from .sources import Named, Options

Metadata = Mapping[str, Any] | None
Encoding = Mapping[str, Mapping[str, Any]] | None


def metadata_text(path: str, metadata: Metadata, takes_json: bool = False) -> str | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise ArgumentError(f"{path}: metadata is a {type(metadata).__name__}, not a mapping")
    for key, value in metadata.items():
        if not isinstance(key, str) or not (takes_json or isinstance(value, str)):
            raise ArgumentError(
                f"{path}: metadata must map strings to strings, not {key!r} to {value!r}"
            )
    try:
        text = json.dumps(dict(metadata), ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{path}: the metadata is not JSON: {error}") from None
    if text.encode(errors="replace").decode() != text:
        raise ArgumentError(f"{path}: the metadata holds a surrogate")
    return text


def _format_of(path: str, format: str | None) -> str | None:
    return format or _native.format_of_path(os.fsencode(path))


def _options(
    path: str,
    metadata: Metadata,
    format: str | None,
    max_shard_size: Size,
    compress: bool,
    atomic: bool,
    durable: bool,
    overwrite: bool,
    route: str | None,
    cache: str | None,
) -> Options:
    subject = f"{path}: max_shard_size"
    limit = 0 if max_shard_size is None else size_in_bytes(subject, max_shard_size, 1, True)
    text = metadata_text(path, metadata, _format_of(path, format) == "zarr")
    return Options(
        route, cache, format, text, limit, atomic, durable, compress=compress, overwrite=overwrite
    )


def _is_array(value: object) -> bool:
    """Not `bytes`, which has the buffer protocol, but which a training state means as itself."""
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _is_labelled(value: object) -> bool:
    xarray = sys.modules.get("xarray")
    kinds = (getattr(xarray, name, ()) for name in ("Dataset", "DataArray", "DataTree"))
    return isinstance(value, tuple(kinds))


def _take(
    path: str, tensors: Any, options: Options, stream: Any, encoding: Encoding
) -> tuple[Named, Options]:
    if _is_labelled(tensors):
        if path.lower().endswith(".zip") and not options.format:
            raise UnsupportedError(
                f"{path}: a zipped Zarr store cannot be written; save to a path that ends in "
                ".zarr, and zip that folder"
            )
        if _format_of(path, options.format) != "zarr":
            raise UnsupportedError(
                f"{path}: only Zarr keeps the coordinates and attributes of a "
                f"{type(tensors).__name__}; end the path in .zarr, or save a mapping of names to "
                "each variable's `.data`"
            )
        from . import datasets

        return datasets.take(path, tensors, options, stream, encoding)
    if encoding is not None:
        raise ArgumentError(f"{path}: encoding is only for xarray's objects")
    if not isinstance(tensors, Mapping) and hasattr(tensors, "state_dict"):
        tensors = tensors.state_dict()
    is_torch = _format_of(path, options.format) == "torch"
    may_pickle = is_torch and "torch" in sys.modules and not options.max_shard_bytes
    flat = {"": tensors} if _is_array(tensors) else tensors
    is_mapping = isinstance(flat, Mapping)
    versions = getattr(flat, "_metadata", None) if is_torch and is_mapping else None
    text = None if versions is None else module_versions.as_text(versions)
    needs_pickle = versions is not None and text is None
    options = options._replace(module_versions=text)
    if not may_pickle:
        if needs_pickle:
            raise ArgumentError(
                f"{path}: the state_dict's `_metadata` holds more than numbers, text and "
                "dictionaries, so it can only be saved as one file"
            )
        if not is_mapping:
            kind = type(tensors).__name__
            raise ArgumentError(f"{path}: tensors must be a mapping or a module, not a {kind}")
        return sources.describe(path, flat.items(), stream), options
    is_flat = is_mapping and all(
        isinstance(key, str) and _is_array(each) for key, each in flat.items()
    )
    if is_flat and not needs_pickle:
        with suppress(UnsupportedError):  # a sparse tensor, say
            return sources.describe(path, flat.items(), stream), options
    from .torch_pickle import pickled

    pickle, storages = pickled(path, tensors)
    return sources.describe(path, storages.items(), stream), options._replace(pickle=pickle)


def save(
    tensors: Any,
    path: Path,
    metadata: Metadata = None,
    *,
    format: str | None = None,
    max_shard_size: Size = None,
    compress: bool = False,
    atomic: bool = True,
    durable: bool = True,
    overwrite: bool = False,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    chunks: Lengths = None,
    shards: Lengths = None,
    encoding: Encoding = None,
) -> None:
    """Save tensors. After any failure the path holds the whole old checkpoint or the whole new one.

    Args:
        tensors: A mapping of names to tensors of any framework, device and strides, or a module. A
            single torch file also takes whatever `torch.save` does, such as a training state.
            Zarr also takes a Dataset, a DataArray or a DataTree of xarray.
        path: A file, whose ending gives the format; a folder; or a Zarr folder, ending in ".zarr".
            It may be a URL of S3, Google Cloud Storage or Azure.
        metadata: Strings by strings; for Zarr, any JSON by strings.
        format: "safetensors", "torch" or "zarr", in spite of the ending.
        max_shard_size: Write a set of files with an index, each with at most this much of tensors:
            bytes, or such as "5GB" (decimal) or "5GiB". For Zarr it bounds each file of chunks.
        compress: For Zarr: blosc with its shuffle and zstd, without loss.
        atomic: False removes the old checkpoint first, for a disk that cannot hold both.
        durable: False does not wait for the disk, so that a power cut may lose both.
        overwrite: Go ahead though a Zarr dataset would lose arrays with dimension names, or a
            model folder's library would find no weights under these names.
        stream: The CUDA stream whose queued work must run first; by default the current one.
        chunks: For Zarr: lengths by position, as `(1, 180, -1)`, or by dimension, as `{"time": 1}`.
            -1 is a whole axis.
        shards: Likewise, or False for none.
        encoding: For xarray's objects, as in `to_zarr`: `{"t2m": {"dtype": "float32"}}`.

    The other arguments are those of `load`.
    """
    path = sources.target(path_text(path))
    options = _options(
        path, metadata, format, max_shard_size, compress, atomic, durable, overwrite, route, cache
    )
    options = with_lengths(path, options, chunks, shards)
    options = sources.with_access(path, options, storage_options)
    sources.start(path, *_take(path, tensors, options, stream, encoding), progress).wait()


def save_async(
    tensors: Any,
    path: Path,
    metadata: Metadata = None,
    *,
    optimizer: Any = None,
    snapshot: str = "host",
    budget: Size = None,
    format: str | None = None,
    max_shard_size: Size = None,
    compress: bool = False,
    atomic: bool = True,
    durable: bool = True,
    overwrite: bool = False,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    chunks: Lengths = None,
    shards: Lengths = None,
    encoding: Encoding = None,
) -> Future[None]:
    """Like `save`, but return once a snapshot is taken. Later changes never reach the file.

    Args:
        optimizer: A torch optimizer, or a list of them. Its parameters and state are copied from
            the GPU while training goes on, and its next step waits for that. If one of them changes
            earlier in another way, the save fails with `TensorChangedError`, and replaces nothing.
        snapshot: "host" copies into pinned memory, which is kept for the next save. "gpu" copies
            into spare GPU memory as far as that goes, and the rest to the host.
        budget: The most memory for snapshots; by default half of what the host has free. What does
            not fit is written before this returns.
    """
    path = sources.target(path_text(path))
    options = _options(
        path, metadata, format, max_shard_size, compress, atomic, durable, overwrite, route, cache
    )
    options = with_lengths(path, options, chunks, shards)
    options = sources.with_access(path, options, storage_options)
    named, options = _take(path, tensors, options, stream, encoding)
    options = sources.with_snapshot(path, options, named, snapshot, budget)
    return overlap.start(path, named, options, tensors, optimizer, progress)


def convert(
    source: Source,
    path: Path,
    metadata: Metadata = None,
    *,
    part: str | None = None,
    dtype: Any = None,
    format: str | None = None,
    max_shard_size: Size = None,
    compress: bool = False,
    atomic: bool = True,
    durable: bool = True,
    overwrite: bool = False,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    target_options: StorageOptions = None,
    chunks: Lengths = None,
    shards: Lengths = None,
    budget: Size = None,
) -> None:
    """Save a checkpoint's tensors, as `save` does, without loading them. It keeps its metadata.

    `dtype` casts the floating-point tensors. From one model folder to another, the configuration,
    the tokenizer, the licence and the model card are copied too. A folder as `path` must exist, or
    be a string that ends in "/". `part` takes only the tensors under a prefix, without it.

    From Zarr or NetCDF to Zarr, the chunks and shards are kept unless `chunks` and `shards` say
    otherwise, but NetCDF's tiny chunks are merged. `budget` bounds the memory for rechunking.

    `storage_options` are the source's. `target_options` are those of `path`, and by default the
    same, unless the source is a URL of another scheme. With a source on the hub or a web server,
    options that only a bucket can use are the target's.
    """
    path = sources.target(path_text(path))
    options = _options(
        path, metadata, format, max_shard_size, compress, atomic, durable, overwrite, route, cache
    )
    options = with_lengths(path, options, chunks, shards)
    if budget is not None:
        options = options._replace(budget_bytes=size_in_bytes(f"{path}: budget", budget, 1))
    if target_options is None and sides.are_only_targets(source, path, storage_options):
        storage_options, target_options = None, storage_options
    is_in_doubt = storage_options is not None and target_options is None and "://" in path
    with contextlib.ExitStack() as stack:
        with sides.naming_target_options(is_in_doubt):
            catalog = stack.enter_context(opened(unwrapped(source), storage_options, part))
        scheme, is_url, _ = catalog.path.partition("://")
        if target_options is None and (not is_url or path.startswith(f"{scheme}://")):
            target_options = storage_options
        options = sources.with_access(path, options, target_options)
        losses: list[str] = []
        if catalog.format == "hdf5" and (compress or _format_of(path, format) == "zarr"):
            from . import netcdf

            options, losses = netcdf.take(catalog, options)
        elif catalog.format not in ("zarr", "hdf5", "kerchunk"):  # these copy them, or refuse
            catalog.warn_of_omitted()
        try:
            cast = None if dtype is None else name_rules.dtype_name(dtype)
        except ArgumentError as error:
            raise catalog.with_path(error) from None
        handle = _native.convert_begin(catalog.handle(), os.fsencode(path), options, cast)
        extras = _native.extras(catalog.handle())
    left_out = _native.job_warning(handle)
    Job(handle, lambda: None, progress).wait()
    for message in (
        extras and f"it holds {extras}, and the result has only its arrays and metadata",
        left_out and os.fsdecode(left_out),
        f"Zarr cannot hold {', '.join(losses)}" if losses else None,
    ):
        if message:
            shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)
            warnings.warn(f"{catalog.path}: {shown}", stacklevel=2)
