"""`load` and `load_async`."""

from collections.abc import Iterable
from typing import Any

from . import _fresh
from ._checkpoint import Checkpoint, Path, opened
from ._future import Future
from ._job import Job, Progress


def _start(
    path: Path | Checkpoint,
    device: Any,
    names: Iterable[str] | None,
    framework: str | None,
    stream: Any,
    route: str | None,
    cache: str | None,
    progress: Progress,
) -> Job[dict[str, Any]]:
    with opened(path) as checkpoint:
        wanted: Iterable[_fresh.Wanted] = checkpoint._entries.values()
        if names is not None:
            unique = [names] if isinstance(names, str) else dict.fromkeys(names)
            wanted = [checkpoint._entry(name) for name in unique]
        return _fresh.start(
            checkpoint._open_handle(),
            checkpoint.path,
            wanted,
            device=checkpoint._device if device is None else device,
            framework=framework or checkpoint._framework,
            stream=stream,
            route=route,
            cache=cache,
            progress=progress,
        )


def load(
    path: Path | Checkpoint,
    device: Any = None,
    names: Iterable[str] | None = None,
    *,
    framework: str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
) -> dict[str, Any]:
    """Load a checkpoint into new tensors, each of which owns its memory.

    Args:
        path: A file, an index file, a model folder, or an open checkpoint.
        device: "cpu", "cuda", "cuda:N", a GPU's number or the framework's own device object.
            By default, the framework's default device.
        names: The tensors to load, in the order to return them. By default all, in storage order.
        framework: "torch" (the default), "numpy", "cupy" or "jax".
        stream: The CUDA stream to allocate on; by default the current one. The tensors are ready
            on every stream.
        route: "auto", "cached", "uncached", "cufile" or "fgds".
        cache: What "auto" does with data outside the page cache: "auto", "keep" or "bypass".
        progress: Called with the bytes done and the bytes in all; True draws a bar.
    """
    return _start(path, device, names, framework, stream, route, cache, progress).wait()


def load_async(
    path: Path | Checkpoint,
    device: Any = None,
    names: Iterable[str] | None = None,
    *,
    framework: str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
) -> Future[dict[str, Any]]:
    """Like `load`, but return once the checkpoint is open and the tensors are allocated."""
    return Future(_start(path, device, names, framework, stream, route, cache, progress))
