"""`load_into` and `load_into_async`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._engine.future import Future
from .._engine.job import Progress, Tally
from .._engine.paths import Paths
from .._loading.catalog import Catalog, again_if_replaced, opened
from .._loading.checkpoint import Source, unwrapped
from .._loading.options import LoadOptions
from .._loading.remote_options import StorageOptions
from . import destinations
from .matching import Match, Rename, Rules, UnmatchedNames, state_of

if TYPE_CHECKING:
    from .meta_tensors import MetaMatch


def _match(
    catalog: Catalog, target: Any, state: Mapping[str, Any], rules: Rules, options: LoadOptions
) -> "Match | MetaMatch":
    if options.device is None:
        return Match(catalog, target, state, rules, options)
    from .meta_tensors import MetaMatch

    return MetaMatch(catalog, target, rules, options)


def _load_in_group(
    source: Paths | Catalog, target: Any, rules: Rules, options: LoadOptions
) -> UnmatchedNames:
    from .._loading.process_group import Ranks
    from .group_fill import fill_together

    state = state_of(target)
    on_gpu = (each.device for each in state.values() if getattr(each, "is_cuda", False))
    ranks = Ranks(options.group, next(on_gpu, "cpu" if options.device is None else options.device))
    with (
        ranks.together(),
        opened(source, options.storage_options, options.part, ranks.agree_on) as given,
    ):
        catalog = given.as_opened()
        match = _match(catalog, target, state, rules, options)
        tally = Tally(options.progress, sum(fill.stored_bytes for fill in match.fills))
        own = fill_together(ranks, catalog, match.fills, options, tally)
        destinations.run(catalog, own, options, tally)
    return match.conclude()


def load_into(
    path: Source,
    tensors: Any,
    strict: bool = True,
    rename: Rename = None,
    *,
    device: Any = None,
    part: str | None = None,
    slices: Any = None,
    cast: bool = True,
    group: Any = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> UnmatchedNames:
    """Fill existing tensors, on any mix of devices.

    Every name, shape and dtype is checked before a byte is written. A tensor that shares its memory
    with a loaded one is not missing. A module also gets its extra state, and its load hooks run;
    names and shapes that its hooks may adapt are checked by `load_state_dict`, at the end.

    Args:
        path: A file, an index file, a model folder, a distributed checkpoint, a Zarr array or
            group, the URL of one, a list of files, or an open checkpoint.
        tensors: A mapping of names to tensors, or a module with `state_dict`. Takes torch, NumPy
            and CuPy, and whatever has DLPack, the CUDA array interface or the buffer protocol,
            with any strides. Of a DTensor only the local shard is read.
        strict: Whether a missing or unexpected name is an error.
        rename: Maps a stored name to its destination's name, or to None to pass it over. A mapping
            leaves the names that it lacks as they are.
        device: Where a torch module's meta tensors get their memory, or a rule for it by their
            names. Tied ones stay tied. Any that the checkpoint does not fill stays on meta, and
            counts as missing. Tensors that have memory stay where they are.
        part: A prefix such as "model". Only the tensors under it count, without the prefix.
        slices: The index to take of a stored tensor, or a rule for it by stored name.
        cast: Whether floating-point tensors are cast to their destinations' dtypes. If not, another
            dtype is an error.
        group: A torch.distributed group whose ranks all make this call, and share the reading of
            whole torch tensors.
        stream: The CUDA stream whose queued work must run first; by default the current one.

    The other arguments are those of `load`.
    """
    source, rules = unwrapped(path), Rules(strict, rename, cast)
    options = LoadOptions(
        device=device,
        framework="torch",
        stream=stream,
        route=route,
        cache=cache,
        progress=progress,
        slices=slices,
        storage_options=storage_options,
        part=part,
        group=group,
    )
    if group is not None:
        return _load_in_group(source, tensors, rules, options)
    state = state_of(tensors)

    def fill_all() -> "Match | MetaMatch":
        with opened(source, storage_options, part) as catalog:
            match = _match(catalog, tensors, state, rules, options)
            tally = Tally(progress, sum(fill.stored_bytes for fill in match.fills))
            destinations.run(catalog, match.fills, options, tally)
        return match

    return again_if_replaced(source, fill_all).conclude()


def load_into_async(
    path: Source,
    tensors: Any,
    strict: bool = True,
    rename: Rename = None,
    *,
    device: Any = None,
    part: str | None = None,
    slices: Any = None,
    cast: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> Future[UnmatchedNames]:
    """Like `load_into`, but return after the checks. Leave the tensors alone until it resolves."""
    state, rules = state_of(tensors), Rules(strict, rename, cast)
    options = LoadOptions(device, None, "torch", stream, route, cache, progress, slices=slices)
    with opened(unwrapped(path), storage_options, part) as catalog:
        match = _match(catalog, tensors, state, rules, options)
        return Future(destinations.start(catalog, match.fills, options, match.conclude))
