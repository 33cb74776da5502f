"""Index files, model folders and Hugging Face snapshots."""

import json
import os

import pytest
from samples import contents_of, write_random

import tensorduct

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def shard(path, names, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = sum(path.name.encode())
    return write_random(path, dict.fromkeys(names, ("I32", [5])), seed=seed, **options)


def write_index(path, places):
    path.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}, indent=2))


def load(path):
    return contents_of(tensorduct.load(path, framework="numpy"))


@pytest.fixture
def sharded(tmp_path):
    contents = shard(tmp_path / FIRST, "ab", metadata={"format": "pt", "one": "1/é"})
    contents |= shard(tmp_path / SECOND, "c", metadata={"format": "np", "two": "2"})
    write_index(tmp_path / INDEX, {"c": SECOND, "a": FIRST, "b": FIRST})
    return contents


def test_the_index_names_the_files(tmp_path, sharded, monkeypatch):
    shard(tmp_path / "consolidated.safetensors", "abz")
    (tmp_path / "pytorch_model.bin.index.json").write_text("{}")
    assert load(tmp_path) == load(f"{tmp_path}/") == load(tmp_path / INDEX) == sharded
    assert tensorduct.open(tmp_path).metadata == {"format": "pt", "one": "1/é", "two": "2"}
    assert list(load(tmp_path / SECOND)) == ["c"]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert load(".") == load(INDEX) == load("~") == sharded


def test_an_index_as_windows_saves_it(tmp_path, sharded):
    text = (tmp_path / INDEX).read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "Índice sin fin").write_bytes(b"\xef\xbb\xbf" + text + b"\r\n")
    assert load(tmp_path / "Índice sin fin") == sharded


def test_the_index_settles_a_repeated_name_and_may_omit_others(tmp_path):
    first, second = shard(tmp_path / "1", "ab"), shard(tmp_path / "sub/2", "abc")
    write_index(tmp_path / INDEX, {"a": "1", "b": "sub/2"})
    assert load(tmp_path) == {"a": first["a"], "b": second["b"], "c": second["c"]}
    write_index(tmp_path / INDEX, {"a": "1", "c": "sub/2"})
    with pytest.raises(tensorduct.FormatError, match="tensor 'b' is in both"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"a": FIRST, "lost": SECOND}, f"places tensor 'lost' in {SECOND}, which does not hold it"),
        ({"a": f"../{FIRST}"}, "not a file in the index's folder"),
        ({"a": "x/../../y"}, "not a file in the index's folder"),
        ({"a": "/y"}, "not a file in the index's folder"),
        ({"a": 5}, "must be a string"),
        ({"a": INDEX}, "not a safetensors, torch.save"),
        ({}, "is empty"),
        ([], "expected an object"),
    ],
)
def test_a_wrong_index(tmp_path, sharded, places, cause):
    write_index(tmp_path / INDEX, places)
    with pytest.raises(tensorduct.FormatError, match=f"{INDEX}: .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize("lost", [FIRST, SECOND])
@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(tmp_path, sharded, lost, with_index):
    if not with_index:
        (tmp_path / INDEX).unlink()
        assert load(tmp_path) == sharded
    (tmp_path / lost).unlink()
    with pytest.raises(FileNotFoundError, match=f"a shard is missing: .*{lost}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (["model.safetensors"], ["model.fp16.safetensors", "adapter_model.safetensors"]),
        (["Weights Final.SafeTensors"], ["._Weights Final.SafeTensors", "pytorch_model.bin"]),
        (["weights.00.safetensors", "weights.01.safetensors"], []),
        ([FIRST, SECOND], ["consolidated.safetensors"]),
        ([f"m-{number}-of-10.safetensors" for number in range(1, 11)], []),
        (["m-00000-of-00001.safetensors", "m-00001-of-00001.safetensors"], []),
    ],
)
def test_a_folder_without_an_index(tmp_path, chosen, others):
    expected = {}
    for name in chosen:
        expected |= shard(tmp_path / name, [name])
    for name in others:
        shard(tmp_path / name, [*chosen, "extra"])
    assert load(tmp_path) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["epoch1.safetensors", "epoch2.safetensors"],
        ["a-1-of-1.safetensors", "b-1-of-1.safetensors"],
        ["a.safetensors.index.json", "b.safetensors.index.json"],
    ],
)
def test_an_ambiguous_folder_lists_the_choices(tmp_path, names):
    for name in names:
        shard(tmp_path / name, "w")
    with pytest.raises(tensorduct.FormatError, match=f"name one of: {', '.join(names)}"):
        load(tmp_path)


def test_a_folder_with_no_checkpoint_says_what_it_holds(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(tensorduct.FormatError, match=r"no checkpoint; it holds: config\.json"):
        load(tmp_path)


def test_a_hugging_face_cache(tmp_path, sharded):
    cache = tmp_path / "models--some--model"
    for folder in "blobs", "refs", "snapshots/abc", "snapshots/old":
        (cache / folder).mkdir(parents=True)
    for number, name in enumerate([INDEX, FIRST, SECOND]):
        (tmp_path / name).rename(cache / "blobs" / str(number))
        (cache / "snapshots/abc" / name).symlink_to(f"../../blobs/{number}")
    assert load(cache / "snapshots/abc") == load(cache / "snapshots/abc" / INDEX) == sharded
    with pytest.raises(tensorduct.FormatError, match="name one of: abc, old"):
        load(cache)
    (cache / "refs/main").write_text("abc")
    assert load(cache) == sharded
    (cache / "blobs/2").unlink()
    with pytest.raises(FileNotFoundError, match=f"{SECOND}: cannot follow the symbolic link"):
        load(cache)


def test_a_path_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    expected = write_random(path, {"a": ("U8", [3])})
    assert load(path) == load(tmp_path) == expected
    assert tensorduct.open(path)["a"].file == str(path)


def test_an_index_that_transformers_left_behind(tmp_path):
    index = {"weight_map": {"old": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shard(tmp_path / "model.safetensors", ["new"])
    assert list(tensorduct.open(tmp_path)) == ["new"]
