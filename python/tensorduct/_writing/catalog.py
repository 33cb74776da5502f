"""A store that is open for writing, as the code that reads from it sees it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .. import _native
from .._engine.future import Future, drain, wait_for
from .._engine.job import Job, Request, Result
from .._errors import ArgumentError
from .._loading import remote_options
from .._loading.catalog import Catalog
from .._loading.options import LoadOptions
from .._loading.remote_options import StorageOptions
from .._loading.stored_tensor import StoredTensor


class _Version(Catalog):
    """The store between two of its changes to metadata."""

    def __init__(self, store: _native.StoreHandle, *arguments: Any) -> None:
        self._store = store
        super().__init__(*arguments)

    def _open(self) -> _native.CheckpointHandle:
        return _native.store_checkpoint(self._store)


def layout_of(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != "attributes"}


def _layouts_of_omitted(version: Catalog) -> dict[str, list[dict[str, Any]]]:
    documents, layouts = _native.documents(version.handle()), {}
    for name in version.omitted:
        document = documents.get(f"{name}/zarr.json") or documents.get(f"{name}/.zarray")
        with contextlib.suppress(ValueError, AttributeError):  # it is damaged
            layouts[name] = [layout_of(json.loads(document or ""))]
    return layouts


class _ReadAfterWrites(Job[Result]):
    def __init__(self, job: Job[Result], catalog: StoreCatalog) -> None:
        vars(self).update(vars(job))
        self._catalog = catalog

    def add(self, requests: list[Request]) -> None:
        self._catalog.await_writes({request[0] for request in requests})
        super().add(requests)


class StoreCatalog(Catalog):
    """Lists what the latest version does. That is read only when it is needed, so that creating
    many arrays does not read all the metadata each time."""

    def __init__(
        self,
        path: str,
        device: Any,
        framework: str,
        storage_options: StorageOptions,
        may_create: bool,
        durable: bool,
    ) -> None:
        remote = remote_options.arguments([path], storage_options)
        store = _native.store_open(os.fsencode(path), may_create, durable, *remote)
        self._store: _native.StoreHandle | None = store
        self._numbers, self._change = itertools.count(1), 0
        self._last_changes: dict[str, int] = {}
        self._described: dict[str, StoredTensor] = {}
        first = _Version(store, path, device, framework)
        self._latest = self._change, first
        self._layouts = _layouts_of_omitted(first)
        self._pending: dict[Future[None], str] = {}
        self.vetted: set[str] = set()
        """The arrays whose fill value needs no warning, or has had it."""
        self.path, self.format = first.path, first.format
        self.device, self.framework = device, framework
        self._reopening = first._paths[0], device, framework, storage_options, False, durable
        self.is_v2 = "zarr.json" not in _native.documents(first.handle())

    def __reduce__(self) -> tuple[Any, ...]:
        self.store()
        self.await_writes()
        return StoreCatalog, self._reopening

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_latest" not in vars(self):
            raise AttributeError(name)
        return getattr(self.version(), name)

    def store(self) -> _native.StoreHandle:
        store = self._store
        if store is None:
            raise ArgumentError(f"{self.path}: the store is closed")
        return store

    def version(self) -> Catalog:
        change, (seen, version) = self._change, self._latest
        if seen != change:
            version = _Version(self.store(), *self._reopening[:3])
            self._latest, self._described = (change, version), {}
        return version

    def version_with(self, name: str) -> Catalog:
        """One that is current for this array. Changes to the others cost no reading."""
        seen, version = self._latest
        is_current = name in version.entries and self._last_changes.get(name, 0) <= seen
        return version if is_current else self.version()

    def describe(self, name: str) -> StoredTensor:
        version, described = self.version_with(name), self._described.get(name)
        if described is None or described._catalog is not version:
            described = self._described[name] = StoredTensor(version, name)
        return described

    def layouts_of_omitted(self, name: str) -> list[dict[str, Any]]:
        """Its metadata as this store last knew it. While it resizes the array, there are two."""
        if name not in self._layouts:
            self._layouts = _layouts_of_omitted(self.version()) | self._layouts
        return self._layouts.get(name, [])

    def change(self, call: Callable[..., None], name: str, *arguments: Any) -> None:
        """Calls a function of the extension that changes a node's metadata."""
        try:
            call(self.store(), name, *arguments)
        finally:
            self._change = self._last_changes[name] = next(self._numbers)

    def in_background(self, name: str, job: Job[None]) -> Future[None]:
        future = Future(job, self, is_write=True)
        self._pending[future] = name
        future.add_done_callback(lambda _: self._pending.pop(future, None))
        processes = sys.modules.get("multiprocessing")
        if processes and processes.current_process().daemon:
            future.result()  # a pool kills its workers without waiting for their writes
        return future

    def await_writes(self, names: set[str] | None = None) -> None:
        for future, name in self._pending.copy().items():
            if names is None or name in names:
                wait_for(future)

    def flush(self) -> None:
        drain(self)

    def handle(self) -> _native.CheckpointHandle:
        self.store()
        return self.version().handle()

    def as_opened(self) -> Catalog:
        self.store()
        self.await_writes()
        return self.version().as_opened()

    def begin(self, options: LoadOptions, conclude: Callable[[], Result]) -> Job[Result]:
        return _ReadAfterWrites(super().begin(options, conclude), self)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._store, self._described = None, {}
            version = self._latest[1]
            version.close()
            vars(version).pop("_store", None)
