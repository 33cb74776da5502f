"""Reading from each server of the fixture `bucket`, and the imitations against other clients."""

import buckets
import numpy
import pytest
from samples import described

import tensorduct


def test_what_another_client_uploaded_is_read(bucket, tmp_path):
    arrays = {f"a{number}": numpy.arange(20_000) + number for number in range(9)}
    tensorduct.save(arrays, tmp_path / "one.safetensors")
    tensorduct.save(arrays, tmp_path / "set", max_shard_size="200K")
    tensorduct.save(arrays, tmp_path / "store.zarr")
    bucket.upload(tmp_path)
    for name in "one.safetensors", "set", "store.zarr":
        loaded = tensorduct.load(f"{bucket.url}/{name}", storage_options=bucket.options)
        assert described(loaded) == described(tensorduct.load(tmp_path / name))


@buckets.on()
def test_obstore_uploads_in_parts_and_writes_conditionally(bucket):
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    data = numpy.random.default_rng(0).bytes(11 << 20)
    bucket.client.put("large", data, use_multipart=True)
    assert (bucket.get("large") == data, bucket.unfinished()) == (True, [])
    first = {key: each for key, each in bucket.client.put("small", b"1").items() if each}
    with pytest.raises(AlreadyExistsError):
        bucket.client.put("small", b"2", mode="create")
    del bucket.client  # after a refusal MinIO may reset the connection, and obstore then fails
    bucket.client.put("small", b"3", mode=first)
    with pytest.raises(PreconditionError):
        bucket.client.put("small", b"4", mode=first)
    with bucket.relay() as relayed:
        assert (relayed.get("small"), relayed.names()) == (b"3", ["large", "small"])


@pytest.mark.clouds
@buckets.only("azure")
def test_azures_own_library_works_with_the_imitation(bucket):
    blob = pytest.importorskip("azure.storage.blob")
    url = f"{bucket.endpoint}/{buckets.NAME}?{bucket.options['sas_token']}"
    client = blob.ContainerClient.from_container_url(url, max_single_put_size=9, max_block_size=9)
    name, data = f"{bucket.prefix}/blocks", bytes(range(99))
    client.upload_blob(name, data, validate_content=True)
    assert client.download_blob(name).readall() == data
    assert [each.size for each in client.list_blobs(bucket.prefix)] == [99]
    client.delete_blob(name)
    assert bucket.names() == []
