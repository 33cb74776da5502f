import os
import tempfile
from pathlib import Path

import pytest
import servers
from hypothesis import HealthCheck, settings
from samples import BUILD, need_gpu, write_random

import tensorduct

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
def need_server():
    def check(name):
        if not servers.find(name):
            give_up = pytest.fail if os.environ.get("TENSORDUCT_TEST_NEED_SERVERS") else pytest.skip
            give_up(f"{name} is not installed")

    return check


@pytest.fixture
def no_cloud_settings(monkeypatch, tmp_path):
    """Keeps the user's own credentials, endpoints and proxies out of a test."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "TENSORDUCT_STORAGE")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HOME", str(tmp_path))
