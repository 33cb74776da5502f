"""Jobs of several ranks that save to a bucket, each rank in a process of its own."""

import multiprocessing
import os
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorduct
from tensorduct.dcp import FileSystemReader, FileSystemWriter


def state_of(step, device="cpu", rows=30):
    weights = torch.arange(rows * 100.0, device=device).view(rows, 100) + step
    return {"model": {"w": weights}, "step": step}


def sharded(step, axis=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = distribute_tensor(state_of(step)["model"]["w"], mesh, [Shard(axis)])
    return {"model": {"w": weights}, "step": step}


def save_steps(url, options, steps, is_sharded=True):
    group = dist.group.WORLD if is_sharded else None
    with tensorduct.Checkpointer(url, keep=2, group=group, storage_options=options) as checkpoints:
        for step in steps:
            checkpoints.save(step, sharded(step) if is_sharded else state_of(step))


def load_step(url, options, step):
    with tensorduct.Checkpointer(url, group=dist.group.WORLD, storage_options=options) as run:
        state = run.load(into=sharded(0, axis=1))
    assert state["step"] == step
    assert torch.equal(state["model"]["w"].full_tensor(), state_of(step)["model"]["w"])


def save_dcp(url, options, step, **arguments):
    writer = FileSystemWriter(url, storage_options=options)
    dcp.save(sharded(step), storage_writer=writer, **arguments)


def load_dcp(url, options, step):
    state = sharded(0)
    dcp.load(state, storage_reader=FileSystemReader(url, storage_options=options))
    assert torch.equal(state["model"]["w"].to_local(), sharded(step)["model"]["w"].to_local())


def _join(rank, ranks, store, job, arguments, keywords):
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    job(*arguments, **keywords)
    dist.barrier()
    dist.destroy_process_group()


def launch(processes, ranks, job, *arguments, **keywords):
    """Fills `processes`, so that a relay can kill them, and returns whether all succeeded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "tensorduct.dcp"])
    with tempfile.TemporaryDirectory() as folder:
        common = ranks, f"{folder}/store", job, arguments, keywords
        processes += [context.Process(target=_join, args=(rank, *common)) for rank in range(ranks)]
        for each in processes:
            each.start()
        for each in processes:
            each.join()
    return not any(each.exitcode for each in processes)
