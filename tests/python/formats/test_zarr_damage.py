"""Damaged and changing Zarr gives an error that names the file, and never fill values."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import zlib

import numcodecs
import numpy
import pytest
import zarr
from samples import program, run_python
from zarr_samples import BYTES, CRC32C, ZSTD, assert_same, edit, make_group, sharded, values, write

import tensorduct

CODECS = [
    getattr(numcodecs, name)() for name in ["Blosc", "BZ2", "GZip", "LZ4", "LZMA", "Zlib", "Zstd"]
]
CHECKED = [
    getattr(numcodecs, name)()
    for name in ["Adler32", "CRC32", "CRC32C", "Fletcher32", "GZip", "Zlib"]
]


def write_v2(path, codec):
    array = values(2000, "u1")
    zarr.create_array(path, data=array, chunks=(1000,), zarr_format=2, compressors=codec)
    return array


def refused(path, pattern, kind=tensorduct.FormatError):
    with pytest.raises(kind, match=pattern):
        tensorduct.load(path, framework="numpy")


@pytest.mark.parametrize("codec", [*CODECS, numcodecs.CRC32C(), None], ids=repr)
def test_a_chunk_of_the_wrong_size(tmp_path, codec):
    array = write_v2(tmp_path, codec)
    whole = (tmp_path / "1").read_bytes()
    encode = codec.encode if codec else bytes
    for wrong in (b"", whole[:3], whole[:-1], encode(array[:999]), encode(array[:1001])):
        (tmp_path / "1").write_bytes(wrong)
        refused(tmp_path, f"^{tmp_path}/1: the chunk is damaged")
    assert f"{tmp_path}/1".encode() in program("verify", tmp_path, status=1).stderr


@pytest.mark.parametrize("codec", CHECKED, ids=repr)
def test_a_flipped_bit_is_caught_wherever_there_is_a_checksum(tmp_path, codec):
    write_v2(tmp_path, codec)
    whole = (tmp_path / "0").read_bytes()
    for place in (20, len(whole) // 2, len(whole) - 1):
        (tmp_path / "0").write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        refused(tmp_path, "/0: the chunk is damaged")


@pytest.mark.parametrize("name", ["gzip", "bz2", "lzma", "zstd"])
def test_streams_one_after_the_other_are_one_chunk(tmp_path, name):
    codec = numcodecs.get_codec({"id": name})
    array = write_v2(tmp_path, codec)
    (tmp_path / "0").write_bytes(codec.encode(array[:300]) + codec.encode(array[300:1000]))
    assert_same(tensorduct.load(tmp_path)[""], array)


def test_bombs_are_refused_in_bounded_memory(tmp_path):
    zeros = bytes(16 << 20)
    bombs = {
        "gzip": gzip.compress(zeros) * 64,
        "zlib": zlib.compress(zeros),
        "bz2": bz2.compress(zeros) * 64,
        "lzma": lzma.compress(zeros, preset=0) * 64,
        "zstd": numcodecs.Zstd().encode(zeros) * 64,
        "lz4": (2**31 - 1).to_bytes(4, "little") + numcodecs.LZ4().encode(zeros)[4:],
        "blosc": numcodecs.Blosc().encode(zeros),
    }
    for name, bomb in bombs.items():
        layout = {"shape": 1 << 20, "chunks": 1 << 20, "dtype": "u1", "zarr_format": 2}
        zarr.create_array(tmp_path / name, compressors=numcodecs.get_codec({"id": name}), **layout)
        (tmp_path / name / "0").write_bytes(bomb)
    shutil.copytree(tmp_path / "zstd", tmp_path / "sparse")
    os.truncate(tmp_path / "sparse/0", 1 << 40)
    code = """
import sys, tensorduct
for path in sys.argv[1:]:
    try:
        tensorduct.load(path, framework="numpy")
    except tensorduct.FormatError as error:
        print(error)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
    *errors, sparse, peak = run_python(
        code, *(tmp_path / name for name in [*bombs, "sparse"])
    ).stdout.splitlines()
    assert errors == [
        f"{tmp_path}/{name}/0: the chunk is damaged: its {name} data "
        "decodes to more than the chunk's size"
        for name in bombs
    ]
    assert f"it has {1 << 40} bytes, but must have at most" in sparse
    assert int(peak) < 150_000


def test_damaged_shards(tmp_path):
    write(tmp_path, values(8, "u1"), [8], [sharded([4], [BYTES], index=[BYTES])])
    shard = tmp_path / "c/0"
    data = shard.read_bytes()[:8]
    for entries, pattern in [
        ((0, 4, 38, 4), "index places 4 at 38"),
        ((0, 4, 2**64 - 2, 4), "index places 4 at"),
        ((0, 4, 2**64 - 1, 4), "index places 4 at"),
        ((0, 4, 4, 3), r"at element \[4\]: the chunk is damaged: it has 3 bytes"),
    ]:
        shard.write_bytes(data + numpy.array(entries, "u8").tobytes())
        refused(tmp_path, f"c/0: .*{pattern}")
    for short in (b"", data):
        shard.write_bytes(short)
        refused(tmp_path, "c/0: the shard is truncated")
    edit(tmp_path / "zarr.json", codecs=[sharded([4], [BYTES])])
    shard.write_bytes(data + bytes(36))
    refused(tmp_path, "c/0: the shard's index: .* crc32c checksum does not match")


def test_only_a_missing_file_means_the_fill_value(tmp_path):
    write(tmp_path, values((4, 4)), (2, 2))
    chunk = tmp_path / "c/1/1"
    chunk.unlink()
    assert not tensorduct.load(tmp_path)[""][2:, 2:].any()
    chunk.symlink_to("annex")
    refused(tmp_path, "c/1/1: .* leads nowhere", tensorduct.StorageError)
    chunk.unlink()
    os.mkfifo(chunk)
    refused(tmp_path, "c/1/1: this is a pipe")
    shutil.rmtree(tmp_path / "c/1")
    (tmp_path / "c/1").symlink_to("unmounted")
    refused(tmp_path, "c/1/.: .* leads nowhere", tensorduct.StorageError)


@pytest.mark.parametrize("change", ["remove", "remove the array", "save over"])
def test_a_folder_that_goes_is_not_taken_for_fill_values(tmp_path, change):
    path = tmp_path / "w.zarr"
    tensorduct.save({"w": values(9)}, path)
    checkpoint = tensorduct.open(path)
    if change == "save over":
        tensorduct.save({"w": values(9, seed=1)}, path)
    else:
        shutil.rmtree(path if change == "remove" else path / "w")
    with pytest.raises(tensorduct.StorageError, match=r"w\.zarr: it was removed or replaced"):
        checkpoint["w"].read()


def test_a_shard_that_is_replaced_is_never_read_by_its_old_index(tmp_path):
    layout = [64], [sharded([8], [BYTES, ZSTD, CRC32C])]
    write(tmp_path / "a", values(64), *layout)
    new = write(tmp_path / "b", values(64, seed=1), *layout)
    stored = tensorduct.open(tmp_path / "a")[""]
    stored[:8]
    os.replace(tmp_path / "b/c/0", tmp_path / "a/c/0")
    assert_same(stored[8:], new[8:])
    assert_same(stored[...], new)


def grid(*chunks):
    return {"name": "regular", "configuration": {"chunk_shape": chunks}}


def nested(depth):
    return [sharded([2, 2], nested(depth - 1))] if depth else [BYTES]


@pytest.mark.parametrize(
    ("changes", "kind", "pattern"),
    [
        ({"zarr_format": 4}, "Format", "zarr_format must be 3"),
        ({"node_type": "tree"}, "Format", "node_type"),
        ({"shape": [4, -1]}, "Format", "shape must be"),
        ({"shape": [4, 2**64]}, "Format", "shape must be"),
        ({"shape": [2**40, 2**40]}, "Limit", "overflows"),
        ({"shape": [1] * 65}, "Limit", "65 axes"),
        ({"chunk_grid": grid(2, 0)}, "Format", "2 positive whole numbers"),
        ({"chunk_grid": grid(2)}, "Format", "2 positive whole numbers"),
        ({"chunk_grid": grid(2**40, 2**40)}, "Format", "overflows"),
        ({"chunk_grid": grid(2**20, 2**20), "codecs": [BYTES, ZSTD]}, "Limit", "encoded chunks"),
        ({"chunk_grid": {"name": "rectilinear"}}, "Unsupported", "'rectilinear'"),
        ({"chunk_key_encoding": None}, "Format", "how its chunks are named"),
        ({"data_type": "r16"}, "Unsupported", "'r16'"),
        ({"fill_value": "many"}, "Format", "is no float32"),
        ({"data_type": "int8", "fill_value": 128}, "Format", "128 is no int8"),
        ({"data_type": "uint8", "fill_value": -1}, "Format", "-1 is no uint8"),
        ({"codecs": [BYTES, "jpeg"]}, "Unsupported", "'jpeg'"),
        ({"codecs": [BYTES, *[CRC32C] * 40]}, "Limit", "more codecs"),
        (
            {"codecs": [{"name": "transpose", "configuration": {"order": [1, 1]}}]},
            "Format",
            "'order'",
        ),
        ({"codecs": [sharded([2, 3], [BYTES])]}, "Format", "'chunk_shape'"),
        ({"codecs": [sharded([1, 1], [BYTES], index=[BYTES, ZSTD])]}, "Format", "'index_codecs'"),
        ({"codecs": nested(5)}, "Limit", "4 levels"),
        ({"storage_transformers": [{"name": "x"}]}, "Unsupported", "transformers"),
        ({"offset": {"must_understand": True}}, "Unsupported", "'offset'"),
        ({"storage_transformers": {"name": "x"}}, "Unsupported", "transformers"),
        ({"offset": {"by": 1}}, "Unsupported", "'offset'"),
        ({"offset": 1}, "Unsupported", "'offset'"),
        ({"extensions": [{"name": "x"}]}, "Unsupported", "'extensions'"),
        ({"order": "F"}, "Unsupported", "'order'"),
        ({"data_type": ">f4"}, "Unsupported", "of version 2"),
        ({"data_type": {"name": "float32", "configuration": {"x": 1}}}, "Unsupported", "field 'x'"),
        ({"chunk_grid": grid(2, 2) | {"origin": [1, 1]}}, "Unsupported", "field 'origin'"),
        ({"codecs": [{"name": "bytes", "configuration": {"x": 1}}]}, "Unsupported", "field 'x'"),
        ({"codecs": []}, "Format", "into bytes"),
        ({"codecs": [BYTES, BYTES]}, "Format", "place among the codecs"),
        ({"codecs": [CRC32C, BYTES]}, "Format", "place among the codecs"),
        ({"codecs": [sharded([1, 1], [BYTES], "middle")]}, "Format", "'index_location'"),
        ({"fill_value": None}, "Format", "no fill value"),
        ({"dimension_names": ["x"]}, "Format", "dimension_names"),
        ({"dimension_names": ["x", 1]}, "Format", "dimension_names"),
        ({"attributes": [1]}, "Format", "attributes"),
    ],
)
def test_wrong_metadata(tmp_path, changes, kind, pattern):
    make_group(tmp_path)
    write(tmp_path / "a", values((4, 4)), (2, 2))
    edit(tmp_path / "a/zarr.json", **changes)
    refused(tmp_path / "a", f"a/zarr.json: .*{pattern}", getattr(tensorduct, f"{kind}Error"))
    if kind == "Format":
        refused(tmp_path, f"a/zarr.json: .*{pattern}")
    else:
        assert list(tensorduct.open(tmp_path).omitted) == ["a"]


def test_no_cut_of_a_document_passes(tmp_path):
    write(tmp_path, values(4), [2], attributes={"a": [1, {"b": "c"}]})
    text = (tmp_path / "zarr.json").read_text().strip()
    refused(tmp_path / "zarr.json", "open the folder that holds it")
    for length in range(len(text)):
        (tmp_path / "zarr.json").write_text(text[:length])
        refused(tmp_path, "zarr.json: ")


def test_consolidated_names_do_not_lead_outside(tmp_path):
    write_v2(tmp_path / "secret", None)
    nodes = {"../secret/.zarray": json.loads((tmp_path / "secret/.zarray").read_text())}
    (tmp_path / "group").mkdir()
    (tmp_path / "group/.zmetadata").write_text(json.dumps({"metadata": nodes}))
    refused(tmp_path / "group", "'../secret' .* leads outside")


@pytest.mark.parametrize("version", [2, 3])
def test_a_damaged_array_stops_only_what_needs_it(tmp_path, version):
    path, expected = tmp_path / "a.zarr", values(4, "f4")
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name in "good/x", "mixed/x", "mixed/bad", "lost/x":
        root.create_array(name, data=expected)
    (path / "mixed/bad" / (".zarray" if version == 2 else "zarr.json")).write_text('{"shape": [')
    (path / "lost" / (".zattrs" if version == 2 else "zarr.json")).write_text("[")
    store = tensorduct.open(path, framework="numpy")
    assert (set(store), set(store.omitted)) == ({"good/x", "mixed/x"}, {"mixed/bad", "lost"})
    assert_same(store["mixed/x"][...], expected)
    assert_same(tensorduct.load(path, names="good/x", framework="numpy")["good/x"], expected)
    assert_same(tensorduct.load(path, part="good", framework="numpy")["x"], expected)
    for call, cause in [
        (lambda: store["mixed/bad"], "mixed/bad"),
        (lambda: store["lost/x"], "lost"),
        (lambda: tensorduct.load(path, part="mixed"), "mixed/bad"),
        (lambda: tensorduct.open(path, part="lost"), "lost"),
        (lambda: tensorduct.load(store), "lost"),
        (lambda: list(store.stream()), "lost"),
        (lambda: tensorduct.load_into(path, {}, strict=False), "lost"),
        (lambda: tensorduct.convert(path, tmp_path / "b.zarr"), "lost"),
    ]:
        with pytest.raises(tensorduct.FormatError, match=f"^{path}/{cause}/"):
            call()
    for command in "load", "verify":
        assert f"{path}/lost/".encode() in program(command, path, status=1).stderr
    assert program("cat", path, "good/x").stdout == expected.tobytes()
    assert not (tmp_path / "b.zarr").exists()
