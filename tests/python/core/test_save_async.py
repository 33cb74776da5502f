import os
import signal
import subprocess
import sys

import numpy
import pytest
import torch
from samples import ROOT, contents_of, driver_environment, need_gpu, run_python

import tensorduct


@pytest.mark.parametrize("ending", [".safetensors", ".pt"])
@pytest.mark.parametrize("snapshot", ["host", "gpu"])
@pytest.mark.parametrize("budget", [None, 0, 12345, "41M"])
def test_later_changes_never_reach_the_file(tmp_path, device, ending, snapshot, budget):
    tensors = {"step": torch.tensor(1.0), "large": torch.randn(12 << 20, device=device)}
    tensors["turned"] = torch.randn(500, 700, device=device).T
    expected, total = contents_of(tensors), sum(each.nbytes for each in tensors.values())
    path = tmp_path / f"model{ending}"
    pending = tensorduct.save_async(tensors, path, snapshot=snapshot, budget=budget, durable=False)
    for tensor in tensors.values():
        tensor.zero_()
    assert pending.result() is None
    assert contents_of(tensorduct.load(path)) == expected
    limit = {None: total, "41M": 41 << 20}.get(budget, budget)
    assert limit - 8192 <= pending.report.snapshot_bytes <= limit
    assert pending.report.bytes == total


@pytest.mark.parametrize("snapshot", ["host", "gpu"])
def test_a_snapshot_follows_the_work_on_the_current_stream(tmp_path, snapshot):
    need_gpu()
    ones = torch.ones(1 << 20, device="cuda")
    tensors = {"gpu": ones * 0, "pinned": torch.zeros(1 << 20).pin_memory()}
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        for tensor in tensors.values():
            tensor.copy_(ones, non_blocking=True)
        pending = tensorduct.save_async(tensors, tmp_path / "model.pt", snapshot=snapshot)
        tensors["gpu"].fill_(2)
    pending.result()
    assert torch.cuda.memory_allocated() == before
    assert all((each == 1).all() for each in torch.load(tmp_path / "model.pt").values())


@pytest.mark.parametrize("path", ["model.pt", "new/"])
def test_the_later_save_wins(tmp_path, path):
    path = f"{tmp_path}/{path}"
    first = tensorduct.save_async({"first": numpy.ones(20 << 20)}, path)
    tensorduct.save({"second": numpy.ones(1)}, path)
    first.result()
    assert list(tensorduct.open(path)) == ["second"]
    assert len(list(tmp_path.rglob("*"))) == path.count("/") - str(tmp_path).count("/")


@pytest.mark.parametrize("later", ["new/model.safetensors", "new"])
def test_a_later_save_finds_the_folder_of_an_earlier_one(tmp_path, later):
    for number in range(10):
        (folder := tmp_path / str(number)).mkdir()
        first = tensorduct.save_async({"first": numpy.ones(1 << 20)}, f"{folder}/new/")
        tensorduct.save({"second": numpy.ones(1)}, folder / later)
        first.result()
        assert list(tensorduct.open(folder / "new")) == ["second"]


def test_the_working_directory_may_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pending = tensorduct.save_async({"a": numpy.ones(1 << 20)}, "model.pt")
    monkeypatch.chdir("/")
    pending.result()
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_cancelled_save_leaves_the_old_checkpoint(model):
    pending = tensorduct.save_async({"new": numpy.ones(20 << 20)}, model[0])
    expected = list(model[1]) if pending.cancel() else ["new"]
    assert list(tensorduct.open(model[0])) == expected
    assert os.listdir(model[0].parent) == [model[0].name]


@pytest.mark.parametrize("budget", [None, 0])
def test_an_error_arrives_at_result(tmp_path, budget):
    pending = tensorduct.save_async(
        {"a": numpy.ones(9)}, tmp_path / "absent/model.pt", budget=budget
    )
    with pytest.raises(FileNotFoundError, match=r"absent/model\.pt"):
        pending.result()


def test_an_error_that_nobody_asks_for_is_reported(tmp_path):
    code = """
import concurrent.futures, sys, numpy, tensorduct
for name in "first", "second":
    pending = tensorduct.save_async({"a": numpy.ones(9)}, f"{sys.argv[1]}/{name}/m.pt")
    concurrent.futures.wait([pending])
print("the end", file=sys.stderr)"""
    during, at_exit = run_python(code, tmp_path).stderr.split("the end")
    assert f"failed unnoticed: {tmp_path}/first/m.pt" in during
    assert f"failed unnoticed: {tmp_path}/second/m.pt" in at_exit


@pytest.mark.parametrize(
    "ending",
    [
        "save()",
        "import atexit; atexit.register(save)",
        "import multiprocessing; multiprocessing.get_context('fork').Process(target=save).start()",
    ],
)
def test_a_process_does_not_exit_on_a_half_written_save(tmp_path, ending):
    code = f"""
import sys, numpy, tensorduct
def save():
    tensorduct.save_async({{"a": numpy.arange(10 << 20)}}, sys.argv[1])
{ending}"""
    run_python(code, tmp_path / "model.pt")
    assert os.listdir(tmp_path) == ["model.pt"]
    assert tensorduct.open(tmp_path / "model.pt")["a"][-1] == (10 << 20) - 1


@pytest.mark.parametrize("driver", ["double", "real"])
def test_ctrl_c_ends_the_wait_for_a_stream(tmp_path, driver):
    code = """
import os, signal, sys, threading, pytest, tensorduct
from driver_arrays import Array, HeldStream
array, stream = Array(1 << 20), HeldStream()
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
with pytest.raises(KeyboardInterrupt):
    tensorduct.save_async({"a": array}, sys.argv[1], stream=stream)
stream.release()"""
    run_python(code, tmp_path / "model.pt", **driver_environment(driver))
    assert not os.listdir(tmp_path)


@pytest.mark.training
def test_training_that_is_killed_resumes_with_the_same_losses(tmp_path, device):
    def train(name):
        command = [sys.executable, ROOT / "examples/train_and_resume.py", tmp_path / name, device]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with train("whole.pt") as whole, train("killed.pt") as killed:
        before = [killed.stdout.readline() for _ in range(20)]  # a save has just begun
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        with train("killed.pt") as resumed:
            after = resumed.stdout.readlines()
        expected = whole.stdout.readlines()
    assert (whole.returncode, resumed.returncode) == (0, 0)
    assert 0 < len(after) < len(expected) == 60
    assert before == expected[:20]
    assert after == expected[-len(after) :]
    assert sorted(os.listdir(tmp_path)) == ["killed.pt", "whole.pt"]
