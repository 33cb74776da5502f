"""Jobs of several ranks for test_dcp.py and test_dcp_format.py.
usage: dcp_ranks.py FOLDER [format]"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # or every forked rank imports it for itself
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorduct
import tensorduct.dcp as ours

FOLDER = Path(sys.argv[1])


def whole(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (101, 300), "columns": (64, 70), "same": (9,), "tiny": (1, 4)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def spread(seed, placements):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    pairs = zip(whole(seed).items(), placements, strict=True)
    return {name: distribute_tensor(each, mesh, [place]) for (name, each), place in pairs} | {
        "step": seed
    }


def save(seed=1):
    state = spread(seed, [Shard(0), Shard(1), Replicate(), Shard(0)])
    stock.save(state, storage_writer=stock.FileSystemWriter(FOLDER / "stock"))
    pending = stock.async_save(state, storage_writer=ours.FileSystemWriter(FOLDER / "ours"))
    state["rows"].zero_()
    pending.result()


def load(seed=1):
    for module, name in (stock, "ours"), (ours, "stock"), (ours, "ours"):
        state = spread(0, [Shard(1), Shard(1), Shard(0), Replicate()])
        stock.load(state, storage_reader=module.FileSystemReader(FOLDER / name))
        assert state.pop("step") == seed
        assert all(torch.equal(state[key].full_tensor(), each) for key, each in whole(seed).items())


class DyingWriter(ours.FileSystemWriter):
    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        if dist.get_rank() == 1:
            os.kill(os.getpid(), 9)
        return written


def die():
    state = spread(2, [Shard(0)] * 4)
    stock.save(state, storage_writer=DyingWriter(FOLDER / "ours"))


def join(job, rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    job()
    dist.barrier()
    dist.destroy_process_group()


def launch(job, ranks):
    """Forked, so that torch is imported once."""
    store = FOLDER / f"store-{os.urandom(4).hex()}"
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=join, args=(job, rank, ranks, store)) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def data_files():
    return len(list((FOLDER / "ours").glob("*.distcp")))


def save_on_a_grid():
    mesh = init_device_mesh("cpu", (2, 2))
    placements = [Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)], [Shard(0)] * 2
    pairs = zip(whole(1).items(), placements, strict=True)
    state = {name: distribute_tensor(each, mesh, places) for (name, each), places in pairs}
    stock.save(state, checkpoint_id=FOLDER / "grid")
    stock.save(state, checkpoint_id=FOLDER / "alone", use_collectives=False)
    stock.save(state, storage_writer=ours.FileSystemWriter(FOLDER / "own"), use_collectives=False)


def load_as_a_format():
    for name in "stock", "ours", "grid", "alone", "own":
        state = spread(0, [Shard(1), Shard(0), Shard(0), Replicate()])
        del state["step"]
        tensorduct.load_into(FOLDER / name, state)
        shared = tensorduct.load(FOLDER / name, "cpu", group=dist.group.WORLD)
        for key, each in whole(1).items():
            assert torch.equal(state[key].full_tensor(), each)
            assert torch.equal(shared[key], each)


def compare_with_torch():
    for name in "stock", "ours", "grid":
        dcp_to_torch_save(FOLDER / name, FOLDER / "theirs.pt")
        tensorduct.convert(FOLDER / name, FOLDER / "ours.pt")
        expected, found = torch.load(FOLDER / "theirs.pt"), torch.load(FOLDER / "ours.pt")
        assert found.keys() == expected.keys() - {"step"}
        assert all(torch.equal(each, expected[key]) for key, each in found.items())


assert launch(save, 2) == [0, 0]
if sys.argv[2:] == ["format"]:
    assert launch(save_on_a_grid, 4) == [0] * 4
    assert launch(load_as_a_format, 2) == [0, 0]
    compare_with_torch()
    sys.exit()
assert launch(load, 3) == [0, 0, 0]
needed = data_files()
for _ in range(2):
    assert launch(die, 2) == [1, -9]
    assert needed < data_files() <= 2 * needed
assert launch(load, 2) == [0, 0]
assert launch(lambda: save(3), 2) == [0, 0]
assert data_files() == needed
assert launch(lambda: load(3), 1) == [0]
