"""What `save` and `convert` write, judged by the reference readers."""

import json
import os
import stat
import tempfile
import zipfile

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    DTYPES,
    contents_of,
    described,
    need_gpu,
    program,
    random_tensor,
    run_python,
    write_random,
)

import tensorduct

NAMES = sorted({name for name, _ in DTYPES.values()})
ENDINGS = pytest.mark.parametrize("ending", [".safetensors", ".pt"])


def read_file(path):
    if path.suffix == ".safetensors":
        return described(safetensors.torch.load_file(path))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    plain, mapped = (torch.load(path, weights_only=True, mmap=mmap) for mmap in (False, True))
    assert all(each.data_ptr() % 4096 == 0 for each in mapped.values() if each.numel())
    assert described(plain) == described(mapped)
    return described(plain)


def read_back(path):
    """A file, or the set of its name, which must be all that the folder holds."""
    if path.exists():
        return read_file(path)
    index = json.loads(path.with_name(f"{path.name}.index.json").read_text())
    shards = {file: read_file(path.parent / file) for file in set(index["weight_map"].values())}
    assert {name: file for file in shards for name in shards[file]} == index["weight_map"]
    assert len(os.listdir(path.parent)) == len(shards) + 1
    tensors = {name: shards[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(len(each[2]) for each in tensors.values())
    return tensors


@ENDINGS
def test_every_dtype(tmp_path, device, ending):
    tensors = {name: random_tensor(name, (3, 5), device) for name in NAMES}
    tensors |= {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(2, 0),
        'é "\n': torch.ones(1 << 20),
    }
    path = tmp_path / f"model{ending}"
    tensorduct.save(tensors, path, {"key": "välue\n"})
    assert read_back(path) == described(tensors)
    assert tensorduct.open(path).metadata == {"key": "välue\n"}
    assert tensorduct.last_report().bytes == sum(each.nbytes for each in tensors.values())


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 3, 64, 129]), max_size=3))
    order = draw(st.permutations(range(len(shape))))
    return draw(st.sampled_from(NAMES)), shape, order, draw(st.integers(1, 2)), draw(st.booleans())


@ENDINGS
@settings(max_examples=40)
@given(drawn=st.lists(layouts(), max_size=6), shard=st.sampled_from([None, 1, 5000, "1M"]))
def test_any_tensors(tmp_path, device, ending, drawn, shard):
    """Each save replaces the last, whatever form that had."""
    tensors = {}
    for number, (dtype, shape, order, step, is_tied) in enumerate(drawn):
        tensor = random_tensor(dtype, shape or [1], device).permute(order or [0])[::step]
        tensors[f"t{number}"] = tensor
        if is_tied:
            tensors[f"tied{number}"] = tensor
    path = tmp_path / f"model{ending}"
    tensorduct.save(tensors, path, max_shard_size=shard, durable=False)
    assert read_back(path) == described(tensors) == described(tensorduct.load(path))


def test_tied_tensors_stay_tied_in_a_torch_file(tmp_path, device):
    weight = torch.randn(300, 300, device=device)
    tensorduct.save({"a": weight, "b": weight, "turned": weight.T}, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt")
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert torch.equal(loaded["turned"], weight.T.cpu())
    tensorduct.convert(tmp_path / "model.pt", tmp_path / "again.pt")
    assert (tmp_path / "again.pt").read_bytes() == (tmp_path / "model.pt").read_bytes()


@pytest.mark.parametrize("framework", ["numpy", "jax", "cupy"])
def test_other_frameworks(tmp_path, model, framework):
    if framework == "cupy":
        need_gpu()
        pytest.importorskip("cupy")
    tensors = tensorduct.load(model[0], framework=framework)
    tensors["turned"] = tensors["w"].T
    tensorduct.save_async(tensors, tmp_path / "new.pt", snapshot="gpu").result()
    assert contents_of(torch.load(tmp_path / "new.pt")) == contents_of(tensors)


def test_values_are_saved_and_not_bytes(tmp_path, device):
    backwards = numpy.arange(12, dtype=">i4").reshape(3, 4)[::-1]
    backwards.flags.writeable = False
    conjugate = torch.randn(5, dtype=torch.complex64, device=device).conj()
    tensors = {"a": backwards, "b": numpy.arange(6.0)[::-2], "c": conjugate, "d": conjugate.imag}
    tensors["e"] = torch.nn.Parameter(torch.ones(1, device=device)).expand(4, 5)
    tensorduct.save(tensors, tmp_path / "file", format="safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "file")
    assert {name: each.tolist() for name, each in loaded.items()} == {
        name: each.tolist() for name, each in tensors.items()
    }


def test_modules_lone_tensors_and_nested_state(tmp_path):
    model = torch.nn.Linear(2, 3)
    tensorduct.save(model, f"{tmp_path}/new/")
    assert read_back(tmp_path / "new/model.safetensors") == described(model.state_dict())
    tensorduct.save(model.weight, tmp_path / "lone.pt")
    assert torch.equal(torch.load(tmp_path / "lone.pt"), model.weight)
    state = {"model": model.state_dict(), "step": 3, "blob": b"ab"}
    tensorduct.save(state, tmp_path / "state.pt", {"key": "value"})
    loaded = torch.load(tmp_path / "state.pt")
    assert described(loaded.pop("model")) == described(model.state_dict())
    assert loaded == {"step": 3, "blob": b"ab"}


ONE = {"a": torch.ones(2)}
FREED = torch.ones(5)
FREED.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("cause", "tensors", "options"),
    [
        ("tensor 'step': the source is a int", {"step": 3}, {}),
        ("tensor 3: its name is a int", {3: torch.ones(1)}, {}),
        ("its name holds NUL or a surrogate", {"\ud800": torch.ones(1)}, {}),
        ("keeps the name '__metadata__'", {"__metadata__": torch.ones(1)}, {}),
        ("has no dtype complex128", {"a": numpy.ones(1, "complex128")}, {}),
        ("its dtype object cannot be saved", {"a": numpy.ones(1, object)}, {}),
        ("of no plain layout", {"a": torch.eye(2).to_sparse()}, {}),
        ("not to 'meta'", {"a": torch.ones(1, device="meta")}, {}),
        ("larger than its storage", {"a": FREED}, {}),
        ("larger than its storage", {"a": FREED}, {"format": "torch"}),
        ("must be a mapping or a module", [torch.ones(1)], {}),
        ("must map strings to strings", ONE, {"metadata": {"step": 3}}),
        ("max_shard_size is 'big'", ONE, {"max_shard_size": "big"}),
        ("format is 'zip'", ONE, {"format": "zip"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_names_the_cause_and_changes_nothing(model, cause, tensors, options):
    path, contents = model
    with pytest.raises(tensorduct.Error) as refusal:
        tensorduct.save(tensors, path, **options)
    assert str(refusal.value).startswith(f"{path}: ")
    assert cause in str(refusal.value)
    assert contents_of(tensorduct.load(path)) == contents
    assert os.listdir(path.parent) == [path.name]


def test_paths_that_cannot_be_saved_to(tmp_path):
    with pytest.raises(ValueError, match=r"model\.dat: the ending does not tell the format"):
        tensorduct.save(ONE, tmp_path / "model.dat")
    with pytest.raises(FileNotFoundError, match=r"absent/model\.pt: cannot open its folder"):
        tensorduct.save(ONE, tmp_path / "absent/model.pt")
    os.mkfifo(tmp_path / "pipe.pt")
    with pytest.raises(ValueError, match=r"pipe\.pt: this is a pipe"):
        tensorduct.save(ONE, tmp_path / "pipe.pt")
    assert os.listdir(tmp_path) == ["pipe.pt"]
    longest = tmp_path / ("n" * 252 + ".pt")
    tensorduct.save(ONE, longest)
    assert read_back(longest) == described(ONE)


def test_a_protected_file_is_not_replaced():
    with tempfile.TemporaryDirectory() as anyones:  # another user might not reach the checkout
        run_python(
            """
import os, sys, numpy, pytest, tensorduct
os.chdir(sys.argv[1])
os.chmod(".", 0o777)
tensorduct.save({"old": numpy.ones(1)}, "model.pt")
os.chmod("model.pt", 0o444)
tensorduct.save({"old": numpy.ones(1)}, "model.zarr")
os.chmod("model.zarr", 0o777)
os.chmod("model.zarr/zarr.json", 0o666)
os.chmod("model.zarr/old", 0o555)
if os.geteuid() == 0:
    os.seteuid(65534)
with pytest.raises(PermissionError, match="model.pt: cannot replace it"):
    tensorduct.save({"new": numpy.ones(1)}, "model.pt")
with pytest.raises(PermissionError, match="old: cannot replace it"):
    tensorduct.save({"new": numpy.ones(1)}, "model.zarr")
""",
            anyones,
        )
        assert list(tensorduct.open(f"{anyones}/model.pt")) == ["old"]


def test_permissions_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        tensorduct.save(ONE | {"b": torch.ones(1)}, tmp_path / "set", max_shard_size=1)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "set").stat().st_mode) == 0o750
    assert [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "set").iterdir()] == [
        0o640
    ] * 3


@pytest.mark.parametrize(
    ("size", "count"),
    [("1MB", 3), ("1 mb", 3), ("1MiB", 2), ("1M", 2), ("1.5 MB", 2), ("0.5MB", 6)],
)
def test_a_shard_size_means_what_it_does_to_hugging_face(tmp_path, size, count):
    tensors = {str(number): numpy.zeros(340_000, "u1") for number in range(6)}
    tensorduct.save(tensors, tmp_path, max_shard_size=size, durable=False)
    assert len(list(tmp_path.glob("*.safetensors"))) == count


def test_a_link_is_replaced_and_its_target_spared(tmp_path, model):
    link = tmp_path / "link.safetensors"
    link.symlink_to(model[0])
    tensorduct.save(ONE, link)
    assert not link.is_symlink()
    assert contents_of(tensorduct.load(model[0])) == model[1]


def test_only_a_sets_own_shards_are_removed(tmp_path, model):
    index = {"weight_map": dict.fromkeys(model[1], model[0].name)}
    (tmp_path / "mod.safetensors.index.json").write_text(json.dumps(index))
    tensorduct.save(ONE, tmp_path / "mod.safetensors")
    assert sorted(os.listdir(tmp_path)) == ["mod.safetensors", model[0].name]


def test_without_atomic_the_old_set_goes_first(tmp_path):
    for _ in range(2):
        tensorduct.save(ONE, tmp_path / "model.pt.index.json", atomic=False)
        assert sorted(os.listdir(tmp_path)) == ["model-00001-of-00001.pt", "model.pt.index.json"]


def test_more_shards_than_descriptors(tmp_path):
    run_python(
        """
import resource, sys, numpy, tensorduct
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
tensors = {str(n): numpy.full(1100, n) for n in range(300)}
tensorduct.save(tensors, sys.argv[1], max_shard_size=1, durable=False)
loaded = tensorduct.load(sys.argv[1], framework="numpy")
assert all((loaded[name] == tensors[name]).all() for name in tensors)""",
        tmp_path,
    )


def test_more_members_than_a_plain_zip_holds(tmp_path):
    values = numpy.arange(66000, dtype="int32")
    tensors = {str(number): values[number : number + 1] for number in values}
    tensorduct.save(tensors, tmp_path / "many.pt", durable=False, route="cached")
    assert torch._C.PyTorchFileReader(str(tmp_path / "many.pt")).has_record("data/65999")
    loaded = tensorduct.load(tmp_path / "many.pt", framework="numpy")
    assert (numpy.concatenate(list(loaded.values())) == values).all()


@pytest.mark.long
def test_a_file_over_4_gib(tmp_path):
    """Each way between torch and us, with one storage beyond 4 GiB and another behind it."""
    row = random_tensor("uint8", ((1 << 20) + 1,))
    path = tmp_path / "large.pt"
    tensors = {"large": row.expand(4100, -1), "after": torch.arange(5)}
    tensorduct.save(tensors, path, durable=False, route="cached")
    loaded = torch.load(path, mmap=True)
    assert all(torch.equal(loaded[name], tensors[name]) for name in tensors)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    torch.save(loaded, tmp_path / "theirs.pt")
    del loaded
    path.unlink()
    assert b"checksums match" in program("verify", tmp_path / "theirs.pt").stdout
    with tensorduct.open(tmp_path / "theirs.pt") as checkpoint:
        assert torch.equal(checkpoint["large"][-1], row)
        assert checkpoint["after"].read().tolist() == list(range(5))


def test_convert_there_and_back(tmp_path):
    weight = torch.randn(700, 900)
    state = {"model": {"w": weight, "turned": weight.T, "tied": weight}, "step": torch.tensor(3)}
    expected = described(
        {f"model.{name}": each for name, each in state["model"].items()} | {"step": state["step"]}
    )
    torch.save(state, tmp_path / "old.pt")
    said = program("convert", tmp_path / "old.pt", tmp_path / "set", "--max-shard-size", "3M")
    assert b"wrote 4 tensors" in said.stdout
    assert len(os.listdir(tmp_path / "set")) == 4
    assert read_back(tmp_path / "set/model.safetensors") == expected
    program("convert", tmp_path / "set", tmp_path / "set")  # onto itself, as one file
    assert os.listdir(tmp_path / "set") == ["model.safetensors"]
    program("convert", tmp_path / "set", tmp_path / "back.pt")
    assert read_back(tmp_path / "back.pt") == expected
    assert tensorduct.open(tmp_path / "back.pt").metadata == {"format": "pt"}
    program("convert", tmp_path / "set", tmp_path / "new.pt", "--max-shard-size", "0", status=2)


def test_convert_keeps_packed_types(tmp_path):
    layout = {"f6": ("F6_E2M3", [2, 8]), "f4": ("F4", [2, 3]), "rows": ("F4", [2, 8])}
    contents = write_random(tmp_path / "old", layout)
    tensorduct.convert(tmp_path / "old", tmp_path / "new.safetensors")
    with tensorduct.open(tmp_path / "new.safetensors") as new:
        assert {
            name: (each.stored_dtype, list(each.stored_shape)) for name, each in new.items()
        } == layout
        assert contents_of(tensorduct.load(new)) == contents
    with pytest.raises(tensorduct.UnsupportedError, match="is F6_E2M3, which would be lost"):
        tensorduct.convert(tmp_path / "old", tmp_path / "new.pt")


def test_a_source_that_changes_is_not_converted(tmp_path, model):
    with tensorduct.open(model[0]) as checkpoint:
        os.utime(model[0], (1, 1))
        with pytest.raises(OSError, match="written to after it was opened"):
            tensorduct.convert(checkpoint, tmp_path / "new.pt")
    assert os.listdir(tmp_path) == [model[0].name]
