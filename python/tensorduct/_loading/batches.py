"""Reading selections of tensors. A batch is one job, so a chunk that it touches is decoded once."""

import math
import struct
from collections.abc import Iterable
from typing import Any

from .._engine.job import Job, Request
from .._errors import ArgumentError, Error
from .._frameworks.base import Allocator, Shape
from . import name_rules
from .advanced_index import Layout, resolve
from .catalog import Catalog
from .indexing import pack_quickly
from .new_tensors import Allocators, allocate, allocator_on
from .options import LoadOptions
from .tensor_specs import TensorSpec, narrowed

_Part = tuple[Shape, bytes, Layout | None]
"""What an index selects: the result's shape, the packed slices, and what else it takes."""


def _parts(catalog: Catalog, name: str, indices: Iterable[Any]) -> list[_Part]:
    shape, parts = catalog.entry(name)[2], list[_Part]()
    try:
        for index in indices:
            quick = (shape, b"") if index is ... else pack_quickly(shape, index)
            parts.append((*quick, None) if quick else resolve(shape, index))
    except Error as error:
        raise catalog.with_tensor(name, error) from None
    return parts


def _spec(catalog: Catalog, name: str, dtype: Any, device: Any, decode: bool) -> TensorSpec:
    return narrowed(catalog, name, ..., "float32" if decode and dtype is None else dtype, device)


def _allocate(
    catalog: Catalog,
    allocator: Allocator,
    spec: TensorSpec,
    shape: Shape,
    parts: list[_Part],
    decode: bool,
) -> tuple[Any, list[Request]]:
    """A tensor of that shape, and the requests that fill it with the parts, end to end."""
    name, dtype, on_gpu, stream = spec.name, spec.dtype, allocator.on_gpu, allocator.stream
    item_bytes = name_rules.ITEM_BYTES[dtype]
    nbytes = math.prod(parts[0][0]) * item_bytes
    spec = spec._replace(shape=shape, nbytes=len(parts) * nbytes)
    tensor, address = allocate(catalog, allocator, spec)
    requests: list[Request] = []
    for number, (_, slices, layout) in enumerate(parts):
        data, strides, lists = address + number * nbytes, None, None
        if layout:
            data, lists = data + layout.first * item_bytes, layout.lists
            steps = [stride * item_bytes for stride in layout.strides]
            strides = struct.pack(f"{len(steps)}q", *steps)
        if nbytes:
            requests.append(
                (name, data, nbytes, on_gpu, stream, slices, dtype, strides, tensor, lists, decode)
            )
    return tensor, requests


def _start(
    catalog: Catalog, name: str, shape: Shape, parts: list[_Part], options: LoadOptions
) -> Job[Any]:
    device = catalog.device_for(options)
    device = name_rules.by_name(device)(name) if name_rules.is_rule(device) else device
    spec = _spec(catalog, name, options.dtype, device, options.decode)
    allocator = allocator_on(catalog, options, device)
    tensor, requests = _allocate(catalog, allocator, spec, shape, parts, options.decode)
    return catalog.start(requests, options, tensor)


def start_one(catalog: Catalog, name: str, index: Any, options: LoadOptions) -> Job[Any]:
    parts = _parts(catalog, name, [index])
    return _start(catalog, name, parts[0][0], parts, options)


def start_stacked(
    catalog: Catalog, name: str, indices: Iterable[Any], options: LoadOptions
) -> Job[Any]:
    parts = _parts(catalog, name, indices)
    shapes = list(dict.fromkeys([part[0] for part in parts]))
    if len(shapes) != 1:
        found = f"the shapes {shapes[0]} and {shapes[1]}" if shapes else "no index"
        raise catalog.with_tensor(name, ArgumentError(f"a batch needs one shape, but has {found}"))
    return _start(catalog, name, (len(parts), *shapes[0]), parts, options)


def start_many(
    catalog: Catalog, selections: Iterable[tuple[str, Any]], options: LoadOptions
) -> Job[list[Any]]:
    allocators = Allocators(catalog, options)
    device_of = name_rules.device_rule(catalog, catalog.device_for(options))
    cast_of = name_rules.cast_rule(catalog, options.dtype, is_for_all=options.decode)
    tensors, requests = [], []
    for name, index in selections:
        parts = _parts(catalog, name, [index])
        spec = _spec(catalog, name, cast_of(name), device_of(name), options.decode)
        allocator = allocators.on(spec.device)
        tensor, own = _allocate(catalog, allocator, spec, parts[0][0], parts, options.decode)
        tensors.append(tensor)
        requests += own
    return catalog.start(requests, options, tensors)
