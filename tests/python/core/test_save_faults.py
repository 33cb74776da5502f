"""A kill or an error at each step of a save loses nothing, and leaves nothing for long."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import subprocess

import numpy
import pytest
from samples import BUILD, contents_of, faults_environment, held_by, run_python

import tensorduct

OLD = {name: numpy.full(3000, number) for number, name in enumerate("ab")}
NEW = {name: values + 10 for name, values in OLD.items()}
SHARD_SIZES = {"file": None, "set": 1}


def convert(source, path, form, at=0, fault=0, lacks="", flags=()):
    """Returns the process, and its calls that change files."""
    options = ["--route", "auto", *(["--max-shard-size", "1"] if form == "set" else []), *flags]
    command = [BUILD / "tensorduct", "convert", source, path, *options]
    env = os.environ | faults_environment(at, fault, lacks)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    lines = [line.split() for line in done.stderr.splitlines()]
    return done, [words for words in lines if words[0] in ("call", "fault")]


def unused_files(path):
    with tensorduct.open(path) as checkpoint:
        used = {os.path.basename(each.file) for each in checkpoint.values()}
    used.add(path.name if path.exists() else f"{path.name}.index.json")
    return set(os.listdir(path.parent)) - used


@pytest.fixture
def source(tmp_path):
    tensorduct.save(NEW, tmp_path / "source.safetensors")
    return tmp_path / "source.safetensors"


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (0, "model.safetensors"),
        (errno.EIO, "model.pt"),
        (errno.ENOSPC, "diffusion_pytorch_model.safetensors"),
        (0, "w.pt"),
    ],
)
@pytest.mark.parametrize("new", SHARD_SIZES)
@pytest.mark.parametrize("old", SHARD_SIZES)
def test_a_fault_at_each_step(tmp_path, source, old, new, fault, name):
    path = tmp_path / "saved" / name
    outcomes = []
    for step in itertools.count(1):
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        tensorduct.save(OLD, path, max_shard_size=SHARD_SIZES[old], durable=False)
        done, calls = convert(source, path, new, step, fault)
        whole = [contents_of(NEW)] + [contents_of(OLD)] * bool(done.returncode)
        assert held_by(path) in whole, calls
        assert held_by(path.parent) in whole, calls
        if fault and done.returncode:
            assert f"tensorduct: {path}: " in done.stderr
            assert os.strerror(fault) in done.stderr
        if fault and held_by(path) == contents_of(OLD) == held_by(path.parent):
            assert not unused_files(path), calls
        outcomes.append(held_by(path.parent) == contents_of(NEW))

        # Any later save in the folder clears up.
        tensorduct.save(OLD, path.parent / "other.pt", durable=False)
        (path.parent / "other.pt").unlink()
        assert (held_by(path.parent) == contents_of(NEW)) == outcomes[-1], calls
        assert held_by(path) in whole, calls
        assert not unused_files(path), calls
        if not done.returncode and len(calls) < step:
            break
    assert len(outcomes) > 8
    assert set(outcomes) == {False, True}


def test_everything_is_synced_before_the_step_that_relies_on_it(tmp_path, source):
    path = tmp_path / "saved" / "m.pt"
    path.parent.mkdir()

    def steps(form):
        calls = convert(source, path, form)[1]
        told = [f"{call} {name}" for _, call, name in calls if call in ("sync", "rename", "unlink")]
        return [each for each in told if ".tensorduct-" not in each and each != "unlink journal"]

    assert steps("file") == ["sync entry", "rename m.pt", "sync saved"]
    steps("set")
    assert steps("set") == [
        *("sync 0", "sync 1", "sync entry", "sync journal"),
        *("rename m-v2-00001-of-00002.pt", "rename m-v2-00002-of-00002.pt", "sync saved"),
        *("rename m.pt.index.json", "sync saved"),
        *("unlink m-00001-of-00002.pt", "unlink m-00002-of-00002.pt"),
    ]
    steps("file")
    assert steps("set")[-5:] == [
        "sync saved",
        "rename m.pt.index.json",
        "sync saved",
        "unlink m.pt",
        "sync saved",
    ]


def test_a_dead_saves_journal_spares_files_written_since(tmp_path, source):
    path = tmp_path / "saved" / "m.pt"
    path.parent.mkdir()
    tensorduct.save(OLD, path)
    step = convert(source, path, "set")[1].index(["call", "unlink", "m.pt"]) + 1
    tensorduct.save(OLD, path)
    assert convert(source, path, "set", step)[0].returncode == -9
    path.write_bytes(b"another program's")
    tensorduct.save(OLD, path.parent / "other.pt")
    assert path.read_bytes() == b"another program's"


def test_a_living_save_is_not_swept(tmp_path):
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read(8)
    names = {"locked": boot, "dead": boot, "elsewhere": "0000000g", "long-dead": "0000000g"}
    folders = {name: tmp_path / f".tensorduct-{host}-{name}.tmp" for name, host in names.items()}
    for folder in folders.values():
        folder.mkdir()
        (folder / "entry").touch()
    for each in folders["long-dead"], folders["long-dead"] / "entry", folders["elsewhere"]:
        os.utime(each, (1, 1))
    lock = os.open(folders["locked"], os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    tensorduct.save(OLD, tmp_path / "model.pt")
    os.close(lock)
    assert {name for name, folder in folders.items() if folder.exists()} == {"locked", "elsewhere"}


def test_processes_that_save_to_one_path_leave_one_whole_set(tmp_path, source):
    path = tmp_path / "saved" / "m.pt"
    path.parent.mkdir()
    command = [BUILD / "tensorduct", "convert", source, path, "--max-shard-size"]
    savers = [subprocess.Popen([*command, size], stdout=subprocess.DEVNULL) for size in ["1"] * 12]
    assert [each.wait() for each in savers] == [0] * 12
    assert held_by(path) == contents_of(NEW)
    assert not unused_files(path)


def test_the_kernels_own_refusal(tmp_path):
    tensorduct.save(OLD, tmp_path / "model.pt")
    run_python(
        """
import errno, resource, sys, numpy, pytest, tensorduct
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
with pytest.raises(OSError, match="model.pt: cannot write") as refusal:
    tensorduct.save({"large": numpy.ones(1 << 20)}, sys.argv[1])
assert refusal.value.errno == errno.EFBIG""",
        tmp_path / "model.pt",
    )
    assert held_by(tmp_path / "model.pt") == contents_of(OLD)
    assert os.listdir(tmp_path) == ["model.pt"]


def test_an_error_at_close_is_not_committed(tmp_path, source):
    paths = [tmp_path / name for name in ("m.safetensors", "m.pt.index.json", "m.zarr")]
    for path in paths:
        tensorduct.save(OLD, path, durable=False)
    run_python(
        """
import errno, sys, pytest, tensorduct
for path in sys.argv[2:]:
    with pytest.raises(OSError, match="cannot write") as refusal:
        tensorduct.convert(sys.argv[1], path, durable=False)
    assert refusal.value.errno == errno.EDQUOT""",
        *(source, *paths),
        **faults_environment("close", errno.EDQUOT),
    )
    assert [held_by(path) for path in paths] == [contents_of(OLD)] * 3


@pytest.mark.parametrize("new", SHARD_SIZES)
@pytest.mark.parametrize("old", SHARD_SIZES)
def test_a_mount_without_rename(tmp_path, source, old, new):
    path = tmp_path / "saved" / "m.pt"
    path.parent.mkdir()
    tensorduct.save(OLD, path, max_shard_size=SHARD_SIZES[old], durable=False)
    for each in path.parent.iterdir():
        each.chmod(0o640)
    assert "with `atomic` off" in convert(source, path, new, lacks="rename")[0].stderr
    assert held_by(path) == contents_of(OLD)
    assert convert(source, path, new, lacks="rename", flags=["--no-atomic"])[0].returncode == 0
    assert held_by(path) == contents_of(NEW)
    assert not unused_files(path)
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o640}


@pytest.mark.parametrize("lacks", ["", "flags"])
def test_a_save_never_takes_the_shard_names_of_another(tmp_path, source, lacks):
    """It is stopped just before it moves its shards. No lock is seen, as between machines."""
    path = tmp_path / "saved" / "m.pt"
    path.parent.mkdir()
    command = [BUILD / "tensorduct", "convert", source, path, "--max-shard-size=1", "--route=auto"]
    env = os.environ | faults_environment("m-00001-of-00002.pt", -1, lacks)
    with subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as first:
        os.waitpid(first.pid, os.WUNTRACED)
        try:
            other = tmp_path / "other"
            other.mkdir()
            tensorduct.save(OLD, other / "m.pt", max_shard_size=1, durable=False)
            theirs = {each.name: each.read_bytes() for each in other.glob("m-*")}
            for each in list(other.iterdir()):
                each.rename(path.parent / each.name)
        finally:
            first.send_signal(signal.SIGCONT)
        said = first.stderr.read()
    assert first.returncode == 0, said
    assert held_by(path) == contents_of(NEW)
    assert theirs == {each.name: each.read_bytes() for each in path.parent.glob("m-0*")}


@pytest.mark.parametrize("form", SHARD_SIZES)
@pytest.mark.parametrize("name", ["m.pt", "m.safetensors", "m.zarr"])
def test_a_mount_that_only_appends_is_written_from_front_to_back(tmp_path, name, form):
    rows = 5 << 20 if form == "file" else 3
    state = {"small": numpy.arange(5, dtype="f2"), "large": numpy.arange(rows, dtype="i4")}
    tensorduct.save(state, tmp_path / "source.pt", durable=False)
    done, _ = convert(tmp_path / "source.pt", tmp_path / name, form, lacks="seeking")
    assert not done.returncode, done.stderr
    assert held_by(tmp_path / name) == contents_of(state)
    assert not list(tmp_path.glob(".*"))
