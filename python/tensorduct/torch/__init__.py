"""Stands in for `torch.load` and `torch.save`, and for `torch.cuda.gds`."""

from .._integration.torch_load import load
from ._gds import GdsFile, gds_deregister_buffer, gds_register_buffer, is_available
from ._save import save, save_async

__all__ = [
    "GdsFile",
    "gds_deregister_buffer",
    "gds_register_buffer",
    "is_available",
    "load",
    "save",
    "save_async",
]
