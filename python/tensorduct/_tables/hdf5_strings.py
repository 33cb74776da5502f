"""The strings of an HDF5 dataset, which h5py reads."""

from typing import Any

import numpy

from . import hdf5_attributes


def read_padded(dataset: Any, shape: tuple[int, ...]) -> Any:
    """`shape` may exceed the dataset's own, for an unlimited dimension."""
    stored = numpy.asarray(dataset[...], dataset.dtype)
    values: Any = numpy.full(shape, dataset.fillvalue or b"", stored.dtype)
    values[(*map(slice, stored.shape), ...)] = stored
    if values.dtype.kind == "O":
        values.flat = [hdf5_attributes.text_of(each) for each in values.flat]
    return values
