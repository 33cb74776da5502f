"""Lists, masks and negative steps, against NumPy."""

import os
import random

import numpy
import pytest
import torch
import zarr

import tensorduct

SHAPE = (7, 9, 4, 11)
VALUES = numpy.arange(numpy.prod(SHAPE), dtype="float32").reshape(SHAPE)
ROUNDS = int(os.environ.get("TENSORDUCT_TEST_ROUNDS", "120"))


def _zarr(path, values, **options):
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)
    array[...] = values
    return tensorduct.open(path)[""]


def _saved(path, tensor):
    tensorduct.save({"x": tensor}, path)
    return tensorduct.open(path)["x"]


def _transposed(path):
    torch.save({"x": torch.from_numpy(VALUES.T.copy()).permute(3, 2, 1, 0)}, path)
    return tensorduct.open(path)["x"]


STORES = {
    "plain": lambda folder: _saved(folder / "x.safetensors", VALUES),
    "view": lambda folder: _transposed(folder / "x.pt"),
    "shards": lambda folder: _zarr(folder, VALUES, chunks=(2, 3, 2, 4), shards=(4, 6, 4, 8)),
    "fortran": lambda folder: _zarr(
        folder, VALUES, chunks=(3, 5, 4, 6), zarr_format=2, order="F", compressors=None
    ),
}


def _random_part(draw, lengths, block):
    """A part of an index, and how many axes it takes."""
    length, kind = lengths[0], draw.randrange(12)
    bounds = [None, *range(-length - 1, length + 2)]
    numbers = numpy.random.default_rng(draw.getrandbits(32))
    if kind < 4:
        step = draw.choice([None, 2, -1, -1, -2, -5])
        return slice(*draw.choices([None, None, draw.choice(bounds)], k=2), step), 1
    if kind < 6:
        return draw.choice([int, numpy.int16, numpy.array])(draw.randrange(-length, length)), 1
    if kind < 9:
        shape = [draw.choice([1, each, each]) for each in block[draw.randrange(len(block)) :]]
        return numbers.integers(-length, length, shape), 1
    if kind < 10:
        taken = draw.randint(1, len(lengths))
        mask = numpy.zeros(lengths[:taken], bool)
        mask.flat[numbers.permutation(mask.size)[: block[-1]]] = True
        return mask, taken
    return draw.choice([None, None, True, numpy.True_, False]), 0


def _random_index(draw):
    block = [draw.choice([0, *[1, 2, 3, 4] * 6]) for _ in range(draw.randint(1, 3))]
    parts, axis, has_gap = [], 0, False
    while axis < len(SHAPE) and (has_gap or draw.random() < 0.9):
        if not has_gap and draw.random() < 0.15:
            part, taken, has_gap = ..., draw.randint(0, len(SHAPE) - axis), True
        else:
            part, taken = _random_part(draw, SHAPE[axis:], block)
        parts.append(part)
        axis += taken
    return tuple(parts)


def _in_another_form(draw, part):
    if not isinstance(part, numpy.ndarray) or not part.size:
        return part
    return (
        draw.choice([numpy.asfortranarray, torch.from_numpy, numpy.ndarray.tolist])(part)
        if part.ndim
        else part
    )


@pytest.mark.parametrize("store", STORES)
def test_any_index_gives_what_numpy_does(tmp_path, device, store):
    tensor, draw = STORES[store](tmp_path), random.Random(store)
    for _ in range(ROUNDS):
        index, dtype = _random_index(draw), draw.choice(["float32", "float64", "float16"])
        given = tuple(_in_another_form(draw, part) for part in index)
        try:
            expected = VALUES[index].astype(dtype)
        except IndexError:
            with pytest.raises(tensorduct.SliceError):
                tensor[given]
            continue
        found = tensor.read(given, device, dtype)
        assert found.is_contiguous()
        numpy.testing.assert_array_equal(found.cpu().numpy(), expected, str(index), strict=True)


@pytest.mark.parametrize("store", STORES)
def test_an_outer_index_selects_along_each_axis(tmp_path, store):
    tensor, mask = STORES[store](tmp_path), numpy.arange(11) % 3 == 1
    found = tensor.oindex[[5, -1, 5, 0], ::-2, 3, mask]
    assert numpy.array_equal(found, VALUES[[5, -1, 5, 0]][:, ::-2, 3][..., mask])
    decoded = tensor.oindex.read(([5, -1, 5, 0], slice(None, None, -2), 3, mask), decode=True)
    assert "float32" in str(decoded.dtype)
    assert decoded.tolist() == found.tolist()
    assert tensor.oindex[..., [], [1, 2]].shape == (7, 9, 0, 2)
    with pytest.raises(tensorduct.SliceError, match="arrays of one axis"):
        tensor.oindex[[[1]]]


@pytest.mark.parametrize("framework", ["torch", "numpy", "jax"])
def test_batches_take_any_index(tmp_path, framework):
    tensor = STORES["shards"](tmp_path)
    indices = [([4, 1], slice(None, None, -1)), slice(2, 4), numpy.arange(7) % 4 == 2]
    expected = [VALUES[index] for index in indices]
    assert numpy.array_equal(tensor.read_batch(indices, framework=framework), expected)
    pairs = [("", index) for index in indices]
    found = tensorduct.open(tmp_path).read_batch_async(pairs, framework=framework).result()
    assert numpy.array_equal(found, expected)


def test_points_read_only_the_chunks_that_they_touch(tmp_path):
    values = numpy.arange(64, dtype="int32").reshape(8, 8)
    tensor = _zarr(tmp_path, values, chunks=(2, 2))
    for row, column in numpy.ndindex(4, 4):
        if row != column:
            (tmp_path / f"c/{row}/{column}").write_bytes(b"damaged")
    assert tensor[[7, 0, 3, 4, 0], [6, 1, 2, 4, 1]].tolist() == [62, 1, 26, 36, 1]
    with pytest.raises(tensorduct.FormatError):
        tensor[[7, 0], [1, 1]]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([0, 7], "index 7 is out of bounds for axis 0, of length 7"),
        ((0, [[-10]]), "index -10 is out of bounds for axis 1"),
        (numpy.array([2**64 - 1], "uint64"), "out of bounds"),
        ([True, False], r"a mask of shape \(2,\) does not fit"),
        (([0, 1], [0, 1, 2]), "cannot be broadcast"),
        ([0.5], "an array of float64 is not an integer"),
        ([[0], [1, 2]], "no array of integers"),
        ("name", "'name' is not an integer"),
    ],
)
def test_a_wrong_index_names_the_tensor_and_the_cause(tmp_path, index, message):
    with pytest.raises(IndexError, match=f"x.safetensors: tensor 'x': .*{message}"):
        STORES["plain"](tmp_path)[index]
