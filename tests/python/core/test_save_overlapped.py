"""`optimizer=`: the file holds the values at the call, or the old one stays."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from samples import need_gpu

import tensorduct
import tensorduct.dcp
import tensorduct.torch

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)


class Training:
    def __init__(self, device, width=256):
        self.model = torch.nn.Sequential(
            torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.batch = torch.randn(8, width, device=device)
        self.optimizer.step(self.passes)

    def passes(self):
        self.optimizer.zero_grad()
        self.model(self.batch).square().sum().backward()

    def state(self):
        return {"model": self.model.state_dict(), "moments": self.optimizer.state_dict()["state"]}


def by_save_async(state, path, optimizer):
    return tensorduct.save_async(state, path / "state.pt", optimizer=optimizer)


def by_stand_in(state, path, optimizer):
    return tensorduct.torch.save_async(state, path / "state.pt", optimizer=[optimizer])


def by_dcp(state, path, optimizer):
    writer = tensorduct.dcp.FileSystemWriter(path / "dcp", optimizer=optimizer)
    return dcp.async_save(state, storage_writer=writer)


def assert_saved(path, expected):
    if (path / "dcp").exists():
        found = copy.deepcopy(expected)
        for tensor in [*found["model"].values(), *found["moments"][0].values()]:
            tensor.zero_()
        dcp.load(found, checkpoint_id=path / "dcp")
    else:
        found = torch.load(path / "state.pt")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


WAYS = pytest.mark.parametrize("start", [by_save_async, by_stand_in, by_dcp])


@WAYS
@pytest.mark.parametrize("has_closure", [False, True])
def test_training_goes_on(tmp_path, device, start, has_closure):
    training = Training(device, 256 if device == "cpu" else 8192)
    for _ in range(2):
        expected = copy.deepcopy(training.state())
        pending = start(training.state(), tmp_path, training.optimizer)
        if not has_closure:
            training.passes()
        training.optimizer.step(training.passes if has_closure else None)
        pending.result()
        assert_saved(tmp_path, expected)
    if start is not by_dcp:
        assert pending.report.deferred_bytes == (device == "cuda") * 3 * 4 * 8192**2


def through_data(weight):
    weight.data.mul_(2)


def swap_and_back(weight):
    kept = weight.detach().clone()
    weight.data.zero_()
    torch.cuda._sleep(10_000_000)
    weight.data.copy_(kept)


def free(weight):
    weight.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


@WAYS
@pytest.mark.parametrize("change", [through_data, swap_and_back, free])
def test_an_early_change_never_tears_the_checkpoint(tmp_path, start, change):
    need_gpu()
    training = Training("cuda", 8192)
    expected = copy.deepcopy(training.state())
    start(training.state(), tmp_path, training.optimizer).result()
    training.optimizer.step(training.passes)
    at_call = copy.deepcopy(training.state())
    pending = start(training.state(), tmp_path, training.optimizer)
    change(training.model[0].weight)
    error = pending.exception()
    if error:
        assert "tensor 'model.0.weight'" in str(error)
        assert isinstance(error, tensorduct.TensorChangedError | dcp.CheckpointException)
    assert_saved(tmp_path, expected if error else at_call)


def test_a_step_waits_for_the_disk_if_the_snapshot_has_no_room(tmp_path):
    need_gpu()
    training = Training("cuda", 2048)
    expected = copy.deepcopy(training.state())
    pending = tensorduct.save_async(
        training.state(), tmp_path / "state.pt", optimizer=training.optimizer, budget="8MiB"
    )
    training.optimizer.step(training.passes)
    pending.result()
    assert "the step waited for the disk" in str(pending.report)
    assert_saved(tmp_path, expected)


def test_what_is_no_optimizer_is_refused(tmp_path):
    with pytest.raises(tensorduct.ArgumentError, match="optimizer is a Linear"):
        tensorduct.save_async({}, tmp_path / "a.pt", optimizer=torch.nn.Linear(1, 1))
    assert not list(tmp_path.iterdir())
