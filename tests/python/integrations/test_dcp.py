import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as stock
from samples import described, parameters, random_tensor, run

import tensorduct
import tensorduct.dcp as ours

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def state_on(device):
    weight = torch.randn(300, 500, device=device)
    return {
        "w": weight,
        "tied": weight,
        "turned": torch.randn(30, 50, device=device).T,
        "scalar": torch.randn(()),
        "empty": torch.zeros(0, 3, device=device),
        "newer": random_tensor("float8_e4m3fn", (7,), device),
        "wide": torch.randn(3, dtype=torch.complex128, device=device),
    }


def loaded_from(folder, like, module=ours, **options):
    state = copy.deepcopy(like)
    for tensor in state.values():
        tensor.untyped_storage().fill_(0)
    stock.load(state, storage_reader=module.FileSystemReader(folder), **options)
    return described(state)


def test_signatures():
    for name in ours.__all__:
        added = "optimizer", "storage_options"
        found = [each for each in parameters(getattr(ours, name)) if each[0] not in added]
        assert found == parameters(getattr(stock, name))


@pytest.mark.parametrize(
    ("writer", "options"), [(stock, {}), (ours, {}), (ours, {"single_file_per_rank": False})]
)
def test_each_reads_what_either_writes(tmp_path, device, writer, options):
    state = state_on(device)
    stock.save(state, storage_writer=writer.FileSystemWriter(tmp_path, **options))
    for reader in stock, ours:
        assert loaded_from(tmp_path, state, reader) == described(state)
    assert tensorduct.last_report().bytes >= state["w"].nbytes


def test_destinations_of_another_dtype_and_objects(tmp_path, device):
    weight = torch.randn(9, 4)
    saved = {"model": {"w": weight}, "optimizer": {"rates": [0.1, 0.2]}}
    stock.save(saved, storage_writer=ours.FileSystemWriter(tmp_path))
    state = {
        "model": {"w": torch.zeros(9, 4, dtype=torch.half, device=device)},
        "optimizer": {"rates": []},
    }
    stock.load(state, storage_reader=ours.FileSystemReader(tmp_path))
    assert torch.equal(state["model"]["w"].cpu(), weight.half())
    assert state["optimizer"] == saved["optimizer"]


def test_planners_that_transform(tmp_path):
    class Doubling(stock.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return tensor * 2

    class Halving(stock.DefaultLoadPlanner):
        scratch = torch.empty(5)

        def resolve_tensor(self, item):
            return self.scratch

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor / 2)

    state = {name: torch.randn(5) for name in "abc"}
    stock.save(state, storage_writer=ours.FileSystemWriter(tmp_path), planner=Doubling())
    assert loaded_from(tmp_path, state, planner=Halving()) == described(state)


def test_a_save_replaces_the_stock_writers_files_and_no_others(tmp_path):
    (tmp_path / "notes.distcp").touch()
    for module in stock, ours, ours:
        state = state_on("cpu")
        stock.save(state, storage_writer=module.FileSystemWriter(tmp_path))
        assert len(os.listdir(tmp_path)) == 3
        assert loaded_from(tmp_path, state, stock) == described(state)
    with pytest.raises(stock.CheckpointException, match="already exists"):
        stock.save(state, storage_writer=ours.FileSystemWriter(tmp_path, overwrite=False))


def test_the_stager_keeps_its_memory_from_one_writer_to_the_next(tmp_path, device):
    addresses = set()

    class Watched(ours.FileSystemWriter):
        def stage(self, state_dict):
            staged = super().stage(state_dict)
            assert staged["w"].is_pinned() == torch.cuda.is_available()
            addresses.add(staged["w"].data_ptr())
            return staged

    for number in range(3):
        state = state_on(device)
        expected = described(state)
        pending = stock.async_save(state, storage_writer=Watched(tmp_path / str(number)))
        state["w"].zero_()
        pending.result()
        assert loaded_from(tmp_path / str(number), state) == expected
    assert len(addresses) == 1


def test_memory_in_use_is_not_staged_into(tmp_path):
    writer = ours.FileSystemWriter(tmp_path)
    first = writer.stage({"w": torch.ones(9)})["w"][2:]
    writer.stage({"w": torch.zeros(9)})
    tensorduct.trim()
    assert first.tolist() == [1] * 7


@pytest.mark.skipif(torch.cuda.is_available(), reason="a child does not have pinned memory")
def test_a_forked_child_reads_staged_tensors(tmp_path):
    staged = ours.FileSystemWriter(tmp_path).stage({"w": torch.ones(9)})["w"]
    if not (child := os.fork()):
        os._exit(staged.tolist() != [1] * 9)
    assert os.waitpid(child, 0)[1] == 0


def test_the_stager_copies_any_layout(tmp_path, device):
    base = torch.randn(6, 5, 4, device=device)
    state = {
        "permuted": base.permute(1, 2, 0),
        "gaps": base[::2, 1:, ::3].permute(2, 0, 1),
        "expanded": base[0, 0].expand(3, 4),
        "conjugate": torch.randn(3, 2, dtype=torch.complex64, device=device).mH,
        "parameter": torch.nn.Parameter(torch.randn(3, 2, device=device).T),
        "scalar": torch.tensor(7, device=device),
        "empty": torch.empty(0, 3, device=device),
        "larger than a slab": torch.randn(9 << 20, device=device),
    }
    expected = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
    staged = ours.FileSystemWriter(tmp_path).stage(state)
    base.zero_()
    state["larger than a slab"].zero_()
    torch.testing.assert_close(staged, expected, rtol=0, atol=0)
    stock.save(staged, storage_writer=ours.FileSystemWriter(tmp_path))
    found = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in expected.items()}
    stock.load(found, storage_reader=stock.FileSystemReader(tmp_path))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_short_data_file_is_named(tmp_path):
    state = state_on("cpu")
    stock.save(state, storage_writer=ours.FileSystemWriter(tmp_path))
    [file] = tmp_path.glob("*.distcp")
    os.truncate(file, 10000)
    with pytest.raises(stock.CheckpointException, match=f"{file.name}: the file is truncated"):
        loaded_from(tmp_path, state)


def test_resharding_between_two_and_three_ranks_and_a_rank_that_dies(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run(sys.executable, Path(__file__).parents[1] / "dcp_ranks.py", tmp_path, env=env, timeout=200)
