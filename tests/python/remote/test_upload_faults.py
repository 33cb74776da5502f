"""Saves to buckets that fail, die or meet other writers."""

import errno
import itertools
import json
import os
import random
import subprocess
import threading

import buckets
import pytest
from stand_in_servers import Answer
from uploaded import MIB, PROGRAM, assert_same, load, parts_in, save, small_parts, state_of  # noqa: F401

import tensorduct

HANGS_UP = Answer(sent_bytes=-1)
TWO_HOURS = 7200


def error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode())


def is_commit(request):
    if request.method == "POST":
        return "uploadId=" in request.path
    return request.method == "PUT" and (
        "comp=blocklist" in request.path or ".index.json" in request.path
    )


def unfinished(bucket):
    """Azure cannot abort."""
    return [] if bucket.kind == "azure" else bucket.unfinished()


def convert_elsewhere(bucket, source, name, *flags):
    return subprocess.Popen(
        [PROGRAM, "convert", source, f"{bucket.url}/{name}", *flags],
        env=os.environ
        | {
            "TENSORDUCT_TARGET_OPTIONS": json.dumps(bucket.options),
            "TENSORDUCT_UPLOAD_BYTES": "16M",
        },
        stdout=subprocess.DEVNULL,
    )


# The name, the old and the new size of a shard, and the bytes.
KINDS = {
    "object": ("a.pt", None, None, 6 * MIB),
    "set": ("a.pt", 4000, 6 * MIB, 11 * MIB),
    "set_for_object": ("", None, 4000, 8000),
    "object_for_set": ("", 4000, None, 8000),
    "zarr": ("a.zarr", None, None, 8000),
}


class Sweep:
    def __init__(self, bucket, kind):
        self.name, self.old_size, self.size, nbytes = KINDS[kind]
        self.bucket, self.new = bucket, state_of(nbytes, 1)
        self.old = None if kind == "zarr" else state_of(8000)

    def reset(self):
        self.bucket.clear()
        if self.old:
            save(self.bucket, self.old, self.name, max_shard_size=self.old_size)
        return self.bucket.names()

    def numbers(self, sample):
        self.reset()
        with self.bucket.relay() as relayed:
            save(relayed, self.new, self.name, max_shard_size=self.size)
        numbers = range(len(relayed.requests))
        return random.Random(24).sample(numbers, sample) if sample else numbers

    def holds_new(self):
        """It holds the whole old checkpoint otherwise."""
        try:
            found = load(self.bucket, self.name)
        except (FileNotFoundError, tensorduct.FormatError):
            assert not self.old
            return False
        assert_same(found, self.new if found["step"] else self.old)
        return bool(found["step"])


def sweeps(test):
    samples = [2, pytest.param(None, marks=pytest.mark.clouds, id="all")]
    test = pytest.mark.parametrize("sample", samples)(test)
    return buckets.on("minio")(pytest.mark.parametrize("kind", KINDS)(test))


@sweeps
def test_a_failure_of_any_request_leaves_one_whole_checkpoint(bucket, kind, sample):
    sweep = Sweep(bucket, kind)
    faults = ["refused", "lost"] if sample else ["refused", "lost", "busy"]
    for number, fault in itertools.product(sweep.numbers(sample and 1), faults):
        before, counter, hit = sweep.reset(), itertools.count(), []

        def answer(request, send, number=number, fault=fault, counter=counter, hit=hit):
            if next(counter) != number:
                return send()
            hit.append(request)
            if fault == "lost":
                send()
                return HANGS_UP
            return error(400, "InvalidRequest") if fault == "refused" else error(503, "SlowDown")

        uploads = unfinished(bucket)
        with bucket.relay(answer) as relayed:
            try:
                save(relayed, sweep.new, sweep.name, max_shard_size=sweep.size)
            except OSError:
                assert fault == "refused", hit[0].path
                if not sweep.holds_new() and not any(map(is_commit, relayed.requests)):
                    assert bucket.names() == before
            else:
                assert sweep.holds_new()
        # Nobody learns the id of an upload whose start goes unanswered. It has no parts.
        is_unknown = fault == "lost" and hit[0].path.endswith("?uploads=")
        if not is_unknown and not (fault == "refused" and hit[0].method == "DELETE"):
            assert unfinished(bucket) == uploads


@sweeps
def test_a_kill_at_any_request_leaves_one_whole_checkpoint(bucket, kind, sample, tmp_path):
    sweep = Sweep(bucket, kind)
    tensorduct.save(sweep.new, tmp_path / "new.pt")
    flags = [f"--max-shard-size={sweep.size}"] if sweep.size else []
    for number in sweep.numbers(sample and 1):
        sweep.reset()
        counter, started, busy = itertools.count(), [], threading.Lock()

        def answer(request, send, number=number, counter=counter, started=started, busy=busy):
            with busy:
                now = next(counter)
                sent = send() if now <= number else HANGS_UP
                if now == number:
                    started[0].kill()
                return sent if now < number else HANGS_UP

        with bucket.relay(answer) as relayed:
            with busy:
                source = tmp_path / "new.pt"
                started.append(convert_elsewhere(relayed, source, sweep.name, *flags))
            started[0].wait()
        if sweep.holds_new() and not sweep.old:
            continue
        with bucket.relay(seconds_later=TWO_HOURS) as later:
            save(later, sweep.new, sweep.name, max_shard_size=sweep.size)
        assert sweep.holds_new()
        index = [name for name in bucket.names() if name.endswith(".index.json")]
        named = json.loads(bucket.get(*index))["weight_map"].values() if index else []
        assert {name for name in bucket.names() if "-of-" in name} == set(named)
        if not (bucket.kind == "minio" and sweep.size):  # it lists no uploads by a prefix
            assert unfinished(bucket) == []


@buckets.on("minio", "azure", "google")
@pytest.mark.parametrize("kind", ["object", "set", "set_for_object"])
def test_of_two_writers_one_wins_whole(bucket, kind, tmp_path):
    """The other commits at the last moment, and takes this one's data for a dead save's."""
    sweep, other = Sweep(bucket, kind), state_of(8000, 2)
    sweep.reset()
    tensorduct.save(other, tmp_path / "other.pt")
    flags = ["--max-shard-size=4000"] if sweep.old_size else []
    with bucket.relay(seconds_later=TWO_HOURS) as later:

        def answer(request, send):
            if is_commit(request) and (not sweep.size or ".index.json" in request.path):
                source = tmp_path / "other.pt"
                assert convert_elsewhere(later, source, sweep.name, *flags).wait() == 0
            return send()

        with (
            bucket.relay(answer) as relayed,
            pytest.raises(OSError, match="another writer") as lost,
        ):
            save(relayed, sweep.new, sweep.name, max_shard_size=sweep.size)
    assert lost.value.errno == errno.ESTALE
    assert_same(load(bucket, sweep.name), other)
    assert unfinished(bucket) == []


@buckets.on("minio")
def test_a_zarr_writer_that_has_lost_its_place_never_commits(bucket, tmp_path):
    other, roots = state_of(8000, 2), itertools.count()
    tensorduct.save(other, tmp_path / "other.pt")

    def answer(request, send):
        if request.method == "PUT" and "a.zarr/zarr.json" in request.path and next(roots):
            arguments = bucket, tmp_path / "other.pt", "a.zarr"
            assert convert_elsewhere(*arguments).wait() == 1
            assert convert_elsewhere(*arguments, "--no-atomic").wait() == 0
        return send()

    with bucket.relay(answer) as relayed, pytest.raises(OSError, match="another writer"):
        save(relayed, state_of(8000, 1), "a.zarr")
    assert_same(load(bucket, "a.zarr"), other)


@buckets.only("minio")
@pytest.mark.parametrize("held", [1, 2])
def test_the_later_save_of_one_process_wins_whichever_ends_first(bucket, held):
    arrived, may_go = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"]
    turns = itertools.count()

    def answer(request, send):
        if request.method == "PUT" and "-00001-of-" in request.path:
            arrived[turn := next(turns)].set()
            may_go[turn].wait(20)
        return send()

    with bucket.relay(answer) as relayed:
        pending = []
        for seed in (1, 2):
            url, state = f"{bucket.url}/a.pt", state_of(8000, seed)
            more = {"max_shard_size": 4000, "storage_options": relayed.options}
            pending.append(tensorduct.save_async(state, url, **more))
            assert arrived[seed - 1].wait(20)
        for turn in (2 - held, held - 1):
            may_go[turn].set()
            pending[turn].result()
    assert_same(load(bucket, "a.pt"), state_of(8000, 2))
    index = json.loads(bucket.get("a.pt.index.json"))["weight_map"]
    assert bucket.names() == sorted({"a.pt.index.json", *index.values()})


@buckets.only("minio")
def test_an_error_inside_a_200_is_no_success(bucket):
    answers = [error(200, "InvalidPart"), Answer(200, b"  <Complete"), error(200, "InternalError")]
    state = state_of(6 * MIB)
    relay = bucket.relay(lambda ask, send: answers.pop() if is_commit(ask) else send())
    with relay as relayed, pytest.raises(OSError, match="InvalidPart"):
        save(relayed, state, "a.pt")
    assert (answers, bucket.names(), bucket.unfinished()) == ([], [], [])


@buckets.on("minio", "azure", "google")
def test_a_damaged_part_is_refused_and_sent_again(bucket):
    damaged = []

    def answer(request, send):
        if parts_in([request]) and not damaged:
            damaged.append(request)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        return send()

    state = state_of(6 * MIB)
    with bucket.relay(answer) as relayed:
        save(relayed, state, "a.pt")
    assert len(parts_in(relayed.requests)) == 3
    assert_same(load(bucket, "a.pt"), state)


@buckets.only("minio")
@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_without_crcs_or_conditions_is_written_with_md5(bucket, refuses):
    def answer(request, send):
        if refuses and {"x-amz-checksum-algorithm", "if-none-match"} & set(request.headers):
            return error(501, "NotImplemented")
        sent = send()
        sent.headers.pop("x-amz-checksum-algorithm", None)
        return sent

    state = state_of(6 * MIB)
    with bucket.relay(answer) as relayed:
        save(relayed, state, "a.pt")
    assert ["content-md5" in each.headers for each in parts_in(relayed.requests)] == [True] * 2
    assert_same(load(bucket, "a.pt"), state)
    assert bucket.unfinished() == []


@buckets.only("minio")
def test_shards_stay_if_nothing_shows_whose_index_has_appeared(bucket):
    commits = itertools.count()

    def answer(request, send):
        sent = send()
        sent.headers.pop("x-amz-meta-tensorduct", None)
        return HANGS_UP if is_commit(request) and not next(commits) else sent

    with bucket.relay(answer) as relayed, pytest.raises(OSError, match="another writer"):
        save(relayed, state_of(8000), "a.pt", max_shard_size=4000)
    assert_same(load(bucket, "a.pt"), state_of(8000))


@buckets.only("minio")
def test_a_save_needs_no_leave_to_read_or_list(bucket):
    state = state_of(8000)
    denied = error(403, "AccessDenied")
    with bucket.relay(lambda ask, send: denied if ask.method == "GET" else send()) as relayed:
        save(relayed, state, "a.pt", max_shard_size=4000)
    assert_same(load(bucket, "a.pt"), state)


@buckets.only("minio")
def test_a_stalled_upload_is_bounded_lets_loads_pass_and_can_be_cancelled(bucket, configure):
    configure(upload_bytes=8 * MIB, queue_depth=2, staging_bytes=4 * MIB)
    save(bucket, state_of(MIB), "small.pt")
    has_stalled = threading.Event()

    def answer(request, send):
        if not parts_in([request]):
            return send()
        has_stalled.set()
        return Answer(sent_bytes=-1, stalls=True)

    with bucket.relay(answer) as relayed:
        url, seen = f"{bucket.url}/a.pt", [0]
        pending = tensorduct.save_async(
            state_of(40 * MIB),
            url,
            storage_options=relayed.options,
            progress=lambda done, total: seen.append(done),
        )
        assert has_stalled.wait(20)
        assert_same(load(bucket, "small.pt"), state_of(MIB))
        assert pending.cancel()
        tensorduct.trim()
    assert max(seen) <= 10 * MIB
    assert len(parts_in(relayed.requests)) <= 2
    assert (bucket.names(), bucket.unfinished()) == (["small.pt"], [])
