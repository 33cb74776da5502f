"""kerchunk's references of a file."""

import gc

from kerchunk.hdf import SingleHdf5ToZarr


def references_of(source, **options):
    """kerchunk holds h5py's lock while it waits for zarr's thread. A collection on that thread
    would deadlock, if it closed an HDF5 file that an earlier test left open."""
    gc.disable()
    try:
        return SingleHdf5ToZarr(source, **options).translate()
    finally:
        gc.enable()
