"""CPU tensors as private mappings of their files, which only the stand-ins hand out."""

import os

import torch

from .. import _native
from .._engine.settings import settings
from .._frameworks.torch_adapter import torch_dtype
from .._loading.checkpoint import Checkpoint, catalog_of
from .._loading.name_rules import ITEM_BYTES
from .._loading.stored_tensor import StoredTensor


class Mappings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # Mapped now, so that the path still leads to the files whose headers were read.
        ends: dict[str, int] = {}
        # A mapping would deliver its bytes unchecked.
        handle = catalog_of(checkpoint).handle()
        needs_checks = _native.checksum_count(handle) and settings().checksums
        for tensor in () if needs_checks else checkpoint.values():
            if tensor.is_plain and "://" not in tensor.file:
                ends[tensor.file] = max(ends.get(tensor.file, 0), tensor.offset + tensor.nbytes)
        self._files = {
            file: torch.from_file(file, shared=False, size=end, dtype=torch.uint8, device="cpu")
            for file, end in ends.items()
            if not _native.is_on_fuse(os.fsencode(file))  # where page faults may deadlock
        }

    def has(self, tensor: StoredTensor) -> bool:
        """Not if it is empty, behind a URL, on FUSE, under a CRC, encoded or misaligned."""
        is_mapped = tensor.is_plain and tensor.file in self._files and tensor.nbytes > 0
        return is_mapped and not tensor.offset % ITEM_BYTES[tensor.dtype]

    def view(self, tensor: StoredTensor) -> torch.Tensor | None:
        dtype = torch_dtype(tensor.dtype)
        if not self.has(tensor):
            return None
        # A storage of its own, or torch.save would write the whole file with each tensor.
        whole = self._files[tensor.file].untyped_storage()
        storage = whole[tensor.offset : tensor.offset + tensor.nbytes]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(tensor.shape)
