"""Every call that reads or fills a caller's memory makes the same checks of it."""

import itertools

import numpy
import pytest
import torch
from samples import driver_environment, need_gpu, run_python
from torch._subclasses import FakeTensorMode

import tensorduct
from tensorduct._dcp import _stager
from tensorduct.deepspeed import aio_handle

COUNT = 2048


def resized(nbytes, device):
    tensor = torch.zeros(COUNT + 1, device=device)[1:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def fake(_):
    with FakeTensorMode():
        return torch.zeros(COUNT)


UNUSABLE = {
    "shrunk": (lambda device: resized(4 * COUNT, device), "larger than its storage"),
    "freed": (lambda device: resized(0, device), "larger than its storage"),
    "all zeros": (lambda _: torch._efficientzerotensor(COUNT), "memory"),
    "meta": (lambda _: torch.zeros(COUNT, device="meta"), "meta"),
    "fake": (fake, "no plain layout"),
    "sparse": (lambda _: torch.zeros(COUNT).to_sparse(), "no plain layout"),
    "lazy": (lambda _: torch.nn.UninitializedParameter(), "no memory yet"),
}


@pytest.fixture
def calls(tmp_path):
    """Those that fill a tensor, and those that read one."""
    path, raw, handle = tmp_path / "m.safetensors", tmp_path / "raw", aio_handle()
    tensorduct.save({"w": torch.ones(COUNT)}, path, durable=False)
    raw.write_bytes(bytes(4 * COUNT))
    with tensorduct.File(raw, "r+") as file:
        filling = [
            lambda tensor: tensorduct.load_into(path, {"w": tensor}),
            file.read,
            lambda tensor: file.read_batch([(torch.zeros(1), 0), (tensor, 0)]),
            lambda tensor: handle.sync_pread(tensor, raw),
        ]
        reading = [
            lambda tensor: tensorduct.save({"w": tensor}, path, durable=False),
            file.write,
            lambda tensor: file.write_batch([(torch.zeros(1), 4 * COUNT), (tensor, 0)]),
            lambda tensor: handle.sync_pwrite(tensor, raw),
        ]
        yield filling, reading


def assert_refused(calls, tensor, cause):
    for call in calls:
        with pytest.raises(tensorduct.Error, match=rf"(m\.safetensors|raw): .*{cause}"):
            call(tensor)


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_tensor_without_its_memory_is_refused(calls, device, kind):
    make, cause = UNUSABLE[kind]
    assert_refused(calls[0] + calls[1], make(device), cause)


def test_a_tensor_within_vmap_is_refused(calls):
    def check(row):
        assert_refused(calls[0] + calls[1], row, "cannot be reached")
        return row

    torch.vmap(check)(torch.zeros(2, COUNT))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_on_a_read_only_mapping_is_only_read(calls, tmp_path):
    numpy.save(tmp_path / "a.npy", numpy.full(COUNT, 2, "float32"))
    tensor = torch.from_numpy(numpy.load(tmp_path / "a.npy", mmap_mode="r"))
    assert_refused(calls[0], tensor, "read-only")
    for fill, read in zip(*calls, strict=True):
        read(tensor)
        fill(found := torch.from_numpy(numpy.zeros(COUNT, "float32")))
        assert found.equal(tensor)


def test_an_expanded_tensor_is_not_filled(calls, device):
    assert_refused(calls[0], torch.zeros(1, device=device).expand(COUNT), "elements share memory")


def test_a_mask_is_not_ignored(calls):
    array = numpy.ma.zeros(COUNT, "float32")
    calls[0][0](array)
    assert array.all()
    array[3] = numpy.ma.masked
    assert_refused(calls[0][:2] + calls[1][:2], array, "masked")


def test_exactly_the_layouts_whose_elements_collide_are_refused(tmp_path):
    stored = torch.arange(12, dtype=torch.int16).view(3, 2, 2)
    tensorduct.save({"w": stored}, tmp_path / "m.safetensors", durable=False)
    with tensorduct.open(tmp_path / "m.safetensors") as checkpoint:
        for strides in itertools.product([0, 1, 2, 3, 7], repeat=3):
            tensor = torch.zeros(40, dtype=torch.int16).as_strided(stored.shape, strides)
            if len(torch.arange(40).as_strided(stored.shape, strides).unique()) < 12:
                with pytest.raises(tensorduct.ArgumentError, match="elements share memory"):
                    tensorduct.load_into(checkpoint, {"w": tensor})
            else:
                tensorduct.load_into(checkpoint, {"w": tensor})
                assert tensor.equal(stored)


def test_dlpack_with_negative_strides(tmp_path):
    class Backwards:
        def __init__(self, array):
            self.__dlpack__ = array[::-1].__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    path, array = tmp_path / "m.safetensors", numpy.arange(5)
    tensorduct.save({"w": Backwards(array)}, path, durable=False)
    assert tensorduct.load(path)["w"].tolist() == [4, 3, 2, 1, 0]
    tensorduct.load_into(path, {"w": Backwards(found := numpy.zeros_like(array))})
    assert found.tolist() == array.tolist()


@pytest.mark.parametrize("driver", ["double", "real"])
def test_load_into_pinned_memory_waits_for_the_stream(tmp_path, driver):
    code = """if True:
        import concurrent.futures, sys, numpy, tensorduct
        from driver_arrays import HeldStream
        tensorduct.save({"w": numpy.ones(1024, "<f4")}, sys.argv[1], durable=False)
        # All stay alive, since freeing pinned memory waits for every stream.
        arrays = [tensorduct.pinned_buffer(4096).view(dtype) for dtype in ("<f4", ">f4")]
        for array in arrays:
            stream = HeldStream()
            array[:] = 0
            future = tensorduct.load_into_async(sys.argv[1], {"w": array}, stream=stream)
            assert not concurrent.futures.wait([future], 0.05).done and not array.any()
            stream.release()
            future.result()
            assert (array == 1).all()
    """
    run_python(code, tmp_path / "m.safetensors", **driver_environment(driver))


@pytest.mark.parametrize("is_conjugate", [False, True])
def test_a_pinned_tensor_is_touched_after_the_current_streams_copy(tmp_path, is_conjugate):
    need_gpu()
    path = tmp_path / "m.safetensors"
    pinned = torch.zeros(COUNT, dtype=torch.complex64, pin_memory=True)
    on_gpu, tensor = (
        torch.full_like(pinned, 2, device="cuda"),
        pinned.conj() if is_conjugate else pinned,
    )
    torch.cuda.synchronize()

    def copy_late():
        torch.cuda._sleep(200_000_000)
        pinned.copy_(on_gpu, non_blocking=True)

    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            pinned.zero_()
            copy_late()
            tensorduct.save({"w": tensor}, path, durable=False)
            assert (tensorduct.load(path)["w"] == 2).all()
            tensorduct.save({"w": torch.ones_like(on_gpu)}, path, durable=False)
            copy_late()
            tensorduct.load_into(path, {"w": tensor})
        torch.cuda.synchronize()
        assert (tensor == 1).all()


def test_a_training_state_with_a_freed_tensor_is_not_saved(tmp_path):
    state = {"step": 3, "model": {"w": resized(0, "cpu")}}
    with pytest.raises(tensorduct.ArgumentError, match=r"m\.pt: .*larger than its storage"):
        tensorduct.save(state, tmp_path / "m.pt")
    assert not any(tmp_path.iterdir())
    with pytest.raises(tensorduct.ArgumentError, match="larger than its storage"):
        _stager.stage(state, [])
