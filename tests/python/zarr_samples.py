"""Zarr stores written by the reference libraries."""

import json

import numpy
import tensorstore
import zarr

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
BIG = {"name": "bytes", "configuration": {"endian": "big"}}
CRC32C = {"name": "crc32c"}
ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
BLOSC = {
    "name": "blosc",
    "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 4},
}


def transposed(*order):
    return {"name": "transpose", "configuration": {"order": list(order)}}


def sharded(chunks, codecs, location="end", index=(BYTES, CRC32C)):
    settings = {"chunk_shape": list(chunks), "codecs": codecs, "index_location": location}
    return {"name": "sharding_indexed", "configuration": settings | {"index_codecs": list(index)}}


def values(shape, dtype="float32", seed=0):
    """Whole numbers from 1 to 100, so that none is a fill value and compressors have work."""
    return numpy.random.default_rng(seed).integers(1, 101, shape).astype(dtype)


def by_tensorstore(path, **more):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec | {"context": {"file_io_sync": False}} | more).result()


def create(path, shape, dtype, chunks, codecs=(BYTES,), **more):
    grid = {"name": "regular", "configuration": {"chunk_shape": list(chunks)}}
    metadata = {
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": grid,
        "codecs": list(codecs),
    }
    return by_tensorstore(path, metadata=metadata | more, create=True)


def write(path, array, chunks, codecs=(BYTES,), **more):
    create(path, array.shape, array.dtype.name, chunks, codecs, **more).write(array).result()
    return array


def make_group(path, **attributes):
    path.mkdir(parents=True, exist_ok=True)
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (path / "zarr.json").write_text(json.dumps(document))


def edit(document, **changes):
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


def write_without_separator(path, array, separator, unwritten_rows):
    """A version 2 array as zarr-python wrote them before 2.8. Returns what it holds."""
    keys = {"name": "v2", "separator": separator}
    stored = zarr.create_array(
        path,
        shape=array.shape,
        dtype=array.dtype,
        chunks=(2,) * array.ndim,
        zarr_format=2,
        chunk_key_encoding=keys,
        fill_value=-1,
    )
    stored[unwritten_rows:] = array[unwritten_rows:]
    held = stored[...]
    document = json.loads((path / ".zarray").read_text())
    del document["dimension_separator"]
    (path / ".zarray").write_text(json.dumps(document))
    return held


def assert_same(found, expected):
    found = numpy.asarray(found.cpu() if hasattr(found, "cpu") else found)
    expected = numpy.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
