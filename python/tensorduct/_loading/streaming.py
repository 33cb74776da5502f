"""Yielding tensors while the next are being read, within a budget."""

from collections.abc import Iterable
from typing import Any

from .. import _native
from .._engine.job import Progress, Tally
from .._engine.paths import Paths
from .._engine.report import latest, report_of
from .catalog import Catalog
from .new_tensors import allocate, request_for
from .options import LoadOptions
from .stream_plan import StreamPlan, plan_stream
from .tensor_specs import Pairs, TensorSpec


def _create(plan: StreamPlan, reserved: Iterable[TensorSpec]) -> "_native.StreamHandle":
    catalog, specs, options = plan.catalog, plan.specs, plan.options
    allocators = [plan.allocators.on(spec.device) for spec in specs]
    reservations = iter(reserved)

    def allocate_one(index: int) -> tuple[Any, int]:
        next(reservations, None)
        return allocate(catalog, allocators[index], specs[index])

    return _native.stream_create(
        catalog.handle(),
        tuple(
            request_for(each, spec, None, 0) for each, spec in zip(allocators, specs, strict=True)
        ),
        allocate_one,
        plan.budget,
        options.route,
        options.cache,
        catalog.gds,
    )


def _take(handle: "_native.StreamHandle", spec: TensorSpec, tally: Tally) -> tuple[str, Any]:
    try:
        tensor = _native.stream_next(handle)
    finally:
        if fields := _native.stream_new_report(handle):
            latest.job = report_of(fields)
    tally.advance(spec.nbytes)
    return spec.name, tensor


def _stream(plan: StreamPlan, progress: Progress, reserved: Iterable[TensorSpec] = ()) -> Pairs:
    tally = Tally(progress, sum(spec.nbytes for spec in plan.specs))
    handle = _create(plan, reserved)
    try:
        for spec in plan.specs:
            yield _take(handle, spec, tally)  # no variable here may keep the tensor alive
    finally:
        _native.stream_close(handle)


def reserving(plan: StreamPlan) -> Pairs:
    """A stream to one device that reserves memory as `load` does, a segment beyond its budget."""
    return _stream(plan, None, plan.allocators.on(plan.options.device).reserving(plan.specs))


def start(source: Paths | Catalog, options: LoadOptions) -> Pairs:
    if options.group is None:
        return _stream(plan_stream(source, options), options.progress)
    from . import group_reading, process_group

    device = source.device_for(options) if isinstance(source, Catalog) else options.device
    ranks = process_group.Ranks(options.group, device)
    return group_reading.share(
        ranks, lambda: plan_stream(source, options, ranks.agree_on), options.progress
    )
