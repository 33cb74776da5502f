"""`Checkpointer`, and dcp's reader and writer, on buckets."""

import contextlib
import errno
import itertools
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import bucket_ranks
import buckets
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from bucket_ranks import launch, state_of
from stand_in_servers import Answer

import tensorduct
from tensorduct import Checkpointer
from tensorduct.dcp import FileSystemReader, FileSystemWriter

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an exist", "ignore:.*is left out"
)
LARGE_ROWS = 170_000  # more than one part of an upload
DAY = 86_400


@pytest.fixture(params=["file", "sharded"])
def group(request, monkeypatch):
    if request.param == "file":
        yield None
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def step_in(state):
    """Having checked that all of it is of that step."""
    weights = state["model"]["w"].cpu()
    assert torch.equal(weights, state_of(state["step"], rows=len(weights))["model"]["w"])
    return state["step"]


def save(bucket, step, rows=30, options=None, **arguments):
    options = bucket.options | (options or {})
    writer = FileSystemWriter(bucket.url, storage_options=options, **arguments)
    dcp.save(state_of(step, rows=rows), storage_writer=writer)


def loaded_step(reader, rows=30, device="cpu"):
    state = state_of(-1, device, rows)
    dcp.load(state, storage_reader=reader)
    return step_in(state)


def step_of(bucket, rows=30):
    return loaded_step(FileSystemReader(bucket.url, storage_options=bucket.options), rows)


def checkpointer(bucket, group, keep=None, options=None, **arguments):
    options = bucket.options | (options or {})
    return Checkpointer(bucket.url, keep=keep, group=group, storage_options=options, **arguments)


def save_steps(bucket, group, steps, **arguments):
    with checkpointer(bucket, group, **arguments) as checkpoints:
        checkpoints.load()
        for step in steps:
            checkpoints.save(step, state_of(step))


def top_names(bucket):
    return sorted({name.partition("/")[0].removesuffix(".pt") for name in bucket.names()})


def is_commit(request):
    return request.method == "PUT" and request.path.partition("?")[0].endswith("/.metadata")


def refuse_parts_and_aborts(request, send):
    return Answer(403) if "uploadId" in request.path else send()


def failure_of(caught):
    [(error, _)] = caught.value.failures.values()
    return error


# ---- dcp ----


def test_a_save_replaces_the_old_one_and_every_reader_opens_it(bucket, tmp_path):
    bucket.put("notes.txt", b"mine")
    save(bucket, 1)
    save(bucket, 2)
    assert (step_of(bucket), len(bucket.names()), bucket.get("notes.txt")) == (2, 4, b"mine")
    assert loaded_step(dcp.FileSystemReader(bucket.download(tmp_path))) == 2
    model = tensorduct.load(bucket.url, part="model", storage_options=bucket.options)
    assert step_in({"model": model, "step": 2}) == 2
    assert b"not-a-real" not in bucket.get(".metadata")
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        save(bucket, 3, overwrite=False)


@buckets.on("google")
def test_what_the_stock_writer_wrote_is_read_and_replaced(bucket, tmp_path):
    dcp.save(state_of(1), checkpoint_id=tmp_path)
    bucket.upload(tmp_path)
    assert step_of(bucket) == 1
    save(bucket, 2)
    assert (step_of(bucket), "__0_0.distcp" in bucket.names()) == (2, False)


@pytest.mark.clouds
@buckets.only("minio", "seaweedfs")
def test_the_stock_fsspec_reader_and_writer_agree_with_ours(bucket):
    pytest.importorskip("s3fs")
    import fsspec
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    options = bucket.options | {"use_listings_cache": False}
    dcp.save(state_of(1), storage_writer=FsspecWriter(bucket.url, sync_files=False, **options))
    assert step_of(bucket) == 1
    save(bucket, 2)
    assert loaded_step(FsspecReader(bucket.url, **options)) == 2
    save_steps(bucket, None, [3])
    with fsspec.open(f"{bucket.url}/step-3.pt", **options) as file:
        assert step_in(torch.load(file)) == 3


@buckets.on()
@pytest.mark.parametrize("arguments", [{}, {"single_file_per_rank": False}], ids=["ours", "torchs"])
def test_data_files_of_several_parts(bucket, arguments):
    save(bucket, 1, LARGE_ROWS, **arguments)
    assert (step_of(bucket, LARGE_ROWS), bucket.unfinished()) == (1, [])


@buckets.only("azure")
def test_a_token_in_the_url_is_used_and_not_stored(bucket):
    options = bucket.options
    url = f"{bucket.url}/?{options.pop('sas_token')}"
    writer = pickle.loads(pickle.dumps(FileSystemWriter("unused", storage_options=options)))
    dcp.save(state_of(1), checkpoint_id=url, storage_writer=writer)
    assert loaded_step(FileSystemReader(url, storage_options=options)) == 1
    assert b"not-a-real" not in bucket.get(".metadata")


@buckets.on("azure")
@pytest.mark.parametrize("has_old", [False, True])
@pytest.mark.parametrize("moment", ["data", "commit"])
def test_of_two_writers_the_first_to_commit_wins_whole(bucket, has_old, moment):
    if has_old:
        save(bucket, 0)
    rivals = [3]

    def overtake(request, send):
        if (is_commit(request) if moment == "commit" else request.method == "PUT") and rivals:
            save(bucket, rivals.pop())
        return send()

    with bucket.relay(overtake) as slow, pytest.raises(dcp.CheckpointException) as caught:
        save(slow, 1)
    assert failure_of(caught).errno == errno.ESTALE
    assert "another writer has replaced the checkpoint" in str(failure_of(caught))
    assert (step_of(bucket), len(bucket.names())) == (3, 3)


@buckets.on()
def test_writers_that_race_leave_one_whole_checkpoint(bucket):
    def attempt(step):
        with contextlib.suppress(dcp.CheckpointException):
            save(bucket, step)
            return step

    with ThreadPoolExecutor(4) as threads:
        for first in range(0, 40, 4):
            winners = list(threads.map(attempt, range(first, first + 4)))
            assert step_of(bucket) in winners
    assert len(bucket.names()) == 3


@buckets.on("google")
@pytest.mark.parametrize("moment", ["listing", "commit"])
def test_a_writer_whose_data_was_cleared_does_not_commit(bucket, moment):
    def clear(request, send):
        if is_commit(request) if moment == "commit" else "prefix=" in request.path:
            for name in bucket.names():
                if name.endswith(".distcp"):
                    bucket.remove(name)
        return send()

    with bucket.relay(clear) as relayed, pytest.raises(dcp.CheckpointException, match="cleared"):
        save(relayed, 1)
    assert bucket.names() == []


@buckets.only("google", "seaweedfs")
def test_a_later_save_aborts_a_dead_ones_upload(bucket):
    with bucket.relay(refuse_parts_and_aborts) as relayed, pytest.raises(dcp.CheckpointException):
        save(relayed, 1, LARGE_ROWS)
    assert bucket.unfinished()
    save(bucket, 2)
    assert bucket.unfinished() == []


# ---- Checkpointer ----


@buckets.on("minio", "azure")
def test_the_latest_are_kept_and_stock_readers_open_them(bucket, group, tmp_path):
    bucket.put("step-0/notes.txt", b"mine")
    with checkpointer(bucket, group, keep=2) as checkpoints:
        assert (checkpoints.steps, checkpoints.load()) == ([], None)
        for step in 0, 9, 10:
            checkpoints.save(step, state_of(step))
        assert (step_in(checkpoints.load()), step_in(checkpoints.load(9))) == (10, 9)
    assert (checkpoints.steps, top_names(bucket)) == ([9, 10], ["step-0", "step-10", "step-9"])
    assert [name for name in bucket.names() if "step-0" in name] == ["step-0/notes.txt"]
    bucket.download(tmp_path)
    if group:
        assert loaded_step(dcp.FileSystemReader(tmp_path / "step-10")) == 10
    else:
        assert step_in(torch.load(tmp_path / "step-10.pt")) == 10


@buckets.only("google")
def test_an_optimizers_tensors_are_saved_as_they_were_and_load_to_the_device(bucket, group, device):
    weights = torch.nn.Parameter(state_of(1, device, 3000)["model"]["w"])
    optimizer = torch.optim.SGD([weights], lr=1)
    weights.grad = -torch.ones_like(weights)
    with checkpointer(bucket, group, optimizer=optimizer) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, {"model": {"w": weights.detach()}, "step": step})
            optimizer.step()
        for step in 1, 2:
            state = checkpoints.load(step, map_location=device)
            assert (step_in(state), state["model"]["w"].device.type) == (step, device)


@buckets.on("google")
def test_a_later_save_returns_while_the_server_is_silent(bucket, group):
    is_open = threading.Event()

    def hold(request, send):
        assert is_open.wait(60)
        return send()

    with bucket.relay(hold) as relayed, checkpointer(relayed, group, keep=1) as checkpoints:
        is_open.set()
        checkpoints.save(1, state_of(1)).result()
        is_open.clear()
        pending = checkpoints.save(2, state_of(2))
        assert (checkpoints.needs_retry(), pending.done()) == (False, False)
        is_open.set()
        assert step_in(checkpoints.load()) == 2


@buckets.only("google")
def test_credentials_are_renewed_in_the_background(bucket, group):
    threads, refusals = [], []

    def options():
        threads.append(threading.current_thread())
        return relayed.options | {"headers": {"x-renewal": str(len(threads))}}

    def expire(request, send):
        return Answer(401) if request.headers["x-renewal"] in refusals else send()

    with (
        bucket.relay(expire) as relayed,
        Checkpointer(bucket.url, group=group, storage_options=options) as checkpoints,
    ):
        for step in 1, 2, 3:
            checkpoints.save(step, state_of(step)).result()
            refusals.append("1")
    assert (top_names(bucket), len(threads) > 1) == (["step-1", "step-2", "step-3"], True)
    assert threads.count(threading.main_thread()) == 1


@buckets.on("google")
def test_the_next_call_raises_the_error_of_a_save(bucket, group):
    def refuse(request, send):
        return Answer(403) if request.method == "PUT" and "step-2" in request.path else send()

    with bucket.relay(refuse) as relayed, checkpointer(relayed, group, keep=1) as checkpoints:
        checkpoints.save(1, state_of(1))
        checkpoints.save(2, state_of(2))
        with pytest.raises(tensorduct.AccessError, match="step-2"):
            checkpoints.save(3, state_of(3))
        assert checkpoints.steps == [1]
        checkpoints.save(4, state_of(4))
    assert top_names(bucket) == ["step-4"]


@buckets.on("google")
def test_a_rollback_sets_later_steps_aside_and_they_go_first(bucket, group):
    def abandoned():
        names = [name for name in bucket.names() if "abandoned" in name]
        loads = (f"{bucket.url}/{name}" for name in names)
        return [
            int(tensorduct.load(url, storage_options=bucket.options)["model.w"][0, 0])
            for url in loads
        ]

    save_steps(bucket, group, [1, 2, 3])
    with checkpointer(bucket, group) as checkpoints:
        with pytest.raises(tensorduct.ArgumentError, match="would abandon"):
            checkpoints.save(2, state_of(2))
        checkpoints.load(1)
        for step, value in (2, 20), (3, 30), (2, 200):
            checkpoints.save(step, state_of(value))
        assert (step_in(checkpoints.load()), checkpoints.steps) == (200, [1, 2])
    assert sorted(abandoned()) == [3, 30]
    save_steps(bucket, group, [1], keep=2)
    assert (checkpoints.steps, abandoned()) == ([1], [3])
    save_steps(bucket, group, [4], keep=2)
    assert (top_names(bucket), len(bucket.names())) == (["step-1", "step-4"], 6 if group else 2)


@buckets.on()
def test_a_large_file_is_abandoned_whole(bucket, tmp_path):
    with checkpointer(bucket, None) as checkpoints:
        checkpoints.save(2, state_of(2, rows=LARGE_ROWS))
        checkpoints.save(1, state_of(1))
    assert step_in(torch.load(bucket.download(tmp_path) / "abandoned-step-2.pt")) == 2


@buckets.on("azure")
def test_a_newer_checkpointer_takes_the_folder_over(bucket, group):
    with checkpointer(bucket, group, keep=1) as older, checkpointer(bucket, group) as newer:
        older.save(1, state_of(1)).result()
        newer.save(5, state_of(5)).result()
        older.save(2, state_of(2))
        for _ in range(2):
            with pytest.raises(tensorduct.ArgumentError, match="another Checkpointer has begun"):
                older.save(3, state_of(3))
        older.close()
        newer.save(6, state_of(6))
    assert (newer.steps, ".tensorduct-writer" in bucket.names()) == ([1, 5, 6], False)


@buckets.on("azure")
def test_an_older_checkpointer_never_replaces_the_newer_ones_step(bucket, group):
    with checkpointer(bucket, group, keep=1) as older:
        older.save(1, state_of(1)).result()
        save_steps(bucket, group, [2], keep=1)
        before = bucket.names()
        with pytest.raises(tensorduct.ArgumentError, match="another Checkpointer has begun"):
            older.save(2, state_of(20)).result()
    assert (step_in(older.load()), bucket.names()) == (2, before)


@buckets.on("google")
def test_unfinished_steps_are_cleared_once_they_are_old(bucket):
    unfinished, theirs = "step-7/__0_0123456789ab_0.distcp", "step-8/__0_0.distcp"
    for name in unfinished, theirs:
        bucket.put(name, b"data")
    if has_uploads := bucket.kind in ("google", "seaweedfs"):
        with (
            bucket.relay(refuse_parts_and_aborts) as relayed,
            pytest.raises(tensorduct.AccessError),
            checkpointer(relayed, None) as checkpoints,
        ):
            checkpoints.save(9, state_of(9, rows=LARGE_ROWS))
    save_steps(bucket, None, [1], keep=1)
    assert bucket.names() == ["step-1.pt", unfinished, theirs]
    assert set(bucket.unfinished()) == ({"step-9.pt"} if has_uploads else set())
    with bucket.relay(seconds_later=DAY) as later:
        save_steps(later, None, [2], keep=1)
    assert bucket.names() == ["step-2.pt", theirs]
    assert bool(bucket.unfinished()) == (bucket.kind == "seaweedfs")  # which gives uploads no date


# ---- A fault at every request ----


def faulty(fault, at):
    """A relay's `answer`. After a cut, the server hears no more, as if the writer had died."""
    count = itertools.count()

    def answer(request, send):
        number = next(count)
        if number < at or (number > at and fault != "cut"):
            return send()
        if fault == "lost answer" or (fault == "cut" and number == at):
            send()
        return Answer(400) if fault == "refusal" else Answer(sent_bytes=-1)

    return answer


def sweep(bucket, sample, prepare, change, check):
    """`check` is told whether `change` has succeeded."""
    prepare()
    with bucket.relay() as relayed:
        change(relayed, {})
    cases = list(itertools.product(["refusal", "lost answer", "cut"], range(len(relayed.requests))))
    for fault, at in random.Random(0).sample(cases, sample or len(cases)):
        print(fault, "at", relayed.requests[at].method, relayed.requests[at].path)
        bucket.clear()
        prepare()
        with bucket.relay(faulty(fault, at)) as failing:
            try:
                change(failing, {"retries": 0 if fault == "cut" else 1})
            except (tensorduct.Error, dcp.CheckpointException):
                assert fault != "lost answer"
                check(False)
            else:
                check(True)


SAMPLES = pytest.mark.parametrize(
    ("bucket", "sample"),
    [
        ("google", 2),
        *(
            pytest.param(kind, None, marks=[pytest.mark.clouds, pytest.mark.timeout(1800)])
            for kind in ("minio", "seaweedfs", "azure", "google")
        ),
    ],
    indirect=["bucket"],
)


def check_folder(bucket, has_succeeded, has_old=True):
    if has_old or has_succeeded or ".metadata" in bucket.names():
        assert step_of(bucket) in ([2] if has_succeeded else [1, 2])
    save(bucket, 3)
    assert (step_of(bucket), len(bucket.names())) == (3, 3)


def check_run(bucket, group, allowed):
    with bucket.relay(seconds_later=DAY) as later, checkpointer(later, group, 1) as checkpoints:
        steps = checkpoints.steps
        assert steps in allowed
        assert [step_in(checkpoints.load(step)) for step in steps] == steps
        checkpoints.save(9, state_of(9))
    assert top_names(bucket) == ["step-9"]


@SAMPLES
@pytest.mark.filterwarnings("ignore:.*older data remains")
@pytest.mark.parametrize("has_old", [False, True])
def test_a_fault_at_any_request_leaves_the_old_folder_or_the_new(bucket, sample, has_old):
    sweep(
        bucket,
        sample,
        lambda: has_old and save(bucket, 1),
        lambda relayed, options: save(relayed, 2, options=options),
        lambda has_succeeded: check_folder(bucket, has_succeeded, has_old),
    )


@SAMPLES
@pytest.mark.filterwarnings("ignore:a save failed too")
@pytest.mark.parametrize(
    ("step", "stages"),
    [(6, [[2, 4], [2, 4, 6], [4, 6]]), (1, [[2, 4], [1, 2, 4], [1, 4], [1]])],
    ids=["forward", "rollback"],
)
def test_a_fault_at_any_request_leaves_whole_steps(bucket, sample, group, step, stages):
    sweep(
        bucket,
        sample,
        lambda: save_steps(bucket, group, [2, 4]),
        lambda relayed, options: save_steps(relayed, group, [step], keep=2, options=options),
        lambda has_succeeded: check_run(bucket, group, stages[-1:] if has_succeeded else stages),
    )


# ---- Ranks ----


@buckets.on()
def test_two_ranks_save_and_three_load(bucket):
    place = bucket.url, bucket.options
    assert launch([], 2, bucket_ranks.save_steps, *place, [1, 2, 3])
    assert top_names(bucket) == ["step-2", "step-3"]
    assert launch([], 3, bucket_ranks.load_step, *place, 3)


@buckets.on()
def test_ranks_that_commit_alone_manage_only_their_own_files(bucket):
    place = bucket.url, bucket.options
    for step in 1, 2:
        assert launch([], 2, bucket_ranks.save_dcp, *place, step, use_collectives=False)
    assert len(bucket.names()) == 6
    assert launch([], 2, bucket_ranks.load_dcp, *place, 2)


@pytest.mark.clouds
@pytest.mark.timeout(1800)
@buckets.only("minio", "azure")
@pytest.mark.parametrize("job", ["dcp", "sharded", "file"])
def test_a_job_is_killed_at_every_request(bucket, job):
    def launch_until(at):
        processes, count = [], itertools.count()

        def answer(request, send):
            if (number := next(count)) == at:
                for each in processes:
                    each.kill()
            return send() if number <= at else Answer(sent_bytes=-1)

        with bucket.relay(answer) as relayed:
            place = relayed.url, relayed.options
            if job == "dcp":
                return launch(processes, 2, bucket_ranks.save_dcp, *place, 2)
            ranks = 2 if job == "sharded" else 1
            return launch(processes, ranks, bucket_ranks.save_steps, *place, [6], ranks > 1)

    for at in itertools.count():
        bucket.clear()
        if job == "dcp":
            save(bucket, 1)
            check_folder(bucket, has_ended := launch_until(at))
        else:
            assert launch(
                [], 1, bucket_ranks.save_steps, bucket.url, bucket.options, [2, 4], job != "file"
            )
            has_ended = launch_until(at)
            check_run(bucket, None, [[4, 6]] if has_ended else [[2, 4], [2, 4, 6], [4, 6]])
        if has_ended:
            break
        assert at < 100
    assert at > 5
