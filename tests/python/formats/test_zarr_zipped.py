"""Zarr stores in zip archives, as zarr-python and archivers make them."""

import json
import os
import shutil
import warnings
import zipfile

import numpy
import pytest
import servers
import zarr
from zarr.storage import ZipStore

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name", "ignore:Consolidated metadata")

FIELD = numpy.random.default_rng(0).integers(0, 99, (6, 40, 50)).astype("f4")
WORDS = numpy.array(["a", "bc"], "U2")


def fill(store, version):
    """Returns what the store then holds. The first values are overwritten."""
    root = zarr.open_group(store, mode="w", zarr_format=version)
    root.create_array("plain", shape=FIELD.shape, dtype="f4", chunks=(2, 16, 50))[:] = -1
    root["plain"][:] = FIELD
    root.create_array("deep/raw", data=FIELD, chunks=(3, 40, 50), compressors=None)
    root.create_array("sparse", shape=(4, 4), chunks=(2, 2), dtype="i2", fill_value=7)[:2, :2] = 1
    if version == 3:
        root.create_array("sharded", data=FIELD, chunks=(1, 8, 25), shards=(3, 40, 50))
    root.attrs["title"] = "é"
    zarr.consolidate_metadata(store)
    return {name: node[...] for name, node in root.members(None) if isinstance(node, zarr.Array)}


def pack(folder, path, name=str, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(folder.rglob("*")):
            inner = str(file.relative_to(folder))
            if file.is_dir():
                archive.writestr(name(inner + "/"), b"")
            else:
                with archive.open(name(inner), "w", force_zip64=True) as member:
                    member.write(file.read_bytes())
    return path


@pytest.fixture(scope="module", params=[2, 3])
def archives(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zipped")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with ZipStore(folder / "zipstore.zarr.zip", mode="w") as store:
            fill(store, request.param)
        values = fill(folder / "store", request.param)
    pack(folder / "store", folder / "windows.zip", lambda name: f"a/{name}".replace("/", "\\"))
    pack(folder / "store", folder / "dotted", "./{}".format, zipfile.ZIP_STORED)
    finder = pack(folder / "store", folder / "finder.zip", "my data/x.zarr/{}".format)
    with zipfile.ZipFile(finder, "a") as archive:
        for junk in "__MACOSX/my data/x.zarr/._zarr.json", "my data/x.zarr/.DS_Store", "README":
            archive.writestr(junk, b"\0\5\26\7")
    return folder, values


NAMES = ["zipstore.zarr.zip", "windows.zip", "dotted", "finder.zip"]


def assert_holds(path, values, device="cpu"):
    with tensorduct.open(path, device) as store:
        assert (store.format, store.metadata) == ("zarr", {"title": "é"})
        assert set(store) == set(values)
        for name, whole in tensorduct.load(store).items():
            numpy.testing.assert_array_equal(whole.cpu(), values[name], strict=True)
            part = store[name][1:, 3:30:2].cpu()
            numpy.testing.assert_array_equal(part, values[name][1:, 3:30:2], strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_it_holds_what_the_folder_holds(archives, name, device):
    assert_holds(archives[0] / name, archives[1], device)


@pytest.mark.usefixtures("no_cloud_settings")
def test_behind_a_url(archives, need_server):
    need_server("nginx")
    with servers.nginx(archives[0]) as url:
        for name in NAMES:
            assert_holds(f"{url}/{name}", archives[1])


@pytest.mark.usefixtures("no_cloud_settings")
def test_only_the_members_that_are_read_are_requested(tmp_path, need_server):
    need_server("nginx")
    values = numpy.arange(200_000, dtype="f8").reshape(200, -1)
    with ZipStore(tmp_path / "a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(1, 1000), compressors=None)
    with servers.nginx(tmp_path, log=tmp_path / "log") as url:
        store = tensorduct.open(f"{url}/a.zarr.zip", framework="numpy")
        numpy.testing.assert_array_equal(store[""][100:110], values[100:110])
    sizes = [int(line.split()[2]) for line in (tmp_path / "log").read_text().splitlines()]
    assert len(sizes) <= 4 + 10
    assert sum(sizes) < 200_000


def test_a_conversion_unpacks_it(tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        values = fill(store, 2) | {"words": WORDS}
        zarr.create_array(store, name="words", data=WORDS, zarr_format=2)
    tensorduct.convert(tmp_path / "a.zip", tmp_path / "a.zarr")
    for name, expected in values.items():
        numpy.testing.assert_array_equal(zarr.open(tmp_path / "a.zarr")[name][...], expected)


@pytest.mark.parametrize("shards", [None, (12,)])
def test_crcs_are_compared(tmp_path, configure, shards):
    path, values = tmp_path / "a.zip", numpy.arange(100, 124, dtype="u1")
    with ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=values, chunks=(4,), shards=shards, compressors=None)
    path.write_bytes(path.read_bytes().replace(bytes(range(100, 104)), bytes([0, 101, 102, 103])))
    store = tensorduct.open(path, framework="numpy")
    assert store[""][12:].tolist() == values[12:].tolist()
    configure(checksums=False)
    assert store[""][...].tolist() == [0, *values[1:]]
    assert store[""][:2].tolist() == [0, 101]
    configure(checksums=True)
    for index in ..., slice(2):
        with pytest.raises(tensorduct.FormatError, match=r"a\.zip/c/0: it is damaged: its CRC"):
            store[""][index]
    with pytest.raises(tensorduct.FormatError, match="CRC"):
        tensorduct.convert(path, tmp_path / "a.zarr")


def test_an_open_archive_that_changes(archives, tmp_path):
    path = shutil.copy(archives[0] / "finder.zip", tmp_path / "a.zip")
    store = tensorduct.open(path, framework="numpy")
    assert store["plain"][0, 0, 0] == FIELD[0, 0, 0]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more", "")
    with pytest.raises(OSError, match=r"a\.zip.*written to"):
        store["plain"][0, 0, 0]
    store = tensorduct.open(path, framework="numpy")
    os.replace(shutil.copy(archives[0] / "dotted", tmp_path), path)
    numpy.testing.assert_array_equal(store["plain"][...], FIELD)


def test_what_is_refused(archives, tmp_path):
    path, store = tmp_path / "a.zip", archives[0] / "store"
    with zipfile.ZipFile(pack(store, path, "a.zarr/{}".format), "a") as archive:
        archive.writestr("b.zarr/.zgroup", "{}")
    with pytest.raises(ValueError, match=r"several Zarr stores, such as 'a.zarr/' and 'b.zarr/'"):
        tensorduct.open(path)

    with zipfile.ZipFile(path, "w") as archive:
        for file in (store / "sparse").glob("*z*"):
            archive.write(file, file.name)
        for name in "c", "0.0":
            link = zipfile.ZipInfo(name)
            link.external_attr = 0o120777 << 16
            archive.writestr(link, "../elsewhere")
    with pytest.raises(ValueError, match="symbolic link"):
        tensorduct.load(path)

    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"": "a.zip"}}))
    with pytest.raises(ValueError, match="cannot be one of a set of shards"):
        tensorduct.open(index)


@pytest.mark.parametrize(("version", "folder"), [(2, ""), (3, "s/")])
def test_no_flipped_bit_of_the_directory_changes_a_value(tmp_path, version, folder):
    data = numpy.array([1, 2, 0, 4], "i1")
    zarr.create_array(tmp_path / "s", data=data, chunks=(1,), zarr_format=version)
    path = tmp_path / "s.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(filter(os.path.isfile, (tmp_path / "s").rglob("*")), reverse=True):
            archive.write(file, folder + str(file.relative_to(tmp_path / "s")))
    whole, refusals = path.read_bytes(), 0
    for bit in range(8 * whole.index(b"PK\1\2"), 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            with tensorduct.open(path, framework="numpy") as store:
                # One by one, so that the damaged member's own read cannot give it away.
                assert store[""][0] == 1, bit
                assert store[""][1] == 2, bit
                assert store[""][3] == 4, bit
        except tensorduct.Error:
            refusals += 1
    assert 0 < refusals < 8 * (len(whole) - whole.index(b"PK\1\2"))
