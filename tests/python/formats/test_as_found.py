"""Files as people really have them load like clean ones, in every format."""

import json
import os
import subprocess
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import EVERY_FORMAT, contents_of, program, write_gguf, write_in

import tensorduct

ARRAYS = {"größe 1": numpy.arange(6, dtype="f4").reshape(2, 3), "日本/b": numpy.ones(5, "i2")}


@pytest.fixture(params=EVERY_FORMAT)
def found(request, tmp_path):
    """A path in a folder of its own, and what it holds."""
    folder = tmp_path / "Mes modèles (2)"
    folder.mkdir()
    return write_in(request.param, folder, ARRAYS)


def assert_loads(path, expected):
    assert contents_of(tensorduct.load(path, framework="numpy")) == expected


@pytest.mark.parametrize("name", ["no ending", "MODÈLE.SAFETENSORS", "x.json", "x.zarr", "-.npy"])
def test_any_name(found, name):
    path, expected = found
    if "-of-" in path.name:
        name = f"{name}-00001-OF-00002.GGUF"
        path.with_name(path.name.replace("00001", "00002")).rename(
            path.with_name(name.replace("00001", "00002"))
        )
    assert_loads(path.rename(path.with_name(name)), expected)


def test_any_way_to_write_its_path(found, tmp_path, monkeypatch):
    path, expected = found
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(path.parent)
    relative = path.relative_to(tmp_path)
    for way in [
        f"~/{relative}",
        Path("~", relative),
        os.fsencode(path),
        path.name,
        f"..//{relative}",
    ]:
        assert_loads(way, expected)
    assert_loads(f"{path}/" if path.is_dir() else f"{path.parent}/", expected)


def test_a_folder_in_upper_case(found):
    path, expected = found
    for each in list(path.parent.iterdir()):
        if "index" not in path.name or each == path:
            each.rename(each.with_name(each.name.upper()))
    assert_loads(
        path.with_name(path.name.upper()) if "zarr" in path.name else path.parent, expected
    )


def test_a_forest_of_links(found, tmp_path):
    path, expected = found
    (tmp_path / "blobs").mkdir()
    for number, each in enumerate([each for each in path.parent.rglob("*") if each.is_file()]):
        each.symlink_to(os.path.relpath(each.rename(tmp_path / f"blobs/{number}"), each.parent))
    (tmp_path / "link").symlink_to(path.parent)
    assert_loads(tmp_path / "link" / path.name, expected)


def test_read_only_and_somebody_elses(found, public_program):
    path, expected = found
    for each in [*path.parent.rglob("*"), path.parent]:
        each.chmod(0o555 if each.is_dir() else 0o444)
    stranger = {"user": 65534} if os.geteuid() == 0 else {}
    for name, data in expected.items():
        # A forced route's library may lie where the stranger cannot reach it.
        command = [public_program, "cat", path.name, name, "--cache", "bypass", "--route", "auto"]
        done = subprocess.run(command, cwd=path.parent, capture_output=True, **stranger)
        assert (done.stderr, done.stdout) == (b"", data)


@pytest.mark.parametrize("kind", ["set", "zarr", "zarr2"])
def test_json_as_windows_saves_it(tmp_path, kind):
    path, expected = write_in(kind, tmp_path, ARRAYS)
    documents = [*tmp_path.rglob("*.json"), *tmp_path.rglob(".z*")]
    assert documents
    for each in documents:
        lines = json.dumps(json.loads(each.read_text()), indent="\t", ensure_ascii=False)
        each.write_text(lines + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert_loads(path, expected)


@pytest.mark.parametrize("kind", ["safetensors", "pt", "gguf", "npz", "zarr"])
def test_names_never_reach_a_terminal_as_control_codes(tmp_path, kind):
    path, _ = write_in(kind, tmp_path, {"\033]0;x\a\x9b2J\n": numpy.ones(1, "f4")})
    path = path.rename(tmp_path / "\033[2J\udc9b")
    said = [program("inspect", path), program("inspect", path, "--json"), program("verify", path)]
    said += [program("cat", path, "\033", status=1), program("load", path, "--device", "cpu")]
    said += [program("convert", path, path.with_suffix(".pt"), env={"TENSORDUCT_LOG": "info"})]
    for done in said:
        shown = (done.stdout + done.stderr).decode()
        assert shown.replace("\n", "").isprintable(), shown


@pytest.mark.parametrize("place", ["../out", "a/../../out", "/out", "..", "http://127.0.0.1:1/x"])
def test_an_index_does_not_lead_outside_its_folder(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    Path("index").write_text(json.dumps({"weight_map": {"a": place}}))
    with pytest.raises(tensorduct.FormatError, match="not a file in the index's folder"):
        tensorduct.open("index")


@settings(max_examples=40)
@given(
    st.sets(
        st.lists(st.sampled_from(["..", ".", "", "a", "~", "\\", "zarr.json"])).map("/".join),
        max_size=4,
    )
)
def test_convert_writes_nothing_outside_its_destination(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("convert")
    arrays = {name: numpy.full(2, number, "f4") for number, name in enumerate(sorted(names))}
    out = root.joinpath(*"abcdefgh", "out.zarr")
    out.parent.mkdir(parents=True)
    source = write_gguf(root / "source", arrays)
    before = set(root.rglob("*"))
    tensorduct.convert(source, out, durable=False)
    assert all(each.is_relative_to(out) for each in set(root.rglob("*")) - before)
    assert_loads(out, contents_of(arrays))


def test_a_file_url_is_a_path(tmp_path):
    source, target = tmp_path / "a b%.safetensors", tmp_path / "é.zarr"
    tensorduct.save({"w": numpy.arange(3, dtype="u1")}, source.as_uri())
    program("convert", source.as_uri(), target.as_uri().replace("://", "://localhost"))
    assert sorted(tmp_path.iterdir()) == [source, target]
    assert tensorduct.load(target.as_uri(), framework="numpy")["w"].tolist() == [0, 1, 2]
