"""The `safe_open` stand-in reads ahead of a loop, and nobody else can tell."""

import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import bytes_of, need_gpu, write_random

import tensorduct
from tensorduct._frameworks import torch_adapter
from tensorduct._integration import read_ahead
from tensorduct.safetensors import safe_open

COUNT, BYTES = 40, 1 << 14
NAMES = [f"t{7 * number % COUNT:02}" for number in range(COUNT)]


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "m.safetensors"
    return path, write_random(path, dict.fromkeys(NAMES, ("U8", [BYTES])))


class Allocations:
    """Follows the tensors that loads make, and refuses more than `limit` at a time."""

    def __init__(self):
        self.made, self.limit = [], float("inf")

    @property
    def alive(self):
        return sum(each() is not None for each in self.made)


@pytest.fixture
def allocations(monkeypatch):
    seen, empty = Allocations(), torch_adapter.Allocator.empty

    def counted(*arguments):
        if seen.alive >= seen.limit:
            raise RuntimeError("out of memory")
        tensor, address = empty(*arguments)
        seen.made.append(weakref.ref(tensor))
        return tensor, address

    monkeypatch.setattr(torch_adapter.Allocator, "empty", counted)
    return seen


def opened(path, device="cpu"):
    return safe_open(path, "pt", device, backend="pread")


def check(file, contents, names):
    for name in names:
        assert bytes_of(file.get_tensor(name)) == contents[name], name


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
def test_a_loop_is_read_ahead_and_each_tensor_once(stored, device, allocations, order):
    with opened(stored[0], device) as file:
        names = getattr(file, order)()
        check(file, stored[1], names[:2])
        assert len(allocations.made) == 2
        assert bytes_of(file.get_slice(names[2])[:]) == stored[1][names[2]]
        assert len(allocations.made) > 3
        check(file, stored[1], names[3:])
        assert (len(allocations.made), allocations.alive) == (COUNT, 0)


@pytest.mark.parametrize("framework", ["np", "pt"])
def test_a_loop_over_mapped_misaligned_and_empty_tensors(tmp_path, framework):
    kinds = [("F32", [4]), ("U8", [4]), ("U8", [0]), ("I32", [])]
    layout = {name: kinds[number % 4] for number, name in enumerate(NAMES)}
    contents = write_random(tmp_path / "m", layout, 1)
    with safe_open(tmp_path / "m", framework) as file:
        check(file, contents, file.keys() + file.offset_keys())


@pytest.mark.parametrize("names", [NAMES[5:6], NAMES[::-1], NAMES[::2], NAMES[:1] * 5])
def test_other_orders_pay_for_what_they_ask_for(stored, allocations, names):
    with opened(stored[0]) as file:
        check(file, stored[1], names)
    assert len(allocations.made) == len(names)


def test_a_few_skipped_tensors_do_not_end_it(stored, allocations):
    with opened(stored[0]) as file:
        check(file, stored[1], [name for place, name in enumerate(NAMES) if place % 10 != 8])
    assert len(allocations.made) == COUNT


def test_wrong_predictions_become_rarer(stored, allocations):
    with opened(stored[0]) as file:
        check(file, stored[1], NAMES[:4] * 20)
    assert len(allocations.made) < 80 + COUNT


def test_memory_is_bounded_and_freed_on_leaving(stored, device, allocations, monkeypatch):
    monkeypatch.setattr(read_ahead, "_CAUTIOUS_BUDGET", 8 * BYTES)
    monkeypatch.setattr(read_ahead, "DEFAULT_BUDGET", 8 * BYTES)
    with opened(stored[0], device) as file:
        for name in NAMES[:20]:
            check(file, stored[1], [name])
            assert allocations.alive <= 8
        assert allocations.alive
        later = file.get_slice(NAMES[20])
    assert not allocations.alive
    assert bytes_of(later[...]) == stored[1][NAMES[20]]
    check(opened(stored[0], device), stored[1], NAMES[:5])  # and never closed
    assert not allocations.alive


def test_a_tensor_asked_for_twice_is_not_shared(stored, device):
    chance = random.Random(0)
    with opened(stored[0], device) as file:
        place = 0
        for _ in range(400):
            place = (place + chance.choice([1] * 20 + [0, 0, 2, -1, -5])) % COUNT
            tensor = file.get_tensor(NAMES[place])
            assert bytes_of(tensor) == stored[1][NAMES[place]]
            tensor.zero_()


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_running_out_of_memory_ahead_raises_nothing(stored, allocations, limit):
    allocations.limit = limit
    with opened(stored[0]) as file:
        check(file, stored[1], [name for name in NAMES for _ in range(2)])
        allocations.limit = 0
        with pytest.raises(tensorduct.OutOfMemoryError, match=NAMES[0]):
            file.get_tensor(NAMES[0])


def test_only_who_asks_for_a_damaged_tensor_gets_an_error(stored, tmp_path):
    contents, path = stored[1], tmp_path / "m.pt"
    torch.save(tensorduct.load(stored[0]), path)
    data = bytearray(path.read_bytes())
    data[data.index(contents[NAMES[20]])] ^= 1
    path.write_bytes(data)
    with safe_open(path, "pt") as file:
        check(file, contents, NAMES[:20])
        with pytest.raises(tensorduct.Error, match="CRC"):
            file.get_tensor(NAMES[20])
        check(file, contents, NAMES[21:])


def test_threads_and_a_forked_child_may_share_the_file(stored):
    with opened(stored[0]) as file:
        check(file, stored[1], NAMES[:5])
        if not (child := os.fork()):
            status = 1
            try:
                rest = NAMES[5:]
                status = any(bytes(file.get_tensor(n).numpy()) != stored[1][n] for n in rest)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: check(file, stored[1], NAMES), range(4)))


def test_a_tensor_follows_the_mode_of_its_own_call(stored):
    with opened(stored[0]) as file:
        with torch.inference_mode():
            assert all(file.get_tensor(name).is_inference() for name in NAMES[:5])
        assert not any(file.get_tensor(name).is_inference() for name in NAMES[5:])


def test_a_tensor_belongs_to_the_stream_of_its_own_call(stored):
    need_gpu()
    with opened(stored[0], "cuda") as file, torch.cuda.stream(torch.cuda.Stream()):
        check(file, stored[1], NAMES[:5])
        with torch.cuda.stream(other := torch.cuda.Stream()):
            tensor = file.get_tensor(NAMES[5])
    (owner,) = (
        segment["stream"]
        for segment in torch.cuda.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    )
    assert owner == other.cuda_stream


@pytest.mark.models
def test_a_real_models_tensors_are_the_originals(device):
    import huggingface_hub
    import safetensors

    path = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with opened(path, device) as file, safetensors.safe_open(path, "pt") as original:
        for name in file.keys():  # noqa: SIM118
            assert file.get_tensor(name).cpu().equal(original.get_tensor(name))
