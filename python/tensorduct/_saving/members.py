"""The nodes of a Zarr store that are no tensors: groups, and arrays of strings."""

import base64
import json
import math
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Member = tuple[str, bytes]

_CHUNK_STRINGS = 1 << 16


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


def as_json(attributes: Mapping[Any, Any]) -> str:
    """NumPy's numbers and arrays become plain ones, as xarray stores them."""
    return json.dumps(dict(attributes), separators=(",", ":"), default=_plain)


def _document(name: str, node_type: str, **fields: Any) -> Member:
    text = as_json({"zarr_format": 3, "node_type": node_type, **fields})
    return f"{name}/zarr.json", text.encode()


def group(name: str, attributes: Mapping[Any, Any]) -> Member:
    return _document(name, "group", attributes=attributes)


def description(
    name: str,
    dimensions: Sequence[str],
    attributes: Mapping[Any, Any],
    chunks: Sequence[int] | None,
) -> Member:
    """For a tensor of a conversion, in place of its source's."""
    grid = {"chunk_grid": _extension("regular", chunk_shape=chunks)} if chunks else {}
    return _document(name, "array", dimension_names=dimensions, attributes=attributes, **grid)


def _extension(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def _variable_length(values: Any) -> bytes:
    each = [text if isinstance(text, bytes) else text.encode() for text in values.flat]
    return struct.pack("<I", len(each)) + b"".join(struct.pack("<I", len(s)) + s for s in each)


def strings(
    name: str,
    values: Any,
    dimensions: Sequence[str],
    attributes: Mapping[Any, Any],
    chunks: Sequence[int] | None,
) -> Iterator[Member]:
    """`values` is a NumPy array of text or bytes. Objects must all be one or the other."""
    import numpy

    is_fixed = values.dtype.kind in "SU"
    is_bytes = values.dtype.kind == "S" or isinstance(next(values.flat, ""), bytes)
    if is_fixed:
        values = values.astype(values.dtype.newbyteorder("<"))
        kind = "null_terminated_bytes" if is_bytes else "fixed_length_utf32"
        data_type: Any = _extension(kind, length_bytes=values.dtype.itemsize)
        codec = _extension("bytes", endian="little")
    else:
        data_type = "variable_length_bytes" if is_bytes else "string"
        codec = _extension("vlen-bytes" if is_bytes else "vlen-utf8")
    if chunks is None:
        chunks = [max(length, 1) for length in values.shape]
        chunks[:1] = [min(n, max(_CHUNK_STRINGS // math.prod(chunks[1:]), 1)) for n in chunks[:1]]
    # xarray fails on a string's `_FillValue` in version 3, and masks text by `missing_value`.
    attributes = dict(attributes)
    fill = attributes.pop("_FillValue", None)
    if isinstance(fill, str) and not is_bytes:
        attributes.setdefault("missing_value", fill)
    elif fill is not None:
        warnings.warn(
            f"{name!r}: xarray masks no byte strings in Zarr version 3, so it will show their fill "
            "value where it showed NaN",
            stacklevel=2,
        )
    fill = (fill.encode() if isinstance(fill, str) else fill) or b""
    yield _document(
        name,
        "array",
        shape=values.shape,
        data_type=data_type,
        chunk_grid=_extension("regular", chunk_shape=chunks),
        chunk_key_encoding=_extension("default", separator="."),
        fill_value=(base64.b64encode(fill) if is_bytes else fill).decode(),
        codecs=[codec],
        attributes=attributes,
        dimension_names=dimensions,
    )
    counts = (-(-length // chunk) for length, chunk in zip(values.shape, chunks, strict=True))
    for place in numpy.ndindex(*counts):
        region = (slice(i * n, (i + 1) * n) for i, n in zip(place, chunks, strict=True))
        part = values[(*region, ...)]
        chunk: Any = numpy.full(chunks, b"" if is_bytes else "", values.dtype)
        chunk[(*map(slice, part.shape), ...)] = part
        key = ".".join([f"{name}/c", *map(str, place)])
        yield key, chunk.tobytes() if is_fixed else _variable_length(chunk)
