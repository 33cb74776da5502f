import inspect
import io
import sys

import pytest
import safetensors
import safetensors.torch
import torch
from samples import bytes_of, contents_of, parameters, write_random

import tensorduct
import tensorduct.safetensors as ours

LAYOUT = {"z": ("F32", [6, 8]), "a": ("I16", [3]), "none": ("I16", [0]), "f4": ("F4", [2, 8])}


def test_signatures():
    for name in "load_file", "load_model", "save_file", "save_model":
        expected = parameters(getattr(safetensors.torch, name))
        expected.append(("storage_options", inspect.Parameter.KEYWORD_ONLY, None))
        assert parameters(getattr(ours, name)) == expected
    # The original's compiled constructor shows no defaults.
    theirs = safetensors.safe_open
    assert [each[:2] for each in parameters(ours.safe_open)] == [
        each[:2] for each in parameters(theirs)
    ] + [("storage_options", inspect.Parameter.KEYWORD_ONLY)]
    for name in dir(theirs):
        if not name.startswith("_"):
            names = [each[0] for each in parameters(getattr(ours.safe_open, name))]
            assert names == [each[0] for each in parameters(getattr(theirs, name))]


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize(("misalignment", "metadata"), [(0, None), (0, {}), (1, {"k": "v"})])
def test_safe_open_behaves_as_the_original(tmp_path, device, backend, misalignment, metadata):
    path = tmp_path / "file"
    contents = write_random(path, LAYOUT, misalignment, metadata)
    with ours.safe_open(path, "pt", device, backend=backend) as file:
        original = safetensors.safe_open(path, "pt", device)
        for method in "keys", "offset_keys", "metadata":
            assert getattr(file, method)() == getattr(original, method)()
        assert list(contents_of(file.get_tensors()).items()) == list(contents.items())
        for name in LAYOUT:
            found, expected = file.get_tensor(name), original.get_tensor(name)
            assert (found.dtype, found.shape, found.device) == (
                expected.dtype,
                expected.shape,
                expected.device,
            )
            assert bytes_of(found) == contents[name]
            for method in "get_shape", "get_dtype":
                assert (
                    getattr(file.get_slice(name), method)()
                    == getattr(original.get_slice(name), method)()
                )
        whole = original.get_tensor("z")
        for index in 2, slice(1, 99, 2), (..., slice(4)), (-1, None), [4, 0], torch.tensor(1):
            assert file.get_slice("z")[index].shape == whole[index].shape
            assert bytes_of(file.get_slice("z")[index]) == bytes_of(whole[index])
        with pytest.raises(ours.SafetensorError, match="no tensor 'x'"):
            file.get_tensor("x")
        kept = file.get_slice("z")
    assert bytes_of(kept[:]) == contents["z"]
    with pytest.raises(ours.SafetensorError, match="closed"):
        file.get_tensor("z")


@pytest.mark.parametrize(("framework", "module"), [("np", "numpy"), ("flax", "jax")])
def test_other_frameworks(model, framework, module):
    tensor = ours.safe_open(model[0], framework).get_tensor("b")
    assert type(tensor).__module__.startswith(module)
    assert bytes_of(tensor) == model[1]["b"]


def test_cpu_tensors_are_private_mappings_that_save_alone(model):
    path, contents = model
    tensors = ours.load_file(path)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    assert any(int(start, 16) <= tensors["b"].data_ptr() < int(end, 16) for start, end in spans)
    tensors["w"].zero_()
    assert contents_of(ours.load_file(path)) == contents
    saved = io.BytesIO()
    torch.save(tensors["b"], saved)
    assert saved.tell() < 10_000
    safetensors.torch.save_file(tensors, path.with_name("again"))


def test_what_is_not_served_goes_to_the_original(model, monkeypatch):
    monkeypatch.setattr(safetensors, "safe_open", lambda *arguments: arguments)
    assert ours.safe_open(model[0], "tf") == (model[0], "tf", "cpu")
    assert ours.safe_open(model[0], "pt", "mps") == (model[0], "pt", "mps")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(NotImplementedError, match="needs the safetensors package"):
        ours.safe_open(model[0], "tf")


def tied_pair():
    pair = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    pair[1].weight = pair[0].weight
    return pair


def test_load_model_casts_and_knows_ties(tmp_path, device):
    source, target = tied_pair(), tied_pair().double().to(device)
    safetensors.torch.save_model(source, tmp_path / "file")
    assert ours.load_model(target, tmp_path / "file", device=device) == ([], [])
    assert contents_of(target.state_dict()) == contents_of(source.double().state_dict())

    target.append(torch.nn.Linear(1, 1))
    missing, unexpected = safetensors.torch.load_model(target, tmp_path / "file", strict=False)
    assert ours.load_model(target, tmp_path / "file", strict=False) == (
        sorted(missing)[::-1],
        unexpected,
    )
    with pytest.raises(RuntimeError, match=r"missing keys \['2.weight', '2.bias'\]"):
        ours.load_model(target, tmp_path / "file")


def test_save_file_writes_that_file_alone(tmp_path, device):
    path = tmp_path / "model.safetensors"
    tensors = {"a": torch.randn(3, 4, device=device), "b": torch.arange(5)}
    tensorduct.save(tensors, path, max_shard_size=1)
    before = set(tmp_path.iterdir())
    ours.save_file(tensors, path, {"format": "pt"})
    assert set(tmp_path.iterdir()) == before | {path}
    assert contents_of(safetensors.torch.load_file(path)) == contents_of(tensors)
    ours.save_file(ours.load_file(path), path)  # from mappings of the file that it replaces
    assert contents_of(safetensors.torch.load_file(path)) == contents_of(tensors)
    with pytest.raises(ValueError, match="tensor 'a': the source is a list"):
        ours.save_file({"a": [1]}, tmp_path / "no ending")


def test_save_model_leaves_out_what_the_original_does(tmp_path, device):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, device=device) for name in "zab"})
    model["a"].weight = model["z"].weight
    model["b"].register_buffer("part", model["b"].weight.detach()[1:3])
    found = []
    for module in ours, safetensors.torch:
        module.save_model(model, str(tmp_path / "file"), {"note": "kept"})
        with safetensors.safe_open(tmp_path / "file", "pt") as file:
            found.append((file.metadata(), contents_of(file.get_tensors())))
    assert found[0] == found[1]
    assert found[0][0] == {"note": "kept", "z.weight": "a.weight", "b.part": "b.weight"}
