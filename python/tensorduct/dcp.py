"""Stands in for the file system reader and writer of `torch.distributed.checkpoint`."""

from ._dcp_reader import FileSystemReader
from ._dcp_writer import FileSystemWriter

__all__ = ["FileSystemReader", "FileSystemWriter"]
