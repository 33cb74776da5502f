"""Stands in for `torch.load` and `torch.save`, and for `torch.cuda.gds`."""

from ._torch_gds import GdsFile, gds_deregister_buffer, gds_register_buffer, is_available
from ._torch_load import load
from ._torch_save import save, save_async

__all__ = [
    "GdsFile",
    "gds_deregister_buffer",
    "gds_register_buffer",
    "is_available",
    "load",
    "save",
    "save_async",
]
