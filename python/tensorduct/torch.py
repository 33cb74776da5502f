"""Stands in for parts of PyTorch: `import tensorduct.torch as gds` for `torch.cuda.gds`."""

from ._torch_gds import GdsFile, gds_deregister_buffer, gds_register_buffer, is_available

__all__ = ["GdsFile", "gds_deregister_buffer", "gds_register_buffer", "is_available"]
