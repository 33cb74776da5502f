"""Whole runs for test_checkpointer.py, forked so that torch is imported once. Most are killed at
random moments and resumed. usage: training_runs.py FOLDER JOB"""

import concurrent.futures
import multiprocessing
import os
import pickle
import random
import re
import shutil
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo  # or every forked rank imports it for itself
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from held_saves import HeldSaves, changed
from samples import ROOT
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorduct
import tensorduct.dcp
from tensorduct._dcp._stager import _Arriving

FOLDER = Path(sys.argv[1])
STEPS = 30
sys.path.append(str(ROOT / "examples"))
warnings.simplefilter("ignore")


def join(job, folder, rank, ranks, store, output):
    os.dup2(output, 1)
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    job(folder)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def launch(job, folder, ranks=1, kill_after=None):
    """The losses that it prints, by step. `kill_after` counts steps."""
    store, (reading, output) = FOLDER / f"store-{os.urandom(4).hex()}", os.pipe()
    processes = [
        multiprocessing.get_context("fork").Process(
            target=join, args=(job, folder, rank, ranks, store, output)
        )
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    os.close(output)
    losses = {}
    with open(reading) as lines:
        for line in lines:
            losses.update(re.findall(r"step (\d+): loss (\S+)\n", line))
            if len(losses) == kill_after:
                time.sleep(random.uniform(0, 0.03))
                for process in processes:
                    process.kill()
    for process in processes:
        process.join()
        assert process.exitcode == 0 or (kill_after and process.exitcode in (1, -9))
    return {int(step): loss for step, loss in losses.items()}


def check_kills(jobs, ranks=1):
    """The jobs take turns. The last one also makes the uninterrupted run. Returns the folder."""
    folder, whole = (FOLDER / f"{name}-{os.urandom(4).hex()}" for name in ("killed", "whole"))
    expected = launch(jobs[-1], whole, ranks)
    assert list(expected) == list(range(1, STEPS + 1))
    starts = []
    for number, kill_after in enumerate([*(random.randint(4, 7) for _ in range(4)), None]):
        losses = launch(jobs[number % len(jobs)], folder, ranks, kill_after)
        assert losses.items() <= expected.items(), (losses, expected)
        starts.append(min(losses, default=STEPS))
    assert starts == sorted(starts)
    assert starts[-1] > 1
    return folder


def new_model():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 64), layer, torch.nn.Linear(64, 50))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        torch.manual_seed(dist.get_rank())
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def take_step(model, optimizer):
    words = torch.randint(50, (4, 8))
    loss = torch.nn.functional.cross_entropy(model(words).mT, words.roll(1, 1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def with_checkpointer(folder):
    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, random_key: torch.get_rng_state()}

    model, optimizer = new_model()
    group, rank = (dist.group.WORLD, dist.get_rank()) if dist.is_initialized() else (None, 0)
    random_key = f"random-{rank}"
    with tensorduct.Checkpointer(folder, keep=1, optimizer=optimizer, group=group) as checkpoints:
        done = max(checkpoints.steps, default=0)
        if done:
            loaded = checkpoints.load(into=state() if group else None)
            parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
            set_state_dict(model, optimizer, **parts)
            torch.set_rng_state(loaded[random_key])
        for step in range(done + 1, STEPS + 1):
            loss = take_step(model, optimizer)
            if rank == 0:
                print(f"step {step}: loss {loss}", flush=True)
            if step % 2 == 0 or checkpoints.needs_retry():
                checkpoints.save(step, state())
        checkpoints.save(STEPS, state())


def checkpointer():
    assert os.listdir(check_kills([with_checkpointer])) == ["step-30.pt"]
    assert os.listdir(check_kills([with_checkpointer], 2)) == ["step-30"]


def with_one_rank_failing(folder):
    class Broken:
        def state_dict(self):
            if dist.get_rank() == 1:
                raise KeyError("only here")
            return {}

        def load_state_dict(self, state):
            pass

    def stage(self, state):
        """As if one rank's copies had shown a change."""
        if dist.get_rank() == 0 or self.path.name != "step-2":
            return original(self, state)
        copies = concurrent.futures.Future()
        copies.set_exception(changed())
        return _Arriving(original(self, state), copies, None)

    original = tensorduct.dcp.FileSystemWriter.stage
    tensorduct.dcp.FileSystemWriter.stage = stage
    model, optimizer = new_model()
    options = {"keep": 1, "optimizer": optimizer, "group": dist.group.WORLD}
    with tensorduct.Checkpointer(folder, **options) as checkpoints:
        checkpoints.save(1, {"model": model})
        checkpoints.save(2, {"model": model})
        step = 2
        while not checkpoints.needs_retry():
            take_step(model, optimizer)
            step += 1
        assert checkpoints.steps == [1]
        checkpoints.save(step + 1, {"model": model})
        checkpoints.save(step + 2, {"broken": Broken()})
        with pytest.raises(KeyError, match="only here"):
            checkpoints.wait()
        assert checkpoints.steps == [step + 1]
        whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
        torch.testing.assert_close(checkpoints.load(), {"model": whole}, rtol=0, atol=0)
    other, _ = new_model()
    dcp.load({"model": other}, checkpoint_id=folder / f"step-{step + 1}")
    assert all(
        torch.equal(each.full_tensor(), whole[key]) for key, each in other.named_parameters()
    )


def with_a_part_of_the_ranks(folder):
    group = dist.new_group([1, 2])
    if rank := dist.get_rank():
        with tensorduct.Checkpointer(folder, group=group) as checkpoints:
            checkpoints.save(1, {str(rank): torch.tensor(rank)})
            assert checkpoints.load() == {"1": 1, "2": 2}
            checkpoints.save(2, {"by_rank": {rank: torch.tensor(rank)}})
            assert checkpoints.load() == {"by_rank": {1: 1, 2: 2}}
            own = checkpoints.load(into={"by_rank": {rank: torch.tensor(0)}})
            assert own == {"by_rank": {rank: rank}}


def ranks():
    launch(with_one_rank_failing, FOLDER / "failing", 2)
    launch(with_a_part_of_the_ranks, FOLDER / "part", 3)


def fsdp2():
    import checkpoint_fsdp2 as example

    def with_stock(folder):
        example.FileSystemReader = dcp.FileSystemReader
        example.FileSystemWriter = lambda path, optimizer: dcp.FileSystemWriter(path)
        example.train(folder, "cpu")

    check_kills([lambda folder: example.train(folder, "cpu"), with_stock], 2)


def accelerate():
    import checkpoint_accelerate as example

    def files_in(folder):
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))

    def with_stock(folder):
        example.train(folder, in_background=False)

    check_kills([example.train])
    ours, stock = FOLDER / "ours", FOLDER / "stock"
    expected = launch(with_stock, stock)
    assert launch(example.train, ours) == expected
    assert files_in(ours) == files_in(stock)
    for job, folder in (with_stock, ours), (example.train, stock):
        shutil.rmtree(folder / "step-30")
        assert launch(job, folder) == {step: expected[step] for step in (28, 29, 30)}


def lightning():
    from lightning.pytorch import Callback
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy
    from lightning_model import model_of, trainer_of

    from tensorduct.lightning import CheckpointIO, _update

    class Printing(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                step = trainer.global_step
                print(f"step {step}: loss {module.losses[step]}", flush=True)

    def train(folder, plugin, save_last=True, every=2):
        ddp = {"devices": 2, "strategy": DDPStrategy(cluster_environment=LightningEnvironment())}
        options = {"save_last": save_last, "trainer": ddp if dist.is_initialized() else None}
        trainer = trainer_of(
            folder, plugin, STEPS, Printing(), every_n_train_steps=every, **options
        )
        trainer.fit(model_of(), ckpt_path="last")
        return trainer

    def with_stock(folder):
        """Its saves are not safe from a kill, so it saves only if it starts the run."""
        train(folder, None, every=STEPS + 1 if folder.exists() else 2)

    def with_a_change(folder):
        _update.save_async = saves = HeldSaves()
        saves.errors[0] = changed()
        trainer = train(folder, CheckpointIO(), "link", every=16)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["global_step"]
        assert 16 < saved <= STEPS
        assert sorted(os.listdir(folder)) == ["last.ckpt", f"step={saved}.ckpt"]

    def with_lightnings_own_ranks(folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        plugin = pickle.loads(pickle.dumps(CheckpointIO()))  # as `ddp_spawn` does
        trainer = trainer_of(folder, plugin, 3, trainer={"devices": 2, "strategy": "ddp_fork"})
        trainer.fit(model := model_of())
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        torch.testing.assert_close(model.state_dict(), saved["state_dict"], rtol=0, atol=0)

    check_kills([lambda folder: train(folder, CheckpointIO(), "link")])
    check_kills([lambda folder: train(folder, CheckpointIO()), with_stock])
    check_kills([lambda folder: train(folder, CheckpointIO())], 2)
    launch(with_a_change, FOLDER / "changed", 2)
    launch(with_lightnings_own_ranks, FOLDER / "forked")


globals()[sys.argv[2]]()
