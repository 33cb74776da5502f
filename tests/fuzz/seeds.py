"""Writes each fuzz target's first inputs, by the formats' own writers. usage: seeds.py FOLDER"""

import io
import json
import pickle
import struct
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import gguf
import numcodecs
import numpy
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

GRID = numpy.arange(56, dtype="u2").reshape(7, 8)


def bundle(files):
    return b"".join(b"\n#file %s\n%s" % (name.encode(), data) for name, data in files.items())


def written_by(write):
    """The files that it makes in a new folder."""
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        files = sorted(each for each in Path(name).rglob("*") if each.is_file())
        return {str(each.relative_to(name)): each.read_bytes() for each in files}


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def safetensors_seeds():
    kinds = [torch.bfloat16, torch.bool, torch.int64, torch.float8_e5m2, torch.complex64]
    tensors = {f"é\n{kind}": torch.ones(2, 3).to(kind) for kind in kinds}
    yield safetensors.torch.save(tensors, {"format": "pt"})
    yield safetensors.torch.save({"empty": torch.ones(0, 2), "scalar": torch.ones(())})
    header = b'{"w":{"dtype":"F6_E2M3","shape":[2,4],"data_offsets":[0,6],"x":[{"y":null}]}}'
    yield len(header).to_bytes(8, "little") + header + bytes(6)


def index_seeds():
    shards = {
        f"m-0000{number}-of-00002.safetensors": safetensors.torch.save(
            {name: torch.ones(2), "both": torch.ones(1)}, {name: "x"}
        )
        for number, name in enumerate("ab", 1)
    }
    first, second = shards
    index = {"metadata": {"total_size": 16}, "weight_map": {"a": first, "b": second, "both": first}}
    yield bundle({"model.safetensors.index.json": json.dumps(index).encode()} | shards)
    yield bundle(shards)
    yield bundle({"refs/main": b"c", "snapshots/c/model.safetensors": shards[first]})


def torch_objects():
    matrix = torch.arange(12.0).view(3, 4)
    yield {"w": matrix, 1: [matrix.t(), (matrix[1:, ::2], None)], "n": 2**70, "b": b"x", "f": 0.5}
    yield torch.nn.Sequential(torch.nn.Linear(2, 2))
    yield [torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(3, dtype=torch.uint16), {1, 2}]
    yield [matrix.to_sparse(), matrix.untyped_storage()]
    yield matrix.to_sparse_csr()
    yield torch.quantize_per_channel(matrix, torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)
    small = numpy.arange(-2, 6, dtype=">i2").reshape(2, 2, 2)
    for _ in range(2):  # protocols 4 and 5
        yield [small.T, small.transpose(1, 0, 2), numpy.float32(2), numpy.ma.masked_less(small, 0)]
    yield [small, numpy.array([small, None], object), torch.ones(1, device="meta")]


def torch_file(value, **options):
    return saved(lambda file: torch.save(value, file, **options))


def pickle_seeds():
    for number, value in enumerate(torch_objects()):
        archive = zipfile.ZipFile(io.BytesIO(torch_file(value, pickle_protocol=2 + number % 4)))
        yield archive.read(archive.namelist()[0])


def zip_seeds():
    yield torch_file({"w": torch.ones(2, 2).t()})
    yield torch_file({"w": torch.ones(2, 2).t()}, _use_new_zipfile_serialization=False)
    yield saved(lambda file: numpy.savez(file, a=GRID[:2], s=numpy.array("x")))
    yield saved(lambda file: numpy.savez_compressed(file, a=GRID.T, b=GRID.astype(">f4")))


def dcp_seeds():
    state = {"w": torch.ones(2, 2).t()}
    files = written_by(lambda folder: dcp.save(state, checkpoint_id=folder))
    metadata = pickle.loads(files.pop(".metadata"))
    metadata.storage_meta = None
    yield bundle({f"__{rank}.metadata": pickle.dumps(metadata) for rank in range(2)} | files)
    # An object that shares the tensor's archive, since an input has room for only one.
    metadata.state_dict_metadata["step"] = dcp.BytesStorageMetadata()
    metadata.storage_data[MetadataIndex("step")] = next(iter(metadata.storage_data.values()))
    yield bundle({".metadata": pickle.dumps(metadata)} | files)
    # A grid whose four shards share one archive.
    entry, place = metadata.state_dict_metadata["w"], MetadataIndex("w", (0, 0))
    for start in (0, 2), (2, 0), (2, 2):
        entry.chunks.append(ChunkStorageMetadata(torch.Size(start), entry.size))
        metadata.storage_data[MetadataIndex("w", start)] = metadata.storage_data[place]
    entry.size = torch.Size([4, 4])
    yield bundle({".metadata": pickle.dumps(metadata, 2)} | files)


def npy_seeds():
    arrays = [GRID, GRID.T, GRID.astype(">c8")[:2], numpy.float16(1), numpy.zeros(1, "i2,f4")]
    for number, array in enumerate(arrays):
        file = io.BytesIO()
        numpy.lib.format.write_array(file, numpy.asarray(array), (1 + number % 3, 0))
        yield file.getvalue()


def gguf_files(**options):
    def write(folder):
        writer = gguf.GGUFWriter(folder / "m.gguf", "a", **options)
        writer.add_array("tokens", ["a", '"', "é"])
        writer.add_array("nested", [[0.5, 2.0], [-1.0]])
        writer.add_int64("negative", -2)
        writer.add_bool("flag", True)
        writer.add_custom_alignment(32)
        writer.add_tensor("w", GRID.astype("f2")[:2])
        writer.add_tensor("q", numpy.ones((2, 40), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q8_1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return written_by(write)


def gguf_seeds():
    yield gguf_files()["m.gguf"]
    yield gguf_files(endianess=gguf.GGUFEndian.BIG)["m.gguf"]
    yield bundle(gguf_files(split_max_tensors=1))


def zarr_files(values=GRID, **options):
    return written_by(lambda folder: zarr.create_array(folder, data=values, **options))


def zarr_group(version, is_consolidated):
    def write(folder):
        group = zarr.create_group(folder, zarr_format=version, attributes={"a": [1, {"b": 2.5}]})
        group.create_array("g/x", data=GRID[0], attributes={"_ARRAY_DIMENSIONS": ["x"]})
        if is_consolidated:
            zarr.consolidate_metadata(folder)

    return written_by(write)


def zarr_of_planes():
    """Blosc with zstd, split into planes as by `compress`. c-blosc itself does not split these."""
    values = numpy.arange(130, dtype="u2")
    streams = [values[:128].astype("u1").tobytes(), numcodecs.Zstd().encode(bytes(128)), b"ab\0\0"]
    low, high, rest = (struct.pack("<I", len(each)) + each for each in streams)
    end = 24 + len(low + high)
    header = struct.pack("<4B5I", 2, 1, 0x81, 2, 260, 256, end + len(rest), 24, end)
    files = zarr_files(values, compressors=numcodecs.Blosc("zstd"), zarr_format=2)
    return files | {"0": header + low + high + rest}


def zarr_seeds():
    yield bundle(zarr_of_planes())
    for version in 2, 3:
        yield from (bundle(zarr_group(version, each)) for each in (False, True))
    yield bundle(zarr_files(chunks=(4, 4), shards=(8, 8), dimension_names=["y", None]))
    yield bundle(zarr_files(GRID.astype("c8"), filters=[TransposeCodec(order=(1, 0))]))
    yield bundle(zarr_files(GRID.astype("M8[s]"), compressors=None, chunks=(4, 8)))
    old = [
        (GRID, [numcodecs.Delta("u2"), numcodecs.Shuffle(2)], numcodecs.LZ4()),
        (GRID.astype(">f4"), [numcodecs.FixedScaleOffset(1, 2, ">f4", "i2")], numcodecs.BZ2()),
        (GRID.astype("f8"), [numcodecs.AsType("f4", "f8"), numcodecs.CRC32()], numcodecs.Zlib()),
        (GRID > 9, [numcodecs.PackBits(), numcodecs.Fletcher32()], numcodecs.LZMA()),
        (GRID.astype("f2"), [numcodecs.BitRound(3), numcodecs.Adler32()], numcodecs.Blosc()),
    ]
    for values, filters, compressor in old:
        options = {"zarr_format": 2, "order": "F", "filters": filters}
        yield bundle(zarr_files(values, compressors=compressor, **options))
        yield bundle(zarr_files(values, compressors=None, **options))


def shards(shape, location, *codecs):
    return ShardingCodec(
        chunk_shape=shape, index_location=location, index_codecs=[BytesCodec()], codecs=codecs
    )


def shard_seeds():
    layouts = [
        shards((2, 4), "end", BytesCodec()),
        shards((4, 4), "start", BytesCodec(), ZstdCodec()),
        shards((4, 4), "end", BytesCodec(), GzipCodec()),
        shards((4, 8), "end", BytesCodec(), BloscCodec()),
        shards((4, 8), "start", shards((2, 4), "end", BytesCodec())),
    ]
    for number, layout in enumerate(layouts):
        files = zarr_files(chunks=(8, 8), serializer=layout, compressors=None)
        yield bytes([number]) + files["c/0/0"]


def url_seeds():
    config = (
        "[default]\nregion = r\naws_access_key_id: k\naws_secret_access_key=s\nservices = x\n"
        "s3 =\n  addressing_style = virtual\n[services x]\ns3 =\n  endpoint_url = http://e.invalid\n"
    )
    headers = (
        'HTTP/1.1 206 x\r\nContent-Range: bytes 0-9/100\r\nETag: W/"a"\r\nContent-Length: 10\r\n'
        "Retry-After: Fri, 31 Dec 1999 23:59:59 GMT\r\nx-amz-bucket-region: r-1\r\n"
    )
    bucket = (
        "<ListBucketResult><Prefix>p/</Prefix><Contents><Key>p/a&amp;&#xe9;</Key></Contents>"
        "<CommonPrefixes><Prefix>p/g/</Prefix></CommonPrefixes><IsTruncated>true</IsTruncated>"
        "<NextContinuationToken>t</NextContinuationToken></ListBucketResult>"
    )
    container = (
        "<EnumerationResults><Blob><Name>a</Name></Blob><BlobPrefix><Name>g/</Name></BlobPrefix>"
        "<NextMarker>m</NextMarker></EnumerationResults>"
    )
    cases = [
        ("s3://b/p", {"requester_pays": True, "headers": {"X-Amz-A": "b"}}, bucket),
        ("gs://b.c/p q", {"client_kwargs": {"endpoint_url": "e.invalid"}, "retries": 1}, bucket),
        ("abfs://c@a.dfs.invalid/p?snapshot=1&sig=a", {"sas_token": "?sig=b"}, container),
        ("https://u:p@h.invalid:1/a%20b?q#f", {"timeout": 0.5}, "<Code>A</Code><Region>r</Region>"),
    ]
    for url, options, body in cases:
        yield "\0".join([url, json.dumps(options), config, headers, body]).encode()


def decoder_seeds():
    random = numpy.random.default_rng(0)
    words = random.integers(0, 256, (40, 5), "u1")
    samples = [
        GRID,
        random.geometric(0.4, 200).astype("u1"),
        random.geometric(0.1, 1500).astype("u1"),
        words[random.integers(0, 40, 900)],
        numpy.cumsum(random.integers(0, 3, 700)).astype("u4"),
        numpy.repeat(words, 700),
        numpy.tile(words[random.integers(0, 40, 60)].ravel(), 500),
    ]
    zstd, lz4, blosc = 1, 2, 3
    codecs = [
        (zstd, numcodecs.Zstd(1)),
        (zstd, numcodecs.Zstd(19, checksum=True)),
        (lz4, numcodecs.LZ4()),
        (blosc, numcodecs.Blosc("lz4", shuffle=1)),
        (blosc, numcodecs.Blosc("zstd", shuffle=2)),
    ]
    for sample in samples:
        for number, codec in codecs:
            yield bytes([number]) + sample.nbytes.to_bytes(3, "little") + codec.encode(sample)
    skippable = b"\x50\x2a\x4d\x18\1\0\0\0a"
    frames = skippable.join(numcodecs.Zstd(3).encode(GRID) for _ in range(2))
    yield bytes([zstd, 2 * GRID.nbytes, 0, 0]) + frames


def table_seeds():
    """A chunk in the file, one inline, and one that skipped its first filter."""
    plain = bytes(range(16)) * 2
    block = bytes(numcodecs.LZ4().encode(plain))[4:]
    stored = [
        plain,
        bytes(numcodecs.Fletcher32().encode(numcodecs.Zlib().encode(plain))),
        struct.pack(">QII", len(plain), len(plain), len(block)) + block,
    ]
    for number, data in enumerate(stored):
        rows = (0, 0, 0), (1, 2**32 - 1, 0), (3, 0, 2 * (number == 1))
        chunks = (struct.pack("=QQQII", index, 0, len(data), *rest) for index, *rest in rows)
        yield bytes([number, len(rows)]) + b"".join(chunks) + data


SEEDS = {
    "decoders": decoder_seeds,
    "safetensors": safetensors_seeds,
    "index": index_seeds,
    "zip": zip_seeds,
    "pickle": pickle_seeds,
    "zarr": zarr_seeds,
    "shards": shard_seeds,
    "tables": table_seeds,
    "dcp": dcp_seeds,
    "npy": npy_seeds,
    "gguf": gguf_seeds,
    "urls": url_seeds,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for target, seeds in SEEDS.items():
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
