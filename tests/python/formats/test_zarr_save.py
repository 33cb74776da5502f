"""Writing Zarr, read back by tensorstore and zarr-python."""

import errno
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy
import pytest
import safetensors.torch
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    BUILD,
    bytes_of,
    contents_of,
    described,
    faults_environment,
    program,
    random_tensor,
)
from zarr_samples import BYTES, CRC32C, assert_same, by_tensorstore, make_group, values, write

import tensorduct

NUMPY_TYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 "
    "float16 float32 float64 complex64 complex128"
)
TENSORSTORE_TYPES = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
OUR_TYPES = "complex32 float4_e2m1fn_x2"


def size_of(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_is_read_by_those_who_know_it(tmp_path, device, compress):
    names = f"{NUMPY_TYPES} {TENSORSTORE_TYPES} {OUR_TYPES}".split()
    tensors = {name: random_tensor(name, (37, 300), device) for name in names}
    path = tmp_path / "all.zarr"
    tensorduct.save(tensors, path, compress=compress, max_shard_size=20_000)
    assert described(tensorduct.load(path)) == described(tensors)
    for name, tensor in tensors.items():
        assert by_tensorstore(path / name).read().result().tobytes() == bytes_of(tensor)
    for name in NUMPY_TYPES.split():
        assert zarr.open_array(path / name)[...].tobytes() == bytes_of(tensors[name])


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (0, 5), (3_000_001,), (1031, 1033), (3, 2, 700_001), (5, 3, 1, 200, 1000)]
)
def test_tensors_of_several_chunks_and_shards(tmp_path, device, shape, compress):
    array = values(shape)
    tensor = torch.as_tensor(array).to(device)
    tensors = {
        "before": tensor.reshape(-1)[:3],
        "w": tensor,
        "flipped": tensor.permute(*range(len(shape))[::-1]) if shape else tensor,
    }
    tensorduct.save(tensors, tmp_path / "a.zarr", compress=compress, max_shard_size="7M")
    assert max(each.stat().st_size for each in tmp_path.rglob("*")) < 7.01 * 2**20
    assert_same(by_tensorstore(tmp_path / "a.zarr/w").read().result(), array)
    assert_same(zarr.open_group(tmp_path / "a.zarr")["flipped"][...], array.T)
    assert described(tensorduct.load(tmp_path / "a.zarr", device)) == described(tensors)


@pytest.mark.parametrize("budget", [None, 0, "3M"])
def test_a_snapshot_in_pieces(tmp_path, device, budget):
    tensors = {name: random_tensor("int16", (1500, 1001), device) for name in "abc"}
    expected = contents_of(tensors)
    pending = tensorduct.save_async(tensors, tmp_path / "a.zarr", budget=budget, compress=True)
    for tensor in tensors.values():
        tensor.zero_()
    pending.result()
    assert contents_of(tensorduct.load(tmp_path / "a.zarr")) == expected


def test_converting_there_and_back_keeps_everything_and_shrinks_weights(tmp_path):
    weights = torch.randn(2048, 4096, generator=torch.Generator().manual_seed(0)) * 0.02
    tensors = {"layers.0.weight": weights.bfloat16(), "step": torch.tensor(7)}
    metadata = {"format": "pt", 'é"\n': "{1}"}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", metadata)
    program("convert", tmp_path / "a.safetensors", f"{tmp_path}/b.zarr/", "--compress")
    assert (tmp_path / "a.safetensors").stat().st_size / size_of(tmp_path / "b.zarr") > 1.44
    for ending in ("safetensors", "pt"):
        tensorduct.convert(tmp_path / "b.zarr", tmp_path / f"c.{ending}")
        assert described(tensorduct.load(tmp_path / f"c.{ending}")) == described(tensors)
    assert safetensors.safe_open(tmp_path / "c.safetensors", "pt").metadata() == metadata
    tensorduct.convert(tmp_path / "b.zarr", tmp_path / "b.zarr", dtype="float32")
    assert_same(
        zarr.open_group(tmp_path / "b.zarr")["layers.0.weight"][...],
        tensors["layers.0.weight"].float(),
    )


PARTS = [
    "a",
    "b",
    "",
    ".",
    "..",
    "zarr.json",
    "__x",
    ".zattrs",
    "c",
    "c.0",
    "é \\",
    "tensorduct-0",
    "n" * 300,
]


@given(st.sets(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("/".join), max_size=8))
@settings(max_examples=60)
def test_any_names_come_back_and_stay_inside(names):
    tensors = {name: numpy.array([number]) for number, name in enumerate(sorted(names))}
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="scratch-") as folder:
        tensorduct.save(tensors, f"{folder}/a.zarr", durable=False)
        tensorduct.convert(f"{folder}/a.zarr", f"{folder}/b.zarr", durable=False)
        assert sorted(os.listdir(folder)) == ["a.zarr", "b.zarr"]
        assert contents_of(tensorduct.load(f"{folder}/b.zarr")) == contents_of(tensors)
        root = zarr.open(f"{folder}/b.zarr", mode="r")
        arrays = [root] if names == {""} else [each for _, each in root.members(max_depth=None)]
        assert sorted(each[0] for each in arrays if isinstance(each, zarr.Array)) == list(
            range(len(names))
        )


def test_a_hierarchy_keeps_its_attributes_dimensions_and_fills(tmp_path):
    make_group(tmp_path / "old", title="t", levels=[1, 2.5])
    make_group(tmp_path / "old/g/empty", k=None)
    make_group(tmp_path / "old/g", big=2**70)
    more = {"attributes": {"units": "K"}, "dimension_names": ["y", None], "fill_value": -9.5}
    array = write(tmp_path / "old/g/x", values((5, 4)), (2, 3), **more)
    tensorduct.convert(tmp_path / "old", tmp_path / "new.zarr", dtype="float16")
    root = zarr.open_group(tmp_path / "new.zarr", use_consolidated=True)
    assert [dict(root[name].attrs) for name in ("g", "g/empty", "g/x")] == [
        {"big": 2**70},
        {"k": None},
        {"units": "K"},
    ]
    assert (root["g/x"].metadata.dimension_names, root["g/x"].fill_value) == (("y", None), -9.5)
    assert_same(root["g/x"][...], array.astype("float16"))
    tensorduct.convert(tmp_path / "new.zarr", tmp_path / "flat.safetensors")
    flat = tensorduct.open(tmp_path / "flat.safetensors").metadata
    assert (flat["title"], json.loads(flat["levels"])) == ("t", [1, 2.5])


def test_a_conversion_reads_each_chunk_once_though_the_cache_is_small(tmp_path, configure):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    array = write(tmp_path / "series", values((64, 128, 128)), (64, 32, 32), [BYTES, CRC32C])
    configure(chunk_cache_bytes=300_000, block_bytes=128 << 10)
    before = bytes_read()
    tensorduct.convert(tmp_path / "series", tmp_path / "a.safetensors")
    assert bytes_read() - before < 1.5 * array.nbytes
    assert_same(tensorduct.load(tmp_path / "a.safetensors")[""], array)


def test_a_lone_array_is_the_root(tmp_path):
    array = values((3, 4)).astype(ml_dtypes.bfloat16)
    tensorduct.save(array, tmp_path / "a", {"scale": 0.5}, format="zarr")
    assert_same(by_tensorstore(tmp_path / "a").read().result(), array)
    tensorduct.save(array[1:], tmp_path / "a", {"scale": 2})  # it is known for Zarr by now
    assert tensorduct.open(tmp_path / "a").metadata == {"scale": 2}


def test_what_is_not_ours_is_never_replaced(tmp_path):
    (tmp_path / "photos.zarr").mkdir()
    (tmp_path / "photos.zarr/1.jpg").write_text("mine")
    (tmp_path / "file.zarr").write_text("mine")
    for name in ("photos.zarr", "file.zarr"):
        for atomic in (True, False):
            with pytest.raises(FileExistsError, match=name):
                tensorduct.save({"a": values(3)}, tmp_path / name, atomic=atomic)
    assert [each.read_text() for each in tmp_path.rglob("*") if each.is_file()] == ["mine"] * 2


def test_replacing_removes_links_and_not_what_they_lead_to(tmp_path):
    tensorduct.save({"a": values(3)}, tmp_path / "kept.zarr")
    tensorduct.save({"a": values(3)}, tmp_path / "old.zarr")
    (tmp_path / "old.zarr/link").symlink_to(tmp_path / "kept.zarr")
    (tmp_path / "link.zarr").symlink_to("kept.zarr")
    for name in ("old.zarr", "link.zarr"):
        tensorduct.save({"b": values(4)}, tmp_path / name)
        assert list(tensorduct.open(tmp_path / name)) == ["b"]
    assert_same(tensorduct.load(tmp_path / "kept.zarr")["a"], values(3))
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.filterwarnings("ignore:.*is left out")
def test_wrong_calls_lose_nothing(tmp_path):
    path, tensors = tmp_path / "a.zarr", {"a": values(3)}
    tensorduct.save(tensors, path)
    with pytest.raises(tensorduct.ArgumentError, match="only Zarr can be compressed"):
        tensorduct.save(tensors, tmp_path / "a.safetensors", compress=True)
    with pytest.raises(tensorduct.ArgumentError, match="not JSON"):
        tensorduct.save(tensors, path, {"when": object()})
    with pytest.raises(
        tensorduct.UnsupportedError, match=r"^https://127.0.0.1/a.zarr: a URL can only"
    ):
        tensorduct.save(tensors, "https://127.0.0.1/a.zarr?sig=secret")
    with pytest.raises(tensorduct.ArgumentError, match="removed before it is read"):
        tensorduct.convert(path / "a", path, atomic=False)
    assert contents_of(tensorduct.load(path)) == contents_of(tensors)
    assert os.listdir(tmp_path) == ["a.zarr"]


def convert_with_fault(source, path, number, fault, *flags):
    command = [
        BUILD / "tensorduct",
        "convert",
        source,
        path,
        "--compress",
        "--max-shard-size=5M",
        *flags,
    ]
    environment = os.environ | faults_environment(number, fault)
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("fault", [0, errno.ENOSPC], ids=["killed", "failed"])
def test_a_fault_at_any_call_leaves_the_old_or_the_new(tmp_path, fault):
    old, new = (
        {"a": values(5), "gone": values(2)},
        {"a": numpy.ones(700_000, "f4"), "g/b": values(3)},
    )
    source, path = tmp_path / "new.safetensors", tmp_path / "out/a.zarr"
    path.parent.mkdir()
    tensorduct.save(new, source)
    outcomes = []
    while True:
        tensorduct.save(old, path, durable=False)
        assert os.listdir(path.parent) == ["a.zarr"]  # that has swept up
        done = convert_with_fault(source, path, len(outcomes) + 1, fault)
        found = contents_of(tensorduct.load(path))
        assert found == contents_of(new) or (found == contents_of(old) and done.returncode)
        assert not fault or not done.returncode or f"tensorduct: {path}" in done.stderr
        if "fault " not in done.stderr:
            break
        outcomes.append(found == contents_of(new))
    assert (outcomes[0], outcomes[-1]) == (False, True)
    calls = [line.split(" ")[1:] for line in done.stderr.splitlines()]
    commit = calls.index(["exchange", "a.zarr"])
    synced = [name for call, name in calls[:commit] if call == "sync"]
    assert sorted(synced) == sorted(["c.0", "c.0", "a", "b", "g", "entry", *["zarr.json"] * 4])
    assert calls[commit + 1] == ["sync", "out"]


def test_without_an_exchange_overwriting_must_be_asked_for(tmp_path, model):
    path = tmp_path / "a.zarr"
    tensorduct.save({"old": values(3)}, path)
    calls = convert_with_fault(model[0], path, 0, 0).stderr.splitlines()
    number = 1 + next(index for index, line in enumerate(calls) if "exchange" in line)
    tensorduct.save({"old": values(3)}, path)
    refusal = convert_with_fault(model[0], path, number, errno.EINVAL).stderr
    assert "cannot exchange two folders" in refusal
    assert "call write" not in refusal
    assert list(tensorduct.open(path)) == ["old"]
    assert "exchange" not in convert_with_fault(model[0], path, 0, 0, "--no-atomic").stderr
    assert contents_of(tensorduct.load(path)) == model[1]


def test_zarr_python_finds_the_members_of_nested_groups(tmp_path):
    kinds = {"a/w": "f4", "a/s/w": "f4", "b/w": "f4", "b/s/w": "f4", "a/n": "i2", "a-b/n": "i2"}
    arrays = {name: values(3, kind, seed) for seed, (name, kind) in enumerate(kinds.items())}
    tensorduct.save(arrays, tmp_path / "o.zarr")
    group = zarr.open_group(tmp_path / "o.zarr", mode="r", use_consolidated=True)
    for name, array in arrays.items():
        assert_same(group[name][...], array)


@pytest.mark.parametrize("fault", [errno.EINVAL, errno.ENOSPC], ids=["refused", "failed"])
def test_a_fault_among_direct_writes_gives_a_whole_shard_or_none(tmp_path, fault):
    tensors = {"w": (torch.randn(2 << 20) * 0.02).bfloat16()}
    source = tmp_path / "source.safetensors"
    tensorduct.save(tensors, source)
    for number in itertools.count(1):
        path = tmp_path / f"{number}.zarr"
        done = convert_with_fault(source, path, number, fault)
        assert done.returncode in (0, 1)
        if path.exists() or not done.returncode:
            assert described(tensorduct.load(path)) == described(tensors)
        if "fault " not in done.stderr:
            break
    assert (done.returncode, number > 5) == (0, True)
