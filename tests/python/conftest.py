import contextlib
import functools
import gc
import inspect
import os
import shutil
import signal
import tempfile
from pathlib import Path

import buckets
import no_identity
import pytest
import servers
from hypothesis import HealthCheck, settings
from samples import BUILD, need_gpu, write_random

import tensorduct

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
no_identity.enforce()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
if "PYTEST_XDIST_WORKER" in os.environ:  # every CPU has a worker, and idle OpenMP threads spin
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def reaches_need_gpu(namespace, names, seen):
    """Whether one of the names is `need_gpu`, or a function of the tests that leads to it."""
    for function in (inspect.unwrap(namespace.get(name)) for name in names):
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            code = function.__code__
            is_ours = Path(code.co_filename).is_relative_to(Path(__file__).parent)
            if function is need_gpu or (
                is_ours and reaches_need_gpu(function.__globals__, code.co_names, seen)
            ):
                return True
    return False


def pytest_itemcollected(item):
    device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    names = [item.originalname, *item.fixturenames]
    if device == "cuda" or (not device and reaches_need_gpu(vars(item.module), names, set())):
        item.add_marker("gpu")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the frameworks' million objects


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return request.param


@pytest.fixture
def tmp_path():
    """Under the build folder, since /tmp may be a tmpfs with no O_DIRECT."""
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="scratch-") as folder:
        yield Path(folder)


@pytest.fixture
def model(tmp_path):
    """A path, and the bytes of each tensor in it."""
    path = tmp_path / "model.safetensors"
    layout = {"w": ("BF16", [300, 4000]), "b": ("F32", [7]), "step": ("I64", [])}
    return path, write_random(path, layout, metadata={"format": "pt"})


@pytest.fixture
def configure():
    yield tensorduct.configure
    tensorduct.configure(**dict.fromkeys(vars(tensorduct.settings())))


@pytest.fixture(scope="session")
def public_program():
    """A copy of the program that any user can run. A wheel's program finds its bundled libraries
    by a relative path, so they are copied with it."""
    program = (BUILD / "tensorduct").resolve()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "tensorduct/bin/tensorduct")
        copy.parent.mkdir(parents=True)
        shutil.copy(program, copy)
        if (libraries := program.parent.parent.parent / "tensorduct.libs").is_dir():
            shutil.copytree(libraries, Path(folder, libraries.name))
        for each in Path(folder), *Path(folder).rglob("*"):
            each.chmod(0o755)
        yield copy


@pytest.fixture(scope="session")
def need_server():
    def check(name):
        if not servers.find(name):
            give_up = pytest.fail if os.environ.get("TENSORDUCT_TEST_NEED_SERVERS") else pytest.skip
            give_up(f"{name} is not installed")

    return check


@pytest.fixture
def no_cloud_settings(monkeypatch, tmp_path):
    """Drops proxies and the hub's settings, and has AWS's files read from `tmp_path/.aws`."""
    starts = "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "XDG_CACHE_HOME"
    for name in list(os.environ):
        if (
            name.startswith((*starts, "HF_", "HUGGING", "TRANSFORMERS_OFFLINE"))
            or "proxy" in name.lower()
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="session")
def bucket_server(need_server, tmp_path_factory):
    """Starts a server of `buckets.KINDS` at its first use."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind):
            if kind in buckets.PROGRAMS:
                need_server(buckets.PROGRAMS[kind])
            return stack.enter_context(buckets.running(kind, tmp_path_factory.mktemp(kind)))

        yield start


@pytest.fixture(params=buckets.KINDS)
def bucket(request, bucket_server, no_cloud_settings):
    """An empty `buckets.Bucket` on each server. `buckets.on` chooses among them."""
    empty = buckets.Bucket(request.param, *bucket_server(request.param))
    yield empty
    empty.clear()
