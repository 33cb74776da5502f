"""`load_into` and `load_into_async`."""

import bisect
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from . import _frameworks, _native
from ._checkpoint import Checkpoint, Path, opened
from ._errors import ArgumentError, Error, UnsupportedError
from ._frameworks.base import Destination
from ._future import Future
from ._job import Job, Progress, Request

Rename = Callable[[str], str | None] | Mapping[str, str | None] | None


class UnmatchedNames(NamedTuple):
    """What `load_into` could not pair up."""

    missing: list[str]
    """Destinations that the checkpoint did not fill."""
    unexpected: list[str]
    """Stored tensors that had no destination."""


def _pair_names(
    checkpoint: Checkpoint, tensors: Mapping[str, Any], rename: Rename
) -> tuple[dict[str, str], list[str]]:
    """The stored name for each destination that has one, and the unexpected stored names."""
    sources: dict[str, str] = {}
    unexpected = []
    for stored in checkpoint:
        name = rename(stored) if callable(rename) else (rename or {}).get(stored, stored)
        if name in sources:
            raise ArgumentError(
                f"{checkpoint.path}: {sources[name]!r} and {stored!r} are both renamed to {name!r}"
            )
        if name is not None and name in tensors:
            sources[name] = stored
        elif name is not None:
            unexpected.append(stored)
    return {name: sources[name] for name in tensors if name in sources}, unexpected


def _describe(checkpoint: Checkpoint, stored: str, tensor: Any, stream: Any) -> Destination:
    _, dtype, shape, _ = checkpoint._entry(stored)
    try:
        destination = _frameworks.describe(tensor, stream)
        if (
            destination.dtype not in (dtype, destination.held_as(dtype))
            or destination.shape != shape
        ):
            raise ArgumentError(
                f"it is {dtype} {list(shape)}, but the destination is "
                f"{destination.dtype} {list(destination.shape)}"
            )
        if destination.is_broadcast:
            raise ArgumentError("the destination's elements share memory")
    except Error as error:
        raise type(error)(f"{checkpoint[stored].file}: tensor {stored!r}: {error}") from None
    return destination


def unfilled_names(tensors: Mapping[str, Any], loaded: Container[str]) -> list[str]:
    """The names that are not loaded, and whose memory no loaded tensor shares."""
    unloaded = [name for name in tensors if name not in loaded]
    described = {}
    for name in tensors if unloaded else ():
        with suppress(Error):  # what is no plain tensor is tied to nothing
            described[name] = _frameworks.describe(tensors[name], None)
    filled = sorted(
        (each for name, each in described.items() if name in loaded), key=lambda each: each.address
    )
    addresses = [each.address for each in filled]

    def is_tied(destination: Destination) -> bool:
        # Its holder starts at the nearest address at or below its own.
        end = bisect.bisect_right(addresses, destination.address)
        nearest = filled[bisect.bisect_left(addresses, addresses[end - 1]) : end] if end else []
        return any(each.covers(destination) for each in nearest)

    return [name for name in unloaded if name not in described or not is_tied(described[name])]


def tied_names(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each name that loading another fills too, that other: the first of them by name."""
    described = {}
    for name in tensors:
        with suppress(Error):
            described[name] = _frameworks.describe(tensors[name], None)
    tied = {}
    holder = None
    for name in sorted(
        described,
        key=lambda name: (
            described[name].start,
            -described[name].end,
            not described[name].is_dense,
            name,
        ),
    ):
        if holder is not None and described[holder].covers(described[name]):
            tied[name] = holder
        elif described[name].nbytes:
            holder = name
    return tied


def _listing(label: str, names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
    return f"{len(names)} {label} ({shown})" if names else f"0 {label}"


def _overlapping(destinations: Mapping[str, Destination]) -> set[str]:
    found: set[str] = set()
    furthest, reach = "", 0
    for name, destination in sorted(destinations.items(), key=lambda item: item[1].start):
        if destination.nbytes and destination.start < reach:
            found |= {name, furthest}
        if destination.nbytes and destination.end > reach:
            furthest, reach = name, destination.end
    return found


def _requests(
    path: str, destinations: dict[str, Destination]
) -> tuple[list[Request], list[Callable[[], None]]]:
    """The requests by stored name, and what is left to do once they have arrived."""
    # Of tied tensors that are stored twice the last counts, as in load_state_dict.
    last = {each.identity: stored for stored, each in destinations.items()}
    direct = {
        stored: each for stored, each in destinations.items() if last[each.identity] == stored
    }
    overlapping = _overlapping(direct)
    requests: list[Request] = []
    afterwards = []
    for stored, destination in direct.items():
        if destination.nbytes and (stored in overlapping or not destination.is_dense):
            if destination.stand_in is None:
                raise UnsupportedError(
                    f"{path}: tensor {stored!r}: this kind of destination must be contiguous, "
                    "and overlap no other"
                )
            destination, assign = destination.stand_in()
            afterwards.append(assign)
        requests.append(destination.request(stored))
    return requests, afterwards


def _start(
    path: Path | Checkpoint,
    tensors: Any,
    strict: bool,
    rename: Rename,
    stream: Any,
    route: str | None,
    cache: str | None,
    progress: Progress,
) -> Job[UnmatchedNames]:
    if not isinstance(tensors, Mapping):
        if not hasattr(tensors, "state_dict"):
            raise ArgumentError(f"tensors must be a mapping or a module, not {type(tensors)}")
        tensors = tensors.state_dict()
    with opened(path) as checkpoint:
        sources, unexpected = _pair_names(checkpoint, tensors, rename)
        destinations = {
            stored: _describe(checkpoint, stored, tensors[name], stream)
            for name, stored in sources.items()
        }
        missing = unfilled_names(tensors, sources)
        if strict and (missing or unexpected):
            raise ArgumentError(
                f"{checkpoint.path}: the names do not match: "
                f"{_listing('missing', missing)}, {_listing('unexpected', unexpected)}"
            )
        requests, afterwards = _requests(checkpoint.path, destinations)

        def conclude() -> UnmatchedNames:
            for assign in afterwards:
                assign()
            return UnmatchedNames(missing, unexpected)

        handle = _native.job_begin(checkpoint._open_handle(), route, cache)
        with Job(handle, conclude, progress) as job:
            job.add(requests)
            for destination in destinations.values():
                if destination.note_write is not None:
                    destination.note_write()
        return job


def load_into(
    path: Path | Checkpoint,
    tensors: Any,
    strict: bool = True,
    rename: Rename = None,
    *,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
) -> UnmatchedNames:
    """Fill existing tensors, on any mix of devices.

    Every name, shape and dtype is checked before a byte is written. A tensor that shares its memory
    with a loaded one is not missing.

    Args:
        path: A file, an index file, a model folder, or an open checkpoint.
        tensors: A mapping of names to tensors, or a module with `state_dict`. Takes torch, NumPy
            and CuPy, and whatever has DLPack, the CUDA array interface or the buffer protocol.
        strict: Whether a missing or unexpected name is an error.
        rename: Maps a stored name to its destination's name, or to None to pass it over. A mapping
            leaves the names that it lacks as they are.
        stream: The CUDA stream whose queued work must run first; by default the current one.

    The other arguments are those of `load`.
    """
    return _start(path, tensors, strict, rename, stream, route, cache, progress).wait()


def load_into_async(
    path: Path | Checkpoint,
    tensors: Any,
    strict: bool = True,
    rename: Rename = None,
    *,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    progress: Progress = None,
) -> Future[UnmatchedNames]:
    """Like `load_into`, but return after the checks. Leave the tensors alone until it resolves."""
    return Future(_start(path, tensors, strict, rename, stream, route, cache, progress))
