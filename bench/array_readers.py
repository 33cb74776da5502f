"""Each way to read a whole Zarr array into a tensor."""

from pathlib import Path
from typing import Any

import torch
from contender import Contender
from loaders import KVIKIO_KNOBS
from savers import TENSORSTORE_KNOBS, tensorstore_context


def _tensorduct(module: Any, path: Path, device: str) -> torch.Tensor:
    return module.load(path, device)[""]


def _tensorstore(
    module: Any, path: Path, device: str, slabs: int = 1, **context: Any
) -> torch.Tensor:
    """In slabs, the copies to the GPU overlap the decoding."""
    spec = {"driver": "zarr3", "kvstore": f"file://{path.absolute()}/"}
    store = module.open(spec, context=tensorstore_context(module, **context)).result()
    if slabs == 1:
        return torch.from_numpy(store.read().result()).to(device)
    tensor = torch.empty(store.shape, dtype=torch.float32, device=device)
    step = -(-len(tensor) // slabs)
    parts = [slice(first, min(first + step, len(tensor))) for first in range(0, len(tensor), step)]
    for part, read in [(part, store[part].read()) for part in parts]:
        tensor[part] = torch.from_numpy(read.result())
    return tensor


def _zarr_python(module: Any, path: Path, device: str, concurrency: int = 10) -> torch.Tensor:
    module.config.set({"async.concurrency": concurrency})
    return torch.from_numpy(module.open_array(path, mode="r")[...]).to(device)


def _kvikio(module: Any, path: Path, device: str, concurrency: int = 10) -> torch.Tensor:
    import zarr

    with zarr.config.enable_gpu(), zarr.config.set({"async.concurrency": concurrency}):
        return torch.as_tensor(zarr.open_array(module.GDSStore(path), mode="r")[...], device=device)


TENSORDUCT = Contender("tensorduct", "tensorduct", _tensorduct)
TENSORSTORE = Contender(
    "tensorstore",
    "tensorstore",
    _tensorstore,
    {"slabs": [8, 32], "mode": ["memmap"], **TENSORSTORE_KNOBS},
)
ZARR_PYTHON = Contender("zarr-python", "zarr", _zarr_python, {"concurrency": [64]})
READERS = [
    TENSORDUCT,
    TENSORSTORE,
    ZARR_PYTHON,
    Contender(
        "kvikio", "kvikio.zarr", _kvikio, KVIKIO_KNOBS | {"concurrency": [64]}, needs_gpu=True
    ),
]
