"""What test_ranks.py runs: each `check_` function, on every rank of a real process group.

usage: loading_ranks.py FOLDER BACKEND RANKS DEVICE
"""

import datetime
import functools
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import imitated_hub
import pytest
import safetensors.torch
import torch
import torch.distributed as distributed
from samples import bytes_read, described, same_values, write_random
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tensorduct
from tensorduct.fastsafetensors import ParallelLoader, SafeTensorsFileLoader, fastsafe_open
from tensorduct.vllm import _weights

FOLDER, BACKEND, SIZE, DEVICE = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
MODEL, SMALL, QUANTISED = FOLDER / "model", FOLDER / "small", FOLDER / "quantised"
PICKLED, DAMAGED = FOLDER / "sound.pt", FOLDER / "damaged.pt"
# Several rounds, so that shares cut tensors anywhere.
BUDGET = 4 << 20


def write_files():
    layout = {"scalar": ("F64", []), "empty": ("F32", [0, 3]), "huge": ("F32", [1, 7, 301, 703])}
    layout |= {f"layer.{number}": ("BF16", [33, 1001]) for number in range(40)}
    write_random(MODEL, layout | {"ids": ("I16", [9]), "last": ("F32", [0])}, misalignment=1)
    write_random(SMALL, {"a": ("F32", [10, 7]), "b": ("F32", [10, 2]), "c": ("I16", [3, 5])})
    write_random(QUANTISED, {"w8": ("F8_E4M3", [64, 9]), "flag": ("BOOL", [3]), "u": ("U16", [5])})
    torch.save({"first": torch.rand(9), "cut": torch.rand(300, 1000)}, PICKLED)
    data = bytearray(PICKLED.read_bytes())
    data[len(data) // 2] ^= 1
    DAMAGED.write_bytes(data)


@functools.cache
def reference(path):
    return safetensors.torch.load(path.read_bytes())


def total(number, group):
    numbers = [None] * group.size()
    distributed.all_gather_object(numbers, number, group)
    return sum(numbers)


def share_once(group):
    expected, before = described(reference(MODEL)), bytes_read()
    found = dict(tensorduct.stream(MODEL, DEVICE, budget=BUDGET, group=group, route="cached"))
    own = bytes_read() - before
    assert list(found) == list(tensorduct.open(MODEL))
    assert described(found) == expected
    assert {each.device.type for each in found.values()} == {DEVICE}
    size, reported = MODEL.stat().st_size, tensorduct.last_report().bytes
    assert total(reported, group) == sum(len(each[2]) for each in expected.values())
    assert reported <= 1.05 * size / group.size()
    return total(own, group) / size


def check_each_byte_is_read_once(rank, world):
    share_once(world)  # imports, which read too
    assert 0.99 <= share_once(world) <= 1.05
    stream = torch.cuda.Stream() if DEVICE == "cuda" else None
    found = tensorduct.load(QUANTISED, DEVICE, group=world, stream=stream)
    assert described(found) == described(reference(QUANTISED))
    assert tensorduct.load(SMALL, DEVICE, [], group=world) == {}


def check_ranks_that_opened_different_saves_fail(rank, world):
    if SIZE == 1:
        return
    for path in FOLDER / "twice.safetensors", FOLDER / "twice.zarr":
        for turn in range(2):
            if rank == 0:
                tensorduct.save({"w": torch.full((999,), turn)}, path, durable=False)
            total(0, world)
            if turn == min(rank, 1):
                checkpoint = tensorduct.open(path)
            total(0, world)
        with pytest.raises(tensorduct.StorageError, match="replaced after it was opened"):
            tensorduct.load(checkpoint, DEVICE, group=world)


def check_all_ranks_take_one_commit_of_a_moving_branch(rank, world):
    """Each rank has a hub of its own, whose branch is at that rank's commit."""
    with imitated_hub.serving_hub() as hub:
        values = [torch.full([1 << 18], float(each)) for each in range(SIZE)]
        commits = [hub.push({"m.safetensors": safetensors.torch.save({"w": w})}) for w in values]
        hub.references["models/org/name", "main"] = commits[rank]
        url = "hf://org/name/m.safetensors"
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": "no-home", "no_proxy": "*"}
        with mock.patch.dict(os.environ, variables):
            assert tensorduct.load(url, DEVICE, group=world)["w"].cpu().equal(values[0])
            filled = {"w": values[0].to(DEVICE) - 1}
            tensorduct.load_into(url, filled, group=world)
            assert filled["w"].cpu().equal(values[0])
            with fastsafe_open({SIZE - 1: [url]}, pg=world, device=DEVICE) as files:
                assert files.get_tensor("w").cpu().equal(values[0])
            if SIZE > 1:
                with pytest.raises(tensorduct.ArgumentError, match="another commit"):
                    tensorduct.load(tensorduct.open(url), DEVICE, group=world)


def check_a_damaged_storage_fails_every_rank(rank, world):
    assert described(tensorduct.load(PICKLED, DEVICE, group=world)) == described(
        torch.load(PICKLED)
    )
    with pytest.raises(tensorduct.Error, match="is damaged"):
        tensorduct.load(DAMAGED, DEVICE, group=world)
    assert list(tensorduct.load(DAMAGED, DEVICE, ["first"], group=world)) == ["first"]


def check_a_subgroup_needs_no_other_rank(rank, world):
    members = range(1, SIZE, 2) or range(1)
    group = distributed.new_group(list(members))
    if rank in members:
        assert 0.99 <= share_once(group) <= 1.05
    else:
        with pytest.raises(ValueError, match="must be a process group with this rank"):
            tensorduct.load(MODEL, DEVICE, group=group)


def check_casts_orders_and_budgets(rank, world):
    names = ["layer.7", "huge", "ids", "scalar", "layer.3"]
    with tensorduct.open(MODEL, DEVICE) as checkpoint:
        found = dict(checkpoint.stream(None, names, "float16", budget=BUDGET << rank, group=world))
    assert list(found) == names
    assert described(found) == described(tensorduct.load(MODEL, "cpu", names, "float16"))


def check_load_into_shares_whole_tensors(rank, world):
    expected = dict(reference(MODEL))
    tensors = {name: torch.zeros_like(each, device=DEVICE) for name, each in expected.items()}
    tensors["layer.0"] = torch.zeros(1001, 33, device=DEVICE).T
    expected["layer.0"] = expected["layer.0"].float()
    tensors["layer.1"], expected["layer.1"] = tensors["layer.1"][0], expected["layer.1"][rank]
    outcome = tensorduct.load_into(MODEL, tensors, slices={"layer.1": rank}, group=world)
    assert outcome == ([], [])
    assert total(tensorduct.last_report().bytes, world) <= MODEL.stat().st_size
    assert all(same_values(tensors[name], each) for name, each in expected.items())


def check_a_failure_of_one_rank_is_raised_by_all(rank, world):
    is_culprit = rank == SIZE - 1
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tensorduct.stream(FOLDER / "nowhere" if is_culprit else MODEL, DEVICE, group=world)
    with pytest.raises(ValueError, match="device is 'abacus'"):
        tensorduct.load(MODEL, "abacus" if is_culprit else DEVICE, group=world)
    with pytest.raises(ValueError, match="whole tensors"):
        tensorduct.load(SMALL, DEVICE, slices=0 if is_culprit else None, group=world)
    with pytest.raises(ValueError, match=r"small: tensor 'c': it is int16"):
        tensorduct.load_into(SMALL, {"c": torch.zeros(1)} if is_culprit else {}, False, group=world)
    if SIZE > 1:
        with pytest.raises(ValueError, match=f"rank {SIZE - 1} of the group asks for other names"):
            tensorduct.load(SMALL, DEVICE, "a" if is_culprit else "b", group=world)
    copy = FOLDER / f"copy-{rank}"
    copy.write_bytes(MODEL.read_bytes())
    pairs = tensorduct.stream(copy, DEVICE, budget=BUDGET, group=world)
    next(pairs)
    if is_culprit:
        os.truncate(copy, 4096)
    with pytest.raises(tensorduct.StorageError, match=f"copy-{SIZE - 1}"):
        list(pairs)


def check_leaving_early(rank, world):
    for name, _ in tensorduct.stream(MODEL, DEVICE, budget=BUDGET, group=world):
        if name == "layer.3":
            break
    tensorduct.stream(MODEL, DEVICE, group=world)
    pairs = tensorduct.stream(MODEL, DEVICE, budget=BUDGET, group=world)
    if rank == 0:
        next(pairs)
        pairs.close()
    else:
        with pytest.raises(tensorduct.CancelledError, match=r"rank 0 .* left the stream early"):
            list(pairs)
    pairs = tensorduct.stream(MODEL, DEVICE, budget=BUDGET, group=world)
    found = list(pairs) if rank else [next(pairs) for _ in reference(MODEL)]
    assert len(found) == len(reference(MODEL))


def check_dtensors_read_only_their_shards(rank, world):
    if DEVICE == "cuda" and BACKEND == "gloo":
        return
    grid = init_device_mesh(DEVICE, (2, 2) if SIZE == 4 else (1, SIZE))
    layouts = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(1), Shard(1))]
    layouts += [(_StridedShard(0, split_factor=2), Shard(0))]
    layouts += [(Replicate(), _StridedShard(1, split_factor=2))]
    for placements in layouts:
        spread = functools.partial(
            distribute_tensor, device_mesh=grid, placements=placements, src_data_rank=None
        )
        expected = {name: spread(each) for name, each in reference(SMALL).items()}
        tensors = {name: torch.zeros_like(each) for name, each in expected.items()}
        assert tensorduct.load_into(SMALL, tensors | {"tied": tensors["b"].detach()}) == ([], [])
        shards = {name: each.to_local() for name, each in tensors.items()}
        assert described(shards) == described({n: each.to_local() for n, each in expected.items()})
        assert tensorduct.last_report().bytes == sum(each.nbytes for each in shards.values())

        index, half = (None, slice(1, None, 2), 3), spread(torch.zeros(1, 5, dtype=torch.float16))
        tensorduct.load_into(SMALL, {"a": half}, False, slices=index, group=world)
        assert same_values(half.to_local(), spread(reference(SMALL)["a"][index].half()).to_local())
    partial = DTensor.from_local(torch.zeros(10, 7), grid, (Partial(), Replicate()))
    with pytest.raises(NotImplementedError, match=r"tensor 'a': .* partial values"):
        tensorduct.load_into(SMALL, {"a": partial}, False)


def check_fsdp(rank, world):
    if DEVICE == "cuda" and BACKEND == "gloo":
        return
    from torch.distributed.fsdp import fully_shard

    mesh, path = init_device_mesh(DEVICE, (SIZE,)), FOLDER / f"linear-{rank}"
    torch.manual_seed(0)
    original, inputs = torch.nn.Linear(6, 5, device=DEVICE), torch.randn(2, 6, device=DEVICE)
    safetensors.torch.save_model(original, path)
    model = fully_shard(torch.nn.Linear(6, 5, device="meta"), mesh=mesh).to_empty(device=DEVICE)
    assert tensorduct.load_into(path, model) == ([], [])
    assert model(inputs).equal(original(inputs))


def check_fastsafetensors(rank, world):
    expected = reference(SMALL) | reference(QUANTISED)
    files = {SIZE - 1: [str(SMALL)]}
    files.setdefault(0, []).append(str(QUANTISED))
    with fastsafe_open(files, pg=world, device=DEVICE) as opened:
        found = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    assert described(found) == described(expected)
    found = ParallelLoader(world, [SMALL, QUANTISED], device=DEVICE).iterate_weights()
    assert described(dict(found)) == described(expected)

    def shard(name, dim):
        block = -(-expected[name].shape[dim] // SIZE)
        return expected[name][(slice(None),) * dim + (slice(rank * block, (rank + 1) * block),)]

    loader = SafeTensorsFileLoader(world, DEVICE)
    loader.add_filenames(files)
    buffer = loader.copy_files_to_device()
    for name, dim in ("a", 0), ("a", 1), ("c", 0), ("w8", 1):
        assert same_values(buffer.get_sharded(name, dim), shard(name, dim))
    joined = torch.cat([shard("a", 1), shard("b", 1)], 1)
    assert same_values(buffer.get_multi_cols(["a", "b"], 1).get_raw(), joined)
    pushed = buffer.push_tensor("c", 0)
    assert same_values(pushed, expected["c"]) if rank == 0 else pushed is None
    with pytest.raises(FileNotFoundError, match="nowhere"):
        fastsafe_open(str(SMALL) if rank else "nowhere", pg=world, device=DEVICE)


def check_a_server_keeps_what_would_crowd_its_gpu_on_the_host(rank, world):
    """The rank with the least room decides for all."""
    free_bytes = _weights._free_bytes
    with mock.patch.object(
        _weights, "_free_bytes", lambda device: free_bytes(device) if rank else 8 << 20
    ):
        pairs = _weights.stream_weights(
            [QUANTISED, MODEL],
            torch.device(DEVICE),
            None,
            world,
            is_wanted=lambda name: not name.startswith("layer.") or name == f"layer.{rank}",
            is_own=lambda name: name.startswith("layer."),
            progress=False,
        )
        found = dict(pairs)
    assert list(found)[:3] == sorted(reference(QUANTISED))
    assert list(found)[-1] == "huge"
    assert [each.device.type for each in found.values()] == 8 * [DEVICE] + ["cpu"]
    expected = reference(QUANTISED) | reference(MODEL)
    assert described(found) == described({name: expected[name] for name in found})


def run_rank(rank):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed.init_process_group(
        BACKEND, f"file://{FOLDER}/rendezvous", datetime.timedelta(seconds=40), SIZE, rank
    )
    for name, check in globals().items():
        if name.startswith("check_"):
            check(rank, distributed.group.WORLD)
            assert total(1, distributed.group.WORLD) == SIZE, "the group is still in step"
            if rank == 0:
                print(name, flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    write_files()
    torch.set_num_threads(1)
    # Forked, so that torch is imported once.
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(rank,)) for rank in range(SIZE)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
