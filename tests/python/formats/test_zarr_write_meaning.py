"""What is written must mean the same to xarray: missing values, times, names and strings."""

import copy
import datetime
import errno
import multiprocessing
import os
import threading
import warnings

import cftime
import dask.array
import netCDF4
import numpy
import pandas
import pytest
import xarray
import zarr
from numpy import nan
from numpy.testing import assert_equal

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
PACKED = {"scale_factor": 0.5, "add_offset": 280}


def opened(path):
    return tensorduct.open(path, mode="a", framework="numpy", durable=False)


def seen(path, **keywords):
    return xarray.open_zarr(path, consolidated=True, chunks=None, **keywords)


@pytest.fixture(params=[2, 3])
def version(request):
    return request.param


@pytest.fixture
def store(tmp_path, version):
    zarr.consolidate_metadata(zarr.create_group(tmp_path, zarr_format=version).store)
    with opened(tmp_path) as store:
        yield store


def test_what_is_never_written_is_missing(tmp_path, store):
    layouts = {
        "base64": ("f4", {"_FillValue": "AAAAAICHw8A="}, None),
        "base64_whole": ("i2", {"_FillValue": "AAAAAICHw8A="}, None),
        "rounded": ("f4", {"_FillValue": 1e20}, None),
        "other": ("f4", {"missing_value": -999.9}, None),
        "packed": ("i2", PACKED, -99),
        "packed_floats": ("f4", PACKED, None),
    }
    for name, (dtype, attributes, fill) in layouts.items():
        array = store.create(name, 3, dtype, attributes=attributes, fill_value=fill)
        array.write(slice(2), [281, nan], encode=True)
        assert_equal(array.read(decode=True), [281, nan, nan])
    found = seen(tmp_path)
    for name in layouts:
        assert_equal(found[name].values, [281, nan, nan])
    with pytest.raises(tensorduct.ArgumentError, match="Give a fill_value"):
        store.create("bare", 1, "i2", attributes=PACKED)
    bare = store.create("bare", 1, "i2", attributes={**PACKED, "_FillValue": None})
    assert bare.read(decode=True) == 280
    with pytest.raises(tensorduct.ArgumentError, match="encode=True"):
        bare[0] = 280


@pytest.mark.parametrize("shards", [None, (4, 6)])
def test_a_layout_whose_fill_value_is_data(tmp_path, shards):
    encoding = {**PACKED, "dtype": "i2", "_FillValue": -9, "chunks": (2, 3), "shards": shards}
    dataset = xarray.Dataset({"t": (("time", "x"), numpy.full((3, 4), 280.0))})
    dataset.to_zarr(tmp_path, zarr_format=3, encoding={"t": encoding})
    with opened(tmp_path) as store, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store["t"].resize((9, 7))
        for _ in range(2):
            store["t"].write(4, 290, encode=True)
    assert ["fill_value=-9" in str(each.message) for each in caught] == [True]
    expected = numpy.full((9, 7), nan)
    expected[:3, :4], expected[4] = 280, 290
    assert_equal(seen(tmp_path).t.values, expected)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_nothing_is_encoded_as_missing(store, dtype):
    array = store.create("a", 1, dtype, attributes={"_FillValue": 0})
    for value in 0, 0.0, -0.0:
        with pytest.raises(tensorduct.ArgumentError, match="read as missing"):
            array.write(0, value, encode=True)


def test_a_changed_scale_is_noticed(tmp_path, store):
    array = store.create("a", 1, "i2", attributes=PACKED, fill_value=-1)
    with opened(tmp_path) as other:
        other["a"].attributes["units"] = "K"
        array.write(0, 281, encode=True)
        other["a"].attributes["scale_factor"] = 0.1
    with pytest.raises(tensorduct.StorageError, match="scale_factor was changed") as raised:
        array.write(0, 285, encode=True)
    assert (raised.value.errno, array[0]) == (errno.ESTALE, 2)


def test_masks_are_kept(tmp_path, store):
    masked = numpy.ma.array([281, 7], mask=[0, 1], dtype="u2")
    store.create("a", 2, "i2", attributes=PACKED, fill_value=-1).write(..., masked, encode=True)
    store.create("b", 2, "i4", attributes={"_FillValue": -1})[:] = masked
    store.create("c", data=masked, fill_value=9)
    store.create("d", data=[masked / 1])
    store.create("e", data=[281.0, numpy.ma.masked])
    with netCDF4.Dataset("unsaved", "w", diskless=True) as file:
        file.createDimension("x", 2)
        file.createVariable("v", "f4", "x", fill_value=-999)[0] = 281
        store.create("f", data=file["v"])
    store.create("h", data=dask.array.from_array(masked / 1, chunks=1))
    found = seen(tmp_path)
    for name in "abcdefh":
        assert_equal(found[name].values.ravel(), [281, nan])
    with pytest.raises(tensorduct.ArgumentError, match="no _FillValue"):
        store.create("g", data=masked)


def test_values_that_are_still_encoded_must_be_encoded_as_the_array_is(tmp_path, store):
    hours = {"units": "hours since 2000-01-01"}
    store.create("t", 1, "i8", attributes=hours, dimension_names=["t"])
    store.create("p", 1, "i2", attributes=PACKED, fill_value=-1, dimension_names=["t"])
    store.create("m", 1, "f4", dimension_names=["t"])

    def write(name, number, attributes):
        value = xarray.DataArray([number], dims="t", attrs=attributes)
        store[name].write(..., value, encode=False)

    write("t", 7, {**hours, "calendar": "gregorian"})
    write("p", 7, {**PACKED, "_FillValue": -1})
    write("m", 7.0, {"_FillValue": nan})
    for name, attributes, cause in [
        ("t", {"units": "hours since 2001-01-01"}, "units"),
        ("t", {**hours, "calendar": "noleap"}, "calendar"),
        ("p", {**PACKED, "add_offset": 270}, "add_offset"),
        ("p", {**PACKED, "_FillValue": -2}, "_FillValue"),
        ("m", {"missing_value": -999.0}, "missing_value"),
    ]:
        with pytest.raises(tensorduct.ArgumentError, match=f"still encoded.*{cause}"):
            write(name, 8, attributes)
    assert [store[name][0] for name in "tpm"] == [7, 7, 7]


@pytest.mark.parametrize("source_version", [2, 3])
def test_a_copy_of_a_stored_tensor_means_the_same(tmp_path_factory, store, source_version):
    source = tmp_path_factory.mktemp("source")
    dataset = xarray.Dataset(
        {"packed": (("time", "x"), [[281, nan]]), "masked": (("x", "time"), [[nan], [3.0]])},
        {"time": [HOUR]},
    )
    encoding = {"packed": {**PACKED, "dtype": "i2", "_FillValue": -9}, "masked": {"_FillValue": -9}}
    dataset.to_zarr(source, zarr_format=source_version, encoding=encoding)
    with tensorduct.open(source) as stored:
        for name in stored:
            store.create(name, data=stored[name])
    xarray.testing.assert_identical(seen(store.path), dataset)


def test_a_data_array_keeps_its_coordinates_and_grows_by_missing_values(tmp_path, store):
    field = xarray.DataArray([1.0], dims="x")
    field.encoding["coordinates"] = "lon"
    store.create("a", data=field)
    store.create("lon", data=[5], dimension_names=["x"])
    store.resize({"x": 2})
    found = seen(tmp_path)
    assert list(found.coords) == ["lon"]
    assert_equal(found.a.values, [1, nan])


@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_new_steps_of_a_time_axis_are_no_dates(tmp_path, dtype):
    for name, calendar in ("t", "standard"), ("model", "noleap"):
        attributes = {"units": "days since 2000-01-01", "calendar": calendar}
        layout = {"dimension_names": ["step"], "attributes": attributes, "fill_value": 2**62}
        zarr.create_group(tmp_path / name).create_array("t", data=numpy.ones(1, dtype), **layout)
        zarr.consolidate_metadata(tmp_path / name)
        with opened(tmp_path / name) as store:
            store.resize({"step": 2})
    assert numpy.isnat(seen(tmp_path / "t").t.values).tolist() == [False, True]
    assert [each.day for each in seen(tmp_path / "model").t.values] == [2, 1]


def test_an_append_without_a_resize_is_refused(store):
    array = store.create("a", data=[[1, 2]])
    for index, value in (slice(1, 2), [[3, 4]]), (slice(1, None), [[3, 4]]), (slice(5, 6), 3):
        with pytest.raises(tensorduct.SliceError, match="Resize the array first"):
            array[index] = value
    array[1:] = 0  # an empty rest, as in NumPy
    assert array[...].tolist() == [[1, 2]]


def test_a_resize_includes_arrays_that_others_have_created(tmp_path, store):
    store.create("a", data=[1], dimension_names=["x"])
    with opened(tmp_path) as other:
        other.create("b", data=[2], dimension_names=["x"])
    store.resize({"x": 2})
    assert seen(tmp_path).b.values.tolist() == [2, 0]


def test_a_list_keeps_its_integers(tmp_path):
    with opened(tmp_path) as store:
        for dtype, listed in ("u8", [2**63 + 1, 1]), ("i8", [2**53 + 1, 1.0]):
            assert store.create(dtype, 2, dtype, data=listed)[:].tolist() == listed
        with pytest.raises(tensorduct.ArgumentError, match="exactly"):
            store["i8"][:] = [2**53 + 1, 0.5]


HOUR = numpy.datetime64("2026-03-01T01")
EAST = datetime.timezone(datetime.timedelta(hours=2))


@pytest.mark.parametrize(
    ("dtype", "units", "more", "value", "outcome"),
    [
        ("f4", "seconds since 1970-01-01", {}, HOUR, "would round"),
        ("f4", "days since 1850-01-01", {}, HOUR, "would round"),
        ("f4", "hours since 2026-03-01", {}, HOUR, 1),
        ("f8", "days since 2026-03-01", {}, HOUR, 1 / 24),
        ("i8", "days since 2026-03-01", {}, HOUR, "units of hours.*encoding"),
        ("i8", "nanoseconds since 1970-01-01", {}, numpy.datetime64("2500"), "too many"),
        ("i4", "hours since 2026-03-01", {"_FillValue": 1}, HOUR, "read as NaT"),
        ("i4", "hours since 2026-03-01", {"_FillValue": -1}, pandas.NaT, -1),
        ("f8", "hours since 2026-03-01", {"scale_factor": 2}, HOUR, "are packed"),
        ("i8", "nanoseconds since 1970-01-01", {}, pandas.Timestamp(1001), 1001),
        ("i8", "nanoseconds", {}, [pandas.Timedelta(1001)], 1001),
        ("i8", "hours since 2026-03-01", {}, datetime.datetime(2026, 3, 1, 5, tzinfo=EAST), 3),
        ("i4", "days since 2000-01-01", {}, cftime.DatetimeProlepticGregorian(2000, 3, 1), 60),
        (
            "i4",
            "days since 2000-1-1",
            {"calendar": "365_day"},
            cftime.DatetimeNoLeap(2000, 3, 1),
            59,
        ),
        ("i4", "days since 2000-01-01", {}, cftime.DatetimeNoLeap(2000, 3, 1), "cannot count"),
    ],
)
def test_times_are_exact_or_refused(tmp_path, dtype, units, more, value, outcome):
    with opened(tmp_path) as store:
        array = store.create("t", 1, dtype, attributes={"units": units, **more})
        if isinstance(outcome, str):
            with pytest.raises(tensorduct.Error, match=outcome):
                array[:] = value
        else:
            array[:] = value
            assert array[0] == outcome


def test_a_data_array_goes_by_its_names(tmp_path, store):
    field = xarray.DataArray([[1.0, 2], [3, 4]], dims=("y", "x"), attrs={"units": "K"})
    dates = [cftime.Datetime360Day(2000, 2, 30)]
    store.create("time", data=xarray.DataArray(dates, dims="time"))
    store.create("a", data=field)[...] = field.T
    out = store.create("b", (1, 2, 2), "f4", dimension_names=("time", "y", "x"))
    out[0] = field.T.expand_dims("time")
    store.create("c", data=field, dimension_names=("x", "y"))[...] = field[:, 0]
    with pytest.raises(tensorduct.ArgumentError, match="but the region has"):
        out[0, 0] = field[:, 0]
    found = seen(tmp_path)
    assert found.a.identical(field.rename("a"))
    assert_equal(found.b[0].values, field.values)
    assert found.c.values.tolist() == [[1, 3], [1, 3]]
    assert found.time.values.tolist() == dates


def test_chunks_by_name_and_whole_axes(tmp_path):
    with opened(tmp_path) as store:
        for chunks, expected in (-1, (5, 6)), ((2, -1), (2, 6)), ({"x": 4}, (5, 4)):
            layout = {"chunks": chunks, "shards": {"y": 3}, "dimension_names": ("y", "x")}
            assert store.create("a", (5, 6), "i1", overwrite=True, **layout).chunk_shape == expected
    assert zarr.open(tmp_path / "a").shards == (5, 8)


def test_removing_and_replacing(tmp_path, store):
    with pytest.raises(tensorduct.ArgumentError, match="cannot hold 300"):
        store.create("a", dtype="u1", data=[1, 300])
    assert not (tmp_path / "a").exists()
    store.create("a", data=[1, 2, 3], chunks=1)
    for wrong in {"data": [1, 300]}, {"shape": 2, "chunks": 0}, {"shape": 2, "data": [1, 2, 3]}:
        with pytest.raises(tensorduct.ArgumentError, match=f"{tmp_path}/a: "):
            store.create("a", dtype="u1", overwrite=True, **wrong)
    assert seen(tmp_path).a.values.tolist() == [1, 2, 3]
    store["a"].write_async(..., 5)
    assert not store.create("a", 3, "i8", chunks=1, overwrite=True)[...].any()
    store["a"].write_async(..., 5)
    del store["a"]
    assert (list(store), list(seen(tmp_path))) == ([], [])
    assert not [name for name in os.listdir(tmp_path) if not name.startswith((".z", "zarr"))]
    store.create_group("a", {"kind": "group"})
    with pytest.raises(FileExistsError, match="only arrays"):
        store.create("a", 1, "i1", overwrite=True)
    with pytest.raises(KeyError):
        del store["b"]


def test_removing_a_link_keeps_what_it_leads_to(tmp_path):
    zarr.create_array(tmp_path / "theirs", data=numpy.arange(3))
    opened(tmp_path / "s").close()
    (tmp_path / "s/a").symlink_to(tmp_path / "theirs")
    with opened(tmp_path / "s") as store:
        del store["a"]
        assert not list(store)
    assert zarr.open(tmp_path / "theirs")[...].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_appending_along_strings(tmp_path, version):
    texts = {"fixed": numpy.array(["0001"]), "free": numpy.array(["é"], object), "raw": [b"ab"]}
    dataset = xarray.Dataset({"a": ("time", [1.0]), "b": ("x", [1])})
    dataset = dataset.assign({name: ("time", each) for name, each in texts.items()})
    encoding = {name: {"chunks": (2,)} for name in texts}
    dataset.to_zarr(tmp_path, zarr_format=version, encoding=encoding)
    with opened(tmp_path) as store:
        store.resize({"time": 5})
        store["fixed"][1:], store["free"][1], store["raw"][-1] = "0005", "Zürich", b"c"
        store.resize({"time": 3})
        store.resize({"time": 4})
        store["free"].attributes["kind"] = "town"
        for value, why in ("00005", "short"), (5, "only text"):
            with pytest.raises(tensorduct.ArgumentError, match=f"fixed: .*{why}"):
                store["fixed"][0] = value
        assert store["free"][1] == "Zürich"
    found = seen(tmp_path, mask_and_scale=False)
    assert found.sizes == {"time": 4, "x": 1}
    assert found.fixed.values.tolist() == ["0001", "0005", "0005", ""]
    assert found.free.values.tolist() == ["é", "Zürich", "", ""]
    assert (found.raw.values.tolist(), found.free.kind) == ([b"ab", b"", b"", b""], "town")


def test_strings_keep_their_masks_and_notice_other_writers(tmp_path):
    path, masked = tmp_path / "s.zarr", numpy.ma.array(["b", "c"], mask=[0, 1])
    tensorduct.save(xarray.Dataset({"s": ("x", numpy.array(["a", "a"], object))}), path)
    with opened(path) as store:
        with pytest.raises(tensorduct.ArgumentError, match="no missing_value"):
            store["s"][:] = masked
        store["s"].attributes["missing_value"] = "?"
        store["s"][:] = masked
        store.resize({"x": 3})
        assert store["s"][:].tolist() == ["b", "?", "?"]
        with opened(path) as other:
            other.resize({"x": 4})
            other["s"][-1] = "theirs"
        for call in lambda: store["s"].write(-1, "ours"), lambda: store["s"].resize(3):
            with pytest.raises(tensorduct.StorageError, match="open it again"):
                call()
    assert zarr.open(path / "s")[-1] == "theirs"


def test_writers_of_one_chunk_of_strings_lose_nothing(tmp_path):
    path = tmp_path / "s.zarr"
    tensorduct.save(xarray.Dataset({"s": ("x", numpy.array([""] * 12, object))}), path)
    with opened(path) as store:

        def fill(start):
            for index in range(start, 12, 3):
                store["s"][index] = str(index)

        threads = [threading.Thread(target=fill, args=[start]) for start in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        store.resize({"x": 13})
    assert seen(path).s.values.tolist() == [*map(str, range(12)), ""]


def test_a_change_that_would_not_be_stored_is_refused(tmp_path):
    with opened(tmp_path) as store:
        store.attributes.update(history=[1], nested={"a": [1]})
        for change in (
            lambda: store.groups.update(g={}),
            lambda: store.attributes["history"].append(2),
            lambda: store.attributes["nested"]["a"].clear(),
        ):
            with pytest.raises(TypeError, match="would not be stored"):
                change()
        with pytest.raises(tensorduct.ArgumentError, match="store it as text"):
            store.attributes["start"] = numpy.datetime64("2026-03-01", "ns")
        store.attributes["history"] += [2]
        copy.deepcopy(store.attributes)["history"].append(3)
    assert seen(tmp_path).attrs == {"history": [1, 2], "nested": {"a": [1]}}


def _write_row(array, row):
    return array.write_async(row, numpy.arange(200000.0)).done()


def test_a_pools_worker_has_stored_what_it_wrote(tmp_path):
    with opened(tmp_path) as store, multiprocessing.get_context("fork").Pool(1) as pool:
        array = store.create("a", (2, 200000), "f8")
        assert all(pool.starmap(_write_row, [(array, 0), (array, 1)]))
        assert array[:, 5].tolist() == [5, 5]
