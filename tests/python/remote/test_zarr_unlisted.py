"""Zarr groups on a web server, which lists nothing. On a disk they give the expected members."""

import shutil

import numpy
import pytest
import servers
import zarr

import tensorduct

pytestmark = [
    pytest.mark.usefixtures("no_cloud_settings"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.parametrize("version", [2, 3]),
]


@pytest.fixture
def served(tmp_path, need_server):
    need_server("nginx")
    only_signed = 'if ($arg_sig != "good") { return 403; }'
    refusing = "error_page 404 =403 /refused;"
    directives = f"location /signed {{ {only_signed} }} location /refusing {{ {refusing} }}"
    directives += "location /refused { return 403; }"
    with servers.nginx(tmp_path, directives, log=tmp_path / "log") as url:
        yield url


def contents(path, **options):
    with tensorduct.open(path, framework="numpy", **options) as store:
        return store.groups, {name: each.tolist() for name, each in tensorduct.load(store).items()}


@pytest.mark.parametrize("name", ["signed.zarr", "signed"])
def test_a_subgroup_of_a_consolidated_store(tmp_path, served, version, name):
    root = zarr.open_group(tmp_path / name, mode="w", zarr_format=version)
    for number, path in enumerate(["top", "a b/c/x", "a b/c/d/y", "a b/cc/z"]):
        root.create_array(path, data=numpy.arange(3) + number)
    root.create_group("a b/c/empty", attributes={"k": 1})
    zarr.consolidate_metadata(tmp_path / name)
    for inner in "a b", "a b/c/", "a b/c/empty", "a b/c/x":
        url = f"{served}/{name}/{inner.replace(' ', '%20')}?sig=good"
        assert contents(url) == contents(tmp_path / name / inner)
    assert ".." not in (tmp_path / "log").read_text()

    url = f"{served}/{name}/a%20b/c?sig=good"
    store = tensorduct.open(url, storage_options={"consolidated": True})
    with pytest.raises(tensorduct.UnsupportedError, match="cannot be false"):
        tensorduct.open(url, storage_options={"consolidated": False})
    root.create_array("a b/c/x", data=numpy.zeros(3, "f8"), overwrite=True)
    root.create_group("later")
    with pytest.raises(tensorduct.UnsupportedError, match="no consolidated metadata"):
        tensorduct.open(f"{served}/{name}/later?sig=good")
    zarr.consolidate_metadata(tmp_path / name)
    with pytest.raises(OSError, match="no longer the same"):
        store["x"][...]
    assert store["d/y"][...].tolist() == [2, 3, 4]


def describe(group, **ome):
    is_new = group.metadata.zarr_format == 3
    group.attrs.update({"ome": {"version": "0.5", **ome}} if is_new else ome)
    return group


def add_image(group, paths=("0", "s1/image"), **more):
    for size, path in enumerate(paths, 1):
        group.create_array(path, data=numpy.full((size, 2), len(group.path)), attributes={"a": 1})
    return describe(group, multiscales=[{"datasets": [{"path": each} for each in paths]}], **more)


def write_image(root):
    labels = describe(add_image(root).create_group("labels"), labels=["cells"])
    add_image(labels.create_group("cells"), ["0"], **{"image-label": {}})


def write_plate(root):
    describe(root, plate={"wells": [{"path": "A/1"}, {"path": "A/2"}]})
    for well in "A/1", "A/2":
        add_image(
            describe(root.create_group(well), well={"images": [{"path": "0"}]}).create_group("0"),
            ["0"],
        )


def write_numbered_series(root):
    describe(root, **{"bioformats2raw.layout": 3})
    for number in range(3):
        add_image(root.create_group(str(number)), ["0"])


def write_named_series(root):
    describe(describe(root, **{"bioformats2raw.layout": 3}).create_group("OME"), series=["0", "x"])
    for name in "0", "x":
        add_image(root.create_group(name), ["0"])


@pytest.mark.parametrize(
    "write", [write_image, write_plate, write_numbered_series, write_named_series]
)
def test_ome_zarr_by_its_attributes(tmp_path, served, version, write):
    write(zarr.open_group(tmp_path / "a.ome.zarr", mode="w", zarr_format=version))
    assert contents(f"{served}/a.ome.zarr") == contents(tmp_path / "a.ome.zarr")


def test_ome_attributes_that_are_wrong(tmp_path, served, version):
    root = add_image(zarr.open_group(tmp_path / "refusing", mode="w", zarr_format=version), "012")
    shutil.rmtree(tmp_path / "refusing/1")
    describe(
        root, multiscales=[{"datasets": [{"path": each} for each in ("./0/", "0", "1", ".", 2)]}]
    )
    store = tensorduct.open(f"{served}/refusing")
    assert (list(store), list(store.omitted)) == (["0"], ["1"])
    with pytest.raises(tensorduct.FormatError, match=r"attributes name it: .*refusing/1/"):
        tensorduct.load(store)
    describe(root, multiscales=[{"datasets": [{"path": "0/../../other"}]}])
    with pytest.raises(tensorduct.FormatError, match="leads outside the group"):
        tensorduct.open(f"{served}/refusing")
