"""Writing to Zarr arrays in buckets."""

import buckets
import numcodecs
import numpy
import pytest
import xarray
import zarr
from stand_in_servers import Answer
from zarr_samples import assert_same, by_tensorstore, values

import tensorduct


def opened(bucket, mode="r+", inside=""):
    url = f"{bucket.url}/s.zarr{inside}"
    return tensorduct.open(url, mode=mode, framework="numpy", storage_options=bucket.options)


@buckets.on("minio", "azure", "google")
def test_creating_writing_and_resizing(bucket, tmp_path):
    model = values((6, 10))
    bucket.put("s.zarr/zarr.json", b'{"zarr_format": 3, "node_type": "group"}')
    bucket.put("s.zarr/g/a/c.2.0", b"stale")
    with opened(bucket, "a", "/") as store:
        array = store.create("g/a", chunks=(2, 5), shards=(4, 5), data=model)
        array.write_async((slice(1, 5), 7), -1)
        array.write_async((slice(4, 6), slice(5)), 0)
        model[1:5, 7], model[4:, :5] = -1, 0
        assert_same(array[...], model)
        array.resize((5, 10))
        array.resize((12, 10))
        model = numpy.concatenate([model[:5], numpy.zeros((7, 10), "f4")])
        assert_same(array[...], model)
        array.attributes["_FillValue"] = 0.0
        assert store["g/a"].attributes == {"_FillValue": "AAAAAAAAAAA="}
        with pytest.raises(FileExistsError):
            store.create("g/a", 1, "int8")
    chunks = [name[-5:] for name in bucket.names() if "zarr.json" not in name]
    assert chunks == ["c.0.0", "c.0.1", "c.1.0", "c.1.1", "c.2.0"]
    assert_same(by_tensorstore(bucket.download(tmp_path) / "s.zarr/g/a").read().result(), model)


@buckets.on("minio", "azure", "google")
@pytest.mark.parametrize("contested", ["a/c.0", "s.zarr/zarr.json"])
def test_a_writer_that_comes_between_loses_nothing(bucket, tmp_path, contested):
    with opened(bucket, "a") as store:
        store.create("a", data=[1, 1, 1])
    rivals = [opened(bucket)]

    def answer(request, send):
        if request.method == "PUT" and contested in request.path and rivals:
            rival = rivals.pop()
            rival["a"][2] = 3
            rival.create("theirs", 1, "int8")
        return send()

    with bucket.relay(answer) as relayed, opened(relayed) as store:
        store["a"][0] = 2
        store.create("ours", 1, "int8")
    root = zarr.open_consolidated(bucket.download(tmp_path) / "s.zarr")
    assert (root["a"][...].tolist(), sorted(root)) == ([2, 1, 3], ["a", "ours", "theirs"])


@buckets.on("minio")
def test_version_2_below_its_consolidated_root(bucket, tmp_path):
    root = zarr.create_group(tmp_path / "up/s.zarr", zarr_format=2)
    root.create_array("g/a", shape=4, dtype="i2", chunks=(2,))
    zarr.consolidate_metadata(root.store)
    bucket.upload(tmp_path / "up")
    outdated = opened(bucket)
    with opened(bucket, inside="/g") as store:
        store["a"].resize(5)
        store["a"][3:] = 8
    with pytest.raises(tensorduct.StorageError, match="reshaped"):
        outdated["g/a"][0] = 1
    listed = zarr.open_consolidated(bucket.download(tmp_path / "down") / "s.zarr")
    assert listed["g/a"][...].tolist() == [0, 0, 0, 8, 8]


def on_first_change(name, act):
    """A relay's answer that leaves the first PUT or DELETE of an object to `act(send)`."""
    acts = [act]

    def answer(request, send):
        is_change = request.method in ("PUT", "DELETE") and name in request.path
        return acts.pop()(send) if is_change and acts else send()

    return answer


@buckets.on("minio")
@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [((1, 0), (0, 7), [7, 0]), ((0, 7), (1, 0), [7, 0]), ((0, 7), (..., 0), [7, 0])],
)
def test_a_chunk_that_becomes_all_fill_loses_no_write(bucket, shards, ours, theirs, expected):
    rival = opened(bucket, "a").create("a", data=[0, 1], chunks=1 if shards else 2, shards=shards)

    def come_between(send):
        rival.write(*theirs)
        return send()

    # The relay is another server to this process, so the two do not queue.
    with bucket.relay(on_first_change("a/c.0", come_between)) as relayed:
        opened(relayed)["a"].write(*ours)
    assert rival[...].tolist() == expected


@buckets.on("minio")
def test_a_value_that_came_and_went_is_not_merged(bucket):
    rival = opened(bucket, "a").create("a", data=[1, 1], compress=False)
    reads = []

    def answer(request, send):
        if request.method != "GET" or "a/c.0" not in request.path:
            return send()
        reads.append(request)
        if len(reads) != 2:  # the first takes the version, and the second the bytes
            return send()
        rival[1] = 2
        between = send()
        rival[1] = 1
        return between

    with bucket.relay(answer) as relayed:
        opened(relayed)["a"][0] = 7
    assert (rival[...].tolist(), len(reads)) == ([7, 1], 4)


@buckets.on("minio", "azure", "google")
@pytest.mark.parametrize(("old", "first"), [(0, 1), (5, 1), (5, 0)])
def test_a_delayed_attempt_does_not_undo_a_later_write(bucket, old, first):
    direct, late = opened(bucket, "a").create("a", data=[old, old]), []

    def delay(send):
        late.append(send)
        return Answer(503)

    with bucket.relay(on_first_change("a/c.0", delay)) as relayed:
        array = opened(relayed)["a"]
        array[...] = first
        array[...] = 2
        late.pop()()
    assert direct[...].tolist() == [2, 2]


@buckets.on("minio")
def test_whole_chunks_replace_any_mixture_of_old_and_missing_ones(bucket):
    array = opened(bucket, "a").create("a", chunks=1, data=numpy.arange(120) // 40 % 2)
    assert len(bucket.names()) == 2 + 40
    array[...] = numpy.arange(120) % 7
    assert_same(array[...], numpy.arange(120) % 7)


@buckets.on("minio")
def test_a_shrink_spares_what_another_has_regrown_and_written(bucket):
    opened(bucket, "a").create("a", data=[1, 2, 3, 4], chunks=2)

    def regrow(send):
        rival = opened(bucket)["a"]
        rival.resize(4)
        rival[2:] = 9
        return send()

    with bucket.relay(on_first_change("a/c.1", regrow)) as relayed:
        array = opened(relayed)["a"]
        with pytest.raises(tensorduct.StorageError, match="reshaped"):
            array.resize(2)
    assert opened(bucket)["a"][...].tolist() == [1, 2, 9, 9]


@buckets.on("minio")
def test_a_chunk_is_removed_if_its_filter_cannot_store_the_fill_value(bucket, tmp_path):
    filters = [numcodecs.FixedScaleOffset(0, 10, "f4", "u1")]
    layout = {"filters": filters, "fill_value": numpy.nan, "zarr_format": 2}
    zarr.create_array(tmp_path / "s.zarr", data=numpy.ones(2, "f4"), **layout)
    bucket.upload(tmp_path)
    array = opened(bucket)[""]
    array[...] = numpy.nan
    assert numpy.isnan(array[...]).all()


@buckets.on("minio")
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("version", "inside"), [(3, ""), (2, ""), (3, "/g/a"), (2, "/g")])
def test_opening_mends_what_a_failed_change_left_unconsolidated(bucket, tmp_path, version, inside):
    root = zarr.create_group(tmp_path / "up/s.zarr", zarr_format=version)
    root.create_array("g/a", data=numpy.arange(4), chunks=(2,), attributes={"x": numpy.nan})
    zarr.consolidate_metadata(root.store)
    bucket.upload(tmp_path / "up")

    def refuse(request, send):
        is_listing = request.path.split("?")[0].endswith(("s.zarr/zarr.json", "s.zarr/.zmetadata"))
        return Answer(400) if request.method == "PUT" and is_listing else send()

    with bucket.relay(refuse) as relayed, opened(relayed) as store:
        assert {request.method for request in relayed.requests} == {"GET"}
        with pytest.raises(tensorduct.StorageError):
            store["g/a"].resize(6)
        with pytest.raises(tensorduct.StorageError):
            store.groups["g"]["k"] = 1
        assert store["g/a"][...].shape == (6,)
    opened(bucket, inside=inside)["g/a"[len(inside) :]][5] = 8
    listed = zarr.open_consolidated(bucket.download(tmp_path / "down") / "s.zarr")
    assert listed["g/a"][...].tolist() == [0, 1, 2, 3, 0, 8]
    assert dict(listed["g"].attrs) == {"k": 1}


@buckets.on("minio")
def test_strings_are_resized_and_an_array_is_removed(bucket, tmp_path):
    dataset = xarray.Dataset({name: ("x", [1.0]) for name in "ab"}, {"s": ("x", ["one"])})
    tensorduct.save(dataset, f"{bucket.url}/s.zarr", storage_options=bucket.options)
    with opened(bucket) as store:
        del store["b"]
        store.resize({"x": 2})
        store["s"][1] = "two"
    found = xarray.open_zarr(bucket.download(tmp_path / "after") / "s.zarr", consolidated=True)
    assert (list(found), found.s.values.tolist()) == (["a"], ["one", "two"])
    assert not [name for name in bucket.names() if "s.zarr/b/" in name]
