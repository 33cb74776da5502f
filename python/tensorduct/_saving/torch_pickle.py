"""Pickling as torch.save does: tensors reduce themselves, and their storages are set aside."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch

from .. import _frameworks
from .._errors import ArgumentError, UnsupportedError
from .._frameworks import torch_adapter

# The most common types. For them, isinstance would take longer than pickling.
_PLAIN = {int, str, tuple, bool, float, OrderedDict, torch.Tensor}
_STORAGE_NAMES = torch.storage._dtype_to_storage_type_map()
_HAS_NAMES = hasattr(torch.Tensor, "has_names")


class SharingError(ArgumentError, RuntimeError):
    """torch raises RuntimeError."""


def _is_ordinary(path: str, tensor: Any) -> bool:
    """Whether its storage and layout are all that torch would pickle of it.

    torch would save one whose storage was freed, and then fail to load the file.
    """
    has_more = vars(tensor) or tensor._backward_hooks or (_HAS_NAMES and tensor.has_names())
    is_usual = not has_more and tensor.dtype in _STORAGE_NAMES
    if is_usual and torch_adapter.is_dense_in_its_storage(tensor):
        return True
    try:
        return _frameworks.checked_view("tensor", tensor, None, False).is_plain and is_usual
    except UnsupportedError:  # other kinds reduce themselves to plain ones
        return False
    except ArgumentError as error:
        raise ArgumentError(f"{path}: shape {list(tensor.shape)}: {error}") from None


class _StorageOf:
    """Stands for the TypedStorage that torch would make, which takes longer than all the rest."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _NoHooks:
    """Stands for an empty OrderedDict, which looks for its slots each time that it is pickled."""

    __slots__ = ()

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return OrderedDict, ()


_STORAGES = (_StorageOf, torch.TypedStorage, torch.UntypedStorage)


def pickled(
    path: str, obj: object, pickle_module: Any = pickle, protocol: int = 2
) -> tuple[bytes, dict[str, Any]]:
    """The data.pkl, and the storages by their keys."""
    found: dict[int, tuple[str, Any, torch.dtype]] = {}

    tags: dict[torch.device, str] = {}

    def identify(value: Any) -> tuple[object, ...]:
        if type(value) is _StorageOf:
            storage, dtype = value.tensor.untyped_storage(), value.tensor.dtype
            kind = getattr(torch, _STORAGE_NAMES[dtype])
        elif isinstance(value, torch.TypedStorage):
            storage, dtype = value._untyped_storage, value.dtype
            kind = getattr(torch, value._pickle_storage_type())  # type: ignore[no-untyped-call]
        else:
            storage, dtype, kind = value, torch.uint8, torch.UntypedStorage
        key, _, first_dtype = found.setdefault(storage._cdata, (str(len(found)), storage, dtype))
        # Older versions of torch.load would give both the first one's dtype.
        if dtype != first_dtype and storage.nbytes():
            raise SharingError(f"{path}: tensors view one storage as {first_dtype} and as {dtype}")
        count = storage.nbytes() // dtype.itemsize
        if (device := storage.device) not in tags:
            tags[device] = torch.serialization.location_tag(storage)
        return "storage", kind, key, tags[device], count

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> tuple[object, ...] | None:
            return (
                identify(value)
                if type(value) not in _PLAIN and isinstance(value, _STORAGES)
                else None
            )

        def reducer_override(self, value: Any) -> Any:
            # A parameter reduces itself to a tensor.
            if type(value) is not torch.Tensor or not _is_ordinary(path, value):
                theirs = getattr(super(), "reducer_override", None)  # as cloudpickle has
                return theirs(value) if theirs else NotImplemented
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            arguments: Any = _StorageOf(value), *layout, value.requires_grad, _NoHooks()
            return torch._utils._rebuild_tensor_v2, arguments

    output = io.BytesIO()
    try:
        Pickler(output, protocol=protocol).dump(obj)
        return output.getvalue(), {
            key: storage if storage.device.type in ("cpu", "cuda") else storage.cpu()
            for key, storage, _ in found.values()
        }
    finally:
        found.clear()  # a class lives until a garbage collection, and must not hold the storages
