"""NetCDF-4 and HDF5 to Zarr: xarray must see what it sees with h5netcdf."""

import os
import warnings

import h5py
import netCDF4
import numpy
import pytest
import xarray
import zarr

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore")


def converted(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tensorduct.convert(path, path.with_suffix(".zarr"), durable=False, **options)
    return path.with_suffix(".zarr")


def assert_same(target, source):
    found = xarray.open_datatree(target, engine="zarr")
    with xarray.open_datatree(source, engine="h5netcdf") as expected:
        xarray.testing.assert_identical(found, expected)


@pytest.fixture
def era5(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "era5.nc", "w") as file:
        file.setncatts({"title": "née", "range": numpy.array([1, 2], "i2")})
        for name, length in ("time", None), ("x", 4), ("letters", 3):
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time").units = "hours since 2020-01-01"
        file["time"][:] = [0, 6, 12]
        field = numpy.ma.masked_less(numpy.arange(12.0).reshape(3, 4), 5)
        options = {"dimensions": ("time", "x"), "chunksizes": (1, 3), "compression": "zlib"}
        file.createVariable("t2m", "f4", fill_value=1e20, **options)[:] = field
        file.createVariable("packed", "i2", fill_value=-1, **options).scale_factor = 0.5
        file["packed"][:2] = field[:2]
        file.createVariable("swapped", ">f8", "x", endian="big")[:] = field[2]
        file.createVariable("station", str, "x")[:] = numpy.array(["a", "ß", "", "dd"], object)
        file.createVariable("code", "S1", ("x", "letters"))[:] = [[b"a", b"b", b""]] * 4
        file["t2m"].coordinates = "station"
        group = file.createGroup("model/run")
        group.member = 3
        group.createVariable("seed", "i8")[...] = 7
        group.createVariable("name", str)[...] = "control"
        group.createVariable("wind", "f4", "x", fill_value=numpy.nan)[:2] = [1, 2]
    return path


def test_a_netcdf_file_keeps_its_meaning_and_its_chunks(era5):
    assert_same(target := converted(era5, compress=True), era5)
    t2m = zarr.open_array(target / "t2m")
    assert (t2m.chunks, t2m.shards, t2m.nchunks_initialized) == ((1, 3), None, 4)


def test_it_is_rechunked_and_cast_like_zarr(era5):
    assert_same(target := converted(era5, chunks={"time": -1}, dtype="float32", budget=1), era5)
    assert zarr.open_array(target / "packed").chunks == (3, 3)
    assert [zarr.open_array(target / each).dtype for each in ("swapped", "time")] == ["f4", "f8"]
    run = xarray.open_zarr(converted(era5, part="model/run", overwrite=True))
    assert (run.attrs, run.name.item(), run.wind.dims) == ({"member": 3}, "control", ("x",))


def test_strings_are_as_long_as_their_unlimited_dimension(era5):
    with netCDF4.Dataset(era5, "a") as file:
        file.createVariable("note", str, "time")[0] = "short"
    assert xarray.open_zarr(converted(era5)).note.values.tolist() == ["short", "", ""]


def test_plain_hdf5_gets_the_names_of_h5netcdf(tmp_path):
    with h5py.File(path := tmp_path / "plain.h5", "w") as file:
        file["a"], file["b"] = numpy.ones((3, 4)), numpy.eye(3, dtype="c8")
        file["g/x"], file["g/words"], file["g/y"] = [5, 6], ["a", "b"], numpy.ones((2, 2))
        file["g/x"].make_scale("x")
    assert_same(converted(path), path)


def test_a_huge_empty_dataset_costs_what_is_stored(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (10**7, 10**7), "u1", chunks=(10, 10), fillvalue=9)[-1, 3] = 1
    found = zarr.open_array(converted(path) / "a")
    assert (found[-1, 2:4].tolist(), len(os.listdir(tmp_path / "a.zarr/a"))) == ([9, 1], 2)


def test_nothing_is_dropped_silently(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("kind", data=[0, 1], dtype=h5py.enum_dtype({"sea": 0, "land": 1}))
        file.attrs["link"] = file["kind"].ref
    with pytest.raises(UserWarning, match="values of '/kind', the attribute 'link' of '/'"):
        converted(path)
    with h5py.File(path, "a") as file:
        file["table"] = numpy.zeros(2, "i4,f4")
    with pytest.raises(tensorduct.UnsupportedError, match=r"'table' would be lost.* compounds"):
        converted(path)
    assert list(zarr.open_group(tmp_path / "a.zarr")) == ["kind"]


def test_many_tiny_chunks_are_merged(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, length in ("time", None), ("station", 20), ("letters", 2):
            file.createDimension(name, length)
        file.createVariable("t", "f4", ("time", "station"))[:] = numpy.ones((70, 20)).cumsum(0)
        file.createVariable("code", "S1", ("time", "letters"))[:] = [[b"a", b"b"]] * 70
    assert_same(target := converted(path), path)
    assert [len(os.listdir(target / name)) for name in ("t", "code")] == [2, 2]
    assert zarr.open_array(converted(path, shards={"time": 35}) / "t").chunks == (1, 20)
    assert_same(converted(path, chunks={"letters": 1, "time": 40}), path)
    assert [zarr.open_array(target / name).chunks for name in ("t", "code")] == [(40, 20), (40, 1)]
    for chunks in None, {}:
        with xarray.open_dataset(path, engine="h5netcdf", chunks=chunks) as dataset:
            tensorduct.save(dataset[["t"]], target, durable=False, overwrite=True)
        assert zarr.open_array(target / "t").chunks == (70, 20)


def test_the_chunks_of_a_sparse_dataset_are_not_merged(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (10**8,), "u1", chunks=(100,))[:: 10**6] = 1
    assert zarr.open_array(converted(path) / "a").chunks == (100,)
