"""`tensorduct.torch` as a stand-in for torch.cuda.gds."""

import inspect
import os
import sys
import tempfile

import pytest
import torch
from samples import ROOT, bytes_of, need_gpu, run

import tensorduct

gds = tensorduct.torch


def parameters(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def test_signatures_are_the_originals():
    for name in torch.cuda.gds.__all__:
        assert parameters(getattr(gds, name)) == parameters(getattr(torch.cuda.gds, name)), name
    for name, method in vars(torch.cuda.gds.GdsFile).items():
        if not name.startswith("_"):
            assert parameters(getattr(gds.GdsFile, name)) == parameters(method), name


@pytest.mark.parametrize("folder", [None, pytest.param("/dev/shm", marks=pytest.mark.long)])
def test_the_example_runs_on_any_file_system(tmp_path, folder, monkeypatch):
    if folder:  # a forced route may refuse tmpfs
        monkeypatch.delenv("TENSORDUCT_ROUTE", raising=False)
    with tempfile.TemporaryDirectory(dir=folder or tmp_path) as place:
        said = run(sys.executable, ROOT / "examples" / "gds_checkpoint.py", f"{place}/model.pt")
    assert "torch.load reads it too" in said.stdout


def test_storages_go_there_and_back(tmp_path, device):
    path = str(tmp_path / "file")
    first, second = torch.randn(1024, device=device), torch.randn(77, device=device)
    file = gds.GdsFile(path, os.O_CREAT | os.O_RDWR | os.O_DIRECT)
    gds.gds_register_buffer(first.untyped_storage())
    assert file.save_storage(first.untyped_storage()) == 4096
    assert file.save_storage_async(second.untyped_storage(), offset=4099).equal(torch.tensor(308))
    gds.gds_deregister_buffer(first.untyped_storage())
    assert os.pread(file.fd, 9999, 0) == bytes_of(first) + bytes(3) + bytes_of(second)

    found = torch.zeros(100, device=device)
    assert file.load_storage(found.untyped_storage(), 4099) == 308
    assert bytes_of(found) == bytes_of(second) + bytes(92)
    assert file.load_storage_async(found.untyped_storage()).item() == 400
    assert found.equal(first[:100])


def test_handles_and_descriptors(tmp_path):
    with pytest.raises(FileNotFoundError):
        gds.GdsFile(str(tmp_path / "file"), os.O_RDONLY)
    file = gds.GdsFile(str(tmp_path / "file"), os.O_CREAT | os.O_WRONLY)
    with pytest.raises(AssertionError, match="already registered"):
        file.register_handle()
    file.deregister_handle()
    assert file.handle is None
    with pytest.raises(AssertionError, match="not registered"):
        file.save_storage(torch.UntypedStorage(4))
    file.register_handle()
    with pytest.raises(tensorduct.ArgumentError, match="file: the file is not open for reading"):
        file.load_storage(torch.UntypedStorage(4))
    descriptor = file.fd
    del file
    assert not os.path.exists(f"/proc/self/fd/{descriptor}")


@pytest.mark.parametrize("pinned", [False, True])
def test_a_save_follows_the_work_on_the_current_stream(tmp_path, pinned):
    need_gpu()
    ones = torch.ones(1 << 20, dtype=torch.uint8, device="cuda")
    tensor = torch.zeros(1 << 20, dtype=torch.uint8).pin_memory() if pinned else ones * 0
    file = gds.GdsFile(str(tmp_path / "file"), os.O_CREAT | os.O_RDWR)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        tensor.copy_(ones, non_blocking=True)
        file.save_storage(tensor.untyped_storage())
    assert (tmp_path / "file").read_bytes() == b"\1" * (1 << 20)
