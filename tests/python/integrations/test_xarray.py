"""The xarray back end, against xarray's own zarr and h5netcdf engines."""

import asyncio
import json
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import fsspec
import h5py
import ml_dtypes
import netCDF4
import numpy
import pytest
import servers
import xarray
import zarr
from references import references_of
from samples import ROOT, run

import tensorduct
from tensorduct.xarray import _arrays

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:Failed to open Zarr store")

SELECTIONS = [
    {},
    {"time": 3, "y": slice(None, None, -2)},
    {"time": [11, 0, 0, 5, 4], "x": [6, 1], "y": -1},
    {"time": slice(2, 2)},
    {"time": 0, "y": 0, "x": 0},
    {"time": xarray.DataArray([1, 9], dims="point"), "x": xarray.DataArray([5, 0], dims="point")},
    {"y": xarray.DataArray([[2, 2], [2, 2]], dims=["a", "b"]), "x": slice(5, 1, -3)},
]


@pytest.fixture(scope="module", params=[2, 3])
def store(request, tmp_path_factory):
    field = numpy.random.default_rng(0).normal(280, 9, (12, 5, 7))
    field[::5, 1] = numpy.nan
    axes, hours = ("time", "y", "x"), numpy.arange(12).astype("m8[h]")
    dataset = xarray.Dataset(
        {
            "packed": (axes, field, {"units": "K"}),
            "marked": (axes, field.astype("f4")),
            "unsigned": (axes, numpy.nan_to_num(field).astype("u1")),
            "flag": (axes, field > 280),
            "count": (axes, numpy.nan_to_num(field).astype("i4")),
            "peak": ("time", numpy.datetime64("2001-01-01", "ns") + 2 * hours),
            "scalar": 1.5,
            "swapped": ("x", numpy.arange(7, dtype=">i4")),
            "note": (("y", "x"), numpy.array([["é" * n for n in range(7)]] * 5, object)),
            "code": ("y", numpy.array([b"a", b"bc", b"", b"d", b"e"])),
        },
        {
            "time": numpy.datetime64("2020-02-28", "ns") + hours,
            "x": numpy.arange(7.0),
            "y": ["Oslo", "Åre", "Bern", "Lyon", "Graz"],
            "height": ("y", numpy.arange(5)),
        },
        {"title": "made up"},
    )
    encoding = {
        name: {"chunks": (4, 2, 3)} for name in ("packed", "marked", "unsigned", "flag", "count")
    }
    encoding["packed"] |= {
        "dtype": "i2",
        "scale_factor": 0.01,
        "add_offset": 280,
        "_FillValue": -32768,
    }
    encoding["marked"] |= {"_FillValue": -999.0}
    if request.param == 3:
        encoding["count"] |= {"shards": (8, 4, 6), "compressors": zarr.codecs.BloscCodec()}
        encoding["note"] = {"chunks": (2, 3), "shards": (4, 6)}
    path = tmp_path_factory.mktemp("xarray") / "weather.zarr"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset.to_zarr(path, zarr_format=request.param, encoding=encoding)
        days = dataset[["packed"]].isel(time=slice(3)).rename(time="day")
        days.to_zarr(path, group="early/days", zarr_format=request.param)
        root = zarr.open_group(path, use_consolidated=False)
        root["unsigned"].attrs["_Unsigned"] = "false"
        zarr.consolidate_metadata(path)
    return path


@pytest.fixture(scope="module")
def expected(store):
    return xarray.load_dataset(store, engine="zarr")


def both(store, **options):
    return [
        xarray.open_dataset(store, engine=engine, cache=False, **options)
        for engine in ("tensorduct", "zarr")
    ]


def encodings(dataset):
    """As text, since a fill value may be NaN, and its type matters too."""
    return {
        name: (each.dtype, {k: v if k == "dtype" else repr(v) for k, v in each.encoding.items()})
        for name, each in dataset.variables.items()
    }


def assert_alike(ours, theirs):
    xarray.testing.assert_identical(ours, theirs)
    assert encodings(ours) == encodings(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_and_scale": False, "decode_times": False},
        {"decode_cf": False},
        {"group": "/early/days"},
        {"drop_variables": "flag"},
    ],
    ids=str,
)
def test_it_opens_as_the_zarr_engine_does(store, options):
    ours, theirs = both(store, **options)
    assert_alike(ours, theirs)
    assert ours.encoding == theirs.encoding


def test_writing_it_again_keeps_its_layout(store, tmp_path):
    version, names = zarr.open_group(store).metadata.zarr_format, ["packed", "count"]
    dataset = xarray.open_dataset(store, engine="tensorduct")[names]
    dataset.drop_vars(dataset.coords).to_zarr(tmp_path, zarr_format=version, consolidated=False)
    for name in names:
        copy, original = zarr.open_array(tmp_path / name), zarr.open_array(store / name)
        for key in "chunks", "shards", "compressors", "dtype":
            assert getattr(copy, key) == getattr(original, key)
        numpy.testing.assert_array_equal(copy, original)


@pytest.mark.parametrize("group", [None, "early"])
def test_trees(store, group):
    ours, theirs = (
        xarray.open_groups(store, engine=e, group=group) for e in ("tensorduct", "zarr")
    )
    assert set(ours) == set(theirs)
    for path, dataset in theirs.items():
        assert_alike(ours[path], dataset)
    with xarray.open_datatree(store, engine="tensorduct", group=group) as tree:
        xarray.testing.assert_identical(tree, xarray.DataTree.from_dict(theirs))


def test_dask_and_many_stores(store, expected, tmp_path):
    ours = xarray.open_dataset(store, engine="tensorduct", chunks={})[["count", "note"]]
    assert ours["count"].chunks == ((4, 4, 4), (2, 2, 1), (3, 3, 1))
    assert_alike(pickle.loads(pickle.dumps(ours)).compute(), expected[["count", "note"]])
    whole = xarray.Dataset({"a": ("t", numpy.arange(4.0))}, {"t": range(4)})
    for start in 0, 2:
        whole.isel(t=slice(start, start + 2)).to_zarr(tmp_path / f"{start}.zarr")
    with xarray.open_mfdataset(f"{tmp_path}/*.zarr", engine="tensorduct") as joined:
        xarray.testing.assert_identical(joined, whole)


def test_closing_frees_the_store_until_it_is_needed(store, expected, tmp_path):
    def is_open():
        return any(each.resolve() == path for each in Path("/proc/self/fd").iterdir())

    path = shutil.copytree(store, tmp_path / "a.zarr")
    with xarray.open_dataset(path, engine="tensorduct") as dataset:
        assert is_open()
    assert not is_open()
    root = zarr.open_group(path, use_consolidated=False)
    root["count"].resize((20, 5, 7))
    root.create_array("marked", shape=(12, 5, 7), dtype="i1", overwrite=True)
    assert_alike(asyncio.run(dataset[["count", "note"]].load_async()), expected[["count", "note"]])
    with pytest.raises(OSError, match="'marked' was replaced since"):
        dataset.marked.load()


def test_other_kinds_of_source(store, expected, tmp_path):
    names, zipped = ["count"], shutil.make_archive(tmp_path / "a", "zip", store)
    files = {str(each.relative_to(store)): each for each in store.rglob("*") if each.is_file()}
    memory = fsspec.get_mapper(f"memory://{tmp_path}")
    memory.update({key: file.read_bytes() for key, file in files.items()})
    own = [store.as_uri(), fsspec.get_mapper(store), zarr.storage.LocalStore(store), zipped]
    own += [zarr.storage.ZipStore(zipped), zarr.storage.FsspecStore.from_url(str(store))]
    for number, source in enumerate([*own, memory, f"zip::{zipped}"]):
        dataset = xarray.open_dataset(source, engine="tensorduct")[names]
        before = tensorduct.last_report()
        assert_alike(dataset.load(), expected[names])
        assert (tensorduct.last_report() != before) == (number < len(own))
    memory.clear()


def test_selections(store, expected):
    ours = pickle.loads(pickle.dumps(xarray.open_dataset(store, engine="tensorduct", cache=False)))
    for selection in SELECTIONS:
        assert_alike(ours.isel(selection).load(), expected.isel(selection))


def test_it_reads_only_what_is_selected(store):
    dataset = xarray.open_dataset(store, engine="tensorduct")
    dataset["count"].isel(time=[0, 11], y=0).load()
    assert tensorduct.last_report().bytes == 2 * 7 * 4
    dataset["count"].isel(SELECTIONS[5]).T.load()
    assert tensorduct.last_report().bytes == 2 * 5 * 4


@pytest.fixture
def gpu(device, monkeypatch):
    """For "cpu", NumPy takes CuPy's place in the same code."""
    if device == "cpu":
        monkeypatch.setattr("tensorduct.xarray._place_for", lambda _: _arrays.Place())
    else:
        pytest.importorskip("cupy")
    return device


def assert_decoded_on(device, ours, theirs, names):
    for name in names:
        data = ours[name].load().data
        assert type(data).__module__.startswith("numpy" if device == "cpu" else "cupy")
        numpy.testing.assert_array_equal(
            data if device == "cpu" else data.get(), theirs[name], strict=True
        )


def test_decoding_on_the_device(store, gpu):
    scales = {"marked": False}
    theirs = xarray.open_dataset(store, engine="zarr", mask_and_scale=scales).load()
    names = "packed", "marked", "unsigned", "flag", "count", "swapped", "scalar"
    for source in store, f"local://{store}":
        ours = xarray.open_dataset(source, engine="tensorduct", device=gpu, mask_and_scale=scales)
        for selection in SELECTIONS if source is store else SELECTIONS[-1:]:
            assert_decoded_on(gpu, ours.isel(selection), theirs.isel(selection), names)
    assert_alike(ours[["peak", "note"]], theirs[["peak", "note"]])


@pytest.mark.usefixtures("no_cloud_settings")
def test_a_url_with_a_catalogues_arguments(store, expected, need_server, tmp_path):
    need_server("nginx")
    signed = 'location /weather.zarr { if ($arg_sig != "good") { return 403; } }'
    with servers.nginx(store.parent, signed, log=tmp_path / "log") as url:
        access = {"account_name": "a", "credential": "sig=good", "endpoint_url": url}
        options = {"consolidated": True, "storage_options": access | {"immutable": True}}
        ours = xarray.open_dataset(f"{url}/weather.zarr", engine="tensorduct", **options)
        assert_alike(ours, expected)
    answers = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    documents = [path for _, status, _, path in answers if status < "3" and "z" in path[14:]]
    assert len(documents) == 1


def test_arrays_that_only_one_library_reads(tmp_path):
    root = zarr.open_group(tmp_path, mode="w")
    for name, values in {"when": numpy.array([1, 2], "M8[s]"), "half": numpy.ones(2, "u2")}.items():
        root.create_array(name, data=values, dimension_names=["x"])
    codec = {"name": "numcodecs.jenkins_lookup3", "configuration": {}}
    root.create_array("rare", data=numpy.arange(2), dimension_names=["x"], compressors=codec)
    half = json.loads((tmp_path / "half/zarr.json").read_text())
    (tmp_path / "half/zarr.json").write_text(json.dumps(half | {"data_type": "bfloat16"}))
    dataset = xarray.open_dataset(tmp_path, engine="tensorduct")
    assert list(tensorduct.open(tmp_path).omitted) == ["rare"]
    assert dataset.rare.values.tolist() == [0, 1]
    assert dataset.when[1] == numpy.datetime64(2, "s")
    assert dataset.half.values.tobytes() == numpy.ones(2, "u2").tobytes()
    assert dataset.half.dtype == ml_dtypes.bfloat16


def test_what_it_cannot_give(tmp_path):
    root = zarr.open_group(tmp_path, mode="w")
    for name in "good/x", "mixed/x", "mixed/bad":
        root.create_array(name, data=numpy.ones(2), dimension_names=["a"])
    root.create_array("nameless", data=numpy.zeros(2))
    (tmp_path / "mixed/bad/zarr.json").write_text("{")

    def open_with(**keywords):
        return xarray.open_dataset(tmp_path, engine="tensorduct", **keywords)

    assert (
        open_with(group="good").x.sum()
        == open_with(group="mixed", drop_variables="bad").x.sum()
        == 2
    )
    with pytest.raises(ValueError, match=r"nameless: .* does not name its dimensions"):
        open_with()
    with pytest.raises(ValueError, match=r"mixed/bad/zarr\.json: .*drop_variables"):
        xarray.open_datatree(tmp_path, engine="tensorduct", drop_variables="nameless")
    with pytest.raises(FileNotFoundError, match="no group 'x'"):
        open_with(group="x")
    with pytest.raises(ValueError, match="needs a Zarr group"):
        xarray.open_dataset(tmp_path / "good/x", engine="tensorduct")


@pytest.fixture(scope="module")
def netcdf(tmp_path_factory):
    field = numpy.random.default_rng(0).normal(280, 9, (12, 5, 7))
    field[::5, 1] = numpy.nan
    axes = "time", "y", "x"
    variables = {"packed": (axes, field, {"range": numpy.array([1, 9], "i2")}), "scalar": 1.5}
    variables |= {"marked": (axes, field), "flag": (axes, field > 280)}
    variables["code"] = "y", numpy.array([b"a", b"bc", b"", b"d", b"e"])
    times = numpy.datetime64("2020-02-28", "ns") + numpy.arange(12).astype("m8[h]")
    dataset = xarray.Dataset(variables, {"time": times, "y": list("abcdé")}, {"n": numpy.int8(1)})
    packing = {"scale_factor": numpy.float32(0.01), "add_offset": numpy.float32(280)}
    packing |= {"dtype": "i2", "_FillValue": -32768, "zlib": True, "chunksizes": (4, 2, 3)}
    path = tmp_path_factory.mktemp("xarray") / "weather.nc"
    dataset.to_netcdf(path, engine="netcdf4", encoding={"packed": packing}, unlimited_dims="time")
    dataset[["marked"]].to_netcdf(path, "a", engine="netcdf4", group="sub")
    return path


@pytest.mark.parametrize("options", [{}, {"decode_cf": False}, {"group": "sub"}], ids=str)
def test_netcdf_opens_as_in_the_h5netcdf_engine(netcdf, options):
    with xarray.open_dataset(netcdf, engine="h5netcdf", **options) as theirs:
        with xarray.open_dataset(netcdf, engine="tensorduct", **options) as ours:
            assert ours.encoding == theirs.encoding
            ours.marked[:2].load()
            assert tensorduct.last_report().bytes == 2 * 5 * 7 * 8
        assert_alike(pickle.loads(pickle.dumps(ours)), theirs)


@pytest.mark.usefixtures("no_cloud_settings")
def test_netcdf_as_a_tree_behind_a_url(netcdf, need_server):
    need_server("nginx")
    with (
        xarray.open_datatree(netcdf, engine="h5netcdf") as theirs,
        servers.nginx(netcdf.parent) as url,
    ):
        ours = xarray.open_datatree(f"{url}/weather.nc", engine="tensorduct", chunks={})
        xarray.testing.assert_identical(ours.compute(), theirs)


@pytest.mark.usefixtures("no_cloud_settings")
def test_hdf5_that_leads_to_other_files(tmp_path, need_server):
    need_server("nginx")
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource("b.h5", "x", (2,))
    with h5py.File(tmp_path / "a.h5", "w") as first, h5py.File(tmp_path / "b.h5", "w") as second:
        first["x"], second["x"], first["link"] = [1, 2], [3, 4], h5py.ExternalLink("b.h5", "x")
        first.create_virtual_dataset("joined", layout)
    with xarray.open_dataset(tmp_path / "a.h5", engine="tensorduct", phony_dims="sort") as found:
        assert found.link.values.tolist() == found.joined.values.tolist() == [3, 4]
    with servers.nginx(tmp_path) as url:
        for dropped, left in ("link", "joined"), ("joined", "link"):
            with pytest.raises(tensorduct.UnsupportedError, match=f"'{left}' cannot be read"):
                xarray.open_dataset(f"{url}/a.h5", engine="tensorduct", drop_variables=dropped)


def test_kerchunk_references(netcdf, tmp_path):
    references = references_of(str(netcdf), inline_threshold=0)
    (tmp_path / "a.json").write_text(json.dumps(references))
    options = {"storage_options": {"fo": references}, "consolidated": False}
    theirs = xarray.load_dataset("reference://", engine="zarr", **options)
    assert set(tensorduct.open(tmp_path / "a.json").omitted) >= {"code", "y"}
    ours = xarray.open_dataset(tmp_path / "a.json", engine="tensorduct")
    assert_alike(pickle.loads(pickle.dumps(ours)), theirs)
    for given in references, references["refs"], fsspec.get_mapper("reference://", fo=references):
        assert_alike(xarray.open_dataset(given, engine="tensorduct"), theirs)
    for refused in tensorduct.open, lambda each: xarray.open_dataset(each, engine="tensorduct"):
        with pytest.raises((TypeError, ValueError, OSError)) as error:
            refused({"version": 1, "refs": {"a/0": "x" * 9999}})
        assert len(str(error.value)) < 500
    with pytest.raises(tensorduct.UnsupportedError, match="`save` what xarray reads"):
        tensorduct.convert(tmp_path / "a.json", tmp_path / "a.zarr")
    tensorduct.save(ours[["code", "packed"]], tmp_path / "a.zarr", durable=False)
    assert xarray.load_dataset(tmp_path / "a.zarr").identical(theirs[["code", "packed"]])


def test_strings_that_are_shorter_than_their_dimension(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("letters", 2)
        file.createVariable("t", "i4", "t")[:] = [1, 2, 3]
        file.createVariable("text", str, "t")[0] = "é"
        file.createVariable("unwritten", str, "t")
        file.createVariable("code", "S1", ("t", "letters"))[0] = [b"a", b"b"]
        file.createVariable("letter", "S1", "t")[0] = b"c"
    with xarray.open_dataset(path, engine="tensorduct") as ours:
        assert (ours.code[2].item(), ours.code[[2, 0]].values.tolist()) == (b"", [b"", b"ab"])
        found = pickle.loads(pickle.dumps(ours)).load()
    xarray.testing.assert_identical(found, xarray.load_dataset(path, engine="netcdf4"))


def test_netcdf_on_the_device(netcdf, gpu):
    theirs = xarray.load_dataset(netcdf, engine="h5netcdf")
    ours = xarray.open_dataset(netcdf, engine="tensorduct", device=gpu)
    for selection in SELECTIONS:
        names = "packed", "marked", "flag"
        assert_decoded_on(gpu, ours.isel(selection), theirs.isel(selection), names)


@pytest.mark.long
def test_the_weather_example_forecasts_better_than_no_change(tmp_path):
    run(sys.executable, ROOT / "examples/train_on_weather.py", "--out", tmp_path)
    source = xarray.open_zarr(tmp_path / "source.zarr", chunks=None).temperature
    forecast = xarray.open_zarr(tmp_path / "forecast.zarr", chunks=None).temperature
    truth, last_known = source[-6:], source[-7].drop_vars("time")
    xarray.testing.assert_equal(forecast.isnull(), truth.isnull())
    assert abs(forecast - truth).mean() < abs(last_known - truth).mean() / 5
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")
