"""`tensorduct.torch.load` and `save`, against torch's own."""

import argparse
import gc
import inspect
import io
import os
import pickle
import weakref
import zipfile

import pytest
import torch
from samples import bytes_of, need_gpu, parameters, random_tensor

import tensorduct
import tensorduct.torch as ours
from tensorduct._integration.torch_dry_run import leaves_storages_alone

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Summing:
    """Reads its tensor while it is unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.total = state["tensor"].sum().item()


def training_state(device):
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 40, device=device)).sum().backward()
    optimizer.step()
    base = torch.randn(3 << 20, device=device)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": (base[5:], base.view(3, -1).T, base),
        "others": [
            model[0].weight,
            torch.zeros(0),
            torch.eye(3).to_sparse(),
            torch.ones(2, device="meta"),
        ],
        "newer": [random_tensor(name, (5,), device) for name in ("uint16", "float8_e5m2")],
        "conjugate": torch.randn(3, dtype=torch.complex64, device=device).conj(),
        "scalars": {"step": 3, "rate": 0.1, "name": "é", "none": None},
    }


def summary(value, storages):
    """All that tells one state from another, with the sharing of storages."""
    if isinstance(value, dict):
        items = [(key, summary(each, storages)) for key, each in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value), [summary(each, storages) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    facts = type(value), value.dtype, value.device, value.shape, value.requires_grad
    if value.is_sparse or value.is_meta:
        return facts, value.is_meta or bytes_of(value.to_dense())
    storage = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
    return facts, value.stride(), value.storage_offset(), storage, bytes_of(value)


def test_signatures():
    for_buckets = ("storage_options", inspect.Parameter.KEYWORD_ONLY, None)
    *named, rest = parameters(torch.load)
    assert parameters(ours.load) == [*named, for_buckets, rest]
    assert parameters(ours.save) == [*parameters(torch.save), for_buckets]


def test_each_reads_what_either_writes(tmp_path, device):
    state = training_state(device)
    expected = summary(state, {})
    for save in torch.save, ours.save, lambda *arguments: ours.save_async(*arguments).result():
        save(state, tmp_path / "state")
        assert zipfile.ZipFile(tmp_path / "state").testzip() is None
        for load in torch.load, ours.load:
            for mmap in False, True:
                assert (
                    summary(load(tmp_path / "state", weights_only=True, mmap=mmap), {}) == expected
                )


@pytest.mark.parametrize("kind", ["text", "device", "dict", "function", "no answer", "meta"])
def test_map_location(tmp_path, device, kind):
    torch.save(training_state(device) if kind != "meta" else [torch.ones(3)], tmp_path / "state")
    location = {
        "text": device,
        "device": torch.device("cpu"),
        "dict": {"cpu": device, "cuda:0": "cpu"},
        "function": lambda storage, _: storage.to(device=torch.device(device)),
        "no answer": lambda storage, _: None,
        "meta": "meta",
    }[kind]
    before = tensorduct.last_report()
    found = ours.load(tmp_path / "state", location)
    assert (tensorduct.last_report() != before) == (kind != "meta")
    assert summary(found, {}) == summary(torch.load(tmp_path / "state", location), {})


def test_the_engine_moves_every_storage_in_one_load(tmp_path, device):
    tensors = [torch.ones(1000, device=device), torch.ones(50, device=device)]
    torch.save(tensors, tmp_path / "state")
    ours.load(tmp_path / "state")
    assert tensorduct.last_report().bytes == 4200


def test_a_gpu_takes_no_second_copy(tmp_path):
    need_gpu()
    torch.save(torch.ones(16 << 20, device="cuda"), tmp_path / "state")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours.load(tmp_path / "state", "cuda", mmap=True)
    assert torch.cuda.max_memory_allocated() - before == tensorduct.last_report().bytes == 64 << 20


def test_weights_only_is_torchs_own(tmp_path):
    path = tmp_path / "state"
    ours.save([torch.ones(2), argparse.Namespace(rate=1)], path)
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace was not an allowed"):
        ours.load(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert ours.load(path)[1].rate == 1
    ours.save(Summing(torch.ones(4 << 20)), path, pickle_protocol=5)
    assert ours.load(path, weights_only=False).total == 4 << 20


def test_a_file_that_shrinks_while_it_is_unpickled_is_an_error(tmp_path, monkeypatch):
    torch.save([torch.ones(9), torch.ones(1 << 20)], tmp_path / "state")
    count = torch._utils._element_size

    def shrink(dtype):  # which torch calls before it asks for the first storage
        os.truncate(tmp_path / "state", 1 << 20)
        return count(dtype)

    monkeypatch.setattr(torch._utils, "_element_size", shrink)
    with pytest.raises(OSError, match="state: the file shrank"):
        ours.load(tmp_path / "state")


def test_a_missing_gpu_fails_in_torchs_words(tmp_path):
    torch.save(torch.ones(2), tmp_path / "state")
    with pytest.raises(RuntimeError, match="Attempting to deserialize object on"):
        ours.load(tmp_path / "state", "cuda:99")


def test_damage_names_the_file_and_is_caught_as_torchs_is(tmp_path):
    torch.save(torch.ones(1000), tmp_path / "state")
    os.truncate(tmp_path / "state", 3000)
    with pytest.raises(RuntimeError, match="state: the file is truncated"):
        ours.load(tmp_path / "state")
    with pytest.raises(FileNotFoundError):
        ours.load(tmp_path / "absent")


class Reaching:
    """Is pickled as a tensor that starts one element into a storage of its own size."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce_ex__(self, protocol):
        rebuild, (storage, _, *rest) = self.tensor.__reduce_ex__(protocol)
        return rebuild, (storage, 1, *rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
@pytest.mark.parametrize("kind", ["reaching", "freed", "beside another object", "one by one"])
def test_a_tensor_past_its_storage_is_refused(tmp_path, device, dtype, kind):
    path, tensor = tmp_path / "state.pt", torch.zeros(1 << 20, dtype=dtype)
    if kind == "freed":
        tensor.untyped_storage().resize_(0)
    state = {"w": tensor if kind == "freed" else Reaching(tensor)}
    torch.save(state | ({"x": range(3)} if kind == "beside another object" else {}), path)
    where = (lambda storage, _: storage) if kind == "one by one" else device
    with pytest.raises(RuntimeError, match=r"state\.pt: a tensor needs \d+ bytes of .*'data/0'"):
        ours.load(path, where, weights_only=False)


def test_only_sound_tensors_are_unpickled_while_their_bytes_arrive():
    def is_overlapped(value):
        torch.save({"w": value}, file := io.BytesIO())
        return leaves_storages_alone(zipfile.ZipFile(file).read("archive/data.pkl"))

    for dtype in torch.bfloat16, torch.uint16:
        whole = torch.zeros(4, 6, dtype=dtype)
        assert is_overlapped([whole, whole.T[1:, 1:], whole[4:], whole[3, 5]])
        assert not is_overlapped(Reaching(whole))
        assert not is_overlapped(Reaching(whole.T))
    assert is_overlapped(torch.nn.BatchNorm1d(3).state_dict(keep_vars=True))
    assert not is_overlapped(Summing(torch.ones(1)))


def test_the_pickle_is_torchs_byte_for_byte(tmp_path, device):
    state = training_state(device) | {
        "noted": torch.ones(2),
        "leaf": torch.ones(2).requires_grad_(),
    }
    state["noted"].note = "kept"
    pickles = []
    for save in torch.save, ours.save:
        save(state, tmp_path / "state.pt")
        with zipfile.ZipFile(tmp_path / "state.pt") as archive:
            pickles += [archive.read(each) for each in archive.namelist() if each.endswith(".pkl")]
    assert pickles[0] == pickles[1]


def test_what_is_left_to_torch(tmp_path):
    memory = io.BytesIO()
    ours.save(torch.arange(3), memory)
    assert ours.load(io.BytesIO(memory.getvalue())).tolist() == [0, 1, 2]
    ours.save(torch.arange(3), tmp_path / "old", _use_new_zipfile_serialization=False)
    assert not zipfile.is_zipfile(tmp_path / "old")
    assert ours.load(tmp_path / "old", weights_only=False).tolist() == [0, 1, 2]
    ours.save(torch.arange(3), os.devnull)
    assert not os.path.isfile(os.devnull)
    with torch.serialization.skip_data():
        ours.save(torch.arange(3), tmp_path / "skeleton")
    assert ours.load(tmp_path / "skeleton").tolist() == [0, 0, 0]


def test_torch_finds_the_offsets_of_our_storages(tmp_path):
    ours.save({"a": torch.ones(3), "b": torch.ones(2000)}, tmp_path / "state")
    with torch._subclasses.FakeTensorMode():
        fakes = ours.load(tmp_path / "state")
    offsets = {name: each.untyped_storage()._checkpoint_offset for name, each in fakes.items()}
    assert offsets == {
        name: each.offset for name, each in tensorduct.open(tmp_path / "state").items()
    }


def test_a_link_is_followed_and_a_mapped_file_replaced(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "latest").symlink_to("runs/7")
    ours.save(torch.arange(5000), tmp_path / "latest")
    mapped = ours.load(tmp_path / "latest", mmap=True)
    ours.save(mapped[:9], tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert torch.load(tmp_path / "runs/7").tolist() == list(range(9))
    assert mapped[-1] == 4999


def test_a_failed_pickle_leaves_the_old_file(tmp_path):
    tensor = torch.ones(2)
    ours.save(tensor, tmp_path / "state")
    with pytest.raises((AttributeError, pickle.PicklingError)):
        ours.save([tensor, lambda: 0], tmp_path / "state")
    with pytest.raises(RuntimeError, match="view one storage"):
        ours.save([tensor, tensor.view(torch.int32)], tmp_path / "state")
    assert torch.load(tmp_path / "state").tolist() == [1, 1]


def test_no_storage_waits_for_the_collector(tmp_path):
    gc.disable()
    try:
        tensor = torch.ones(9)
        reference = weakref.ref(tensor.untyped_storage())
        ours.save(tensor, tmp_path / "state")
        ours.save_async(tensor, tmp_path / "state").result()
        del tensor
        assert reference() is None
    finally:
        gc.enable()
