"""Whether torch may unpickle a checkpoint while its storages are still being filled."""

import io
import pickle
import re
from typing import Any, NamedTuple

import torch

_WRAPPERS = re.compile(r"collections\.OrderedDict|torch\.(Size|device|_utils\._rebuild_parameter)")
_TENSOR_BUILDERS = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"


class _Stub(dict[Any, Any]):
    def __init__(self, *_: object) -> None:
        pass


class _Storage(NamedTuple):
    dtype: torch.dtype
    nbytes: int


def _check_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> None:
    """torch would reallocate a storage that is too small, under the transfer that fills it."""
    dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], torch.dtype) else storage.dtype
    last = offset
    for length, stride in zip(shape, strides, strict=True):
        last += (length - 1) * abs(stride)
    is_inside = 0 in shape or (last + 1) * dtype.itemsize <= storage.nbytes
    if type(storage) is not _Storage or type(shape) is not tuple or not is_inside:
        raise pickle.UnpicklingError


class _DryRun(pickle.Unpickler):
    """Runs through a pickle with a stub for each function that only wraps a storage."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _TENSOR_BUILDERS:
            return _check_tensor
        if _WRAPPERS.fullmatch(f"{module}.{name}"):
            return _Stub
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module not in ("torch", "torch.storage"):
            raise pickle.UnpicklingError
        if name == "UntypedStorage":
            return torch.uint8
        return torch.serialization.StorageType(name).dtype  # type: ignore[no-untyped-call]

    def persistent_load(self, identifier: Any) -> _Storage:
        _, dtype, key, _, count = identifier
        storage = _Storage(dtype, count * dtype.itemsize)
        if self._storages.setdefault(key, storage) != storage:  # torch may go by either
            raise pickle.UnpicklingError
        return storage


def leaves_storages_alone(data: bytes) -> bool:
    """Whether unpickling will neither read a storage nor resize one."""
    try:
        _DryRun(data).load()
    except Exception:
        return False
    return True
