"""kerchunk's references, as kerchunk writes them and as fsspec reads them."""

import base64
import json
import pickle
import resource

import buckets
import fsspec
import netCDF4
import numpy
import pytest
import zarr
from hdf5_samples import FIELD, assert_same, opened, serving_folder, write_fields
from references import references_of

import tensorduct

pytestmark = pytest.mark.usefixtures("no_cloud_settings")
ROWS = numpy.arange(40, dtype="<i2").reshape(4, 10)


def references(chunks, shape=(4, 10)):
    array = {"zarr_format": 2, "shape": shape, "chunks": [1, 10], "dtype": "<i2", "fill_value": -1}
    array |= {"order": "C", "filters": None, "compressor": None}
    documents = {".zgroup": '{"zarr_format": 2}', "x/.zarray": json.dumps(array)}
    return documents | {f"x/{row}.0": value for row, value in chunks.items()}


def written(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def all_in(url):
    return references({row: [str(url), 20 * row, 20] for row in range(4)})


@pytest.mark.parametrize("inline_threshold", [0, 700])
def test_what_kerchunk_makes_of_hdf5(tmp_path, device, inline_threshold):
    source = str(write_fields(tmp_path / "f.h5", padding=3))
    document = references_of(source, inline_threshold=inline_threshold)
    for each in document, document["refs"]:
        with tensorduct.open(written(tmp_path / "refs.json", each), device) as file:
            assert file.format == "kerchunk"
            for name in "plain", "packed", "raw":
                assert_same(file[name][...], FIELD)
                assert_same(file[name][1:, 7, ::3], FIELD[1:, 7, ::3])
            assert_same(file["sparse"][0], numpy.full((50, 70), 3, "f4"))
            assert_same(pickle.loads(pickle.dumps(file))["packed"][...], FIELD)


def test_several_netcdf_files_as_one(tmp_path):
    from kerchunk.combine import MultiZarrToZarr

    for day in range(3):
        with netCDF4.Dataset(tmp_path / f"{day}.nc", "w") as file:
            for name, length in {"time": 2, "y": 50, "x": 70}.items():
                file.createDimension(name, length)
            file.createVariable("time", "i4", ["time"])[:] = [2 * day + 1, 2 * day + 2]
            t2m = file.createVariable("t2m", "f4", ["time", "y", "x"], zlib=True)
            t2m[:], t2m.units = FIELD[2 * day :][:2], "K"
    days = [references_of(f"file://{tmp_path}/{day}.nc") for day in range(3)]
    path = written(tmp_path / "all.json", MultiZarrToZarr(days, concat_dims=["time"]).translate())
    with opened(path) as file:
        assert_same(file["t2m"][...], FIELD)
        assert file["t2m"].dimension_names == ("time", "y", "x")
        assert file["t2m"].attributes["units"] == "K"
    tensorduct.convert(path, tmp_path / "all.zarr")
    assert_same(zarr.open(tmp_path / "all.zarr")["t2m"][...], FIELD)


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (4, 32, 70)}])
@pytest.mark.parametrize("is_remote", [False, True])
def test_whole_files(tmp_path, device, options, is_remote):
    zarr.open_group(tmp_path / "z", zarr_format=options.get("zarr_format", 3)).create_array(
        "a/x", data=FIELD, chunks=(2, 16, 70), shards=options.get("shards")
    )
    keys = [str(p.relative_to(tmp_path / "z")) for p in (tmp_path / "z").rglob("*") if p.is_file()]
    path = written(tmp_path / "refs.json", {key: [f"z/{key}"] for key in sorted(keys)})
    with serving_folder(tmp_path) as server:
        file = tensorduct.open(f"{server.url}/refs.json" if is_remote else path, device)
        assert_same(file["a/x"][3, 20:], FIELD[3, 20:])
        assert_same(file["a/x"][...], FIELD)


def test_templates_gen_and_inline_data_read_as_in_fsspec(tmp_path):
    for number in range(2):
        (tmp_path / f"part0{number}").write_bytes(b"..." + (ROWS + 100 * number).tobytes())
    inline = {8: "base64:" + base64.b64encode(ROWS[1]).decode(), 9: "twenty letters of it"}
    generated = {
        "key": "x/{{4 * j + i}}.0",
        "url": "{{root}}/{{ name(n='%02d' | format(j)) }}",
        "offset": "{{3 + i * 20}}",
        "length": "20",
        "dimensions": {"i": {"stop": 4}, "j": [0, 1]},
    }
    document = {
        "version": 1,
        "templates": {"root": str(tmp_path), "name": "part{{n}}"},
        "gen": [generated],
        "refs": references(inline | {10: ["{{root}}/part01", 5, 20]}, (12, 10)),
    }
    path = written(tmp_path / "refs.json", document)
    theirs = fsspec.filesystem("reference", fo=str(path), simple_templates=False)
    expected = b"".join(theirs.cat(f"x/{row}.0") for row in range(11)) + b"\xff" * 20
    assert opened(path)["x"][...].tobytes() == expected


def test_a_relative_path_starts_beside_the_references_or_where_kerchunk_ran(tmp_path, monkeypatch):
    path = written(tmp_path / "inner/refs.json", all_in("rows"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").write_bytes(ROWS.tobytes())
    assert_same(opened("inner/refs.json")["x"][...], ROWS)
    (tmp_path / "inner/rows").write_bytes((-ROWS).tobytes())
    with pytest.raises(tensorduct.FormatError, match="both beside it and in the working"):
        opened(path)
    (tmp_path / "rows").unlink()
    file = opened("inner/refs.json")
    monkeypatch.chdir("/")
    assert_same(file["x"][...], -ROWS)


def test_many_files_hold_no_descriptors(tmp_path):
    for row in range(300):
        (tmp_path / str(row)).write_bytes(ROWS[row % 4].tobytes())
    path = written(tmp_path / "r.json", references({n: [str(n)] for n in range(300)}, (300, 10)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert_same(opened(path)["x"][...], numpy.tile(ROWS, (75, 1)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_target_that_is_missing_short_or_changed_is_never_filled_in(tmp_path, is_remote):
    with serving_folder(tmp_path) as server:
        target = tmp_path / "rows"
        path = written(tmp_path / "r.json", all_in(f"{server.url}/rows" if is_remote else target))
        with pytest.raises(tensorduct.MissingFileError, match="rows"):
            opened(path)["x"][...]
        target.write_bytes(ROWS.tobytes()[:-1])
        with pytest.raises(tensorduct.FormatError, match=r"rows.*truncated"):
            opened(path)["x"][...]
        target.write_bytes(ROWS.tobytes())
        file = opened(path)
        server.requests.clear()
        assert_same(file["x"][...], ROWS)
        assert len(server.requests) == is_remote
        target.write_bytes((-ROWS).tobytes())
        with pytest.raises(tensorduct.StorageError, match=r"rows.*changed"):
            file["x"][1]


def secrets_in(requests):
    return [each for each in requests if "secret" in repr(each) or "authorization" in each.headers]


@pytest.mark.parametrize("way", ["options", "function", "environment", "url"])
def test_secrets_go_only_to_the_host_that_was_opened(tmp_path, monkeypatch, way):
    (tmp_path / "a b").write_bytes(ROWS.tobytes())
    options = {"headers": {"x-key": "secret"}}
    with (
        serving_folder(tmp_path, lambda r: secrets_in([r])) as home,
        serving_folder(tmp_path) as other,
    ):
        urls = "a b", f"{home.url}/a%20b", f"{other.url}/a%20b"
        written(tmp_path / "r.json", references({n: [urls[n % 3], 20 * n, 20] for n in range(4)}))
        url = f"{home.url}/r.json"
        if way == "environment":
            monkeypatch.setenv("TENSORDUCT_STORAGE_OPTIONS", json.dumps(options))
        if way == "url":
            url = url.replace("//", "//me:password@") + "?token=secret"
        given = {"options": options, "function": lambda: options}.get(way)
        assert_same(opened(url, storage_options=given)["x"][...], ROWS)
        assert other.requests
        assert not secrets_in(other.requests)


def test_local_references_send_secrets_only_to_trusted_hosts(tmp_path):
    (tmp_path / "rows").write_bytes(ROWS.tobytes())
    options = {"headers": {"x-key": "secret"}}
    with serving_folder(tmp_path) as ours, serving_folder(tmp_path) as other:
        chunks = {n: [f"{(ours, other)[n % 2].url}/rows", 20 * n, 20] for n in range(4)}
        path = written(tmp_path / "r.json", references(chunks))
        with pytest.raises(tensorduct.ArgumentError, match="trusted_hosts"):
            opened(path, storage_options=options)
        file = opened(path, storage_options=options | {"trusted_hosts": [ours.url]})
        assert_same(file["x"][...], ROWS)
        assert secrets_in(ours.requests) == ours.requests
        assert not secrets_in(other.requests)


@pytest.mark.parametrize("form", ["{}/rows", "file://{}/rows", "file:{}/rows", "file://rows"])
def test_references_behind_a_url_read_no_local_file(tmp_path, form):
    (tmp_path / "rows").write_bytes(ROWS.tobytes())
    written(tmp_path / "r.json", all_in(form.format(tmp_path)))
    with serving_folder(tmp_path) as server, pytest.raises(tensorduct.AccessError, match="rows"):
        opened(f"{server.url}/r.json")


@buckets.on("minio", "azure", "google")
def test_targets_in_a_bucket(tmp_path, bucket):
    for name in "one", "two":
        bucket.put(f"data/{name}", ROWS.tobytes())
    urls = [f"{bucket.url}/data/{name}" for name in ("one", "two")]
    path = written(
        tmp_path / "r.json", references({n: [urls[n % 2], 20 * n, 20] for n in range(4)})
    )
    bucket.put("inner/r.json", path.read_bytes())
    bucket.put("inner/up.json", json.dumps(all_in("../data/one")).encode())
    for each in path, f"{bucket.url}/inner/r.json", f"{bucket.url}/inner/up.json":
        assert_same(opened(each, storage_options=bucket.options)["x"][...], ROWS)


@buckets.on("minio")
def test_a_conversion_never_replaces_a_file_that_it_reads(tmp_path, bucket):
    source = write_fields(tmp_path / "f.h5")
    (tmp_path / "z.zarr").mkdir()
    for rows in tmp_path / "rows", tmp_path / "z.zarr/rows":
        rows.write_bytes(ROWS.tobytes())
    bucket.put("rows", ROWS.tobytes())
    for path, target in [
        (source, source),
        (written(tmp_path / "a.json", all_in("rows")), tmp_path / "rows"),
        (written(tmp_path / "b.json", all_in("z.zarr/rows")), tmp_path / "z.zarr"),
        (written(tmp_path / "c.json", all_in(f"{bucket.url}/rows")), f"{bucket.url}/rows"),
    ]:
        format = "zarr" if str(target).endswith(".zarr") else "safetensors"
        with pytest.raises(tensorduct.ArgumentError, match="it would replace"):
            tensorduct.convert(path, target, format=format, storage_options=bucket.options)
    assert_same(opened(source)["packed"][...], FIELD)
    assert bucket.get("rows") == (tmp_path / "rows").read_bytes() == ROWS.tobytes()


def generating(url, stop=1):
    entry = {"key": "x/{{i}}.0", "url": url, "dimensions": {"i": {"stop": stop}}}
    return {"version": 1, "gen": [entry], "refs": references({})}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"version": 2, "refs": {}}, "version is 2"),
        ({"version": 1, "refs": {}}, "no Zarr array"),
        (references({0: ["rows", -1, 20]}), r"x/0\.0.*offset"),
        (references({0: ["rows", 0, 19]}), "19 bytes"),
        (references({0: "base64:?"}), "base64"),
        (references({0: None}), "damaged"),
        (references({"0.0": ["rows", 0, 20]}), "2 axes"),
        (references({0: ["rows", 0, 20], "00": ["rows", 20, 20]}), "twice"),
        (references({0: ["ftp://127.0.0.1/rows"]}), "ftp"),
        (references({0: ["zip://a::rows"]}), "zip"),
        (references({}) | {"x/.zarray": "{"}, "x.*JSON|x.*object|x.*end"),
        (generating("rows", 10**12), "limit"),
        (generating("{{i.real}}"), "Jinja"),
        (generating("{{'a' * 99}}"), "Jinja"),
        (generating("{{nothing}}"), "not defined"),
    ],
)
def test_bad_references_name_the_cause(tmp_path, document, cause):
    (tmp_path / "rows").write_bytes(ROWS.tobytes())
    with pytest.raises(tensorduct.Error, match=rf"(r\.json|rows).*({cause})"):
        tensorduct.load(written(tmp_path / "r.json", document))
