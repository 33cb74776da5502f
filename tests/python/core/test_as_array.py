"""A stored tensor where an array is expected."""

import pickle

import dask.array
import ml_dtypes
import numpy
import pytest
import zarr
from dask.base import tokenize

import tensorduct

VALUES = numpy.arange(60, dtype="float32").reshape(5, 12)
TENSORS = {
    "matrix": VALUES,
    "scalar": numpy.array(0, "int8"),
    "empty": numpy.zeros((0, 3), "float32"),
    "brain": VALUES.astype(ml_dtypes.bfloat16),
}


@pytest.fixture
def path(tmp_path):
    tensorduct.save(TENSORS, tmp_path / "x.safetensors")
    return tmp_path / "x.safetensors"


def test_it_has_an_arrays_sizes_and_values(path, device):
    store = tensorduct.open(path, device)
    for name, values in TENSORS.items():
        tensor = store[name]
        assert tensor
        assert (tensor.ndim, tensor.size) == (values.ndim, values.size)
        numpy.testing.assert_array_equal(numpy.asarray(tensor), values, strict=True)
    matrix = store["matrix"]
    assert (len(matrix), len(store["empty"]), list(store["empty"])) == (5, 0, [])
    assert type(matrix.dtype) is str
    assert [row.tolist() for row in matrix] == VALUES.tolist()
    assert numpy.array(matrix, "int16").dtype == "int16"
    assert numpy.array_equal(numpy.add(matrix, matrix), 2 * VALUES)
    assert numpy.sum(matrix) == VALUES.sum()
    with pytest.raises(TypeError):
        numpy.add(VALUES, 1, out=matrix)
    with pytest.raises(ValueError, match="without a copy"):
        matrix.__array__(copy=False)
    for call in (len, iter):
        with pytest.raises(TypeError, match="no axes"):
            call(store["scalar"])


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_dask_takes_it(path, device, framework):
    store = tensorduct.open(path, device if framework == "torch" else None, framework=framework)
    for name, values in TENSORS.items():
        lazy = pickle.loads(pickle.dumps(dask.array.from_array(store[name])))
        assert type(lazy._meta) is numpy.ndarray
        numpy.testing.assert_array_equal(lazy.compute(), values, strict=True)
    parts = dask.array.from_array(store["matrix"], chunks=(2, 5))
    assert numpy.array_equal(parts[[4, 0], ::-1].compute(), VALUES[[4, 0], ::-1])


def test_dask_keeps_chunks_whole_and_reads_only_those_it_needs(tmp_path):
    array = zarr.create_array(tmp_path, shape=(3000, 700, 900), chunks=(7, 100, 90), dtype="int32")
    array[0, 0, 0] = array[-1, -1, -1] = 5
    (tmp_path / "c/0/0/0").write_bytes(b"damaged")
    lazy = dask.array.from_array(tensorduct.open(tmp_path)[""])
    assert lazy.npartitions > 1
    assert not numpy.any(numpy.mod(lazy.chunksize, array.chunks))
    assert lazy[-1, -1, -2:].compute().tolist() == [0, 5]


def test_its_token_tells_tensors_and_versions_apart(path):
    def name_of(name, **options):
        return dask.array.from_array(tensorduct.open(path, **options)[name]).name

    first, token = name_of("matrix"), tokenize(tensorduct.open(path)["matrix"])
    assert first == name_of("matrix", framework="numpy") != name_of("brain")
    assert token == tokenize(tensorduct.open(path)["matrix"])
    tensorduct.save({"matrix": -VALUES}, path)
    assert name_of("matrix") != first
