"""A checkpoint plugin for Lightning, imported as `lightning` or as `pytorch_lightning`."""

from ._plugin import CheckpointIO

__all__ = ["CheckpointIO"]
