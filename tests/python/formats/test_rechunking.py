"""The chunks, shards and sparseness of a conversion to Zarr, as other readers see them."""

import json
import os
import random

import buckets
import numpy
import pytest
import tensorstore
import xarray
import zarr
from samples import program

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("TENSORDUCT_TEST_ROUNDS", 15))


def converted(path, name="new.zarr", **options):
    tensorduct.convert(path, path.with_name(name), durable=False, **options)
    return path.with_name(name)


def chunk_files(path):
    return sorted(each.name for each in path.glob("c*"))


def by_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": f"file://{path}"}
    return tensorstore.open(spec).result().read().result()


def random_grid(draw, shape):
    chunks = tuple(draw.choice([1, draw.randint(1, n + 2), max(n, 1)]) for n in shape)
    return chunks, draw.choice([None, tuple(each * draw.randint(1, 4) for each in chunks)])


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_any_grid_becomes_any_other(tmp_path, seed):
    draw = random.Random(seed)
    rank = draw.randint(1, 4)
    shape = tuple(draw.randint(1, [150, 14, 6, 4][rank - 1]) for _ in range(rank))
    dtype, fill = draw.choice(["u1", ">i2", "f4", "f8", "c16"]), draw.choice([0, 7])
    values = (numpy.arange(numpy.prod(shape)).reshape(shape) % 200 + 8).astype(dtype)
    if draw.random() < 0.6:
        region = tuple(slice(draw.randrange(n), draw.randint(n // 2, n)) for n in shape)
        kept, values = values[region], numpy.full_like(values, fill)
        values[region] = kept
    chunks, shards = random_grid(draw, shape)
    source = tmp_path / "old"
    if is_plain := seed % 5 == 0:
        numpy.save(source := tmp_path / "old.npy", values)
    else:
        options = draw.choice([{"zarr_format": 2, "order": draw.choice("CF")}, {"shards": shards}])
        options["compressors"] = draw.choice(["auto", None])
        zarr.create_array(source, data=values, chunks=chunks, fill_value=fill, **options)
    chunks, shards = random_grid(draw, shape)
    target = converted(
        source,
        chunks=chunks,
        shards=shards or False,
        compress=draw.random() < 0.5,
        budget=draw.choice([1, 1000, 8000, None]),
        dtype=draw.choice([None, "float16", "float64"]),
    )
    target = target if chunk_files(target) or not is_plain else target / "old"
    found = zarr.open_array(target)
    assert (found.chunks, found.shards) == (chunks, shards)
    numpy.testing.assert_array_equal(by_tensorstore(target), values)
    places = numpy.argwhere(values != (-1 if is_plain else fill)) // (shards or chunks)
    assert chunk_files(target) == sorted({"c." + ".".join(map(str, each)) for each in places})


def weather(path, **encoding):
    dataset = xarray.Dataset(
        {"t2m": (("time", "lat", "lon"), numpy.arange(6 * 8 * 4.0).reshape(6, 8, 4))},
        {"time": numpy.arange(6), "lat": numpy.arange(8.0), "name": ("lat", list("abcdefgh"))},
    )
    dataset.to_zarr(path, encoding={"t2m": encoding, "time": {"chunks": (6,)}})
    return dataset


@pytest.mark.parametrize(
    ("options", "chunks", "shards", "time"),
    [
        ({}, (1, 4, 2), (2, 8, 4), (6,)),
        ({"dtype": "float32", "compress": True}, (1, 4, 2), (2, 8, 4), (6,)),
        ({"chunks": {"time": 2, "lat": -1}}, (2, 8, 2), (2, 8, 4), (2,)),
        ({"chunks": (-1, 2, 2)}, (6, 2, 2), (6, 2, 4), (6,)),
        ({"shards": False}, (1, 4, 2), None, (6,)),
        ({"shards": "time=-1, lat=3"}, (1, 4, 2), (6, 4, 4), (6,)),
        ({"max_shard_size": 128}, (1, 4, 2), (1, 4, 4), (6,)),
    ],
)
def test_a_dataset_keeps_what_is_not_named(tmp_path, options, chunks, shards, time):
    dataset = weather(tmp_path / "old", chunks=(1, 4, 2), shards=(2, 8, 4))
    found = xarray.open_zarr(converted(tmp_path / "old", **options), chunks=None)
    xarray.testing.assert_identical(found, dataset)
    assert (found.t2m.encoding["chunks"], found.t2m.encoding["shards"]) == (chunks, shards)
    assert found.time.encoding["chunks"] == time


def test_the_program_rechunks_in_place(tmp_path):
    dataset = weather(path := tmp_path / "a.zarr", chunks=(1, 8, 4))
    flags = "--chunks", "time=-1,lat=2,lon=1", "--shards", "lat=4", "--budget", "2K"
    program("convert", path, path, *flags)
    xarray.testing.assert_identical(xarray.open_zarr(path, chunks=None), dataset)
    assert zarr.open_array(path / "t2m").shards == (6, 4, 1)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": {"level": 1}}, "chunks names 'level', but no array"),
        ({"shards": (1, 2)}, "shards has 2 lengths, but no array"),
        ({"chunks": "1,0,1"}, "chunks is '1,0,1', but must be positive"),
        ({"chunks": "time=1,4"}, "but must be positive"),
        ({"chunks": (1.5, 1, 1)}, "must be whole numbers"),
        ({"chunks": (10**9, 10**9, 10**9)}, "'t2m': its chunks would be over the limit"),
        ({"chunks": (1, 1, 1), "shards": (10**4,) * 3}, "their index is over the limit"),
        ({"chunks": (1, 1, 1), "name": "new.pt"}, "only Zarr has chunks"),
    ],
)
def test_lengths_that_fit_nothing_are_refused(tmp_path, options, message):
    zarr.create_group(tmp_path / "old").create_array("t2m", shape=(2, 2, 2), dtype="f4")
    with pytest.raises(tensorduct.Error, match=message):
        converted(tmp_path / "old", **options)
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.parametrize(
    "layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (8, 64, 64)}], ids=str
)
@pytest.mark.parametrize("chunks", [None, (1024, 16, 16)])
def test_a_huge_empty_array_costs_what_is_stored(tmp_path, layout, chunks):
    """It has 10^12 chunks, so this ends only if they are not visited."""
    options = {"shape": (10**6, 32000, 32000), "chunks": (1, 32, 32), "fill_value": numpy.nan}
    zarr.create_array(tmp_path / "old", dtype="f4", **options, **layout)[999_999, 5, 31999] = 3
    target = converted(tmp_path / "old", chunks=chunks, compress=True, budget="4MiB")
    assert len(chunk_files(target)) == 1
    found = zarr.open_array(target)[999_998:, 5, 31998:]
    numpy.testing.assert_array_equal(found, [[numpy.nan] * 2, [numpy.nan, 3]])


def test_only_the_bits_of_the_fill_value_are_omitted(tmp_path):
    values = numpy.array([0.0, -0.0, 1e-30, -1e-30, numpy.nan], "f4")
    config = {"write_empty_chunks": True}
    zarr.create_array(tmp_path / "old", data=values, chunks=(1,), fill_value=-0.0, config=config)
    for dtype, stored in ("float32", "0234"), ("float16", "024"):
        target = converted(tmp_path / "old", dtype=dtype)
        assert chunk_files(target) == [f"c.{each}" for each in stored]
        assert zarr.open_array(target)[:4].tobytes() == values[:4].astype(dtype).tobytes()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_missing_chunks_stay_masked_or_not(tmp_path, version, dtype):
    names = {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}} if version == 2 else {}
    names = names or {"dimension_names": ["x"]}
    group = zarr.create_group(tmp_path / "old", zarr_format=version)
    group.create_array("a", shape=(40,), chunks=(1,), dtype="f4", fill_value=-99, **names)[0] = 1
    target = converted(tmp_path / "old", dtype=dtype)
    assert chunk_files(target / "a") == ["c.0"]
    expected = [1] + [numpy.nan if version == 2 else -99] * 39
    numpy.testing.assert_array_equal(xarray.open_zarr(target, chunks=None).a, expected)


@pytest.mark.parametrize("length", [2, 100])
def test_a_fill_value_that_the_cast_cannot_hold_is_refused(tmp_path, length):
    options = {"chunks": (1,), "dtype": "f4", "fill_value": 1e20, "dimension_names": ["x"]}
    zarr.create_group(tmp_path / "old").create_array("a", shape=(length,), **options)[0] = 1
    with pytest.raises(tensorduct.ArgumentError, match=r"1e\+20 is too large for float16"):
        converted(tmp_path / "old", dtype="float16")


def test_a_checkpoint_keeps_every_chunk_and_a_sparse_store_stays_sparse(tmp_path):
    tensorduct.save({"bias": numpy.zeros(2**20, "f4")}, tmp_path / "old.zarr", durable=False)
    target = converted(tmp_path / "old.zarr", shards=False)
    assert chunk_files(target / "bias") == ["c.0", "c.1"]
    narrow = zarr.open_array(converted(tmp_path / "old.zarr", dtype="float16") / "bias")
    assert (narrow.chunks, narrow.nchunks_initialized) == ((2**20,), 1)
    zarr.create_array(tmp_path / "a", shape=(4096,), chunks=(512,), shards=(4096,), dtype="u1")[
        0
    ] = 1
    twice = converted(converted(tmp_path / "a", "b.zarr"), "c.zarr")
    assert (twice / "c.0").stat().st_size == 512 + 8 * 16 + 4


@pytest.mark.parametrize("version", [2, 3])
def test_dates_durations_and_bytes_are_carried(tmp_path, version):
    group = zarr.create_group(tmp_path / "old", zarr_format=version)
    names = {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}} if version == 2 else {}
    names = names or {"dimension_names": ["x"]}
    kinds = [(">M8[s]", None), ("M8[ns]", 0), ("m8[10ms]", "NaT"), ("m8[D]", 5), ("S2", None)]
    for index, (dtype, fill) in enumerate(kinds):
        options = {"shape": (5,), "chunks": (2,), "dtype": dtype, "fill_value": fill}
        group.create_array(f"a{index}", **options, **names)[:2] = numpy.array([0, 5]).astype(dtype)
    target = converted(tmp_path / "old", chunks={"x": 3}, dtype="float32")
    for name, array in group.arrays():
        found = zarr.open_array(target / name)[:]
        assert found.dtype == array.dtype.newbyteorder("<")
        numpy.testing.assert_array_equal(found, array[:])
    found, expected = (xarray.open_zarr(each, chunks=None) for each in (target, tmp_path / "old"))
    xarray.testing.assert_equal(found, expected)
    with pytest.raises(tensorduct.UnsupportedError, match="would be lost; convert to Zarr"):
        converted(tmp_path / "old" / "a1", "new.safetensors")


def test_byte_strings_keep_their_fill_value(tmp_path):
    options = {"dtype": "S2", "fill_value": b"ab", "attributes": {"_ARRAY_DIMENSIONS": ["x"]}}
    group = zarr.create_group(tmp_path / "old", zarr_format=2)
    group.create_array("id", shape=(3,), chunks=(1,), **options)[0] = b"c"
    with pytest.warns(UserWarning, match="'id': xarray masks no byte strings"):
        target = converted(tmp_path / "old")
    assert xarray.open_zarr(target).id.values.tolist() == [b"c", b"ab", b"ab"]
    assert json.loads((target / "id/zarr.json").read_text())["attributes"] == {}


@buckets.only("minio")
def test_a_sparse_dataset_is_rechunked_from_bucket_to_bucket(bucket, tmp_path):
    values = numpy.full((200, 4, 6), numpy.nan, "f4")
    values[[3, 150], :2] = numpy.arange(12).reshape(2, 6)
    dataset = xarray.Dataset({"a": (("t", "y", "x"), values)}, {"y": list("abcd")})
    options = {"storage_options": bucket.options}
    tensorduct.save(dataset, f"{bucket.url}/old.zarr", chunks={"t": 1}, **options)
    with bucket.relay() as relayed:
        tensorduct.convert(
            f"{relayed.url}/old.zarr",
            f"{relayed.url}/new.zarr",
            chunks=(-1, 1, 2),
            shards={"x": -1},
            budget=2000,
            storage_options=relayed.options,
        )
    asked = [
        each.path.rpartition("/")[2] for each in relayed.requests if "old.zarr/a/c" in each.path
    ]
    assert sorted(asked) == ["c.150.0.0", "c.3.0.0"]
    target = bucket.download(tmp_path) / "new.zarr"
    assert chunk_files(target / "a") == ["c.0.0.0", "c.0.1.0"]
    xarray.testing.assert_identical(xarray.open_zarr(target, chunks=None), dataset)
