"""`decode=True` and casts of integers, bit for bit against xarray."""

import itertools

import h5netcdf
import ml_dtypes
import numpy
import pytest
import torch
import xarray
import zarr
from xarray.backends.zarr import FillValueCoder

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore")

F32, F64, NAN = numpy.float32, numpy.float64, numpy.nan
MARKS = [0, 7, -1, -100, 156, 0.1, NAN, numpy.inf, -0.0]


def _values(dtype):
    random = numpy.random.default_rng(0)
    values = random.integers(0, 256, 500 * numpy.dtype(dtype).itemsize, "uint8").view(dtype)
    if values.dtype.kind == "f":
        values[numpy.isnan(values)] = NAN
        values[100:] = random.normal(0, 300, 400)
        values[: len(MARKS)] = MARKS
    else:
        values[:5] = numpy.array(MARKS[:5]).astype(dtype)
    return values.reshape(20, 25)


def _assert_bits(found, expected, context=None):
    found = found.cpu().numpy()
    assert found.dtype == expected.dtype
    unsigned = f"u{found.itemsize}"
    numpy.testing.assert_array_equal(found.view(unsigned), expected.view(unsigned), str(context))


def _assert_as_xarray(path, engine, device):
    options = {"consolidated": False} if engine == "zarr" else {}
    dataset = xarray.open_dataset(path, engine=engine, **options).load()
    with tensorduct.open(path, device) as store:
        for name, variable in dataset.data_vars.items():
            for dtype in (None, "float64", "float16"):
                found = store[name].read(dtype=dtype, decode=True)
                _assert_bits(found, variable.values.astype(dtype or "float32"), variable.encoding)


SCALED = {"scale_factor": 0.013, "add_offset": 250.7}
ZARR_CASES = [
    ("int16", -100, SCALED),
    ("int16", None, {"scale_factor": [0.1]}),
    ("int8", -100, {"_Unsigned": "true", "add_offset": 3}),
    ("uint8", 7, {"_Unsigned": "false", "missing_value": -100}),
    ("uint16", 0, {"missing_value": [7, 156, 7.5]}),
    ("int32", -1, {}),
    ("uint32", None, {"scale_factor": 2}),
    ("int64", 7, SCALED),
    ("uint64", None, {}),
    ("float32", NAN, SCALED),
    ("float32", -100, {**SCALED, "missing_value": 0.1}),
    ("float32", 0.1, {}),
    ("float64", 0.1, {"missing_value": NAN}),
    ("float16", NAN, SCALED),
    ("float16", 7, SCALED),
]


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_arrays_decode_as_in_xarray(tmp_path, device, version):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    for number, (dtype, fill, given) in enumerate(ZARR_CASES):
        values = _values(dtype)
        if version == 2:
            options = {"fill_value": fill, "attributes": {**given, "_ARRAY_DIMENSIONS": ["y", "x"]}}
        else:
            mask = {} if fill is None else {"_FillValue": FillValueCoder.encode(fill, values.dtype)}
            options = {"fill_value": 7, "attributes": given | mask, "dimension_names": ["y", "x"]}
        array = group.create_array(
            f"v{number}", shape=(40, 25), chunks=(20, 25), dtype=dtype, **options
        )
        array[:20] = values  # the other chunk is missing
    _assert_as_xarray(tmp_path, "zarr", device)


def test_netcdf_variables_are_scaled_in_their_attributes_type(tmp_path, device):
    types = [(F32, F32), (F32, None), (None, F32), (F32, F64), (F64, F64)]
    stored = [("int16", -100), ("int32", None), ("float32", NAN), ("float64", 0.1)]
    with h5netcdf.File(tmp_path / "x.nc", "w") as file:
        file.dimensions = {"y": 20, "x": 25}
        for number, ((dtype, fill), kinds) in enumerate(itertools.product(stored, types)):
            chunks = (7, 25) if number % 2 else None
            variable = file.create_variable(
                f"v{number}", ("y", "x"), data=_values(dtype), fillvalue=fill, chunks=chunks
            )
            for (key, value), kind in zip(SCALED.items(), kinds, strict=True):
                if kind:
                    variable.attrs[key] = kind(value)
    _assert_as_xarray(tmp_path / "x.nc", "h5netcdf", device)


def _packed(path, dtype="int16", **attributes):
    array = zarr.create_array(
        path, shape=(20, 25), chunks=(8, 8), dtype=dtype, attributes=attributes
    )
    array[...] = _values("int16").astype(dtype)
    return tensorduct.open(path)


def test_every_batch_call_decodes(tmp_path, device):
    store, values = _packed(tmp_path, _FillValue=7, **SCALED), _values("int16")
    decoded = numpy.where(values == 7, NAN, values * 0.013 + 250.7)
    indices = [(0, slice(None, None, -1)), ([0] * 25, list(range(25))), 19]
    expected = numpy.stack([decoded[index] for index in indices])
    _assert_bits(store[""].read_batch(indices, device, decode=True), expected.astype(F32))
    future = store[""].read_batch_async(indices, device, torch.float64, decode=True)
    _assert_bits(future.result(), expected)
    pairs = [("", index) for index in indices]
    _assert_bits(torch.stack(store.read_batch(pairs, device, decode=True)), expected.astype(F32))
    future = store.read_batch_async(pairs, device, "float16", decode=True)
    _assert_bits(torch.stack(future.result()), expected.astype("float16"))


def test_integers_are_cast_only_if_that_is_asked_of_them(tmp_path, device):
    path = tmp_path / "x.safetensors"
    names = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    tensorduct.save({name: _values(name) for name in names}, path)
    store = tensorduct.open(path, device)
    for name in names:
        values = _values(name)
        for dtype in ("float16", "float32", "float64"):
            _assert_bits(store[name].read(dtype=dtype), values.astype(dtype))
        found = store[name].read(..., "cpu", "bfloat16", framework="numpy")
        assert numpy.array_equal(found, values.astype(F32).astype(ml_dtypes.bfloat16))
    assert tensorduct.load(path, dtype="float32")["int16"].dtype == torch.int16
    assert tensorduct.load(path, dtype={"int16": "float32"})["int16"].dtype == torch.float32


@pytest.mark.parametrize(
    ("stored", "attributes", "dtype", "message"),
    [
        ("int16", {"scale_factor": "0.1"}, None, "scale_factor is not one finite number"),
        ("int16", {"add_offset": [1, 2]}, None, "add_offset is not one finite number"),
        ("int16", {"missing_value": list(range(9))}, None, "more than 8 missing values"),
        ("int16", {}, "int16", "decoded to float64, float32, float16 or bfloat16"),
        ("complex64", {}, None, "cannot cast complex64 to float32"),
        ("datetime64[s]", {}, None, "only delivered as int64"),
    ],
)
def test_what_cannot_be_decoded_is_refused(tmp_path, stored, attributes, dtype, message):
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*{message}"):
        _packed(tmp_path, stored, **attributes)[""].read(dtype=dtype, decode=True)
