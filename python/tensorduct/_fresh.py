"""Loading into newly allocated tensors, allocating the next while the first are being filled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from . import _frameworks, _native
from ._collector import collector_paused
from ._errors import Error, OutOfMemoryError
from ._frameworks.base import Allocator
from ._job import Job, Progress, Request
from ._selection import Shape

Wanted = tuple[str, str, Shape, int]
"""Name, dtype, shape and bytes."""

# A batch is large enough to hide its own cost, and small enough to start the engine at once.
_BATCH_BYTES = 32 << 20
_BATCH_TENSORS = 256


def _feed(
    job: Job[Any],
    allocator: Allocator,
    wanted: Iterable[Wanted],
    slices: bytes,
    tensors: dict[str, Any],
    path: str,
) -> None:
    batch: list[Request] = []
    batch_bytes = 0
    try:
        for name, dtype, shape, nbytes in wanted:
            try:
                tensors[name], address = allocator.empty(shape, dtype, nbytes)
            except Exception as error:
                kind = type(error) if isinstance(error, Error) else allocator.error_for(error)
                cause = "out of memory: " if issubclass(kind, OutOfMemoryError) else ""
                raise kind(
                    f"{path}: tensor {name!r}: cannot allocate {nbytes} bytes on "
                    f"{allocator.device}: {cause}{error}"
                ) from error
            batch.append(
                (name, address, nbytes, allocator.on_gpu, allocator.stream, slices, tensors[name])
            )
            batch_bytes += nbytes
            if batch_bytes >= _BATCH_BYTES or len(batch) == _BATCH_TENSORS:
                job.add(batch)
                batch.clear()
                batch_bytes = 0
        job.add(batch)
    except BaseException:
        # The traceback holds this frame, and a retry needs the memory.
        tensors.clear()
        batch.clear()
        raise


def start(
    checkpoint: _native.CheckpointHandle,
    path: str,
    wanted: Iterable[Wanted],
    slices: bytes = b"",
    *,
    device: Any,
    framework: str,
    stream: Any,
    route: str | None,
    cache: str | None,
    progress: Progress,
    unfilled: dict[str, Any] | None = None,
) -> Job[dict[str, Any]]:
    """Allocate and start everything in `wanted`, each cut by `slices`.

    `unfilled` gets the tensors at once, for a caller that will not touch them before the end.
    """
    try:
        allocator = _frameworks.allocator_for(framework, device, stream)
    except Error as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
    tensors = {} if unfilled is None else unfilled
    with (
        collector_paused(),
        allocator.active(),
        Job(_native.job_begin(checkpoint, route, cache), tensors.copy, progress) as job,
    ):
        _feed(job, allocator, wanted, slices, tensors, path)
    return job
