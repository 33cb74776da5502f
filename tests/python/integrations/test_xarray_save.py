"""Saving xarray's objects, checked by xarray, zarr-python and tensorstore."""

import os

import cftime
import dask
import dask.array
import numpy
import pytest
import tensorstore
import xarray
import zarr
from xarray.core import indexing

import tensorduct
from tensorduct._saving import lazy_values

pytestmark = pytest.mark.filterwarnings("ignore")
DIMENSIONS = "time", "lat", "lon"


def weather():
    field = numpy.arange(6 * 4 * 5, dtype="f4").reshape(6, 4, 5) / 4
    field[:2] = numpy.nan
    dataset = xarray.Dataset(
        {
            "t2m": (DIMENSIONS, field, {"units": "K", "range": numpy.array([0, 9], "i2")}),
            "packed": (DIMENSIONS, field.astype("f8")),
            "turned": (DIMENSIONS[::-1], field.T),
            "land": ("lon", [True, False, False, True, True]),
            "swapped": ("lon", numpy.arange(5, dtype=">i4")),
            "wave": ("lat", numpy.arange(4) * 1j),
            "lead": ("lat", numpy.array([1, 2, "NaT", 4], "m8[h]").astype("m8[ns]")),
            "note": (("lat", "two"), numpy.array([["a", "ß"], ["", "dd"]] * 2, object)),
            "code": ("lat", numpy.array([b"a", b"bc", b"", b"d"])),
            "none": (("empty", "lat"), numpy.zeros((0, 4))),
            "title": "one",
        },
        {
            "time": numpy.arange("2020-01-01", "2020-01-07", dtype="M8[D]").astype("M8[ns]"),
            "lat": [0.0, 1, 2, 3],
            "lon": list("abcdé"),
            "model": ("two", [cftime.Datetime360Day(2000, 2, day) for day in (29, 30)]),
            "height": 2.0,
        },
        {"history": "née", "version": numpy.int8(3)},
    )
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}
    dataset.packed.encoding |= {"chunks": (1, 4, 5)}
    dataset.t2m.encoding = {"chunks": (4, 3, 2), "shards": (4, 6, 4)}
    dataset.note.encoding = {"chunks": (3, 1)}
    return dataset


def reopened(path):
    return xarray.open_zarr(path, chunks=None).load()


@pytest.mark.parametrize("kind", ["numpy", "background", "dask", "lazy"])
def test_a_dataset_comes_back(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(lazy_values, "MEMORY_BYTES", 600)
    dataset, path = weather(), tmp_path / "a.zarr"
    if kind == "lazy":
        tensorduct.save(dataset, path, durable=False)
        dataset = xarray.open_zarr(path, chunks=None)
    if kind == "background":
        pending = tensorduct.save_async(dataset, path, durable=False)
        dataset.t2m.data[:] = 0
        pending.result()
    else:
        given = dataset.chunk(time=(1, 3, 2)) if kind == "dask" else dataset
        tensorduct.save(given, path, durable=False, compress=True)
    assert kind != "lazy" or not dataset.t2m.variable._in_memory
    found = reopened(path)
    xarray.testing.assert_identical(found, weather())
    assert (found.t2m.encoding["chunks"], found.t2m.encoding["shards"]) == ((4, 3, 2), (4, 6, 4))
    assert len(os.listdir(path / "packed")) == 1 + 4
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/packed"}
    stored = tensorstore.open(spec).result()
    assert (stored.domain.labels, stored.dtype.name) == (DIMENSIONS, "int16")
    assert stored.read().result().ravel().tolist() == [-1] * 40 + list(range(40, 120))
    assert os.listdir(tmp_path) == ["a.zarr"]


def test_what_dask_chunks_share_is_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_values, "MEMORY_BYTES", 8)
    calls = []
    mean = dask.array.from_delayed(
        dask.delayed(lambda: calls.append(1) or numpy.ones(3))(), [3], "f8"
    )
    rows = dask.array.zeros((5, 3), chunks=(2, 3))
    dataset = xarray.Dataset({"a": (("y", "x"), rows - mean), "b": (("y", "x"), rows + mean)})
    tensorduct.save(dataset, tmp_path / "a.zarr", durable=False)
    assert (calls, zarr.open_array(tmp_path / "a.zarr/a").chunks) == ([1], (2, 3))
    with dask.config.set(scheduler=lambda graph, keys, **_: dask.get(graph, keys)):
        tensorduct.save(dataset, tmp_path / "b.zarr", durable=False)
    for name in "a.zarr", "b.zarr":
        xarray.testing.assert_identical(reopened(tmp_path / name), dataset)


@pytest.mark.parametrize("name", [None, "t2m", "lat"])
def test_a_data_array_comes_back(tmp_path, name):
    array = weather().t2m.rename(name)
    tensorduct.save(array, tmp_path / "a.zarr", chunks={"time": -1}, shards=False, durable=False)
    found = xarray.open_dataarray(tmp_path / "a.zarr", engine="zarr")
    xarray.testing.assert_identical(found, array)
    assert (found.encoding["chunks"], found.encoding["shards"]) == ((6, 3, 2), None)


def test_a_tree_comes_back(tmp_path):
    nodes = {
        "/": weather()[["time"]],
        "a/b": weather()[["t2m"]],
        "c": xarray.Dataset(attrs={"k": 1}),
    }
    tree = xarray.DataTree.from_dict(nodes)
    tensorduct.save(tree, tmp_path / "a.zarr", {"mine": 1}, durable=False)
    tree.attrs["mine"] = 1
    xarray.testing.assert_identical(xarray.open_datatree(tmp_path / "a.zarr", engine="zarr"), tree)


class Foreign:
    """An array that xarray can hold, and that NumPy cannot copy, as CuPy's."""

    def __init__(self, tensor):
        self.shape, self.ndim, self.dtype = tuple(tensor.shape), tensor.ndim, numpy.dtype("f4")
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array_function__(self, *_, **__):
        raise AssertionError("it was computed on")

    __array__ = __array_ufunc__ = __array_function__


def test_values_that_need_no_encoding_are_saved_from_where_they_lie(tmp_path, device):
    tensorduct.save({"a": weather().t2m.data}, tmp_path / "a.safetensors", durable=False)
    tensor = tensorduct.load(tmp_path / "a.safetensors", device)["a"]
    dataset = xarray.Dataset({"t2m": (DIMENSIONS, Foreign(tensor))})
    dataset.t2m.encoding = {"_FillValue": numpy.nan, "dtype": "f4", "chunks": (6, 2, 2)}
    tensorduct.save(dataset, tmp_path / "a.zarr", durable=False)
    numpy.testing.assert_array_equal(reopened(tmp_path / "a.zarr").t2m, weather().t2m)


def test_cupy_variables_are_packed_on_the_gpu(tmp_path):
    cupy = pytest.importorskip("cupy")
    dataset = weather()
    for name in "t2m", "packed":
        dataset[name].data = cupy.asarray(dataset[name].data)
    tensorduct.save(dataset, tmp_path / "a.zarr", durable=False)
    xarray.testing.assert_identical(reopened(tmp_path / "a.zarr"), weather())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.rename(a="b/c"), "variable 'b/c': its name must be"),
        (lambda each: each.rename(a=".a"), "'.a' would lose its name"),
        (lambda each: each.assign_attrs(k=object()), "group '/': a object is not JSON"),
        (lambda each: each.stack(z=["x"]), "variable 'z': .*MultiIndex"),
        (lambda each: each.assign(b=("x", numpy.array([{}, 1]))), "variable 'b': .*mixed"),
    ],
)
def test_what_zarr_cannot_hold_is_refused(tmp_path, change, message):
    dataset = xarray.Dataset({"a": ("x", [1, 2])})
    tensorduct.save(dataset, tmp_path / "a.zarr", durable=False)
    with pytest.raises(tensorduct.ArgumentError, match=f"a.zarr: .*{message}"):
        tensorduct.save(change(dataset), tmp_path / "a.zarr", overwrite=True)
    for name in "a.pt", "a.safetensors":
        with pytest.raises(tensorduct.UnsupportedError, match=r"only Zarr keeps .* end the path"):
            tensorduct.save(dataset, tmp_path / name)
    xarray.testing.assert_identical(reopened(tmp_path / "a.zarr"), dataset)
    assert os.listdir(tmp_path) == ["a.zarr"]


def dates(*each, unit="ns"):
    return numpy.array(each, f"M8[{unit}]")


PACKED = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 250, "_FillValue": -32767}
SECONDS, HOURS = "seconds since 1970-01-01", "hours since 2000-01-01"
FAR = "nanoseconds since 1970-01-01"
CHANGED = [
    ([250, 300.0], PACKED, "300.0 does not fit"),
    ([250, numpy.inf], PACKED, "inf does not fit"),
    ([250, 217.233], PACKED, "217.233 would read as missing"),
    ([1, numpy.nan], {"dtype": "i2", "scale_factor": 2}, "nan would not stay missing"),
    ([1, numpy.nan], {"dtype": "i1", "_FillValue": None}, "nan would not stay missing"),
    ([1, -9.0], {"missing_value": -9}, "-9.0 would read as missing"),
    ([1, 1.5], {"dtype": "i4"}, "1.5 does not fit"),
    ([1, 1e39], {"dtype": "f4"}, r"1e\+39 does not fit"),
    ([1, -1], {"dtype": "u8"}, "-1 does not fit"),
    ([1, 2**53 + 1], {"dtype": "f8"}, "9007199254740993 does not fit"),
    ([1, 2], {"dtype": "bool"}, "2 does not fit"),
    ([1, 1j], {"dtype": "f8"}, "1j does not fit"),
    ([200, 256.0], {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}, "256.0 does not fit"),
    (dates("1970", "2040"), {"dtype": "i4", "units": SECONDS}, "2040.* does not fit"),
    (dates("1970", "2030-01-01T00:01"), {"dtype": "f4", "units": SECONDS}, "2030.* does not fit"),
    (dates("2000", "NaT"), {"dtype": "i4", "units": HOURS}, "NaT would not stay missing"),
    (dates("2001", "2000"), {"dtype": "i4", "units": HOURS, "_FillValue": 0}, "2000.* as missing"),
    (dates("2500", "2501", unit="s"), {"dtype": "i8", "units": FAR}, "250.* does not fit"),
    (numpy.array([1, 200], "m8[s]"), {"dtype": "i1", "units": "seconds"}, "200 seconds does not"),
    (
        [cftime.Datetime360Day(year, 2, 30) for year in (2000, 2010)],
        {"dtype": "i2", "units": HOURS, "calendar": "360_day"},
        "2010-02-30.* does not fit",
    ),
]


@pytest.mark.parametrize("kind", ["numpy", "dask", "unread", "cupy"])
def test_an_encoding_that_would_change_a_value_is_refused(tmp_path, kind):
    cupy = pytest.importorskip("cupy") if kind == "cupy" else None
    old = xarray.Dataset({"a": ("x", [1, 2])})
    tensorduct.save(old, path := tmp_path / "a.zarr", durable=False)
    for values, encoding, problem in CHANGED:
        dataset = xarray.Dataset({"a": ("x", values)})
        if kind == "dask":
            dataset = dataset.chunk(x=1)
        elif kind == "unread" and dataset.a.dtype.kind in "ifc":
            dataset.a.data = indexing.LazilyIndexedArray(dataset.a.data)
        elif cupy and dataset.a.dtype.kind in "ifc":
            dataset.a.data = cupy.asarray(dataset.a.data)
        dataset.a.encoding = encoding
        with pytest.raises(tensorduct.ArgumentError, match=f"'a': the value {problem}.*encoding="):
            tensorduct.save(dataset, path)
    xarray.testing.assert_identical(reopened(path), old)
    assert os.listdir(tmp_path) == ["a.zarr"]


@pytest.mark.parametrize("chunks", [None, 2])
def test_an_encoding_that_keeps_the_values_is_applied(tmp_path, chunks):
    kept = {
        "packed": (numpy.array([217.2346, 282.767, numpy.nan], "f4"), PACKED),
        "narrow": ([0.1, numpy.inf, numpy.nan], {"dtype": "f4", "_FillValue": 1e20}),
        "unsigned": ([0, 200, 255], {"dtype": "i1", "_Unsigned": "true"}),
        "hours": (dates("2000", "2001", "NaT"), {"dtype": "i4", "units": HOURS, "_FillValue": -1}),
        "floats": (dates("2000", "2000-01-01T01:30", "NaT"), {"dtype": "f4", "units": HOURS}),
        "text": (["a", "longer", ""], {"dtype": "U2"}),
    }
    dataset = xarray.Dataset({name: ("x", values) for name, (values, _) in kept.items()})
    dataset.packed.encoding = {"dtype": "i1"}
    encoding = {name: each for name, (_, each) in kept.items()}
    given = dataset.chunk(chunks) if chunks else dataset
    tensorduct.save(given, path := tmp_path / "a.zarr", encoding=encoding, durable=False)
    found = reopened(path)
    xarray.testing.assert_allclose(found, dataset, rtol=0, atol=0.00053)
    assert [found[name].encoding["dtype"] for name in kept] == ["i2", "f4", "i1", "i4", "f4", "U6"]
    assert dataset.packed.encoding == {"dtype": "i1"}


def test_encodings_are_given_as_to_xarray(tmp_path):
    dataset, path = xarray.Dataset(coords={"time": dates("2000-01-02")}), tmp_path / "a.zarr"
    tree = xarray.DataTree.from_dict({"g": dataset})
    tensorduct.save_async(tree, path, encoding={"/g": {"time": {"units": HOURS}}}).result()
    assert zarr.open_array(path / "g/time")[:].tolist() == [24]
    for given, encoding, message in [
        (dataset, {"tim": {}}, "'tim', which is no variable"),
        (dataset, {"time": {"zlib": True}}, "'zlib', but takes only .*compress=True"),
        ({"a": numpy.ones(1)}, {}, "only for xarray's objects"),
    ]:
        with pytest.raises(tensorduct.ArgumentError, match=message):
            tensorduct.save(given, path, encoding=encoding)
    with pytest.raises(tensorduct.UnsupportedError, match="zipped Zarr store cannot be written"):
        tensorduct.save(dataset, tmp_path / "a.zarr.zip")


def test_strings_are_cut_by_dimension_name(tmp_path):
    dataset = xarray.Dataset({"name": ("x", numpy.array(list("abc"), object))})
    tensorduct.save(dataset, path := tmp_path / "a.zarr", chunks={"x": 2}, durable=False)
    xarray.testing.assert_equal(reopened(path), dataset)
    assert zarr.open_array(path / "name").chunks == (2,)
    with pytest.raises(tensorduct.ArgumentError, match="chunks names 'y'"):
        tensorduct.save(dataset, path, chunks={"x": 2, "y": 1})
