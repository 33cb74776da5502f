"""`load`, `load_async` and `stream`."""

from typing import Any

from .._engine.future import Future
from .._engine.job import Job, Progress
from .._engine.paths import Paths
from . import new_tensors, streaming, tensor_specs
from .catalog import Catalog, again_if_replaced, opened
from .checkpoint import Source, unwrapped
from .options import DEFAULT_BUDGET, LoadOptions, Names
from .remote_options import StorageOptions
from .tensor_specs import Pairs


def _start(source: Paths | Catalog, options: LoadOptions) -> Job[dict[str, Any]]:
    with opened(source, options.storage_options, options.part) as catalog:
        specs = tensor_specs.choose(catalog, options)
        return new_tensors.start(catalog, specs, options, new_tensors.Allocators(catalog, options))


def load(
    path: Source,
    device: Any = None,
    names: Names = None,
    dtype: Any = None,
    *,
    group: Any = None,
    part: str | None = None,
    slices: Any = None,
    framework: str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Load a checkpoint into new tensors, each of which owns its memory.

    `device`, `dtype` and `slices` may each be a rule: a function of a tensor's name, or a mapping
    whose keys are names, modules such as "model.layers.0", or patterns such as "*.bias".

    Args:
        path: A file, an index file, a model folder, a distributed checkpoint, a Zarr array or
            group, the URL of one, "hf://org/name", a list of files, or an open checkpoint.
        device: "cpu", "cuda", "cuda:N", a GPU's number or the framework's own device object.
            By default, the framework's default device.
        names: The tensors to load, in the order to return them. By default all, in storage order.
        dtype: float64, float32, float16 or bfloat16, to which tensors of those are cast.
        group: A torch.distributed group whose ranks all make this call. Each reads a part, and
            gets everything.
        part: A prefix such as "model". Only the tensors under it are loaded, without the prefix.
        slices: The index to take of a tensor, such as `(slice(None), slice(0, 512))`.
        framework: "torch" (the default), "numpy", "cupy" or "jax".
        stream: The CUDA stream to allocate on; by default the current one. The tensors are ready
            on every stream.
        route: "auto", "cached", "uncached", "cufile" or "fgds".
        cache: What "auto" does with data outside the page cache: "auto", "keep" or "bypass".
        progress: Called with the bytes done and the bytes in all; True draws a bar.
        storage_options: For URLs: credentials and the like, as for `open`.
    """
    source = unwrapped(path)
    options = LoadOptions(
        device, dtype, framework, stream, route, cache, progress, names, slices, storage_options
    )._replace(part=part)
    if group is not None:
        return dict(streaming.start(source, options._replace(group=group)))
    if names is not None and not isinstance(names, str):  # a restart goes through them again
        options = options._replace(names=list(names))
    return again_if_replaced(source, lambda: _start(source, options).wait())


def load_async(
    path: Source,
    device: Any = None,
    names: Names = None,
    dtype: Any = None,
    *,
    part: str | None = None,
    slices: Any = None,
    framework: str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> Future[dict[str, Any]]:
    """Like `load`, but return once the checkpoint is open and the tensors are allocated."""
    options = LoadOptions(
        device, dtype, framework, stream, route, cache, progress, names, slices, storage_options
    )._replace(part=part)
    return Future(_start(unwrapped(path), options))


def stream(
    path: Source,
    device: Any = None,
    names: Names = None,
    dtype: Any = None,
    *,
    budget: int | str = DEFAULT_BUDGET,
    group: Any = None,
    part: str | None = None,
    slices: Any = None,
    framework: str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> Pairs:
    """Like `load`, but yield each name and tensor in turn, while the next are being read.

    Each tensor is yours to keep. Leaving the loop early cancels the reading.

    Args:
        budget: The most bytes in the tensors read ahead, together with the one yielded last. A
            tensor that does not fit still arrives, with nothing read beyond it.
    """
    options = LoadOptions(
        device, dtype, framework, stream, route, cache, progress, names, slices, storage_options
    )._replace(part=part)
    return streaming.start(unwrapped(path), options._replace(group=group, budget=budget))
