"""Writing to regions of Zarr arrays, against NumPy and the reference readers."""

import datetime
import errno
import json
import os
import pickle
import shutil
import threading

import numcodecs
import numpy
import pytest
import torch
import xarray
import zarr
from zarr_samples import (
    BIG,
    BLOSC,
    BYTES,
    CRC32C,
    GZIP,
    ZSTD,
    assert_same,
    by_tensorstore,
    create,
    edit,
    sharded,
    transposed,
    values,
    write_without_separator,
)

import tensorduct

ROUNDS = int(os.environ.get("TENSORDUCT_TEST_ROUNDS", "1"))
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def opened(path, mode="r+"):
    return tensorduct.open(path, mode=mode, framework="numpy", durable=False)


def chunk_files(path):
    names = (str(each.relative_to(path)) for each in path.rglob("*") if each.is_file())
    return sorted(name for name in names if "zarr.json" not in name and ".z" not in name)


def random_index(random, shape):
    parts = []
    for length in shape:
        kind = random.integers(5)
        start, stop = sorted(random.integers(0, length + 1, 2).tolist())
        step = int(random.choice([1, 1, 2, 3, 7, -1, -2]))
        if kind == 0 and length:
            parts.append(int(random.integers(-length, length)))
        elif kind < 3:
            parts.append(slice(None))
        else:
            parts.append(slice(start, stop, step) if step > 0 else slice(stop, start, step))
    return tuple(parts)


def random_value(random, shape, dtype, fill):
    """Of any strides, and perhaps to be broadcast."""
    if random.random() < 0.2:
        return numpy.dtype(dtype).type(fill if random.random() < 0.6 else 5)
    shape = [1 if random.random() < 0.15 else length for length in shape]
    order = random.permutation(len(shape))
    value = values([2 * shape[axis] for axis in order], dtype, random.integers(1000))
    picks = tuple(
        [slice(None, None, 2), slice(None, None, -2), slice(shape[axis])][random.integers(3)]
        for axis in order
    )
    return value[(*picks, ...)].transpose(numpy.argsort(order))


def change_at_random(array, model, fill, random, steps):
    for _ in range(steps):
        if model.ndim and random.random() < 0.15:
            shape = [max(length + random.integers(-6, 7), 0) for length in model.shape]
            kept = tuple(slice(min(pair)) for pair in zip(shape, model.shape, strict=True))
            old, model = model, numpy.full(shape, fill, model.dtype)
            model[kept] = old[kept]
            array.resize(shape)
            continue
        index = random_index(random, model.shape)
        value = random_value(random, model[index].shape, model.dtype, fill)
        model[index] = value
        (array.write if random.random() < 0.4 else array.write_async)(index, value)
        if value.ndim:
            value[...] = 0  # it has been copied
    assert_same(array[...], model)
    return model


V3_LAYOUTS = {
    "plain": ([4, 5, 3], [BYTES]),
    "transposed": ([4, 5, 3], [transposed(2, 0, 1), BIG, GZIP, CRC32C]),
    "blosc": ([13, 4, 6], [BYTES, BLOSC]),
    "shards": ([8, 6, 9], [sharded([2, 3, 3], [BYTES, ZSTD])]),
    "index first": (
        [8, 6, 4],
        [transposed(1, 2, 0), sharded([3, 2, 4], [BIG], "start", [transposed(3, 1, 0, 2), BIG])],
    ),
    "nested": ([8, 12, 6], [sharded([4, 6, 6], [sharded([2, 2, 3], [BYTES, GZIP], "start")])]),
}


@pytest.mark.parametrize("layout", V3_LAYOUTS)
def test_random_changes_in_version_3(tmp_path, layout):
    chunks, codecs = V3_LAYOUTS[layout]
    for seed in range(ROUNDS):
        path, random = tmp_path / str(seed), numpy.random.default_rng([seed, len(layout)])
        keys = {"name": ["default", "v2"][seed % 2], "configuration": {"separator": "/"}}
        create(path, [13, 14, 11], "float32", chunks, codecs, fill_value=7, chunk_key_encoding=keys)
        with opened(path) as store:
            model = change_at_random(store[""], numpy.full([13, 14, 11], 7, "f4"), 7, random, 25)
            assert_same(by_tensorstore(path).read().result(), model)
            store[""][...] = 7
        assert chunk_files(path) == []


@pytest.mark.parametrize("shape", [(), (23,), (9, 0), (7, 9, 5, 4)])
@pytest.mark.parametrize("version", [2, 3])
def test_random_changes_to_created_arrays(tmp_path, shape, version):
    for seed in range(ROUNDS):
        path, random = tmp_path / str(seed), numpy.random.default_rng([seed, version])
        zarr.create_group(path, zarr_format=version)
        dtype = ["int16", "float64", "uint8", "complex64"][(seed + len(shape)) % 4]
        chunks = random.integers(1, 6, len(shape))
        shards = chunks * random.integers(1, 4, len(shape)) if version == 3 and shape else None
        with opened(path) as store:
            array = store.create("g/a", shape, dtype, chunks=chunks, shards=shards, fill_value=3)
            model = change_at_random(array, numpy.full(shape, 3, dtype), 3, random, 15)
        driver = {2: "zarr", 3: "zarr3"}[version]
        assert_same(by_tensorstore(path / "g/a", driver=driver).read().result(), model)
        if model.size < 100:
            assert_same(zarr.open(path)["g/a"][...], model)


def test_a_shard_that_another_codec_follows(tmp_path):
    inner = zarr.codecs.ShardingCodec(chunk_shape=(2, 3))
    theirs = zarr.create_array(tmp_path, shape=(9, 8), dtype="i4", chunks=(4, 6), serializer=inner)
    with opened(tmp_path) as store:
        model = change_at_random(
            store[""], numpy.zeros((9, 8), "i4"), 0, numpy.random.default_rng(1), 8
        )
    assert [type(each).__name__ for each in theirs.metadata.codecs][1:] == ["ZstdCodec"]
    assert_same(zarr.open(tmp_path)[...], model)


FILTERS = [
    ("<f4", [numcodecs.BitRound(5)]),
    ("<f2", [numcodecs.BitRound(3)]),
    ("<f8", [numcodecs.BitRound(0), numcodecs.Shuffle(8)]),
    ("<f8", [numcodecs.Quantize(1, "<f8", "<f4")]),
    (">f4", [numcodecs.Quantize(-1, ">f4")]),
    ("<f4", [numcodecs.Quantize(3, "<f4"), numcodecs.Shuffle(3 * 2)]),
    ("<f4", [numcodecs.FixedScaleOffset(3.5, 10, "<f4", "<u2"), numcodecs.Delta("<u2")]),
    (">i4", [numcodecs.Delta(">i4", "<i2")]),
    ("<f8", [numcodecs.Delta("<f8")]),
    ("<f8", [numcodecs.AsType(">f4", "<f8")]),
    ("|b1", [numcodecs.PackBits()]),
    ("<i2", [numcodecs.CRC32(), numcodecs.Adler32(), numcodecs.Fletcher32()]),
    ("<i2", [numcodecs.CRC32(location="end")]),
    ("<f4", [numcodecs.BZ2(3)]),
]


@pytest.mark.parametrize(("dtype", "filters"), FILTERS, ids=str)
def test_filters_give_the_bytes_that_numcodecs_gives(tmp_path, dtype, filters):
    data = (numpy.random.default_rng(0).random((30, 21)) * 200 + 4).astype(dtype)
    data = data if dtype != "|b1" else values((30, 21)) > 50
    common = {"shape": data.shape, "dtype": dtype, "chunks": data.shape, "compressors": None}
    order = "C" if filters[0].codec_id == "bitround" else "F"  # which numcodecs would scramble
    for name in "ours", "theirs":
        zarr.create_array(tmp_path / name, filters=filters, zarr_format=2, order=order, **common)
    zarr.open(tmp_path / "theirs")[...] = data
    with opened(tmp_path / "ours") as store:
        store[""][...] = data
    assert (tmp_path / "ours/0.0").read_bytes() == (tmp_path / "theirs/0.0").read_bytes()


@pytest.mark.parametrize(
    ("compressor", "is_as_asked"),
    [
        (numcodecs.Blosc("zlib", 3, 2), lambda stored: stored[2] & 0xE5 == 3 << 5 | 4),
        (numcodecs.Blosc("lz4hc", 9, 0), lambda stored: stored[2] & 0xE5 == 1 << 5),
        (numcodecs.Blosc("zstd", 5, -1), lambda stored: stored[2:4] == bytes([0x91, 4])),
        (numcodecs.Zstd(7, checksum=True), lambda stored: stored[4] & 4),
        (numcodecs.Zstd(-3), lambda stored: not stored[4] & 4),
        (numcodecs.LZ4(2), lambda stored: len(stored) < 20000),
        (numcodecs.GZip(9), lambda stored: len(stored) < 10000),
        (numcodecs.Zlib(0), lambda stored: stored[0] == 0x78),
        (numcodecs.LZMA(preset=1, check=10), lambda stored: stored[7] == 10),
        (numcodecs.LZMA(format=2), lambda stored: stored[0] == 0x5D),
    ],
    ids=lambda each: "" if callable(each) else str(each),
)
def test_compressors_keep_their_settings(tmp_path, compressor, is_as_asked):
    data = values((2, 6000))
    data[1] = numpy.random.default_rng(0).integers(0, 1 << 30, 6000).astype("i4").view("f4")
    theirs = zarr.create_array(
        tmp_path,
        shape=(2, 6000),
        dtype="f4",
        chunks=(1, 6000),
        compressors=compressor,
        zarr_format=2,
    )
    with opened(tmp_path) as store:
        store[""][...] = data
    assert_same(theirs[...], data)
    assert is_as_asked((tmp_path / "0.0").read_bytes())


@pytest.mark.parametrize(
    ("dtype", "filter_", "lost"),
    [
        ("<i4", numcodecs.Delta("<i4", "<i1"), 500),
        ("<i4", numcodecs.AsType("<u2", "<i4"), -1),
        ("<f4", numcodecs.Delta("<f4"), numpy.nan),
        ("<f4", numcodecs.FixedScaleOffset(0, 10, "<f4", "|u1"), 30),
        ("<f4", numcodecs.FixedScaleOffset(0, 10, "<f4", "|u1"), numpy.nan),
        ("<f8", numcodecs.AsType("<f2", "<f8"), 1e6),
        ("<f8", numcodecs.Delta("<f8", "<i1"), 500),
    ],
    ids=str,
)
def test_a_value_that_a_filter_would_lose_is_refused(tmp_path, dtype, filter_, lost):
    data = numpy.array([1, 2, 3], dtype)
    theirs = zarr.create_array(tmp_path, data=data, filters=[filter_], zarr_format=2)
    with opened(tmp_path) as store:
        for index, value in (1, lost), (..., [1, lost, 3]):
            with pytest.raises(tensorduct.ArgumentError, match="its filters cannot store"):
                store[""][index] = value
    assert_same(theirs[...], data)


@pytest.mark.parametrize("lost", [numpy.nan, 1003])
def test_a_filter_loses_no_written_fill_value_and_nothing_near_its_offset(tmp_path, lost):
    filters = [numcodecs.FixedScaleOffset(1000, 100, "<f4", "|u1")]
    layout = {"filters": filters, "fill_value": numpy.nan, "zarr_format": 2}
    theirs = zarr.create_array(tmp_path, shape=3, chunks=(4,), dtype="f4", **layout)
    with opened(tmp_path) as store:
        store[""][...] = [1000.004, 1001.256, 1002.55]
        for index, value in (1, lost), (..., [1001, lost, 1001]):
            with pytest.raises(tensorduct.ArgumentError, match="its filters cannot store"):
                store[""][index] = value
    assert_same(theirs[...], numpy.array([1000, 1001.26, 1002.55], "f4"))


def test_bit_rounding_in_shards_keeps_any_nan(tmp_path):
    rounding = {"name": "numcodecs.bitround", "configuration": {"keepbits": 3}}
    create(tmp_path, [4], "float32", [4], [sharded([2], [BYTES])])
    edit(tmp_path / "zarr.json", codecs=[rounding, sharded([2], [BYTES])])
    data = numpy.array([0x7FFFFFFF, 0x3F8C0001, 0x7F800000, 0], "u4").view("f4")
    with opened(tmp_path) as store:
        store[""][...] = data
        numpy.testing.assert_equal(store[""][...], [numpy.nan, 1.125, numpy.inf, 0])


def test_what_cannot_be_encoded_is_refused_first(tmp_path):
    chain = numcodecs.LZMA(filters=[{"id": 3, "dist": 4}, {"id": 33}])
    zarr.create_array(tmp_path, data=values(4), compressors=chain, zarr_format=2)
    with opened(tmp_path) as store:
        with pytest.raises(tensorduct.UnsupportedError, match="'lzma' has settings"):
            store[""][0] = 1
        assert_same(store[""][...], values(4))


@pytest.mark.parametrize("separator", "./")
def test_an_old_array_keeps_its_unstated_separator(tmp_path, separator):
    model = write_without_separator(tmp_path, values((6, 4)), separator, 4)
    with opened(tmp_path) as store:
        store[""][1:5] = model[1:5] = 3
        assert_same(store[""][...], model)
    assert chunk_files(tmp_path) == [f"{y}{separator}{x}" for y in range(3) for x in range(2)]


def test_only_the_fill_values_own_bits_are_left_out(tmp_path):
    other_nan = numpy.array(0x7FC00001, "u4").view("f4")
    with opened(tmp_path / "3", "a") as store:
        nan = store.create("nan", 3, "f4", chunks=1, fill_value=numpy.nan, data=[1, 1, 1])
        nan[:2], nan[2] = numpy.nan, other_nan
        store.create("zero", chunks=1, data=[0.0, -0.0])
    assert chunk_files(tmp_path / "3") == ["nan/c.2", "zero/c.1"]
    zarr.create_array(tmp_path / "2", shape=2, dtype="i2", fill_value=None, zarr_format=2)
    with opened(tmp_path / "2") as store:
        store[""][...] = 0
    assert chunk_files(tmp_path / "2") == ["0"]


def test_a_partial_write_keeps_the_other_chunks_of_its_shard(tmp_path):
    slow = {"name": "gzip", "configuration": {"level": 9}}
    stored = create(tmp_path, [3, 500], "int32", [3, 500], [sharded([1, 500], [BYTES, slow])])
    stored.write(values((3, 500), "int32")).result()
    before = (tmp_path / "c/0/0").read_bytes()
    (tmp_path / "c/0/0").chmod(0o600)
    with opened(tmp_path) as store:
        store[""][1, 7] = 0
    after = (tmp_path / "c/0/0").read_bytes()
    index = numpy.frombuffer(before[-52:-4], "u8").reshape(3, 2).tolist()
    assert [before[at : at + size] in after for at, size in index] == [True, False, True]
    assert (tmp_path / "c/0/0").stat().st_mode & 0o777 == 0o600


def test_a_damaged_chunk_can_only_be_replaced_whole(tmp_path):
    with opened(tmp_path, "a") as store:
        array = store.create("a", data=values(8))
        (tmp_path / "a/c.0").write_bytes(b"damaged")
        with pytest.raises(tensorduct.FormatError, match=r"a/c\.0: the chunk is damaged"):
            array[0] = 1
        array[...] = 2
        assert (array[...] == 2).all()


def test_tensors_of_any_framework_and_device(tmp_path, device):
    data = torch.from_numpy(values((40, 300, 200))).to(device)
    with tensorduct.open(tmp_path, device, mode="a") as store:
        array = store.create("a", data.shape, torch.float32, chunks=(8, 128, 64))
        seen = []
        array.write(..., data.requires_grad_(), progress=lambda *counts: seen.append(counts))
        assert seen[-1] == (data.nbytes,) * 2
        assert [(each.code, each.bytes) for each in tensorduct.last_report().reasons] == [
            ("encoded", data.nbytes)
        ]
        model, buffer = data.detach().clone(), torch.zeros(200, 300, device=device).bfloat16()
        for step in range(0, 40, 7):
            buffer.copy_(data[step].detach().T).add_(step)
            array.write_async(step, buffer.T)
            model[step] = buffer.T
        array[:, 5, ::2] = model[:, 5, ::2] = torch.arange(100, device=device)
        assert torch.equal(array[...], model)
        assert torch.equal(tensorduct.load(store, device)["a"], model)


@pytest.mark.parametrize(
    ("dtype", "value", "refusal"),
    [
        ("int16", [-32768, 32767], None),
        ("int16", [0, 32768], "int16 cannot hold 32768"),
        ("uint64", [0, -1], "uint64 cannot hold -1"),
        ("int64", numpy.array([1, 1 << 63], "u8"), "cannot hold 9223372036854775808"),
        ("int64", [1.0, -(2.0**63)], None),
        ("int64", [1.0, 2.0**63], "cannot hold"),
        ("int32", [1.0, 1.5], "int32 cannot hold 1.5"),
        ("uint8", [1.0, numpy.nan], "uint8 cannot hold nan"),
        ("bool", [0, 1], None),
        ("bool", [0, 2], "bool cannot hold 2"),
        ("float32", [0.1, -numpy.inf], None),
        ("float32", [True, False], None),
        ("float32", [1, 16777217], "float32 cannot hold 16777217"),
        ("float16", [1.0, 70000.0], "70000 is too large for float16"),
        ("complex64", [1, 2], None),
        ("complex64", [1 + 0.1j, 2j], None),
        ("float64", [1j, 2], "complex128 is not cast"),
    ],
)
def test_casts(tmp_path, dtype, value, refusal):
    value = numpy.tile(value, 600)
    with opened(tmp_path, "a") as store:
        array = store.create("a", 1200, dtype)
        if refusal:
            with pytest.raises(tensorduct.ArgumentError, match=f"/a: .*{refusal}"):
                array[:] = value
        else:
            array[:] = value
        assert_same(array[...], numpy.zeros(1200, dtype) if refusal else value.astype(dtype))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:.*never written")
def test_filling_what_xarray_laid_out(tmp_path, version):
    data = values((6, 20)) / 7 + 270
    data[2, 3] = numpy.nan
    hours = numpy.datetime64("2020-01-01", "ns") + numpy.arange(7) * numpy.timedelta64(6, "h")
    dataset = xarray.Dataset(dict.fromkeys("abc", (("time", "x"), data)), {"time": hours[:6]})
    encoding = {
        "a": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -32767},
        "b": {"dtype": "float32", "scale_factor": 2.0, "_FillValue": -1.0},
        "c": {"dtype": "int8", "_Unsigned": "true", "add_offset": 100.0, "_FillValue": -1},
    }
    layout = dataset.chunk(time=4).to_zarr
    layout(tmp_path / "ours", compute=False, encoding=encoding, zarr_format=version)
    with opened(tmp_path / "ours") as store:
        with pytest.raises(tensorduct.ArgumentError, match="encode=True"):
            store["b"][0] = data[0]
        for value, why in (1000.0, "outside the range"), (-54.52, "encoded as its _FillValue"):
            with pytest.raises(tensorduct.ArgumentError, match=why):
                store["a"].write(0, value, encode=True)
        for name in "abc":
            store[name].resize((7, 20))
            store[name].write(slice(6), data, encode=True)
        store["b"].write(6, 2.5, encode=False)
        store["time"].resize(7)
        store["time"][6] = hours[6]
        with pytest.raises(tensorduct.ArgumentError, match="whole hours"):
            store["time"][6] = datetime.datetime(2020, 1, 2, 3, 4)
    found = xarray.open_zarr(tmp_path / "ours", consolidated=True, chunks=None)
    for name, tolerance in ("a", 0.00501), ("b", 0), ("c", 0.5):
        numpy.testing.assert_allclose(found[name][:6], data, rtol=0, atol=tolerance)
    assert (found.b[6] == 5).all()
    assert (found.time == hours).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [2, 3])
def test_what_is_created_opens_in_xarray(tmp_path, version):
    if version == 2:
        zarr.consolidate_metadata(zarr.create_group(tmp_path, zarr_format=2).store)
    days = numpy.array(["2024-02-28", "2024-02-29", "NaT"], "datetime64[D]")
    with tensorduct.open(tmp_path, mode="a") as store:
        store.create("time", data=days, dimension_names="time")
        store.create("lead", data=numpy.array([6, 12], "m8[h]"), dimension_names="lead")
        attributes = {"_FillValue": numpy.float32(-9), "levels": numpy.arange(2), "old": 1}
        out = store.create(
            "t", (3, 2), "f4", dimension_names=("time", "lead"), attributes=attributes
        )
        out[0] = [1, 2]
        out.attributes["units"] = "K"
        del out.attributes["old"]
        store.create("b/c/unnamed", data=[1, 2])
        store.create("b/a", data=5)
        store.create_group("b-", {"kind": "empty"})
        store.groups["b"]["title"] = "inner"
        store.attributes = {"title": "outer"}
        assert sorted(store) == ["b/a", "b/c/unnamed", "lead", "t", "time"]
        assert store["t"].attributes["units"] == "K"
        assert store.groups["b"] == {"title": "inner"}
    for consolidated in True, False:
        tree = xarray.open_datatree(tmp_path, engine="zarr", consolidated=consolidated)
        numpy.testing.assert_equal(tree.t.values, [[1, 2], *[[numpy.nan] * 2] * 2])
        numpy.testing.assert_equal(tree.time.values.astype("M8[D]"), days)
        assert tree.lead.values[1] == numpy.timedelta64(12, "h")
        assert tree.t.attrs == {"levels": [0, 1], "units": "K"}
        assert [tree[name].attrs for name in ("/", "b", "b-")] == [
            {"title": "outer"},
            {"title": "inner"},
            {"kind": "empty"},
        ]
        assert tree["b/c"].unnamed.values.tolist() == [1, 2]
        assert tree["b"].a == 5


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_above_the_store_stays_true(tmp_path, version):
    root = zarr.create_group(tmp_path, zarr_format=version)
    root.create_array("g/h/a", shape=4, dtype="i2")
    extra = {"must_understand": False, "big": 1 << 70}
    document = tmp_path / "g/h/a" / {2: ".zarray", 3: "zarr.json"}[version]
    for group in "g", "":
        zarr.consolidate_metadata(tmp_path / group)
    edit(document, extra=extra)
    with opened(tmp_path / "g/h/a") as store:
        store[""].resize(9)
        store.attributes["x"] = 1
    with opened(tmp_path / "g/new", "a") as store:
        store.create("b", 2, "u1")
    assert json.loads(document.read_text())["extra"] == extra
    for group, inside in ("g", ""), ("", "g/"):
        listed = zarr.open_consolidated(tmp_path / group)
        assert (listed[f"{inside}h/a"].shape, listed[f"{inside}h/a"].attrs["x"]) == ((9,), 1)
        assert listed[f"{inside}new/b"].shape == (2,)


def test_stale_chunks_never_show(tmp_path):
    with opened(tmp_path, "a") as store:
        store.create("a", chunks=2, data=values(9))
    edit(tmp_path / "a/zarr.json", shape=[3])  # as a shrink that was killed
    with opened(tmp_path) as store:
        store["a"].resize(9)
        assert store["a"][...].tolist() == [*values(9)[:3], *[0] * 6]
    (tmp_path / "a/zarr.json").unlink()
    (tmp_path / "a/notes.txt").write_text("kept")
    with opened(tmp_path) as store:
        assert not store.create("a", 9, "float32", chunks=2)[...].any()
    assert chunk_files(tmp_path) == ["a/notes.txt"]


def test_stale_chunks_never_show_in_small_steps_of_a_large_array(tmp_path):
    """Here a resize asks for the new files by name, and lists none."""
    with opened(tmp_path, "a") as store:
        store.create("a", chunks=(2, 2), data=numpy.ones((48, 48), "i1"))
    edit(tmp_path / "a/zarr.json", shape=[41, 41])
    with opened(tmp_path) as store:
        for shape in (42, 41), (42, 42), (42, 43), (43, 43), (44, 43), (44, 46), (47, 47):
            store["a"].resize(shape)
            assert store["a"][...].sum() == 41 * 41


def test_an_array_that_someone_has_replaced_is_not_removed(tmp_path):
    with opened(tmp_path, "a") as store, opened(tmp_path) as other:
        store.create("a", data=[1])
        other.create("a", data=[2, 3], overwrite=True)
        with pytest.raises(tensorduct.StorageError, match="open it again"):
            del store["a"]
    assert zarr.open_consolidated(tmp_path)["a"][...].tolist() == [2, 3]


@pytest.mark.parametrize("has_written", [False, True])
@pytest.mark.parametrize("change", ["grown", "other chunks", "same again", "saved", "removed"])
def test_a_write_to_an_array_that_someone_has_changed_fails(tmp_path, change, has_written):
    path = tmp_path / "s.zarr"
    tensorduct.save({"a": values(8)}, path)
    store = opened(path)
    array = store["a"]
    if has_written:
        array[0] = 1
    if change == "grown":
        zarr.open(path / "a").resize(9)
    elif change == "saved":
        tensorduct.save({"a": values(8)}, path)
    elif change == "other chunks":
        zarr.create_array(path / "a", shape=8, dtype="f4", chunks=(2,), overwrite=True)
    else:
        os.rename(path / "a", tmp_path / "old")
        if change == "same again":
            shutil.copytree(tmp_path / "old", path / "a")
    before = {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}
    for call in lambda: array.write(..., 5), lambda: array.resize(4):
        with pytest.raises(tensorduct.StorageError, match="open it again") as raised:
            call()
        assert raised.value.errno == errno.ESTALE
    assert {each: each.read_bytes() for each in path.rglob("*") if each.is_file()} == before


def test_writes_through_two_handles_keep_their_order(tmp_path):
    with opened(tmp_path, "a") as first:
        arrays = [first.create("a", (64, 4096), "int32", chunks=(8, 512), shards=(64, 2048))]
        with opened(tmp_path) as second:
            arrays.append(second["a"])
            for step in range(40):
                arrays[step % 2].write_async(slice(step, None), step)
    assert_same(zarr.open(tmp_path / "a")[:, 4000], numpy.minimum(numpy.arange(64), 39, dtype="i4"))


def test_threads_write_while_another_appends(tmp_path):
    with opened(tmp_path, "a") as store:
        array, failures = store.create("a", (3, 20), "int32", chunks=(100, 20)), []

        def fill(row):
            try:
                for column in range(20):
                    array[row, column] = column + 1
            except tensorduct.Error as error:
                failures.append(error)

        threads = [threading.Thread(target=fill, args=[row]) for row in range(3)]
        for thread in threads:
            thread.start()
        for length in range(4, 14):
            array.resize((length, 20))
        for thread in threads:
            thread.join()
        assert not failures
        assert (array[:3] == numpy.arange(1, 21)).all()
        assert len(array[:]) == 13


def test_closing_raises_a_failure_that_nobody_has_seen(tmp_path):
    store = opened(tmp_path, "a")
    array = store.create("a", 2, "uint8")
    assert "hold 400" in str(array.write_async(0, 400).exception())
    array.write_async(0, 300)
    array.write_async(1, 9, snapshot=False)
    with pytest.raises(tensorduct.ArgumentError, match="hold 300"), store:
        pass
    assert zarr.open(tmp_path / "a")[...].tolist() == [0, 9]
    with pytest.raises(tensorduct.ArgumentError, match="closed"):
        array[0] = 1


def test_a_pickle_opens_the_store_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened("s.zarr", "a") as store:
        array = store.create("a", 4, "int8")
        monkeypatch.chdir("/")
        array.write_async(0, 1)
        pickle.loads(pickle.dumps(array))[1] = 2
        pickle.loads(pickle.dumps(store))["a"][2] = 3
        assert array[...].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda s: s.create("g/a", 1, "i1"), FileExistsError, "g/a: an array or a group is there"),
        (lambda s: s.create("g", 1, "i1"), FileExistsError, "is there already"),
        (lambda s: s.create_group("g"), FileExistsError, "is there already"),
        (lambda s: s.create("g/a/b", 1, "i1"), ValueError, "g/a: it is an array"),
        (lambda s: s.create("../b", 1, "i1"), ValueError, "is no name for a node"),
        (lambda s: s.create("b", (4, 4), "i1", chunks=2), ValueError, "do not fit the shape"),
        (lambda s: s.create("b", 4, "i1", chunks=2, shards=3), ValueError, "is a multiple"),
        (lambda s: s.create("b", 4, "i1", chunks=0), ValueError, "length above 0"),
        (lambda s: s.create("b", -4, "i1"), ValueError, "whole numbers from 0"),
        (lambda s: s.create("b", (1 << 40,) * 2, "i1"), ValueError, "overflows"),
        (lambda s: s.create("b", 4, "i1", fill_value=numpy.nan), ValueError, "nan is no int8"),
        (lambda s: s.create("b", 4, "i1", dimension_names=("y", "x")), ValueError, "1 strings"),
        (lambda s: s.create("b", 4, "i1", attributes={"x": {1}}), ValueError, "hold a set"),
        (lambda s: s.create("b", data=["text"]), NotImplementedError, "cannot be created"),
        (lambda s: s["g/a"].write(4, 1), IndexError, "g/a: index 4 is out of bounds"),
        (lambda s: s["g/a"].write([0, 1], 1), NotImplementedError, "not an integer"),
        (lambda s: s["g/a"].write(..., [1, 2]), ValueError, r"\(2,\) cannot be broadcast"),
        (lambda s: s["g/a"].write(0, "text"), NotImplementedError, "cannot be written"),
        (lambda s: s["g/a"].resize((4, 4)), ValueError, "new shape has 2"),
    ],
)
def test_a_wrong_call_changes_nothing(tmp_path, call, kind, cause):
    with opened(tmp_path, "a") as store:
        store.create("g/a", 4, "int8")
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(kind, match=cause) as raised:
            call(store)
        assert isinstance(raised.value, tensorduct.Error)
        assert str(tmp_path) in str(raised.value)
        assert sorted(tmp_path.rglob("*")) == before


def test_what_cannot_be_opened_for_writing(tmp_path):
    tensorduct.save({"a": values(2)}, tmp_path / "model.safetensors")
    for path, mode, cause in [
        (tmp_path / "missing.zarr", "r+", "No such file"),
        (tmp_path / "new.nc", "a", "only Zarr in a folder"),
        (tmp_path / "model.safetensors", "a", "only Zarr in a folder"),
        (tmp_path, "r+", "only Zarr in a folder"),
        (tmp_path, "a", "neither a Zarr store nor empty"),
        (tmp_path, "w", 'must be "r", "r\\+" or "a"'),
    ]:
        with pytest.raises(tensorduct.Error, match=cause):
            opened(path, mode)
    assert os.listdir(tmp_path) == ["model.safetensors"]
