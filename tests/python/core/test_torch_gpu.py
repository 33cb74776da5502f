"""PyTorch's allocators and streams, on a real GPU."""

import pytest
import torch
from samples import contents_of, entry, file_bytes, need_gpu, run_python, write_random

import tensorduct

BUSY_CYCLES = 400_000_000


@pytest.fixture(autouse=True)
def gpu():
    need_gpu()


@pytest.mark.parametrize("how", ["default", "current", "argument", "handle"])
def test_a_reused_block_is_not_overwritten_under_a_queued_kernel(tmp_path, how):
    size = 8 << 20
    contents = write_random(tmp_path / "file", {"a": ("U8", [size])})
    stream = torch.cuda.default_stream() if how == "default" else torch.cuda.Stream()
    tensorduct.load(tmp_path / "file", "cuda")
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        old = torch.ones(size, dtype=torch.uint8, device="cuda")
        copy = torch.zeros_like(old)
        address = old.data_ptr()
        torch.cuda._sleep(BUSY_CYCLES)
        copy.copy_(old)
        del old
    option = {"argument": stream, "handle": stream.cuda_stream}.get(how)
    with torch.cuda.stream(stream if how == "current" else None):
        tensors = tensorduct.load(tmp_path / "file", "cuda", stream=option)
    assert tensors["a"].data_ptr() == address
    assert contents_of(tensors) == contents
    assert copy.eq(1).all()


def test_load_into_runs_after_queued_writes(model):
    tensors = tensorduct.load(model[0], "cuda")
    tensors["w"].zero_()
    torch.cuda._sleep(BUSY_CYCLES)
    tensors["w"].zero_()
    tensorduct.load_into(model[0], tensors)
    assert contents_of(tensors) == model[1]


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(tmp_path, allocator):
    code = """
import sys, torch, tensorduct
from samples import contents_of, write_random
layout = {f"t{n}": ("U8", [70_000_001 if n % 100 == 0 else 30_001]) for n in range(300)}
contents = write_random(sys.argv[1], layout, misalignment=1)
for route in "cached", "uncached":
    with torch.cuda.stream(torch.cuda.Stream() if route == "cached" else None):
        assert contents_of(tensorduct.load(sys.argv[1], 0, route=route)) == contents
backend = torch.cuda.get_allocator_backend()
print(backend if backend != "native" else torch.cuda.memory_snapshot()[0]["is_expandable"])
"""
    said = run_python(code, tmp_path / "file", PYTORCH_CUDA_ALLOC_CONF=allocator).stdout
    assert said.strip() == allocator.partition(":")[2]


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_gpu_memory_runs_out(tmp_path, model, framework):
    module = pytest.importorskip(framework)
    used = (
        getattr(module.cuda, "memory_allocated", None)
        or module.get_default_memory_pool().used_bytes
    )
    small, size = 64 << 20, 1 << 40
    header = {
        "fits": entry("U8", [small], [0, small]),
        "big": entry("U8", [size], [small, small + size]),
    }
    with (tmp_path / "huge").open("wb") as file:
        file.write(file_bytes(header))
        file.truncate(file.tell() + small + size)
    before = used()
    with pytest.raises(
        tensorduct.OutOfMemoryError, match=r"huge: tensor 'big'.*out of memory"
    ) as error:
        tensorduct.load(tmp_path / "huge", "cuda", framework=framework)
    assert used() == before  # although `error` still holds the traceback
    assert isinstance(error.value, torch.cuda.OutOfMemoryError) == (framework == "torch")
    assert contents_of(tensorduct.load(model[0], "cuda", framework=framework)) == model[1]


@pytest.mark.parametrize("name", ["file", "compressed.zarr"])
def test_a_load_in_the_background_leaves_a_graph_capture_alone(tmp_path, configure, name):
    contents = write_random(tmp_path / "file", {"a": ("U8", [64 << 20])})
    tensorduct.convert(tmp_path / "file", tmp_path / "compressed.zarr", compress=True)
    configure(decode_on="gpu")  # which also unloads the kernels
    into, counter = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda"), torch.zeros(1).cuda()
    graph, busy = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    counter += 1
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(BUSY_CYCLES)
        future = tensorduct.load_into_async(tmp_path / name, {"a": into})
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        counter += 1
        future.result()
        graph.capture_end()
    graph.replay()
    assert (counter.item(), contents_of({"a": into})) == (2, contents)
