"""`part=`: the tensors under one prefix, in every format."""

import json
import pickle

import numpy
import pytest
import torch
import zarr
from samples import EVERY_FORMAT, contents_of, held_by, program, write_in

import tensorduct

ARRAYS = {
    name: numpy.full((2, 3), number, "f4")
    for number, name in enumerate(["model.a", "model.b.c", "models.a", "model_a", "ema.a"])
}
MODEL = contents_of({"a": ARRAYS["model.a"], "b.c": ARRAYS["model.b.c"]})


@pytest.mark.parametrize("kind", [each for each in EVERY_FORMAT if each != "npy"])
def test_every_format_and_call(tmp_path, kind):
    (tmp_path / "in").mkdir()
    path, everything = write_in(kind, tmp_path / "in", ARRAYS)
    assert contents_of(tensorduct.load(path, "cpu", part="model")) == MODEL
    assert contents_of(tensorduct.load_async(path, "cpu", part="model.").result()) == MODEL
    assert contents_of(dict(tensorduct.stream(path, "cpu", part="model"))) == MODEL
    with tensorduct.open(path, part="model.b") as checkpoint:
        assert list(pickle.loads(pickle.dumps(checkpoint))) == ["c"]
    for fill in tensorduct.load_into, tensorduct.load_into_async:
        filled = {name: torch.full([2, 3], -1.0) for name in MODEL}
        outcome = fill(path, filled, part="model")
        assert not any(outcome if fill is tensorduct.load_into else outcome.result())
        assert contents_of(filled) == MODEL
    for name in "m.safetensors", "m.zarr":
        tensorduct.convert(path, tmp_path / name, part="model", durable=False)
        assert held_by(tmp_path / name) == MODEL
    if kind in ("safetensors", "set", "pt", "zarr", "zarr2"):
        options = {"format": "zarr"} if "zarr" in kind else {}
        for source in path, path.parent if "zarr" not in kind else path:
            with pytest.raises(tensorduct.ArgumentError, match="holds more than this part"):
                tensorduct.convert(source, source, part="model", **options)
        assert held_by(path) == everything


@pytest.mark.parametrize(
    ("part", "listed"),
    [("mode", "'ema', 'model', 'models'"), ("model.x.y", "'model.b'"), ("ema.a", "'ema', .*")],
)
def test_a_part_that_is_not_there(tmp_path, part, listed):
    path, _ = write_in("safetensors", tmp_path, ARRAYS)
    with pytest.raises(tensorduct.MissingTensorError, match=f"part '{part}'; there are {listed}$"):
        tensorduct.open(path, part=part)


def test_wrong_calls(tmp_path):
    tensorduct.save({"w": torch.ones(1)}, tmp_path / "m.pt")
    with pytest.raises(tensorduct.MissingTensorError, match="no name has a prefix"):
        tensorduct.load(tmp_path / "m.pt", part="w")
    with pytest.raises(tensorduct.ArgumentError, match="part must be"):
        tensorduct.load(tmp_path / "m.pt", part=["w"])
    with pytest.raises(tensorduct.ArgumentError, match="give part to `open`"):
        tensorduct.load(tensorduct.open(tmp_path / "m.pt"), part="w")
    tensorduct.save({"a.w": torch.ones(1), "a/w": torch.ones(1)}, tmp_path / "m.pt")
    with pytest.raises(tensorduct.FormatError, match="'w' appears twice"):
        tensorduct.open(tmp_path / "m.pt", part="a")


def test_a_prefix_of_everything_is_dropped_in_place(tmp_path):
    path = tmp_path / "m.pt"
    torch.save({"module.w": torch.ones(1), "step": 1}, path)
    with pytest.raises(tensorduct.ArgumentError, match="holds more than this part"):
        tensorduct.convert(path, path, part="module")
    torch.save({"module.w": torch.ones(1)}, path)
    program("convert", path, path, "--part", "module")
    assert list(torch.load(path)) == ["w"]


def test_the_program(tmp_path):
    path, _ = write_in("safetensors", tmp_path, ARRAYS)
    listed = json.loads(program("inspect", path, "--part", "model", "--json").stdout)
    assert sorted(each["name"] for each in listed["tensors"]) == sorted(MODEL)
    assert program("cat", path, "b.c", "--part", "model").stdout == MODEL["b.c"]
    for command in "load", "verify":
        assert b"2 tensors" in program(command, path, "--part", "model").stdout


def test_a_modules_versions_and_the_advice_of_load_into(tmp_path):
    def module():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    state, found, path = module().state_dict(), module(), tmp_path / "state.pt"
    torch.save({"app": {"model": state, "ema": module().state_dict()}, "step": 3}, path)
    with pytest.raises(tensorduct.ArgumentError, match=r"part='app\.model' or part='app\.ema'$"):
        tensorduct.load_into(path, found)
    with pytest.raises(tensorduct.ArgumentError, match=r"pass part='app\.model'"):
        tensorduct.load_into(path, found, part="app")
    tensorduct.load_into(path, found, part="app.model")
    assert contents_of(found.state_dict()) == contents_of(state)
    tensorduct.convert(path, tmp_path / "m.pt", part="app.model")
    assert torch.load(tmp_path / "m.pt")._metadata == state._metadata


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_zarr_group_keeps_its_attributes_and_its_strings(tmp_path):
    root = zarr.create_group(tmp_path / "in.zarr", attributes={"of": "root"})
    for name in "abc":
        group = root.create_group(name, attributes={"of": name})
        group.create_group("inner", attributes={"in": name}).create_array("x", data=numpy.ones(2))
        for each in "st":
            group.create_array(each, shape=(1,), dtype=str)[:] = [name + each]
    with tensorduct.open(tmp_path / "in.zarr", part="b") as part:
        assert part.groups == {"": {"of": "b"}, "inner": {"in": "b"}}
        assert (list(part), sorted(part.omitted)) == (["inner/x"], ["s", "t"])
        tensorduct.convert(part, tmp_path / "out.zarr")
    found = zarr.open_group(tmp_path / "out.zarr")
    assert (found.attrs["of"], found["s"][0], found["t"][0]) == ("b", "bs", "bt")
    assert sorted(found) == ["inner", "s", "t"]
