"""Living in a Python program: its threads, its workers, Ctrl-C and its limits."""

import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from samples import EVERY_FORMAT, contents_of, entry, file_bytes, run_python, write_in
from stand_in_servers import Answer, serving
from zarr_samples import values

import tensorduct

ARRAYS = {"a": values((300, 400)), "b": values(7, "i2")}


@pytest.fixture
def models(tmp_path):
    for kind in EVERY_FORMAT:
        (tmp_path / kind).mkdir()
    return [write_in(kind, tmp_path / kind, ARRAYS) for kind in EVERY_FORMAT]


def test_sixteen_threads_load_and_save_at_once(models, tmp_path, device):
    def work(number):
        for turn, ending in enumerate(["safetensors", "pt", "zarr"]):
            path, expected = models[(number + turn) % len(models)]
            tensors = tensorduct.load(path, device)
            tensorduct.save(tensors, copy := tmp_path / f"{number}.{ending}", durable=False)
            assert contents_of(tensorduct.load(copy, device)) == expected

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


class Checkpoints(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.opened = [tensorduct.open(path) for path in paths]

    def __len__(self):
        return len(self.opened)

    def __getitem__(self, number):
        return contents_of(tensorduct.load(self.opened[number]))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_dataloader_workers_while_the_parent_is_loading(models, start):
    dataset = Checkpoints([path for path, _ in models])
    pending = [tensorduct.load_async(each) for each in dataset.opened * 4]
    context = multiprocessing.get_context(start)
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=context
    )
    assert list(loader) == [expected for _, expected in models]
    assert [contents_of(each.result()) for each in pending] == [each for _, each in models] * 4


def test_two_thousand_shards_under_a_limit_of_256_descriptors(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(2000):
        shard = file_bytes({f"t{number}": entry("U16", [1], [0, 2])}, number.to_bytes(2, "little"))
        (tmp_path / f"in/model-{number + 1:05}-of-02000.safetensors").write_bytes(shard)
    code = """
import os, resource, sys, tensorduct
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.chdir(sys.argv[1])
os.mkdir("out")
tensorduct.convert("in", "out", max_shard_size=2, durable=False)
assert len(os.listdir("out")) == 2001
for path, route in ("in", "auto"), ("in", "uncached"), ("out", "auto"):
    tensors = tensorduct.load(path, framework="numpy", route=route)
    assert [tensors[f"t{number}"][0] for number in range(2000)] == list(range(2000))
"""
    run_python(code, tmp_path)


@pytest.mark.usefixtures("no_cloud_settings")
@pytest.mark.parametrize("stalling", ["index", "shard1", "shard2"])
def test_ctrl_c_ends_the_opening_of_a_url_that_never_answers(stalling):
    files = {f"shard{number}": file_bytes({str(number): entry()}, b"1234") for number in (1, 2)}
    files["index"] = b'{"weight_map": {"1": "shard1", "2": "shard2"}}'
    code = """
import signal, sys, tensorduct
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    tensorduct.open(sys.argv[1], storage_options={"timeout": 1000})
except KeyboardInterrupt:
    sys.exit(7)
"""

    def answer(request):
        name = request.path[1:]
        return Answer(sent_bytes=-1, stalls=True) if name == stalling else Answer(200, files[name])

    with serving(answer) as server:
        child = subprocess.Popen([sys.executable, "-c", code, f"{server.url}/index"])
        try:
            while child.poll() is None and f"/{stalling}" not in str(server.requests):
                time.sleep(0.01)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 7
        finally:
            child.kill()


def test_exit_with_saves_and_loads_pending(models, tmp_path):
    code = """
import sys, numpy, tensorduct
for path in sys.argv[2:]:
    tensorduct.load_async(path, framework="numpy")
tensorduct.save_async({"w": numpy.arange(5_000_000)}, sys.argv[1])
"""
    assert run_python(code, tmp_path / "last.pt", *(path for path, _ in models)).stderr == ""
    assert contents_of(tensorduct.load(tmp_path / "last.pt")) == {
        "w": numpy.arange(5_000_000).tobytes()
    }
