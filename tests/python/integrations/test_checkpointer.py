import os
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from held_saves import HeldSaves, changed
from samples import need_gpu, run, run_python

import tensorduct
from tensorduct import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


def state_of(value, device="cpu"):
    return {"model": {"w": torch.full((300,), float(value), device=device)}, "step": value}


@pytest.fixture(params=["file", "sharded"])
def group(request, monkeypatch):
    if request.param == "file":
        yield None
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def saves(monkeypatch):
    held = HeldSaves()
    monkeypatch.setattr("tensorduct._checkpointer.checkpointer.save_async", held)
    yield held
    held.go.set()


def names_in(folder):
    return sorted(name.removesuffix(".pt") for name in os.listdir(folder))


def test_the_latest_are_kept_and_stock_readers_open_them(tmp_path, group, device):
    with Checkpointer(tmp_path / "a/run", keep=2, group=group) as checkpoints:
        assert (checkpoints.steps, checkpoints.load()) == ([], None)
        for step in 0, 9, 10:
            state = state_of(step, device)
            checkpoints.save(step, state)
            state["model"]["w"].zero_()
        torch.testing.assert_close(checkpoints.load(map_location=device), state_of(10, device))
    assert checkpoints.steps == [9, 10]
    assert names_in(tmp_path / "a/run") == ["step-10", "step-9"]
    torch.testing.assert_close(checkpoints.load(9, map_location="cpu"), state_of(9))
    with pytest.raises(tensorduct.MissingFileError, match=r"has steps \[9, 10\], not 0"):
        checkpoints.load(0)
    with pytest.raises(tensorduct.ArgumentError, match="closed"):
        checkpoints.save(11, {})
    if group:
        dcp.load(state := state_of(0), checkpoint_id=tmp_path / "a/run/step-9")
    else:
        state = torch.load(tmp_path / "a/run/step-9.pt", "cpu")
    torch.testing.assert_close(state, state_of(9))


@pytest.mark.parametrize(
    ("keep", "step", "steps", "abandoned"),
    [
        (None, 15, [10, 15], [20, 30]),
        (3, 15, [10, 15], [30]),
        (3, 20, [10, 20], [30]),
        (3, 30, [10, 20, 30], []),
        (1, 5, [5], []),
    ],
)
def test_a_rollback_makes_its_step_the_latest(tmp_path, group, keep, step, steps, abandoned):
    with Checkpointer(tmp_path, keep=keep, group=group) as checkpoints:
        for each in 10, 20, 30:
            checkpoints.save(each, state_of(each))
        checkpoints.save(step, state_of(-1)).result()
        assert checkpoints.steps == steps
        assert checkpoints.load()["step"] == -1
    set_aside = [name for name in names_in(tmp_path) if not name.startswith("step-")]
    assert set_aside == [f"abandoned-step-{each}" for each in abandoned]


def test_a_step_can_be_abandoned_twice(tmp_path, group):
    with Checkpointer(tmp_path, group=group) as checkpoints:
        for step in 2, 1, 2, 1:
            checkpoints.save(step, state_of(step))
    assert names_in(tmp_path) == ["abandoned-2-step-2", "abandoned-step-2", "step-1"]
    with Checkpointer(tmp_path, keep=1, group=group) as checkpoints:
        checkpoints.save(3, state_of(3))
    assert names_in(tmp_path) == ["step-3"]


def test_a_restart_that_has_not_loaded_cannot_roll_back(tmp_path, group):
    with Checkpointer(tmp_path, group=group) as checkpoints:
        checkpoints.save(100, state_of(100))
    with Checkpointer(tmp_path, keep=1, group=group) as checkpoints:
        with pytest.raises(tensorduct.ArgumentError, match=r"up to step 100; call load\(\)"):
            checkpoints.save(0, state_of(0))
        assert checkpoints.load()["step"] == 100
        checkpoints.save(0, state_of(0))
    assert checkpoints.steps == [0]


def test_only_one_saves_into_a_folder_at_a_time(tmp_path, group):
    with Checkpointer(tmp_path, group=group) as second:
        with Checkpointer(tmp_path, group=group) as first:
            first.save(1, state_of(1)).result()
            assert second.load()["step"] == 1
            with pytest.raises(tensorduct.ArgumentError, match="another Checkpointer saves"):
                second.save(2, state_of(2))
        second.save(2, state_of(2))
    assert second.steps == [1, 2]


@pytest.mark.parametrize("group", ["sharded"], indirect=True)
def test_saving_a_step_again_warns_of_its_old_export(tmp_path, group):
    with Checkpointer(tmp_path, group=group) as checkpoints:
        checkpoints.save(1, state_of(1)).result()
        tensorduct.convert(tmp_path / "step-1", tmp_path / "step-1/model.safetensors", part="model")
        with pytest.warns(RuntimeWarning, match="model.safetensors is older than this save"):
            checkpoints.save(1, state_of(2)).result()


@pytest.mark.parametrize("group", ["sharded"], indirect=True)
def test_a_sharded_state_comes_back_equal(tmp_path, group):
    def scheduler():
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD([torch.zeros(1)]), [5])

    state = {"scheduler": scheduler().state_dict(), "empty": {}, 7: {(1, 2): [{}, {None: 3}]}}
    state |= {"best": {1: 0.5, "w": torch.tensor(3)}, "list": [torch.tensor(1), torch.tensor(2)]}
    into = {"scheduler": scheduler().state_dict(), "empty": {}, 7: None, "best": {}}
    into["list"] = [first := torch.tensor(0)]
    with Checkpointer(tmp_path, group=group) as checkpoints:
        checkpoints.save(1, state)
        assert checkpoints.load() == state
        assert list(checkpoints.load()["scheduler"]["milestones"].elements()) == [5]
        assert checkpoints.load(into=into) == state == into
        assert into["list"][0] is first
        checkpoints.save(2, into)
        assert checkpoints.load(into={"scheduler": scheduler()})["scheduler"].milestones == {5: 1}
        with pytest.raises(tensorduct.ArgumentError, match=r"`into` has 'best\.other'"):
            checkpoints.load(into={"best": {"other": 1}})
    dcp.load(stock := {"best": {"w": torch.tensor(0)}}, checkpoint_id=tmp_path / "step-2")
    assert stock["best"]["w"] == 3


def test_only_its_own_files_are_removed(tmp_path, group):
    theirs = ["step-1-best.pt", "step-01.pt", "step-2.pt/x", "step-3/notes", "step-4/__0_0.distcp"]
    theirs += ["far/.metadata", "far/__0_0123456789ab_0.distcp", "step-7/notes"]
    leftovers = ["step-3/__1_0123456789ab_0.distcp", "step-5/.tensorduct-1.tmp/data"]
    leftovers += ["step-5/.metadata.tmp", "step-8/.metadata.removed", "step-8/__0_0.distcp"]
    for name in [*theirs, *leftovers, "step-7/.metadata", "step-7/__0_0.distcp"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "step-6").symlink_to("far")
    with Checkpointer(tmp_path, keep=1, group=group) as checkpoints:
        assert checkpoints.steps == [6, 7]
        assert all((tmp_path / name).exists() for name in leftovers)  # a reader removes nothing
        checkpoints.save(100, state_of(100))
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert {name for name in files if not name.startswith("step-100")} == set(theirs)
    assert not {"step-5", "step-6", "step-8"} & set(os.listdir(tmp_path))


def test_the_old_one_stays_and_the_next_save_waits_until_a_save_is_durable(tmp_path, saves):
    with Checkpointer(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, state_of(1)).result()
        saves.go.clear()
        pending = checkpoints.save(2, state_of(2))
        third = threading.Thread(target=checkpoints.save, args=[3, state_of(3)])
        third.start()
        third.join(0.1)
        assert (checkpoints.steps, len(saves.calls), pending.cancel()) == ([1], 2, False)
        saves.go.set()
        third.join()
    assert checkpoints.steps == [3]


@pytest.mark.parametrize("call", ["save", "load", "wait", "needs_retry", "close"])
def test_a_failed_save_is_raised_once_by_the_next_call(tmp_path, group, call):
    checkpoints = Checkpointer(tmp_path, keep=1, group=group)
    checkpoints.save(1, state_of(1))
    os.mkfifo(tmp_path / ("step-2" if group else "step-2.pt"))
    checkpoints.save(2, state_of(2)).exception()
    with pytest.raises((OSError, tensorduct.Error), match="step-2"):
        getattr(checkpoints, call)(*((3, state_of(3)) if call == "save" else ()))
    checkpoints.close()
    assert checkpoints.load()["step"] == 1


def test_exit_waits_for_a_save_and_warns_of_a_failure(tmp_path):
    code = """import os, sys, torch, tensorduct
good, bad = (tensorduct.Checkpointer(f"{sys.argv[1]}/{name}", keep=1) for name in ("good", "bad"))
os.mkfifo(sys.argv[1] + "/bad/step-1.pt")
for checkpoints, step in (good, 1), (bad, 1), (good, 2):
    checkpoints.save(step, {"w": torch.ones(1 << 22), "step": step})"""
    assert "a save failed unnoticed" in run_python(code, tmp_path).stderr
    assert os.listdir(tmp_path / "good") == ["step-2.pt"]


def test_after_an_early_change_it_asks_for_a_save_and_copies_up_front(tmp_path, saves):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    saves.errors[1] = changed()
    with Checkpointer(tmp_path, keep=1, optimizer=optimizer) as checkpoints:
        checkpoints.save(1, state_of(1)).result()
        assert not checkpoints.needs_retry()
        checkpoints.save(2, state_of(2)).exception()
        with pytest.warns(RuntimeWarning, match="'weight' changed"):
            assert checkpoints.needs_retry()
        assert (checkpoints.needs_retry(), checkpoints.steps) == (True, [1])
        checkpoints.save(3, state_of(3))
        assert not checkpoints.needs_retry()
    assert checkpoints.steps == [3]
    assert [is_overlapped for _, is_overlapped in saves.calls] == [True, True, False]


@pytest.mark.filterwarnings("ignore:tensor 'weight' changed")
def test_leaving_raises_an_early_change_that_no_save_made_good(tmp_path, saves):
    saves.errors[0] = changed()
    with pytest.raises(tensorduct.TensorChangedError), Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_of(1))


def test_wrong_arguments_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tensorduct.ArgumentError, match="s3://: pathlib drops one of the slashes"):
        Checkpointer(Path("s3://bucket/run"))
    with pytest.raises(tensorduct.UnsupportedError, match="can only be read"):
        Checkpointer("http://127.0.0.1:9/run").save(1, {})
    for wrong in {"keep": 0}, {"keep": True}, {"optimizer": 3}:
        with pytest.raises(tensorduct.ArgumentError, match=next(iter(wrong))):
            Checkpointer("run", **wrong)
    assert not os.listdir()
    with Checkpointer("run") as checkpoints:
        for step in -1, 1.5, "1":
            with pytest.raises(tensorduct.ArgumentError, match="step is"):
                checkpoints.save(step, {})
        checkpoints.save(1, state_of(1))
        with pytest.raises(tensorduct.ArgumentError, match="`into` is for"):
            checkpoints.load(into=state_of(0))


@pytest.mark.parametrize("group", ["sharded"], indirect=True)
def test_an_optimizers_state_is_never_silently_left_out(tmp_path, group):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    fresh = {"optimizer": optimizer.state_dict()}
    weight.sum().backward()
    optimizer.step()
    with Checkpointer(tmp_path, group=group) as checkpoints:
        checkpoints.save(1, {"optimizer": optimizer.state_dict(), "step": 1})
        with pytest.raises(tensorduct.ArgumentError, match="that state is empty in `into`"):
            checkpoints.load(into=fresh)
        assert checkpoints.load(into={"step": 0}) == {"step": 1}
        other = torch.optim.Adam([weight])
        other.load_state_dict(checkpoints.load()["optimizer"])
    torch.testing.assert_close(other.state[weight], optimizer.state[weight], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*copy every tensor")
@pytest.mark.parametrize("is_changed", [False, True])
def test_on_a_gpu_a_checkpoint_holds_the_values_at_its_call(tmp_path, group, is_changed):
    need_gpu()
    weights = [torch.zeros(32 << 20, device="cuda", requires_grad=True) for _ in range(8)]
    optimizer = torch.optim.SGD(weights, lr=1)
    for weight in weights:
        weight.grad = torch.full_like(weight, -1)
    state = {"model": {str(index): weight.detach() for index, weight in enumerate(weights)}}
    with Checkpointer(tmp_path, optimizer=optimizer, group=group) as checkpoints:
        for step in 1, 2:
            optimizer.step()
            if step == 1 or checkpoints.needs_retry():
                pending = checkpoints.save(step, state)
            if is_changed:
                for weight in reversed(weights):
                    weight.data.neg_()
                pending.exception()
                for weight in weights:
                    weight.data.neg_()
        loaded = checkpoints.load()
    [saved] = checkpoints.steps
    assert all((each == saved).all() for each in loaded["model"].values())
    if is_changed and saved == 1:
        pytest.skip("the copy ended before the change")
    assert saved == 1 + is_changed


@pytest.mark.parametrize(
    "job",
    [
        "ranks",
        *(
            pytest.param(job, marks=pytest.mark.training)
            for job in ("checkpointer", "fsdp2", "accelerate", "lightning")
        ),
    ],
)
def test_whole_runs(tmp_path, job):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run(sys.executable, Path(__file__).parents[1] / "training_runs.py", tmp_path, job, env=env)
