"""For each limit, an input that passes it as dearly as it can. The keys are parts of the messages.

Each writes a file or a folder at the path that it is given.
"""

import json
import struct
import zipfile

from samples import entry, file_bytes

DATA = b"1234"
STORAGE = b"(X\7\0\0\0storagectorch\nByteStorage\nX\1\0\0\0000X\3\0\0\0cpuK\4tQ"
LEGACY_START = b"\x80\2\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.\x80\2M\xe9\3.\x80\2}.\x80\2"
BYTES = {"name": "bytes"}


def file_of(make, nbytes=None):
    """With `nbytes`, a hole makes it that long."""

    def write(path):
        with path.open("wb") as file:
            file.write(make())
            file.truncate(nbytes)

    return write


def with_entry(**fields):
    return file_bytes({"a": entry() | fields}, DATA)


def archive_of(make):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("a/data.pkl", b"\x80\2" + make() + b".")
            archive.writestr("a/data/0", DATA)

    return write


def doubled(times):
    """Opcodes that put the last value into a list twice, again and again."""
    return b"q\0h\0\x86" * times


def zip_end(count, directory_bytes):
    def write(path):
        end = struct.pack("<4s28xQQQ", b"PK\6\6", count, directory_bytes, 0)
        end += struct.pack("<4s4xQ4x4s18x", b"PK\6\7", directory_bytes, b"PK\5\6")
        with path.open("wb") as file:
            file.write(b"PK\3\4")
            file.seek(directory_bytes)
            file.write(end)

    return write


def long_pickle(path):
    name, nbytes = b"a/data.pkl", 2_000_000_001
    sizes = struct.pack("<IIH2x", nbytes, nbytes, len(name))
    directory = b"PK\1\2" + bytes(16) + sizes + bytes(14) + name
    with path.open("wb") as file:
        file.write(b"PK\3\4" + bytes(14) + sizes + name)
        start = file.seek(nbytes, 1)
        file.write(directory + struct.pack("<4s6xHII2x", b"PK\5\6", 1, len(directory), start))


def gguf(tensors, entries, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, entries) + rest


def gguf_list(kind, count):
    return struct.pack("<Q1sIIQ", 1, b"k", 9, kind, count)


def npy(header):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header


def zarr_of(make):
    def write(path):
        grid = {"name": "regular", "configuration": {"chunk_shape": [1 << 31]}}
        array = {"zarr_format": 3, "node_type": "array", "shape": [1 << 31], "chunk_grid": grid}
        array |= {"data_type": "uint8", "fill_value": 0, "codecs": [BYTES]}
        array["chunk_key_encoding"] = {"name": "default"}
        path.mkdir()
        (path / "zarr.json").write_text(json.dumps(array | make()))

    return write


def shards(levels, length, more=()):
    settings = {"chunk_shape": [length], "index_codecs": [BYTES]}
    settings["codecs"] = shards(levels - 1, length) if levels > 1 else [BYTES, *more]
    return [{"name": "sharding_indexed", "configuration": settings}]


def long_document(path):
    path.mkdir()
    file_of(lambda: b"{", 100_000_001)(path / "zarr.json")


def shards_of_too_many(path):
    path.mkdir()
    for number in range(11):
        header = b",".join(
            b'"%d.%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}' % (number, each)
            for each in range(100_000)
        )
        (path / f"{number}.safetensors").write_bytes(file_bytes(b"{%b}" % header))


BEYOND_LIMITS = {
    "header of 100000001 bytes is over the limit": file_of(
        lambda: (100000001).to_bytes(8, "little") + b"{}"
    ),
    "header of 9223372036854775808 bytes": file_of(lambda: (2**63).to_bytes(8, "little") + b'{"a"'),
    "file: there are more tensors than the limit of 1000000": file_of(
        lambda: file_bytes(b"{" + b'"":{},' * 16_000_000)
    ),
    "/: there are more tensors than the limit of 1000000": shards_of_too_many,
    "more metadata entries than the limit of 500000": file_of(
        lambda: file_bytes(b'{"__metadata__":{' + b'"":"",' * 600_000 + b'"":""}}')
    ),
    "JSON is nested deeper than the limit of 32": file_of(
        lambda: file_bytes(b'{"a":' + b"[" * 10_000_000)
    ),
    "65 axes are over the limit of 64": file_of(lambda: with_entry(shape=[1] * 64 + [4])),
    "more values than the limit of 4096": file_of(lambda: with_entry(x=[{}] * 3_000_000)),
    "more fields than the limit of 64": file_of(
        lambda: with_entry(**{f"x{n}": 0 for n in range(70)})
    ),
    "name of 65537 bytes": file_of(lambda: file_bytes({"n" * 65537: entry()}, DATA)),
    "more shards than the limit of 20000": file_of(
        lambda: json.dumps({"weight_map": {str(n): str(n) for n in range(20001)}}).encode()
    ),
    "index of 100000001 bytes": file_of(lambda: b"{" + b" " * 600, 100_000_001),
    "zip directory is over the limit of 1000000 members": zip_end(1_000_001, 50_000_000),
    "or 200000000 bytes": zip_end(1, 200_000_001),
    "data.pkl is over the limit of 2000000000 bytes": long_pickle,
    "the pickle is over the limit of 2000000000 bytes": file_of(
        lambda: LEGACY_START + b"\x8e" + struct.pack("<Q", 2_000_000_000), 2_100_000_000
    ),
    "limit of 400000000 bytes": archive_of(lambda: b"]" * 50_000_000),
    "pickle is nested deeper than the limit of 1000": archive_of(
        lambda: b"N" + b"\x85" * 1_000_000
    ),
    "tensors are over the limit of 1000000": archive_of(lambda: STORAGE + doubled(40)),
    "their names over": archive_of(
        lambda: b"}X" + struct.pack("<I", 60_000) + b"n" * 60_000 + STORAGE + doubled(40) + b"s"
    ),
    "unfolds to more than the limit of 100000000": archive_of(
        lambda: b"(" + STORAGE + b"N" * 100_000 + b"t" + doubled(40)
    ),
    "its header is over the limit of 65536 bytes": file_of(lambda: npy(b"{" + b" " * 70_000)),
    "its axes are over the limit of 64": file_of(lambda: npy(b"{'shape':(" + b"1," * 65 + b")}")),
    "the header is over the limit of 100000000 bytes": file_of(
        lambda: gguf(0, 1, gguf_list(8, 9_000_000) + b"\4\0\0\0\0\0\0\0word" * 9_000_000)
    ),
    "metadata has more values than the limit of 10000000": file_of(
        lambda: gguf(0, 1, gguf_list(0, 99_000_000)), 99_500_000
    ),
    "metadata is nested deeper than the limit of 32": file_of(
        lambda: gguf(0, 1, gguf_list(9, 1) + struct.pack("<IQ", 9, 1) * 1_000_000)
    ),
    "are more tensors than the limit of 1000000": file_of(lambda: gguf(1 << 60, 0)),
    "are more metadata entries than the limit": file_of(lambda: gguf(0, 1 << 60)),
    "its 100000001 bytes are over the limit": long_document,
    "attributes have more values than the limit of 500000": zarr_of(
        lambda: {"attributes": {"a": [{}] * 20_000_000}}
    ),
    "encoded chunks are over the limit of 2000000000": zarr_of(
        lambda: {"codecs": [BYTES, {"name": "zstd"}]}
    ),
    "more codecs than the limit of 32": zarr_of(
        lambda: {"codecs": shards(1, 1 << 20, [{"name": "crc32c"}] * 33)}
    ),
    "over the limit of 4 levels": zarr_of(lambda: {"codecs": shards(5, 1 << 20)}),
    "indexes are over the limit of 268435456": zarr_of(lambda: {"codecs": shards(1, 1)}),
}
