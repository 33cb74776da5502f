"""Stands in for `torch.save`."""

import os
import pickle
from typing import Any

import torch

from .._engine.future import Future
from .._engine.sizes import Size
from .._loading.remote_options import StorageOptions
from .._saving import overlap, sources
from .._saving.sources import Named, Options
from .._saving.torch_pickle import pickled

_AS_TORCH = Options(format="torch", follow_link=True, replace_set=False, copy_without_rename=True)


def _is_skipping_data() -> bool:
    return bool(
        getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", False)
    )


def _take(
    path: str, obj: object, pickle_module: Any, protocol: int, access: StorageOptions
) -> tuple[Named, Options]:
    data, storages = pickled(path, obj, pickle_module, protocol)
    options = sources.with_access(path, _AS_TORCH._replace(pickle=data), access)
    return sources.describe(path, storages.items(), None), options


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """As `torch.save`, but atomic, durable, and at the disk's speed. `f` may be a bucket's URL.

    A file object, a pipe, a device, the legacy format and `skip_data` are left to torch.
    """
    is_file = isinstance(f, str | os.PathLike) and (os.path.isfile(f) or not os.path.exists(f))
    is_usual = _use_new_zipfile_serialization and not _disable_byteorder_record
    if not is_file or not is_usual or _is_skipping_data():
        rest = _use_new_zipfile_serialization, _disable_byteorder_record
        torch.serialization.save(obj, f, pickle_module, pickle_protocol, *rest)
        return
    path = sources.target(os.fsdecode(f))
    sources.start(path, *_take(path, obj, pickle_module, pickle_protocol, storage_options)).wait()


def save_async(
    obj: object,
    f: str | os.PathLike[str],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    *,
    optimizer: Any = None,
    snapshot: str = "host",
    budget: Size = None,
    storage_options: StorageOptions = None,
) -> Future[None]:
    """Like `save`, but return once a snapshot is taken, as `tensorduct.save_async` does."""
    path = sources.target(os.fsdecode(f))
    named, options = _take(path, obj, pickle_module, pickle_protocol, storage_options)
    options = sources.with_snapshot(path, options, named, snapshot, budget)
    return overlap.start(path, named, options, obj, optimizer)
