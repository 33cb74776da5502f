"""Opens the files that the library leaves to Python: HDF5, NetCDF-4 and kerchunk's references."""

from __future__ import annotations

from typing import Any

from .. import _native
from .._errors import UnsupportedError
from .._tables import references
from .._tables.table import Access, Table
from .reference_targets import ReferenceTargets
from .remote_options import StorageOptions

# As in src/format/foreign.c.
_IN_PYTHON = "; in Python, tensorduct.open reads it and tensorduct.convert makes Zarr of it"
_FORMATS = {"an HDF5 or NetCDF-4 file": "hdf5", "a kerchunk references file": "kerchunk"}


def format_named_by(refusal: UnsupportedError) -> str | None:
    ending = str(refusal).rpartition(": this is ")[2]
    return _FORMATS.get(ending.removesuffix(_IN_PYTHON))


def _read_hdf5(table: Table) -> Any:
    try:
        from .._tables.hdf5 import Hdf5File
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{table.path}: reading HDF5 and NetCDF-4 needs {error.name}: "
            "pip install 'tensorduct[hdf5]'"
        ) from error
    return Hdf5File(table)


def open(
    path: str, format: str, part: str | None, options: StorageOptions, access: Access
) -> tuple[_native.CheckpointHandle, Any]:
    """The checkpoint, and its `Hdf5File` or its `References`."""
    table = Table(path, part, access)
    if format == "hdf5":
        reader = _read_hdf5(table)
        return table.open(format), reader
    return references.open(table, ReferenceTargets(table, path, options))
