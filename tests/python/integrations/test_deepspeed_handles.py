"""The stand-ins for DeepNVMe's handles, without DeepSpeed."""

import contextlib
import ctypes
import errno
import gc
import mmap
import os
import resource
import signal
import sys
import threading
import warnings
import weakref

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    DOUBLES,
    ROOT,
    bytes_of,
    faults_environment,
    file_system_of,
    gds_environment,
    libcufile_environment,
    need_gpu,
    random_tensor,
    run,
    run_python,
)

import tensorduct
from tensorduct.deepspeed import aio_handle, aio_read, aio_write, gds_handle

MIB = 1 << 20


def noise(nbytes, device="cpu"):
    return random_tensor("uint8", [nbytes], device)


@pytest.fixture(params=[aio_handle, gds_handle])
def handle(request):
    return request.param(1 << 17, 4, False, True, 3)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "tensor.swp")


def contents(path):
    with open(path, "rb") as file:
        return file.read()


def test_getters_return_what_was_given():
    names = "block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism"

    def values(handle):
        return [getattr(handle, f"get_{name}")() for name in (*names, "alignment")]

    assert values(aio_handle()) == values(gds_handle()) == [MIB, 128, False, False, 1, 512]
    given = dict(zip(names, [1000, 3, True, True, 7], strict=True))
    assert values(aio_handle(**given)) == [*given.values(), 7 * 512]
    assert values(gds_handle(**given)) == [*given.values(), 512]
    with pytest.raises(ValueError, match="queue_depth is 0"):
        aio_handle(queue_depth=0)


def test_every_call_returns_what_deepspeeds_does(handle, path, device):
    def drained(result):
        return result, handle.wait()

    calls = {
        (0, 0): [
            lambda verb, tensor: getattr(handle, verb)(tensor, path, True, 7),
            lambda verb, tensor: getattr(handle, verb)(tensor, path, False, file_offset=7),
        ],
        (1, 0): [
            lambda verb, tensor: getattr(handle, f"p{verb}")(tensor, path, True, False, 7),
            lambda verb, tensor: getattr(handle, f"sync_p{verb}")(tensor, path, 7),
        ],
        (0, 1): [
            lambda verb, tensor: getattr(handle, f"p{verb}")(tensor, path, True, True, 7),
            lambda verb, tensor: getattr(handle, f"p{verb}")(
                buffer=tensor, filename=path, validate=False, file_offset=7, **{"async": True}
            ),
            lambda verb, tensor: getattr(handle, f"async_p{verb}")(tensor, path, file_offset=7),
        ],
    }
    for expected, forms in calls.items():
        for call in forms:
            source, found = random_tensor("bfloat16", [2, 150_001], device).unbind()
            assert drained(call("write", source)) == expected
            assert contents(path) == bytes(7) + bytes_of(source)
            assert drained(call("read", found)) == expected
            assert bytes_of(found) == bytes_of(source)
    assert handle.async_pwrite(source, path) == 0
    assert handle.sync_pread(found, path) == 2
    assert tensorduct.last_report().bytes == found.nbytes


def test_the_functions_need_no_handle(path):
    source, found = noise(5001), noise(5001)
    assert aio_write(source, path, 4096, 2, False, False, True) == 0
    assert aio_read(found, path, 4096, 2, False, False, True) == 0
    assert contents(path) == bytes_of(source) == bytes_of(found)


PLACES = st.one_of(st.integers(0, 100_000), st.integers(0, 24).map(lambda pages: pages * 4096))


@settings(max_examples=25)
@given(
    steps=st.lists(
        st.tuples(st.booleans(), PLACES, PLACES, PLACES, st.sampled_from([1, 1, 2]), st.booleans()),
        max_size=10,
    )
)
def test_pending_operations_act_in_their_order(tmp_path, device, steps):
    handle, path = aio_handle(1 << 16, 4, intra_op_parallelism=2), tmp_path / "swap"
    memory, stored = noise(300_000, device), noise(200_000)
    path.write_bytes(bytes_of(stored))
    twin = memory.cpu().clone()
    for is_write, offset, place, count, stride, validate in steps:
        part = slice(place, place + count * stride, stride)
        call = handle.pwrite if is_write else handle.pread
        assert call(memory[part], path, validate, True, offset) == 0
        if is_write:
            stored[offset : offset + count] = twin[part]
        else:
            twin[part] = stored[offset : offset + count]
    assert handle.wait() == len(steps)
    assert bytes_of(memory) == bytes_of(twin)
    assert path.read_bytes() == bytes_of(stored)


def test_a_tensor_of_any_kind_moves_its_values(handle, path, device):
    makers = [
        lambda: torch.nn.Parameter(torch.randn(70, 30, device=device)),
        lambda: torch.nn.Parameter(torch.randn(70, 30, device=device)).t(),
        lambda: torch.randn(50, dtype=torch.complex64, device=device).conj(),
        lambda: torch.randn((), device=device),
        lambda: torch.randn(0, 3, device=device),
    ]
    for make in makers:
        source, found = make(), make()
        assert handle.pwrite(source, path, True, False) == 1
        assert contents(path).startswith(bytes_of(source))
        assert handle.pread(found, path, True, False) == 1
        assert found.equal(source)
    with pytest.raises(tensorduct.Error, match=r"tensor\.swp: the buffer is a bytes, not a tensor"):
        handle.async_pwrite(b"data", path)
    with pytest.raises(ValueError, match=r"tensor\.swp: file_offset is -1"):
        handle.async_pwrite(source, path, -1)
    assert handle.wait() == 0


def test_a_read_may_follow_the_write_that_makes_its_file(handle, path):
    source, found = noise(5 * MIB), noise(5 * MIB)
    assert handle.async_pwrite(source, path) == handle.async_pread(found, path) == 0
    assert handle.wait() == 2
    assert found.equal(source)


def test_a_descriptor_is_written_at_the_offset_and_stays_open(handle, path):
    source = noise(70_001)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    assert handle.async_pwrite(source, descriptor, 5) == 0
    assert handle.async_pwrite(source[:5], fd=descriptor) == 0
    assert handle.wait() == 2
    os.close(descriptor)
    assert contents(path) == bytes_of(source[:5]) + bytes_of(source)
    with pytest.raises(ValueError, match=f"descriptor {descriptor} is not open"):
        handle.async_pwrite(source, descriptor)


def test_a_file_that_does_not_open_gives_minus_one(handle, tmp_path):
    tensor, absent = noise(100), str(tmp_path / "absent" / "swap")
    for call in (
        handle.async_pread,
        handle.async_pwrite,
        handle.sync_pread,
        handle.sync_pwrite,
        lambda *both: handle.read(*both, False),
        lambda *both: handle.write(*both, False),
    ):
        with pytest.warns(RuntimeWarning, match="absent/swap: .*No such file") as caught:
            assert call(tensor, absent) == -1
        assert caught[0].filename == __file__
    assert handle.wait() == 0


def test_a_short_file_fails_its_own_read_alone(handle, path):
    source, whole, short = noise(9000), noise(9000), torch.zeros(9001, dtype=torch.uint8)
    handle.sync_pwrite(source, path)
    assert handle.async_pread(short, path) == handle.async_pread(whole, path) == 0
    with pytest.raises(RuntimeError, match=r"tensor\.swp: 9001 bytes .* at 9000") as caught:
        handle.wait()
    assert isinstance(caught.value, tensorduct.Error)
    assert whole.equal(source)
    assert not short.any()
    assert handle.wait() == 0


@contextlib.contextmanager
def files_of_at_most(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("nbytes", [64 * MIB + 1, 65 * MIB])
def test_a_write_that_does_not_fit_is_an_error(handle, path, nbytes):
    tensor = noise(2 * MIB)
    with files_of_at_most(64 * MIB):
        assert handle.async_pwrite(tensor, path, nbytes - len(tensor)) == 0
        with pytest.raises(RuntimeError, match=r"tensor\.swp: cannot write") as caught:
            handle.wait()
    assert caught.value.errno == errno.EFBIG
    assert handle.sync_pwrite(tensor, path) == 1


def test_a_full_disk_is_an_error_also_for_a_handle_that_nobody_waits_for(path):
    code = """if True:
        import sys, torch, tensorduct.deepspeed
        handle = tensorduct.deepspeed.aio_handle()
        assert handle.async_pwrite(torch.ones(1000), sys.argv[1]) == 0
    """
    messages = run_python(code, path, **faults_environment("write", errno.ENOSPC)).stderr
    assert f"failed unnoticed: {path}: cannot write: No space left" in messages


def test_validate_finds_a_changed_byte(handle, path, device):
    tensor = noise(100_000, device)
    for call in handle.pwrite, handle.pread:
        assert call(tensor, path, True, True, 10) == 0
        tensorduct.trim()  # waits for the transfer, but not for its comparison
        with open(path, "r+b") as file:
            file.seek(77_787)
            file.write(bytes([int(tensor[77_777]) ^ 1]))
        with pytest.raises(RuntimeError, match=r"tensor\.swp: validation failed.* offset 77787"):
            handle.wait()


def test_tensors_and_handles_may_be_dropped_in_flight(path, device):
    expected = noise(8 * MIB)
    handle = aio_handle(1 << 16, 1)
    locked = handle.new_cpu_locked_tensor(len(expected), expected).copy_(expected)
    handle.async_pwrite(locked, path)
    handle.async_pwrite(expected.to(device, copy=True), path, len(expected))
    handle.async_pread(torch.empty_like(expected, device=device), path)
    assert handle.free_cpu_locked_tensor(locked)
    del locked
    successors = [torch.zeros_like(expected, device=device) for _ in range(3)]
    del handle
    assert contents(path) == 2 * bytes_of(expected)
    assert not any(each.any() for each in successors)


def test_ctrl_c_leaves_the_operations_pending(path):
    handle, tensor = aio_handle(1 << 16, 1), noise(4 * MIB)
    for _ in range(100):
        handle.async_pwrite(tensor, path)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            handle.wait()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert handle.wait() == 100
    assert contents(path) == bytes_of(tensor)


def test_a_forked_child_has_nothing_pending_and_can_swap(path):
    handle, source, found = aio_handle(), noise(5000), noise(5000)
    handle.sync_pwrite(source, path)
    handle.async_pwrite(source, path, 5000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that other threads are running
        child = os.fork()
    if not child:
        works = False
        try:
            works = handle.sync_pread(found, path) == 1 and bytes_of(found) == bytes_of(source)
        finally:
            os._exit(not works)
    assert os.waitpid(child, 0)[1] == 0
    assert handle.wait() == 1


def locked_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmLck"))


def test_locked_tensors_are_known_to_every_handle(handle):
    before, other = locked_bytes(), aio_handle()
    tensor = handle.new_cpu_locked_tensor(8192, torch.empty(0, dtype=torch.float16))
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 4096) == ((8192,), torch.float16, 0)
    assert locked_bytes() >= before + tensor.nbytes
    assert other.is_pinned(tensor)
    assert other.is_pinned(tensor[100:])
    assert not other.is_pinned(tensor.clone())
    assert not other.is_pinned(torch.empty(0))
    assert not other.free_cpu_locked_tensor(tensor[100:])
    assert other.free_cpu_locked_tensor(tensor)
    assert not other.free_cpu_locked_tensor(tensor)
    assert not other.is_pinned(tensor)
    assert locked_bytes() == before
    assert tensor.fill_(2).sum() == 2 * 8192
    handle.new_cpu_locked_tensor(8192, tensor)  # never freed by hand
    assert locked_bytes() == before
    assert handle.new_cpu_locked_tensor(0, tensor).shape == (0,)
    with pytest.raises(MemoryError):
        handle.new_cpu_locked_tensor(1 << 60, tensor)


def test_pinned_device_tensors_are_known_to_every_handle(path):
    need_gpu()
    one, other = gds_handle(), gds_handle()
    tensor = one.new_pinned_device_tensor(MIB, torch.empty(0)).normal_()
    found = torch.zeros_like(tensor)
    assert one.pin_device_tensor(found)
    assert other.is_pinned(tensor[5:])
    assert other.sync_pwrite(tensor, path) == one.sync_pread(found, path) == 1
    assert found.equal(tensor)
    assert other.free_pinned_device_tensor(tensor)
    assert not one.is_pinned(tensor)
    storage = weakref.ref(found.untyped_storage())
    del found
    assert storage() is None
    assert one.is_pinned(torch.empty(5, pin_memory=True))


@pytest.mark.parametrize("has_gds", [True, False])
def test_gds_handle_takes_dma_from_the_first_byte_or_says_why_not(path, has_gds):
    """torch cannot run on the doubles, so this goes to the handles' queues."""
    code = """if True:
        import os, sys, driver_arrays, tensorduct
        from tensorduct.deepspeed import aio_handle, gds_handle
        for queue in aio_handle()._queue, gds_handle()._queue:
            array = driver_arrays.Array(2 << 20)
            span = tensorduct._frameworks.span(array, None, True)
            for is_write in False, True:
                queue.add(queue.start(is_write, os.fsencode(sys.argv[1]), 0, span), None)
                queue.drain()
                print(*{f"{each.route}:{each.code}" for each in tensorduct.last_report().reasons})
            assert array.read() == open(sys.argv[1], "rb").read()
            os.posix_fadvise(os.open(sys.argv[1], os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
    """
    if file_system_of(os.path.dirname(path)) == "tmpfs":
        pytest.skip("tmpfs is the page cache")
    aio_handle().sync_pwrite(noise(2 * MIB), path)
    environment = gds_environment() if has_gds else gds_environment("modules,udev")
    # By its path, since torch has loaded NVIDIA's under that name.
    environment["TENSORDUCT_CUFILE_LIBRARY"] = str(DOUBLES / "gds" / "libcufile.so.0")
    plain, gds = "uncached:bypass_requested", "uncached:gds_refused"
    if has_gds:
        plain, gds = "uncached:too_small_for_gds", "cufile:bypass_requested"
    assert run_python(code, path, **environment).stdout.split() == [plain, plain, gds, gds]


def test_the_real_libcufile_takes_a_handles_settings(path):
    code = """if True:
        import os, sys, driver_arrays, tensorduct
        from tensorduct.deepspeed import gds_handle
        for settings in (), (1 << 20, 8, False, True, 1), (1, 1), (1 << 30, 5000, True, True, 99):
            queue, array = gds_handle(*settings)._queue, driver_arrays.Array(2 << 20)
            span = tensorduct._frameworks.span(array, None, True)
            queue.add(queue.start(False, os.fsencode(sys.argv[1]), 0, span), None)
            queue.drain()
            assert tensorduct.last_report().routes == {"cufile": 2 << 20}
            assert array.read() == open(sys.argv[1], "rb").read()
            tensorduct.trim()  # closes the driver
    """
    aio_handle().sync_pwrite(noise(2 * MIB), path)
    run_python(code, path, **libcufile_environment("modules,udev"), TENSORDUCT_ROUTE="cufile")


def test_a_read_does_not_disturb_autograd(handle, path):
    flat = torch.ones(20)
    weight = torch.ones(10, requires_grad=True)
    loss = (weight * flat[:10]).sum()
    handle.sync_pwrite(torch.zeros(10), path)
    handle.sync_pread(flat[10:], path)
    loss.backward()
    assert weight.grad.equal(torch.ones(10))


def cached_pages(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as pages:
        states = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(pages)), states) == 0
    return sum(state & 1 for state in states.raw)


def test_swap_traffic_stays_out_of_the_page_cache(handle, path, configure):
    if file_system_of(os.path.dirname(path)) == "tmpfs":
        pytest.skip("tmpfs is the page cache")
    configure(cache="keep", route="auto")
    handle, tensor = type(handle)(), noise(8 * MIB + 1024)
    assert handle.sync_pwrite(tensor, path) == handle.pread(tensor, path, True, False) == 1
    assert cached_pages(path) <= 1
    contents(path)
    assert cached_pages(path) > 1


def test_swaps_and_a_save_all_advance(tmp_path):
    """Each swapper goes on until the save has ended, and the save until each has made rounds."""
    tensor, saved, rounds = noise(4 * MIB), threading.Event(), [0, 0]
    aio_handle().sync_pwrite(tensor, tmp_path / "in")

    def swap(is_write):
        handle = aio_handle()
        call, name = (handle.async_pwrite, "out") if is_write else (handle.async_pread, "in")
        buffers = [tensor.clone() for _ in range(4)]
        while not saved.is_set():
            for index, buffer in enumerate(buffers):
                call(buffer, tmp_path / name, is_write * index * len(tensor))
            rounds[is_write] += handle.wait() == 4

    threads = [threading.Thread(target=swap, args=[each]) for each in (False, True)]
    for thread in threads:
        thread.start()
    try:
        while min(rounds) < 3 and all(thread.is_alive() for thread in threads):
            tensorduct.save({"w": tensor}, tmp_path / "model.safetensors")
    finally:
        saved.set()
        for thread in threads:
            thread.join()
    assert min(rounds) >= 3
    assert tensorduct.load(tmp_path / "model.safetensors")["w"].equal(tensor)
    assert (tmp_path / "out").read_bytes() == 4 * bytes_of(tensor)


@pytest.mark.parametrize(("block_size", "writes"), [(1000, 16), (300_000, 8), (1 << 30, 1)])
def test_block_size_is_the_size_of_a_request(path, configure, block_size, writes):
    configure(io_uring=False, route="auto")  # so that the kernel counts the requests
    handle, tensor, process = aio_handle(block_size, 1), noise(2 * MIB), psutil.Process()
    handle.sync_pwrite(tensor, path)  # naming a new thread is a write too
    before = process.io_counters().write_count
    handle.sync_pwrite(tensor, path)
    assert process.io_counters().write_count - before == writes


@pytest.mark.parametrize(("depth", "parallelism"), [(1, 1), (1, 3), (4, 2)])
def test_depth_and_parallelism_bound_the_threads(path, configure, depth, parallelism):
    configure(io_uring=False, route="auto")  # so that each request in flight is a thread
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    handle = aio_handle(1 << 16, depth, intra_op_parallelism=parallelism)
    handle.sync_pwrite(noise(32 * MIB), path)
    names = [
        contents(f"/proc/self/task/{task}/comm").strip()
        for task in set(os.listdir("/proc/self/task")) - before
    ]
    assert names.count(b"duct-waiter") == depth * parallelism
    assert min(2, parallelism) <= names.count(b"duct-worker") <= parallelism


SWAPPING = """
import gc, sys, psutil, torch
from tensorduct.deepspeed import aio_handle

handle, process = aio_handle(), psutil.Process()
like = torch.zeros(0, dtype=torch.uint8)
rows = handle.new_cpu_locked_tensor(50 * 4096, like).view(50, -1).unbind()
paths = [f"{sys.argv[1]}/{index}.swp" for index in range(len(rows))]

def swap(operations):
    for _ in range(operations // 100):
        for call in handle.async_pwrite, handle.async_pread:
            for row, path in zip(rows, paths, strict=True):
                call(row, path)
        assert handle.wait() == 100
    print(process.num_fds(), process.num_threads(), process.memory_info().rss)

gc.collect()
swap(5000), swap(100_000)
"""


@pytest.mark.long
def test_descriptors_and_memory_stay_flat(tmp_path):
    """In a process of its own, so that what earlier tests left is not measured."""
    lines = run_python(SWAPPING, tmp_path).stdout.splitlines()
    before, after = ([int(each) for each in line.split()] for line in lines)
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert after[2] - before[2] < 3 * MIB  # 32 bytes an operation


def test_the_example_equals_torchs_adam(tmp_path, device):
    done = run(sys.executable, ROOT / "examples" / "adam_on_disk.py", tmp_path / "moments", device)
    assert "the weights equal" in done.stdout
    assert os.path.getsize(tmp_path / "moments") >= 8 * 600_000


def test_a_new_swap_file_is_private_and_an_old_one_keeps_its_mode(handle, path):
    before = os.umask(0o022)
    try:
        handle.sync_pwrite(torch.zeros(10), path)
    finally:
        os.umask(before)
    assert os.stat(path).st_mode & 0o777 == 0o600
    os.chmod(path, 0o640)
    handle.sync_pwrite(torch.zeros(10), path)
    assert os.stat(path).st_mode & 0o777 == 0o640


def test_too_much_locked_memory_is_the_error_that_deepspeed_catches(handle):
    with pytest.raises(RuntimeError, match="out of host memory") as caught:
        handle.new_cpu_locked_tensor(1 << 60, torch.empty(0, dtype=torch.uint8))
    assert isinstance(caught.value, tensorduct.OutOfMemoryError)
