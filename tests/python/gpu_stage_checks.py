"""Loads with stages on the GPU, for a child process that has the real CUDA driver or its double."""

import functools
import http.server
import os
import random
import threading
import zipfile
from pathlib import Path

import driver_arrays
import numcodecs
import numpy
import pytest
import safetensors.numpy
import zarr
import zarr_samples
from zarr_samples import BIG, BLOSC, BYTES, CRC32C, GZIP, ZSTD, sharded, transposed

import tensorduct

GUARD = 0xA5


class Target:
    """A GPU array that lies in a larger allocation as `view` lies in `base`."""

    def __init__(self, shape, dtype, layout="dense"):
        padded = [length + 3 for length in shape] if layout == "padded" else list(shape)
        self.base = numpy.full(numpy.prod(padded) * numpy.dtype(dtype).itemsize, GUARD, "u1")
        whole = self.base.view(dtype).reshape(padded, order="F" if layout == "turned" else "C")
        self.view = whole[tuple(slice(length) for length in shape)]
        self.array = driver_arrays.Array(self.base.nbytes)
        driver_arrays.call("cuMemcpy", self.array.address, self.base.ctypes.data, self.base.nbytes)
        driver_arrays.call("cuStreamSynchronize", 0)
        self.__cuda_array_interface__ = self.view.__array_interface__ | {
            "data": (self.array.address, False)
        }

    def assert_holds(self, expected):
        self.view[...] = expected
        assert self.array.read() == self.base.tobytes()
        driver_arrays.call("cuMemFree_v2", self.array.address)


def load(path, expected, name="", index=..., dtype=None, layout="dense", **options):
    """Checks every byte, and returns the report."""
    wanted = expected[index]
    target = Target(wanted.shape, dtype or wanted.dtype.newbyteorder("="), layout)
    tensorduct.load_into(path, {name: target}, slices={name: index}, **options)
    target.assert_holds(wanted)
    return tensorduct.last_report()


def codes(report):
    return {each.code for each in report.decodings}


def assert_on_gpu(report):
    assert report.decoded_on["gpu"] == report.bytes, str(report)
    route = tensorduct.settings().route
    assert route not in ("cufile", "fgds") or report.routes[route] == report.bytes, str(report)


def blosc(**changes):
    return {"name": "blosc", "configuration": BLOSC["configuration"] | changes}


def random_index(chance, shape):
    starts = [chance.randrange(length) for length in shape]
    return tuple(slice(start, None, chance.choice([1, 1, 2, 7])) for start in starts)


def check_readings(path, array, chance):
    assert_on_gpu(load(path, array))
    for layout in "dense", "padded", "turned":
        dtype = chance.choice([None, "f2", "f4", "f8"]) if array.dtype.kind == "f" else None
        assert_on_gpu(load(path, array, "", random_index(chance, array.shape), dtype, layout))


def chunks(folder):
    chance = random.Random(0)
    chains = [
        [BYTES],
        [BIG, CRC32C],
        [BYTES, ZSTD],
        [transposed(2, 0, 1), BIG, ZSTD, CRC32C],
        [BYTES, BLOSC],
        [BYTES, blosc(cname="zstd", shuffle="bitshuffle")],
        [BYTES, blosc(cname="lz4hc", shuffle="noshuffle"), CRC32C],
        [sharded([4, 20, 25], [BYTES])],
        [sharded([4, 20, 25], [BYTES, ZSTD], "start")],
        [sharded([8, 40, 50], [sharded([4, 20, 25], [BYTES, BLOSC, CRC32C])])],
    ]
    for number, codecs in enumerate(chains):
        array = zarr_samples.values((21, 130, 170), chance.choice(["f2", "f4", "f8", "i2"]), number)
        zarr_samples.write(folder / str(number), array, [16, 80, 100], codecs)
        check_readings(folder / str(number), array, chance)


def numcodecs_chunks(folder):
    chance = random.Random(1)
    array = numpy.random.default_rng(0).normal(280, 9, (300, 401)).astype("f4")
    chains = [
        ([numcodecs.Shuffle(4)], numcodecs.LZ4()),
        ([numcodecs.Shuffle(2)], numcodecs.Zstd(5)),
        ([numcodecs.FixedScaleOffset(270, 70, "<f4", "<i2")], numcodecs.Blosc("zstd")),
        ([numcodecs.FixedScaleOffset(-3, 1e3, "<f4", ">u4"), numcodecs.Shuffle(4)], None),
        ([numcodecs.AsType("<u2", "<f4")], numcodecs.CRC32()),
    ]
    for number, (filters, compressor) in enumerate(chains):
        path, options = folder / str(number), {"filters": filters, "compressors": compressor}
        stored = zarr.create_array(path, data=array, chunks=(200, 256), zarr_format=2, **options)
        check_readings(path, stored[...], chance)


def ranges(folder):
    chance = random.Random(2)
    array = numpy.random.default_rng(0).normal(size=(9, 300, 211)).astype("f4")
    for padding in range(3):  # to start at other alignments
        path = folder / "model.safetensors"
        safetensors.numpy.save_file({"": array}, path)
        stored = path.read_bytes()
        end = 8 + int.from_bytes(stored[:8], "little")
        length = (end - 8 + padding).to_bytes(8, "little")
        path.write_bytes(length + stored[8:end] + b" " * padding + stored[end:])
        for dtype, layout in ("f2", "dense"), ("f8", "padded"), (None, "padded"), (None, "turned"):
            assert_on_gpu(load(path, array, "", ..., dtype, layout))
            assert_on_gpu(load(path, array, "", random_index(chance, array.shape), dtype, layout))
        assert_on_gpu(load(path, array, "", (..., slice(5, 200))))


def flip_bit(path, place):
    stored = bytearray(path.read_bytes())
    stored[place] ^= 4
    path.write_bytes(stored)


def checksums(folder):
    path, array = folder / "model.pt", zarr_samples.values((700, 1001))
    source = Target(array.shape, "f4")
    tensorduct.save({"a": array}, path)
    tensorduct.load_into(path, {"a": source})
    tensorduct.save({"a": source, "b": source}, path, overwrite=True)
    assert not {each.code for each in tensorduct.last_report().reasons} & {"needs_checksum"}
    assert zipfile.ZipFile(path).testzip() is None
    assert numpy.array_equal(tensorduct.load(path, framework="numpy")["b"], array)

    tensorduct.save({"a": array}, path, overwrite=True)
    for dtype in None, "f2":
        report = load(path, array, "a", dtype=dtype)
        assert_on_gpu(report)
        assert report.unchecked_bytes == 0
    flip_bit(path, 1_500_000)
    for dtype in None, "f2":
        with pytest.raises(tensorduct.FormatError, match="its CRC-32 does not match"):
            load(path, array, "a", dtype=dtype)
    with tensorduct.open(path) as checkpoint:  # slices that overlap, and add up to the damage
        tensorduct.load_into(checkpoint, {"a": Target((301, 1001), "f4")}, slices={"a": slice(301)})
        with pytest.raises(tensorduct.FormatError, match="its CRC-32 does not match"):
            load(checkpoint, array, "a", slice(290, None))


def outcome(path, shape, side):
    tensorduct.configure(decode_on=side)
    target = Target(shape, "f4")
    try:
        tensorduct.load_into(path, {"": target})
    except tensorduct.Error as error:
        return type(error), str(error)
    return target.array.read()


def damage(folder):
    chance, array, failures = random.Random(3), zarr_samples.values((64, 300)), 0
    chains = [BYTES, ZSTD], [BYTES, BLOSC], [BYTES, CRC32C], [sharded([32, 100], [BYTES, ZSTD])]
    for number, codecs in enumerate([*chains, [BYTES]]):
        path = folder / str(number)
        zarr_samples.write(path, array, [32, 300], codecs)
        chunk = path / "c" / "1" / "0"
        good = chunk.read_bytes()
        for turn in range(12):
            chunk.write_bytes([b"", good[:3], good[:-1], good + b"x", *[good] * 8][turn])
            if turn >= 4:
                flip_bit(chunk, chance.randrange(len(good) if turn % 2 else 24))
            on_host = outcome(path, array.shape, "host")
            assert outcome(path, array.shape, "gpu") == on_host
            failures += isinstance(on_host, tuple) and str(chunk) in on_host[1]
    assert failures > 30


def fallbacks(folder):
    array = zarr_samples.values((600, 1000))
    zarr_samples.write(folder / "gzip", array, [300, 500], [BYTES, GZIP])
    (decoding,) = load(folder / "gzip", array).decodings
    assert decoding.code == "no_kernel"
    assert str(folder / "gzip") in decoding.text
    zarr_samples.write(folder / "lz", array, [300, 500], [BYTES, blosc(cname="blosclz")])
    assert codes(load(folder / "lz", array)) == {"no_kernel"}

    zarr_samples.write(folder / "large", array, [600, 1000], [BYTES, ZSTD])
    tensorduct.configure(gpu_scratch_bytes=2 << 20)
    assert "more than gpu_scratch_bytes" in str(load(folder / "large", array))
    tensorduct.configure(gpu_scratch_bytes=None)
    assert codes(load(folder / "large", array)) == {"kernels"}

    array[:300, :500] = 0
    for name, codecs in ("files", [BYTES, ZSTD]), ("shards", [sharded([100, 250], [BYTES, ZSTD])]):
        zarr_samples.write(folder / name, array, [200, 500], codecs)
        report = load(folder / name, array)
        assert 0 < report.decoded_on["gpu"] < report.bytes
        assert codes(report) <= {"kernels", "not_stored"}


def heaps(folder):
    """Chunks that need no heap teach the engine to give too little to those that follow."""
    array = zarr_samples.values((96, 50_000))
    array[:64] = 7
    zarr_samples.write(folder / "array", array, [1, 50_000], [BYTES, ZSTD])
    tensorduct.configure(gpu_scratch_bytes=2 << 20)
    assert_on_gpu(load(folder / "array", array))


def urls(folder):
    array = zarr_samples.values((600, 1000))
    zarr_samples.write(folder / "array", array, [300, 500], [sharded([300, 250], [BYTES, ZSTD])])
    safetensors.numpy.save_file({"": array}, folder / "model.safetensors")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["no_proxy"] = "*"
    tensorduct.configure(route="auto")
    for name in "array", "model.safetensors":
        assert_on_gpu(load(f"http://127.0.0.1:{server.server_port}/{name}", array, dtype="f8"))


def choices(folder):
    """What `auto` does."""
    tensorduct.configure(decode_on="auto", route="auto", threads=2)
    array = zarr_samples.values((48, 500, 500))
    zarr_samples.write(folder / "array", array, [1, 500, 500], [BYTES, BLOSC])
    safetensors.numpy.save_file({"": array[:2]}, folder / "small.safetensors")
    assert codes(load(folder / "array", array, index=slice(1))) == {"chosen"}
    assert codes(load(folder / "small.safetensors", array[:2], dtype="f8")) == {"chosen"}
    for _ in range(3):  # loading the kernels pays once several loads would have gained
        report = load(folder / "array", array)
    assert_on_gpu(report)
    with tensorduct.open(folder / "array") as store:  # the chunk cache is on the host
        assert "kernels" not in codes(load(store, array, index=(..., slice(400))))
    tensorduct.configure(chunk_cache_bytes=1)  # so patches gain nothing from the host
    zarr_samples.write(
        folder / "shards", array, [8, 540, 540], [sharded([1, 180, 180], [BYTES, ZSTD])]
    )
    patches = (slice(None), slice(178, 306), slice(178, 306))
    assert codes(load(folder / "shards", array, index=(slice(1), *patches[1:]))) == {"chosen"}
    assert any("gpu" in load(folder / "shards", array, index=patches).decoded_on for _ in range(9))
    tensorduct.configure(chunk_cache_bytes=None, gpu_scratch_bytes=1 << 40)
    assert codes(load(folder / "array", array, route="cached")) <= {"no_room", "chosen"}


def run_checks(folder, *names):
    for name in names:
        tensorduct.configure(decode_on="gpu", gpu_scratch_bytes=None, threads=None, route=None)
        Path(folder, name).mkdir()
        globals()[name](Path(folder, name))
