"""HDF5 and NetCDF-4 files, against h5py, netCDF4 and h5netcdf."""

import ctypes
import errno
import multiprocessing
import os
import pathlib
import pickle
import random
import subprocess
import sys
import zlib

import buckets
import h5netcdf
import h5py
import hdf5plugin
import netCDF4
import numpy
import pytest
import torch
import xarray
import zarr
from hdf5_samples import FIELD, assert_same, opened, serving_folder, write_fields
from samples import BUILD

import tensorduct

# netCDF4 offers plugins of the same numbers, which are built for another copy of HDF5.
hdf5plugin.register(force=True)

CASES = 80
DTYPES = "? i1 u1 <i2 >u2 <u4 >i4 <i8 >u8 <f2 >f2 <f4 >f4 <f8 >f8 <c8 >c8 <c16 >c16".split()  # noqa: SIM905
COMPRESSORS = [
    {},
    {"compression": "gzip"},
    hdf5plugin.Zstd(),
    hdf5plugin.LZ4(),
    hdf5plugin.LZ4(nbytes=100),
    hdf5plugin.BZip2(1),
    hdf5plugin.Blosc("zstd"),
    hdf5plugin.Blosc("lz4", shuffle=hdf5plugin.Blosc.BITSHUFFLE),
]


def random_index(draw, shape):
    bounds = [sorted(draw.randint(0, length) for _ in range(2)) for length in shape]
    return tuple(slice(*each, draw.choice([1, 1, 2, 3])) for each in bounds)


def add_random_dataset(draw, file, name):
    shape = tuple(draw.choice([0, 1, 3, 7, 12, 12, 20, 33]) for _ in range(draw.randint(0, 3)))
    dtype = numpy.dtype(draw.choice(DTYPES))
    generator = numpy.random.default_rng(draw.getrandbits(32))
    values = generator.integers(0, draw.choice([2, 2**31]), shape).astype(dtype.newbyteorder("="))
    options = {"fillvalue": dtype.type(1)} if draw.random() < 0.5 else {}
    if shape and draw.random() < 0.8:
        options["chunks"] = tuple(draw.randint(max(n // 5, 1), max(n, 1)) for n in shape)
        options["maxshape"] = tuple(draw.choice([n, n, 2 * n, None]) or None for n in shape)
        options |= dict(draw.choice(COMPRESSORS), shuffle=draw.random() < 0.5)
        options["fletcher32"] = draw.random() < 0.3
    dataset = file.create_dataset(name, shape, dtype, **options)
    for index in draw.choice([[], [...], [...], [random_index(draw, shape) for _ in range(2)]]):
        if values[index].size:
            dataset[index] = values[index]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("libver", "user_block"), [("earliest", 0), ("latest", 1024)])
def test_random_datasets_read_as_in_h5py(tmp_path, device, libver, user_block):
    draw, path = random.Random(user_block), tmp_path / "random.h5"
    with h5py.File(path, "w", libver=libver, userblock_size=user_block) as file:
        for number in range(CASES):
            add_random_dataset(draw, file, f"d{number}")
    loaded = tensorduct.load(path, device)
    with h5py.File(path) as file, tensorduct.open(path, device) as ours:
        assert (ours.format, len(ours)) == ("hdf5", CASES)
        for name, dataset in file.items():
            assert_same(loaded[name], dataset[...])
            index = random_index(draw, dataset.shape)
            assert_same(ours[name][index], dataset[...][index])
            assert ours[name].chunk_shape == dataset.chunks


@pytest.mark.parametrize("route", ["cached", "uncached"])
def test_every_loading_call(tmp_path, device, route):
    path = write_fields(tmp_path / "f.h5", values := numpy.tile(FIELD, (1, 4, 4)))
    names = "plain", "packed", "raw"
    into = {name: torch.zeros(values.shape, device=device) for name in names}
    with tensorduct.open(path, device) as file:
        tensorduct.load_into(file, into, strict=False, route=route)
        streamed = dict(file.stream(route=route))
        batch = file.read_batch([(name, (2, slice(5, 40))) for name in names], route=route)
        for name, part in zip(names, batch, strict=True):
            assert_same(into[name], values)
            assert_same(streamed[name], values)
            assert_same(part, values[2, 5:40])
            assert_same(file[name].read(dtype="float64"), values.astype("float64"))
        plain = file["plain"]
        assert [file[name].is_plain for name in names] == [True, False, False]
        assert path.read_bytes()[plain.offset :][: plain.nbytes] == values.tobytes()
    tensorduct.convert(path, tmp_path / "f.zarr")
    for name in names:
        assert_same(zarr.open(tmp_path / "f.zarr")[name][...], values)


def read_in_worker(tensor, results):
    results.put(tensor[1].tobytes())


def test_a_pickle_and_a_forked_worker_list_the_chunks_themselves(tmp_path):
    file = opened(write_fields(tmp_path / "f.h5"))
    assert_same(pickle.loads(pickle.dumps(file["packed"]))[...], FIELD)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    worker = context.Process(target=read_in_worker, args=(file["packed"], results))
    worker.start()
    assert results.get() == FIELD[1].tobytes()
    worker.join()


def test_chunks_that_skipped_filters(tmp_path, device):
    values = numpy.arange(40, dtype=">i4").reshape(4, 10)
    shuffled = [row.view("u1").reshape(10, 4).T.tobytes() for row in values]
    stored = [
        zlib.compress(shuffled[0]),
        zlib.compress(values[1]),
        shuffled[2],
        values[3].tobytes(),
    ]
    with h5py.File(tmp_path / "f.h5", "w") as file:
        data = file.create_dataset("x", (4, 10), ">i4", chunks=(1, 10), compression=1, shuffle=True)
        for mask, chunk in enumerate(stored):
            data.id.write_direct_chunk((mask, 0), chunk, mask)
    assert_same(h5py.File(tmp_path / "f.h5")["x"][...].astype("i4"), values)
    assert_same(tensorduct.load(tmp_path / "f.h5", device)["x"], values)


def create_by_hand(file, name, values, prepare, stored_type=None):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    prepare(settings)
    space = h5py.h5s.create_simple(values.shape)
    stored_type = stored_type or h5py.h5t.py_create(values.dtype)
    h5py.Dataset(h5py.h5d.create(file.id, name.encode(), stored_type, space, settings))[...] = (
        values
    )


def leave_edges_unfiltered(settings):
    settings.set_chunk((4, 16, 32))
    settings.set_shuffle()
    assert ctypes.PyDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0


def test_rare_layouts(tmp_path):
    long = numpy.arange(2 * 300_007, dtype=">f4").reshape(2, -1)
    with h5py.File(tmp_path / "f.h5", "w", libver="latest") as file:
        small = FIELD[0].astype(">f4")
        create_by_hand(file, "compact", small, lambda each: each.set_layout(h5py.h5d.COMPACT))
        create_by_hand(file, "edges", FIELD, leave_edges_unfiltered)
        file.create_dataset("enum", data=[0, 7], dtype=h5py.enum_dtype({"a": 0, "b": 7}, ">i2"))
        file.create_dataset("summed", data=long, chunks=(1, 99_999), fletcher32=True, shuffle=True)
        file.create_dataset("never", (9,), "i2", chunks=(2,), fillvalue=5, fill_time="never")[3] = 1
        file.create_dataset("shrunk", data=FIELD, chunks=(4, 9, 70)).resize((5, 20, 70))
        file.create_dataset("folded", data=FIELD, chunks=(2, 9, 32), maxshape=(9, None, 99))
        file["at_the_end"] = long
    with h5py.File(tmp_path / "f.h5") as file, opened(tmp_path / "f.h5") as ours:
        for name, dataset in file.items():
            assert_same(ours[name][...], dataset[...].astype(dataset.dtype.name))


def test_what_cannot_be_read_is_omitted_with_the_reason(tmp_path):
    other, numbers = write_fields(tmp_path / "other.h5"), numpy.arange(64, dtype="i4")
    narrow = h5py.h5t.STD_I32LE.copy()
    narrow.set_precision(24)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["plain"] = numbers
        file["strings"] = ["a", "bc"]
        file["compounds"] = numpy.zeros(2, "i4,f4")
        file["null"] = h5py.Empty("f4")
        file["unusual"] = numpy.zeros(2, numpy.longdouble)
        create_by_hand(file, "layout", -numbers, lambda _: None, narrow)
        file.create_dataset("szip", data=numbers, compression="szip")
        file.create_dataset("lzf", data=numbers, compression="lzf")
        file.create_dataset("scale-offset", data=numbers, scaleoffset=0)
        create_by_hand(file, "n-bit", numbers, lambda s: (s.set_chunk((8,)), s.set_filter(5)))
        file.create_dataset("external", (4,), "u1", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout(FIELD.shape, "f4")
        layout[...] = h5py.VirtualSource(other, "plain", FIELD.shape)
        file.create_virtual_dataset("virtual", layout)
        file["another file"] = h5py.ExternalLink(other, "/")
        file["file"] = h5py.SoftLink("/another file/plain")
        file["nowhere"] = h5py.SoftLink("/missing")
        file["leads"] = h5py.SoftLink("/leads")
        unreadable = set(file) - {"plain"}
    with opened(tmp_path / "f.h5") as ours:
        assert (list(ours), set(ours.omitted)) == (["plain"], unreadable)
        for name in unreadable:
            assert name in ours.omitted[name]
        with pytest.raises(tensorduct.UnsupportedError, match="szip"):
            ours["szip"]


def test_groups_links_and_cycles(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["a/b/x"] = FIELD
        file["a"].attrs.update(text=b"caf\xe9", list=[1, 2], small=numpy.float32(0.1), up=file.ref)
        file["a"].attrs.update(
            names=["x", "y"], none=h5py.Empty("f4"), most=numpy.uint64(2**64 - 1)
        )
        opaque = h5py.h5t.create(h5py.h5t.OPAQUE, 3)
        opaque.set_tag(b"of another program")
        h5py.h5a.create(file["a"].id, b"opaque", opaque, h5py.h5s.create(h5py.h5s.SCALAR))
        file["hard"], file["soft"] = file["a/b/x"], h5py.SoftLink("/a/b")
        file["a/b/root"] = file["/"]
    with opened(tmp_path / "f.h5") as ours:
        assert (set(ours), ours.omitted) == ({"a/b/x", "hard", "soft/x"}, {})
        assert all((each[...] == FIELD).all() for each in ours.values())
        assert ours.groups["a"] == {
            **{"text": "café", "list": [1, 2], "small": float(numpy.float32(0.1))},
            **{"names": ["x", "y"], "none": [], "most": 2**64 - 1},
        }
    assert_same(opened(tmp_path / "f.h5", part="a")["b/x"][...], FIELD)


def test_links_that_multiply_are_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorduct._tables.hdf5._MOST_REPEATED_NAMES", 50)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        group = file
        for _ in range(30):
            group["twin"] = group = group.create_group("next")
        group["x"] = 7
    with opened(tmp_path / "f.h5") as ours:
        assert ours["next/" * 30 + "x"][...] == 7
        assert "too many links" in next(iter(ours.omitted.values()))


def write_netcdf(path):
    with netCDF4.Dataset(path, "w") as file:
        file.title = "weather"
        for name, length in {"time": None, "y": 5, "x": 7, "pair": 2, "level": 3}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", ["time"])[:2] = [0, 6]
        file.createVariable("x", ">f4", ["x"], endian="big")[:] = range(7)
        file.createVariable("y", "i4", ["y", "pair"])[:] = numpy.arange(10).reshape(5, 2)
        file.createVariable("level", "i2", ["x"])[:] = range(7)
        file.createVariable("scalar", "u1")[...] = 4
        file.createVariable("unwritten", "i2", ["level", "x"])
        options = {"zlib": True, "fletcher32": True, "chunksizes": (2, 3, 4), "fill_value": -9}
        packed = file.createVariable("t2m", "i2", ["time", "y", "x"], **options)
        packed[:3] = FIELD[:3, :5, :7]
        packed.setncatts({"scale_factor": numpy.float32(0.1), "units": "K", "empty": ""})
        file.createGroup("inner").createVariable("rain", "f4", ["time", "x"])[:5] = FIELD[0, :5, :7]
    return path


def test_netcdf_reads_as_in_its_own_libraries(tmp_path):
    path = write_netcdf(tmp_path / "f.nc")
    with netCDF4.Dataset(path) as file, h5netcdf.File(path) as second, opened(path) as ours:
        file.set_auto_maskandscale(False)
        assert set(ours) == {*file.variables, "inner/rain"}
        assert ours.groups == {"": {"title": "weather"}, "inner": {}}
        for name, tensor in ours.items():
            assert_same(tensor[...], file[name][...])
            assert tensor.shape == second[name].shape
            assert (tensor.dimension_names or ()) == file[name].dimensions
            assert tensor.attributes == vars(file[name])
        assert ours["t2m"].shape == (5, 5, 7)
        decoded = xarray.open_dataset(path, engine="h5netcdf", drop_variables=["y", "level"])
        numpy.testing.assert_array_equal(ours["t2m"].read(decode=True), decoded["t2m"], strict=True)


def overwrite(path, new):
    before = path.stat()
    path.write_bytes(new.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat()[:7] == before[:7]  # the inode and the size


CHANGES = {"replaced": lambda old, new: new.replace(old), "overwritten": overwrite}


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("change", [*CHANGES, "removed"])
def test_a_file_that_changes_gives_an_error(tmp_path, change, is_remote, no_cloud_settings):
    path, new = write_fields(tmp_path / "f.h5"), tmp_path / "new.h5"
    new.write_bytes(path.read_bytes().replace(FIELD[0, 0].tobytes(), FIELD[0, 1].tobytes()))
    with serving_folder(tmp_path) as server:
        unread, cached = (opened(f"{server.url}/f.h5" if is_remote else path) for _ in range(2))
        for tensor in cached.values():
            tensor[..., :1] if tensor.nbytes else None
        CHANGES.get(change, lambda old, _: old.unlink())(path, new)
        for file in unread, cached:
            for name in "plain", "packed", "raw", "sparse":
                with pytest.raises(tensorduct.StorageError, match=r"f\.h5") as raised:
                    file[name][..., :1]
                assert raised.value.errno == errno.ESTALE


def test_a_file_that_is_replaced_once_h5py_has_read_it_gives_an_error(tmp_path, monkeypatch):
    from tensorduct._tables.table import Table

    path, new = write_fields(tmp_path / "f.h5"), write_fields(tmp_path / "new.h5", padding=9000)
    plain_open = Table.open
    monkeypatch.setattr(Table, "open", lambda *given: new.replace(path) and plain_open(*given))
    with opened(path) as file:
        for name in "plain", "packed":
            with pytest.raises(tensorduct.StorageError, match="open it again"):
                file[name][...]


def test_damage_is_named(tmp_path):
    path = write_fields(tmp_path / "f.h5")
    data, start = bytearray(path.read_bytes()), h5py.File(path)["packed"].id.get_chunk_info(1)[2]
    data[start + 20] ^= 0xFF
    (tmp_path / "chunk.h5").write_bytes(data)
    with opened(tmp_path / "chunk.h5") as file:
        assert_same(file["packed"][2:], FIELD[2:])
        with pytest.raises(tensorduct.FormatError, match=r"chunk\.h5.*'packed'.*\[0, 0, 32\]"):
            file["packed"][...]
    (tmp_path / "index.h5").write_bytes(data.replace(b"TREE\1", b"XXXX\1"))
    with opened(tmp_path / "index.h5") as file:
        assert_same(file["plain"][...], FIELD)
        with pytest.raises(tensorduct.FormatError, match=r"index\.h5.*HDF5 cannot read"):
            file["raw"][...]
    (tmp_path / "short.h5").write_bytes(data[:-100])
    with pytest.raises(tensorduct.FormatError, match=r"short\.h5.*truncated"):
        opened(tmp_path / "short.h5")


def test_a_url_takes_few_requests_and_its_options(tmp_path, no_cloud_settings):
    values = numpy.tile(FIELD, (10, 1, 1))
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("many", data=values, chunks=(1, 5, 14))
        for number in range(30):
            file[f"small{number}"] = numpy.arange(number)
    with serving_folder(tmp_path, lambda request: request.headers.get("key") == "k") as server:
        file = opened(f"{server.url}/f.h5", storage_options={"headers": {"key": "k"}})
        assert len(server.requests) <= 4
        assert_same(file["many"][...], values)
        assert len(server.requests) <= 30  # for 3000 chunks


@buckets.on("minio")
def test_a_file_in_a_bucket(tmp_path, bucket):
    bucket.put("f.nc", write_fields(tmp_path / "f.h5").read_bytes())
    loaded = tensorduct.load(f"{bucket.url}/f.nc", storage_options=bucket.options)
    for name in "plain", "packed", "raw":
        assert_same(loaded[name], FIELD)


def test_a_missing_h5py_is_named(tmp_path, monkeypatch):
    path = write_fields(tmp_path / "f.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "tensorduct._tables.hdf5", raising=False)
    with pytest.raises(tensorduct.UnsupportedError, match=r"f\.h5.*h5py.*tensorduct\[hdf5\]"):
        opened(path)


def test_closing_closes_the_file(tmp_path):
    path = write_fields(tmp_path / "f.h5")
    with opened(path) as file:
        assert_same(file["plain"][...], FIELD)
    tensorduct.trim()
    assert path not in [each.resolve() for each in pathlib.Path("/proc/self/fd").iterdir()]


def test_a_program_needs_no_hdf5plugin_and_need_not_close_the_file(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("x", data=range(99), **hdf5plugin.Zstd())
    program = (
        "import sys, tensorduct; sys.kept = tensorduct.open(sys.argv[1], framework='numpy');"
        "assert list(sys.kept['x'][...]) == list(range(99))"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "f.h5"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_program_points_to_python(tmp_path):
    with h5py.File(tmp_path / "f.mat", "w", userblock_size=2048) as file:
        file["x"] = 1
    with open(tmp_path / "f.mat", "r+b") as file:
        file.write(b'{"about": "a user block"}')
    (tmp_path / "refs.json").write_text('{"version": 1, "refs": {}}')
    assert opened(tmp_path / "f.mat")["x"][...] == 1
    for name, format in {"f.mat": "HDF5", "refs.json": "kerchunk"}.items():
        command = [BUILD / "tensorduct", "inspect", tmp_path / name]
        message = subprocess.run(command, capture_output=True, text=True).stderr
        assert all(word in message for word in (name, format, "Python"))


@pytest.mark.parametrize(
    ("format", "name"),
    [("CLASSIC", "CDF-1"), ("64BIT_OFFSET", "CDF-2"), ("64BIT_DATA", "CDF-5")],
)
def test_classic_netcdf_is_named(tmp_path, format, name):
    netCDF4.Dataset(tmp_path / "f.nc", "w", format=f"NETCDF3_{format}").close()
    with pytest.raises(tensorduct.FormatError, match=rf"f\.nc.*classic NetCDF.*{name}.*nccopy"):
        opened(tmp_path / "f.nc")


@pytest.mark.parametrize(
    ("files", "opened_name", "words"),
    [
        (
            {"refs/branch.main/ref.json": b"{}", "snapshots/1C": b"", "manifests/A": b""},
            "",
            "Icechunk",
        ),
        ({"repo": b"", "snapshots/1C": b""}, "", "Icechunk"),
        ({"_CHECKPOINT_METADATA": b"{}", "default/_METADATA": b"{}"}, "", "Orbax"),
        ({"manifest.ocdbt": b"", "d/1": b""}, "", "Orbax"),
        ({"f": b"GRIB" + bytes(99)}, "f", "GRIB.*cfgrib"),
        ({"f": b"\x0e\x03\x13\x01" + bytes(99)}, "f", "HDF4.*h4toh5"),
        ({"f": b"PAR1" + bytes(99)}, "f", "Parquet.*JSON"),
        (
            {".zmetadata": b'{"metadata": {".zgroup": {"zarr_format": 2}}, "record_size": 9}'},
            "",
            "Parquet.*JSON",
        ),
    ],
)
def test_other_formats_are_named(tmp_path, files, opened_name, words):
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with pytest.raises(tensorduct.FormatError, match=words):
        opened(tmp_path / opened_name)
