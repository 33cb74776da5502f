"""The frames and shards that `compress` writes, held against c-blosc and the Zarr libraries."""

import itertools
import struct

import ml_dtypes
import numcodecs
import numpy
import pytest
import zarr
from zarr_samples import assert_same, by_tensorstore

import tensorduct

MIB = 1 << 20


def normal(count, dtype="float32"):
    return (numpy.random.default_rng(count).standard_normal(count) * 0.02).astype(dtype)


def weights(count):
    return normal(count, ml_dtypes.bfloat16)


def frame_of(array, folder):
    """The blosc frame of an array that makes one chunk."""
    tensorduct.save(array.reshape(-1), folder / "a.zarr", compress=True, durable=False)
    frame = (folder / "a.zarr/c.0").read_bytes()[:-4]
    assert numcodecs.blosc.decompress(frame) == array.tobytes()
    return frame


def planes_of(frame):
    """Each stream of the frame's whole blocks, and the size that it decodes to."""
    flags, width, nbytes, block_bytes = struct.unpack_from("<2xBBII", frame)
    assert flags == 0x81  # zstd, byte shuffle, split
    for at in struct.unpack_from(f"<{nbytes // block_bytes}I", frame, 16):
        for _ in range(width):
            (length,) = struct.unpack_from("<I", frame, at)
            at += 4 + length
            yield frame[at - length : at], block_bytes // width


def literal_blocks_of(stream):
    """The decoded size of each block of a zstd frame, which must be raw or only literals."""
    descriptor = stream[4]
    is_single = descriptor >> 5 & 1
    at = 6 - is_single + (is_single, 2, 4, 8)[descriptor >> 6]
    while at < len(stream):
        header = int.from_bytes(stream[at : at + 3], "little")
        block = stream[at + 3 : at + 3 + (header >> 3)]
        at += 3 + len(block)
        if header >> 1 & 3 == 0:
            yield len(block)
            continue
        assert (header >> 1 & 3, block[0] & 2) == (2, 2)
        bits, start = ((10, 3), (10, 3), (14, 4), (18, 5))[block[0] >> 2 & 3]
        stored, decoded = divmod(int.from_bytes(block[:start], "little") >> 4, 1 << bits)
        assert block[start + stored :] == b"\0"  # the number of sequences
        yield decoded


@pytest.mark.parametrize("count", [MIB, 95 * 11008, 100_001])
def test_weights_are_raw_planes_and_small_blocks_of_literals(tmp_path, count):
    frame = frame_of(weights(count), tmp_path)
    planes = list(planes_of(frame))
    assert all(len(stream) == size <= 128 << 10 for stream, size in planes[::2])
    for stream, size in planes[1::2]:
        sizes = list(literal_blocks_of(stream))
        assert (sum(sizes), max(sizes)) == (size, 16 << 10)
    assert 2 * count / len(frame) > 1.48


def test_a_few_similar_rows_do_not_bring_matches(tmp_path):
    rows = weights(MIB).reshape(-1, 512)
    rows[-12:] = rows[-13]
    for stream, size in planes_of(frame_of(rows, tmp_path)):
        assert len(stream) == size or sum(literal_blocks_of(stream)) == size


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_a_damaged_container_is_read_as_c_blosc_reads_it(tmp_path, dtype):
    array = abs(normal(131_077) * 300).astype(dtype)
    frame = frame_of(array, tmp_path)
    path = tmp_path / "unchecked"
    zarr.create_array(
        path, data=array, chunks=array.shape, compressors=numcodecs.Blosc(), zarr_format=2
    )
    starts = struct.unpack_from("<3I", frame, 16)
    # All but the header's two total sizes, which the reference trusts.
    places = [
        *range(4),
        *range(8, 12),
        *range(16, 28),
        *(at + n for at in starts for n in range(4)),
    ]
    refusals = 0
    for at, bit in itertools.product(places, (1, 2, 16, 128)):
        damaged = frame[:at] + bytes([frame[at] ^ bit]) + frame[at + 1 :]
        (path / "0").write_bytes(damaged)
        try:
            expected = numcodecs.blosc.decompress(damaged)
        except RuntimeError:
            refusals += 1
            with pytest.raises(tensorduct.FormatError, match="unchecked/0"):
                tensorduct.load(path)
        else:
            assert tensorduct.load(path, framework="numpy")[""].tobytes() == expected
    assert refusals > 100


def field():
    y, x = numpy.ogrid[:360, :1440]
    return (280 + 20 * numpy.sin(x / 90) * numpy.cos(y / 70)).astype("float32")


KINDS = {
    "zeros": lambda: numpy.zeros(MIB, "uint16"),
    "noise": lambda: numpy.random.default_rng(0).integers(0, 256, MIB, "uint8"),
    "sparse": lambda: numpy.where(normal(MIB) > 0.04, normal(MIB), 0).astype("float16"),
    "quantised": lambda: (numpy.round(normal(MIB) * 150) / 150).astype("float16"),
    "smooth": field,
    "rounded": lambda: numpy.round((field().ravel() + normal(360 * 1440) * 15) * 64) / 64,
    "rows": lambda: numpy.resize(weights(4096), MIB).view("uint16"),
    "long_rows": lambda: numpy.resize(weights(200_000), MIB).view("uint16"),
    "half_zeros": lambda: numpy.concatenate([normal(MIB // 4), numpy.zeros(MIB // 4, "float32")]),
    "counting": lambda: numpy.arange(MIB // 4),
    "mask": lambda: numpy.tril(numpy.ones((1024, 1024), bool)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_data_that_repeats_shrinks_as_with_ordinary_zstd(tmp_path, kind):
    array = KINDS[kind]()
    ordinary = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.SHUFFLE, MIB).encode(array)
    assert len(frame_of(array, tmp_path)) < 1.05 * len(ordinary) + 1024


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
def test_sizes_around_the_limits_of_blocks_are_read_by_all(tmp_path, dtype):
    counts = 1, 2, 63, 64, 65, 127, 128, 129, 8193, 16385, 131_071, 131_072, 131_073, 262_147
    arrays = {}
    for count in counts:
        arrays[f"varied{count}"] = abs(normal(count) * 300).round().astype(dtype)
        arrays[f"constant{count}"] = numpy.full(count, 3, dtype)
    tensorduct.save(arrays, tmp_path / "a.zarr", compress=True, durable=False)
    loaded = tensorduct.load(tmp_path / "a.zarr")
    for name, array in arrays.items():
        assert_same(loaded[name], array)
        assert_same(zarr.open_array(tmp_path / "a.zarr" / name)[...], array)
        assert_same(by_tensorstore(tmp_path / "a.zarr" / name).read().result(), array)


@pytest.mark.parametrize("cache", ["auto", "keep"])
def test_only_large_chunks_are_padded_and_bypass_the_page_cache(tmp_path, device, cache):
    tensorduct.save({"w": weights(MIB)}, tmp_path / "plain.safetensors")
    can_bypass = "uncached" in tensorduct.last_report().routes and cache == "auto"
    noise = numpy.random.default_rng(0).integers(0, 1 << 16, MIB, "uint16")
    rows = [weights(MIB).view("uint16"), numpy.zeros(MIB, "uint16"), noise]
    array = numpy.stack([rows[kind] for kind in (0, 1, 0, 2, 1, 0, 1)])
    tensorduct.save(array, tmp_path / "a.zarr", compress=True, cache=cache)
    expected = {"cached": 8 * MIB, "uncached": 6 * MIB} if can_bypass else {"cached": 14 * MIB}
    assert tensorduct.last_report().routes == expected

    shard = bytearray((tmp_path / "a.zarr/c.0.0").read_bytes())
    index = numpy.frombuffer(bytes(shard[-7 * 16 - 4 : -4]), "<u8").reshape(7, 2).tolist()
    assert not can_bypass or all(index[row][0] % 4096 == 0 for row in (0, 2, 5))
    padding = len(shard) - 7 * 16 - 4 - sum(length for _, length in index)
    assert padding <= 3 * 2 * 4096 * can_bypass
    for offset, length in index:
        shard[offset : offset + length] = bytes(length)
    assert not any(shard[: -7 * 16 - 4])
    assert_same(zarr.open_array(tmp_path / "a.zarr")[...], array)
    assert_same(by_tensorstore(tmp_path / "a.zarr").read().result(), array)
    assert_same(tensorduct.load(tmp_path / "a.zarr", device)[""].cpu(), array)
