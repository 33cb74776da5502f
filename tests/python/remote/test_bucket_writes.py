"""Writing to Zarr arrays in buckets."""

import buckets
import numpy
import pytest
import zarr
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
    assert chunks == ["c.0.0", "c.0.1", "c.1.1"]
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
