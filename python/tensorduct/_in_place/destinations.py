"""Existing tensors as the destinations of a load. The engine fills most in place, and the rest
through a dense temporary."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .. import _frameworks
from .._engine.job import Job, Request, Result, Tally
from .._errors import ArgumentError, Error, UnsupportedError
from .._frameworks import ties
from .._frameworks.view import LEGACY_STREAM, PINNED_MEMORY, View
from .._loading import name_rules
from .._loading.catalog import Catalog, Entry
from .._loading.indexing import Selection, select
from .._loading.options import LoadOptions

# The most that a blocking load holds in temporaries at once, unless one alone is larger.
_TEMPORARY_BYTES = 256 << 20
# One GPU copy moves a rectangle of evenly spaced rows. Smaller ones are not worth a call each.
_LEAST_ROW_BYTES, _LEAST_RECTANGLE_BYTES = 128, 32 << 10


def _is_slow_to_fill(destination: View) -> bool:
    """Whether a dense tensor and the framework's copy would be quicker than the engine."""
    if not destination.on_gpu or destination.is_contiguous or not destination.can_copy:
        return False
    (length, stride), *outer = destination.axes
    if stride != destination.item_bytes or length * stride < _LEAST_ROW_BYTES or outer[0][1] < 0:
        return True
    return len(outer) > 1 and length * stride * outer[0][0] < _LEAST_RECTANGLE_BYTES


class Fill(NamedTuple):
    name: str
    selection: Selection | None
    """None for all of the tensor."""
    dtype: str
    stored_bytes: int
    tensor: Any
    destination: View
    is_shared: bool = False
    """Whether it may overlap another destination."""

    @property
    def needs_temporary(self) -> bool:
        destination = self.destination
        return bool(destination.nbytes) and (
            self.is_shared or not destination.is_plain or _is_slow_to_fill(destination)
        )

    def request(self, view: View) -> Request:
        """`view` is the destination or its temporary."""
        selection, packed = self.selection, None
        if view.strides is not None and not view.is_contiguous:
            strides = view.strides if selection is None else selection.stored_strides(view.strides)
            packed = struct.pack(f"{len(strides)}q", *strides)
        slices = b"" if selection is None else selection.packed
        stream = view.stream or LEGACY_STREAM if view.memory == PINNED_MEMORY else view.stream
        place = view.address, view.nbytes, view.on_gpu, stream
        return self.name, *place, slices, self.dtype, packed, view.owner


def _delivered_dtype(stored: str, destination: View, may_cast: bool) -> str | None:
    if destination.dtype in (stored, destination.held_as(stored)):
        return stored
    return (
        destination.dtype
        if may_cast and name_rules.can_deliver(stored, destination.dtype)
        else None
    )


def _fills_of(entry: Entry, index: Any, tensor: Any, stream: Any, may_cast: bool) -> Iterator[Fill]:
    name, stored, shape, _ = entry
    is_sharded = _frameworks.is_sharded(tensor)
    selection = select(shape, index) if is_sharded or index is not ... else None
    shape = shape if selection is None else selection.shape
    destination = _frameworks.describe(_frameworks.local_part(tensor), stream)
    found_shape = tuple(tensor.shape) if is_sharded else destination.shape
    dtype = _delivered_dtype(stored, destination, may_cast)
    if dtype is None or found_shape != shape:
        raise ArgumentError(
            f"{'it' if index is ... else 'its slice'} is {stored} {list(shape)}, "
            f"but the destination is {destination.dtype} {list(found_shape)}"
        )
    size = name_rules.ITEM_BYTES[stored]
    if selection is None or not is_sharded:
        yield Fill(name, selection, dtype, size * math.prod(shape), tensor, destination)
        return
    from .._frameworks.torch_shards import boxes

    for box, block in boxes(tensor):
        part = _frameworks.describe(block, stream)
        yield Fill(name, selection.within(box), dtype, size * block.numel(), block, part)


def describe(
    catalog: Catalog, name: str, index: Any, tensor: Any, stream: Any, may_cast: bool
) -> list[Fill]:
    """`tensor` is to get `checkpoint[name][index]`. A DTensor may take any number of fills."""
    entry = catalog.entry(name)
    try:
        fills = list(_fills_of(entry, index, tensor, stream, may_cast))
        if fills and fills[0].dtype != entry[1]:
            name_rules.check_implied_cast(catalog, name, fills[0].dtype)
        return fills
    except Error as error:
        if getattr(tensor, "is_meta", False):
            error = type(error)(f"{error}; pass a module and device=, to give meta tensors memory")
        raise catalog.with_tensor(name, error) from None


def resolve_overlaps(catalog: Catalog, fills: list[Fill]) -> list[Fill]:
    """Where destinations share memory the last one wins, as in load_state_dict."""
    shared = sorted(ties.overlapping([fill.destination for fill in fills]))
    last = sorted({fills[place].destination.identity: place for place in shared}.values())
    repeated = set(shared).difference(last)
    still_shared = {last[each] for each in ties.overlapping([fills[at].destination for at in last])}
    kept = [
        fill._replace(is_shared=True) if place in still_shared else fill
        for place, fill in enumerate(fills)
        if place not in repeated
    ]
    for fill in kept:
        if fill.needs_temporary and not fill.destination.can_copy:
            cause = (
                "this kind of destination must overlap no other, and have this machine's byte order"
            )
            raise catalog.with_tensor(fill.name, UnsupportedError(cause))
    return kept


def _waves(fills: Iterable[Fill]) -> Iterator[list[Fill]]:
    """Groups whose temporaries fit the limit. There is at least one, which may be empty."""
    wave: list[Fill] = []
    temporary_bytes = 0
    for fill in fills:
        own = fill.destination.nbytes * fill.needs_temporary
        if temporary_bytes and temporary_bytes + own > _TEMPORARY_BYTES:
            yield wave
            wave, temporary_bytes = [], 0
        wave.append(fill)
        temporary_bytes += own
    yield wave


def start(
    catalog: Catalog, fills: list[Fill], options: LoadOptions, finish: Callable[[], Result]
) -> Job[Result]:
    requests: list[Request] = []
    assignments: list[Callable[[], None]] = []
    for fill in fills:
        target = fill.destination
        if fill.needs_temporary:
            target, assign = target.temporary()
            assignments.append(assign)
        requests.append(fill.request(target))

    def conclude() -> Result:
        for assign in assignments:
            assign()
        return finish()

    with catalog.begin(options, conclude) as job:
        job.add(requests)
        for fill in fills:
            fill.destination.note_write()
    return job


def run(catalog: Catalog, fills: list[Fill], options: LoadOptions, tally: Tally) -> None:
    waves = list(_waves(fills))
    catalog = catalog.as_opened() if len(waves) > 1 else catalog
    for wave in waves:
        tally.wait(start(catalog, wave, options._replace(progress=tally.show), lambda: None))
        tally.advance(sum(fill.stored_bytes for fill in wave))
