"""An open checkpoint, as users get it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._engine.future import Future
from .._engine.job import Progress
from .._engine.paths import Paths
from . import batches, streaming
from .catalog import Catalog
from .options import DEFAULT_BUDGET, LoadOptions, Names
from .remote_options import StorageOptions
from .stored_tensor import StoredTensor
from .tensor_specs import Pairs


class Checkpoint(Mapping[str, StoredTensor]):
    """Maps names to stored tensors, in storage order.

    Threads and forked children may share one. A pickle holds its paths and storage options, secrets
    included, and opens them anew. It is for sending to a worker, and not for storing.
    """

    path: str
    """As given, but for a URL's password and query; of several files, the first."""
    format: str

    def __init__(
        self,
        path: Paths,
        device: Any = None,
        *,
        part: str | None = None,
        framework: str = "torch",
        storage_options: StorageOptions = None,
    ) -> None:
        self._catalog = Catalog(path, device, framework, storage_options, part)
        self.path, self.format = self._catalog.path, self._catalog.format

    @property
    def groups(self) -> dict[str, dict[str, Any]]:
        """The attributes of each Zarr group. The root is called ""."""
        nodes = self._catalog.nodes
        return {name: json.loads(text or "{}") for name, text, why in nodes if why is None}

    @property
    def omitted(self) -> dict[str, str]:
        """The stored arrays that cannot be read, such as strings, each with the reason."""
        return self._catalog.omitted

    @property
    def metadata(self) -> dict[str, Any]:
        """Empty if the checkpoint stores none."""
        stored: dict[str, Any] = json.loads(self._catalog.metadata_json or "{}")
        return stored

    def stream(
        self,
        device: Any = None,
        names: Names = None,
        dtype: Any = None,
        *,
        budget: int | str = DEFAULT_BUDGET,
        group: Any = None,
        slices: Any = None,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Pairs:
        """`tensorduct.stream` of this checkpoint."""
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, names, slices
        )
        return streaming.start(self._catalog, options._replace(group=group, budget=budget))

    def read_batch(
        self,
        selections: Iterable[tuple[str, Any]],
        device: Any = None,
        dtype: Any = None,
        *,
        decode: bool = False,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> list[Any]:
        """Read `self[name][index]` for each pair in one call. The rest is as for `load`."""
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, decode=decode
        )
        return batches.start_many(self._catalog, selections, options).wait()

    def read_batch_async(
        self,
        selections: Iterable[tuple[str, Any]],
        device: Any = None,
        dtype: Any = None,
        *,
        decode: bool = False,
        framework: str | None = None,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
        progress: Progress = None,
    ) -> Future[list[Any]]:
        """Like `read_batch`, but return once the tensors are allocated."""
        options = LoadOptions(
            device, dtype, framework, stream, route, cache, progress, decode=decode
        )
        return Future(batches.start_many(self._catalog, selections, options))

    def close(self) -> None:
        """Close the files, once the loads in progress have ended. Tensors stay valid."""
        self._catalog.close()

    def _for_loading(self) -> Catalog:
        """A store first waits for its writes."""
        return self._catalog

    def __getitem__(self, name: str) -> StoredTensor:
        return StoredTensor(self._catalog, name)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.entries)

    def __len__(self) -> int:
        return len(self._catalog.entries)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"


Source = Paths | Checkpoint


def catalog_of(checkpoint: Checkpoint) -> Catalog:
    return checkpoint._for_loading()


def unwrapped(source: Source) -> Paths | Catalog:
    return catalog_of(source) if isinstance(source, Checkpoint) else source
