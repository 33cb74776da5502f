"""Saves to buckets that could lose data without an error."""

import itertools

import buckets
import pytest
import torch
from stand_in_servers import Answer
from test_upload_faults import TWO_HOURS, convert_elsewhere, error, is_commit
from uploaded import MIB, assert_same, load, save, small_parts, state_of  # noqa: F401

import tensorduct

OLD, NEW, OTHER = (state_of(8000, seed) for seed in range(3))
SHARDS = {"max_shard_size": 4000}
SHARD_FLAGS = ["--max-shard-size=4000"]


@pytest.fixture
def rival(tmp_path):
    """Saves OTHER from another process, and says whether that has succeeded."""
    tensorduct.save(OTHER, tmp_path / "other.pt")

    def run(bucket, name, *flags):
        return not convert_elsewhere(bucket, tmp_path / "other.pt", name, *flags).wait()

    return run


def once_before(bucket, is_wanted, action):
    """A relay that runs the action before the first wanted request."""
    turns = itertools.count()

    def answer(request, send):
        if is_wanted(request) and not next(turns):
            action()
        return send()

    return bucket.relay(answer)


@buckets.on("minio")
@pytest.mark.parametrize("odd", ["/", "./", "a/../", "a//"])
def test_a_key_that_a_server_may_rewrite_is_refused(bucket, odd):
    refused = pytest.raises(tensorduct.ArgumentError, match="doubled slash")
    for name in "a.pt", "a.zarr", "model/":
        with refused:
            save(bucket, NEW, odd + name)
    with refused:
        tensorduct.Checkpointer(f"{bucket.url}/{odd}run", storage_options=bucket.options).load()
    assert bucket.names() == []


@buckets.on("minio")
def test_no_tensor_name_makes_such_a_key(bucket):
    state = {name: torch.ones(1) for name in ("a//b", "a/./b", "a/../b", "/a", "a/", ".")}
    save(bucket, state, "a.zarr")
    assert not {part for name in bucket.names() for part in name.split("/")} & {"", ".", ".."}
    assert_same(load(bucket, "a.zarr"), state)


@buckets.on("azure")
@pytest.mark.parametrize(
    "write", ["put", "delete", pytest.param("parts", marks=pytest.mark.clouds)]
)
def test_an_answer_that_does_not_confirm_a_write_is_no_success(bucket, write):
    save(bucket, OLD, "a.pt")
    failure = error(201, "InternalError")
    answers = [error(200, "InternalError"), Answer(200, b"<html>hello</html>"), Answer(200)]
    for false in [*answers, Answer(206), Answer(201, failure.body, {"etag": '"1"'})]:

        def answer(request, send, false=false):
            is_hit = is_commit(request) if write == "parts" else request.method == write.upper()
            return false if is_hit else send()

        with bucket.relay(answer) as relayed, pytest.raises(OSError, match="server"):
            tensorduct.save(
                state_of(6 * MIB, 1) if write == "parts" else NEW,
                f"{bucket.url}/a.pt",
                storage_options=relayed.options | {"retries": 0},
                **SHARDS if write == "delete" else {},
            )
        assert_same(load(bucket, "a.pt"), OLD)


@buckets.on("azure")
def test_an_error_inside_a_200_is_not_taken_for_another_writers_file(bucket):
    has_committed, answers = [], [error(200, "InternalError")]

    def answer(request, send):
        if is_commit(request):
            has_committed.append(True)
        return answers.pop() if has_committed and answers and request.method == "GET" else send()

    with bucket.relay(answer) as relayed:
        save(relayed, NEW, "a.pt", **SHARDS)
    assert not answers
    assert_same(load(bucket, "a.pt"), NEW)


@buckets.on("minio")
@pytest.mark.parametrize("may_delete", [True, False])
def test_shards_replace_a_file_that_cannot_be_read_or_fail(bucket, may_delete):
    save(bucket, OLD, "a.pt")
    denied = {"GET"} if may_delete else {"GET", "DELETE"}
    with bucket.relay(
        lambda ask, send: error(403, "AccessDenied") if ask.method in denied else send()
    ) as relayed:
        if may_delete:
            save(relayed, NEW, "a.pt", **SHARDS)
        else:
            with pytest.raises(PermissionError):
                save(relayed, NEW, "a.pt", **SHARDS)
    assert_same(load(bucket, "a.pt"), NEW if may_delete else OLD)


@buckets.on("minio")
@pytest.mark.parametrize(("name", "more"), [("a.pt", {}), ("a.pt", SHARDS), ("a.zarr", {})])
def test_a_conversion_knows_its_source_under_another_endpoint(bucket, name, more):
    state, url = {"model.w": torch.ones(2000), "rest": torch.ones(2000)}, f"{bucket.url}/{name}"
    save(bucket, state, name, **more)
    with bucket.relay() as relayed:
        access = {"storage_options": bucket.options, "target_options": relayed.options}
        with pytest.raises(tensorduct.ArgumentError, match="would replace its source"):
            tensorduct.convert(url, url, part="model", atomic=False, **access)
    assert_same(load(bucket, name), state)


@buckets.on("minio")
def test_a_store_deeper_inside_a_replaced_one_stays(bucket):
    save(bucket, {"group/w": torch.ones(1)}, "a.zarr")
    save(bucket, OLD, "a.zarr/group/backup/old.zarr")
    with pytest.raises(FileExistsError, match="another Zarr store"):
        save(bucket, {"group/backup/w": torch.ones(1)}, "a.zarr", atomic=False)
    save(bucket, NEW, "a.zarr", atomic=False)
    assert_same(load(bucket, "a.zarr"), NEW)
    assert_same(load(bucket, "a.zarr/group/backup/old.zarr"), OLD)


def is_removal(request):
    return request.method == "DELETE" and "/first/c" in request.path


@buckets.on("minio")
def test_no_store_is_written_while_another_save_removes_it(bucket, rival):
    save(bucket, OLD, "a.zarr")
    won = []
    with once_before(
        bucket, is_removal, lambda: won.append(rival(bucket, "a.zarr", "--no-atomic"))
    ) as relayed:
        save(relayed, NEW, "a.zarr", atomic=False)
    assert won == [False]
    assert_same(load(bucket, "a.zarr"), NEW)


@buckets.on()
def test_a_store_that_a_stalled_removal_has_damaged_does_not_load(bucket, rival):
    save(bucket, OLD, "a.zarr")
    with (
        bucket.relay(seconds_later=TWO_HOURS) as later,
        once_before(bucket, is_removal, lambda: rival(later, "a.zarr", "--no-atomic")) as relayed,
        pytest.raises(OSError, match="another writer"),
    ):
        save(relayed, NEW, "a.zarr", atomic=False)
    with pytest.raises(tensorduct.FormatError):
        load(bucket, "a.zarr")
    save(bucket, NEW, "a.zarr", atomic=False)
    assert_same(load(bucket, "a.zarr"), NEW)


@buckets.on("minio")
def test_a_file_that_hides_another_writers_shards_has_won(bucket, rival):
    save(bucket, OLD, "", **SHARDS)
    with once_before(
        bucket, lambda ask: ask.method == "PUT", lambda: rival(bucket, "", *SHARD_FLAGS)
    ) as relayed:
        save(relayed, NEW, "")
    assert_same(load(bucket, ""), NEW)


@buckets.on("minio")
def test_a_load_finds_the_file_that_replaces_a_set_meanwhile(bucket):
    save(bucket, OLD, "", **SHARDS)
    with once_before(
        bucket, lambda ask: ".index.json" in ask.path, lambda: save(bucket, NEW, "")
    ) as relayed:
        assert_same(load(relayed, "model.safetensors"), NEW)
