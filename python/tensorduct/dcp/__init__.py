"""Stands in for the file system reader and writer of `torch.distributed.checkpoint`."""

from .._dcp._reader import FileSystemReader
from .._dcp._writer import FileSystemWriter

__all__ = ["FileSystemReader", "FileSystemWriter"]
