"""Reading Zarr, against zarr-python, numcodecs and tensorstore."""

import json
import lzma
import multiprocessing
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numcodecs
import numpy
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import BUILD, bytes_of, program
from zarr_samples import (
    BIG,
    BLOSC,
    BYTES,
    CRC32C,
    GZIP,
    ZSTD,
    assert_same,
    create,
    edit,
    make_group,
    sharded,
    transposed,
    values,
    write,
    write_without_separator,
)

import tensorduct

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
NUMPY_TYPES = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def read(path, index=...):
    return tensorduct.open(path, framework="numpy")[""][index]


def reasons():
    return {reason.code for reason in tensorduct.last_report().reasons}


def write_v2(path, array, chunks, **more):
    more = {"compressors": None, "fill_value": None} | more
    zarr.create_array(path, data=array, chunks=chunks, zarr_format=2, **more)
    return zarr.open_array(path)[...]


@pytest.mark.parametrize("code", NUMPY_TYPES)
def test_numpy_types_in_both_orders_and_byte_orders(tmp_path, code):
    for number, (byte_order, order) in enumerate(["<C", "<F", ">C", ">F"]):
        array = values((7, 5, 3), byte_order + code) * (1 - 2j if code[0] == "c" else True)
        array = array.astype(byte_order + code)
        write_v2(tmp_path / str(number), array, (3, 2, 2), order=order)
        assert_same(read(tmp_path / str(number)), array)
    write(tmp_path / "v3", array.astype(code), (3, 2, 2), [BIG])
    assert_same(read(tmp_path / "v3"), array)


@pytest.mark.parametrize(
    "name",
    [
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ],
)
@pytest.mark.parametrize("fill", [2, 0.25, "NaN", -0.015625])
def test_machine_learning_types_and_their_fills(tmp_path, name, fill):
    fill = abs(fill) if name == "float8_e8m0fnu" and fill != "NaN" else fill
    store = create(tmp_path, [6], name, [2], fill_value=fill)
    store[:2] = numpy.array([1, 4], getattr(ml_dtypes, name))
    edit(tmp_path / "zarr.json", fill_value=fill)
    assert_same(read(tmp_path), numpy.array([1, 4, *[float(fill)] * 4], getattr(ml_dtypes, name)))


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", "-9999.0", "003c1cc6"),
        ("float32", "+Infinity", "0000807f"),
        ("float32", "nan", "0000c07f"),
        ("int16", "-2", "feff"),
        ("complex64", [10**30, 0], "caf2497100000000"),
        ("float32", "0x7fc00001", "0100c07f"),
        ("float32", "-Infinity", "000080ff"),
        ("float32", float("nan"), "0000c07f"),
        ("float32", -0.0, "00000080"),
        ("float32", 10**30, "caf24971"),
        ("float16", "NaN", "007e"),
        ("float64", 0.1, "9a9999999999b93f"),
        ("complex64", [1, "NaN"], "0000803f0000c07f"),
        ("uint64", 2**64 - 1, "ff" * 8),
        ("int64", -(2**63), "00" * 7 + "80"),
        ("int16", -2.0, "feff"),
        ("bool", True, "01"),
    ],
)
def test_fill_values(tmp_path, dtype, fill, expected):
    create(tmp_path, [3, 5], dtype, [2, 2])
    edit(tmp_path / "zarr.json", fill_value=fill)
    assert read(tmp_path).tobytes().hex() == expected * 15
    assert reasons() == {"fill_value"}


V2_COMPRESSORS = [
    *(
        numcodecs.Blosc(name, 3, shuffle)
        for name, shuffle in [("lz4", 1), ("zstd", 2), ("zlib", 0)]
    ),
    numcodecs.Blosc("blosclz", 0),
    numcodecs.LZMA(preset=0),
    numcodecs.LZMA(format=lzma.FORMAT_ALONE, preset=0),
    numcodecs.CRC32(location="end"),
    numcodecs.CRC32C(location="start"),
    *(
        getattr(numcodecs, name)()
        for name in [
            "BZ2",
            "GZip",
            "LZ4",
            "Zlib",
            "Zstd",
            "Adler32",
            "CRC32",
            "CRC32C",
            "Fletcher32",
        ]
    ),
]


@pytest.mark.parametrize("codec", V2_COMPRESSORS, ids=repr)
def test_compressors_and_checksums(tmp_path, codec):
    noise = numpy.random.default_rng(0).integers(256, size=(301, 333), dtype="u1")
    noise[150:], noise[250:] = 255, 0
    write_v2(tmp_path, noise, (125, 333), compressors=codec)
    assert_same(read(tmp_path), noise)


@pytest.mark.parametrize(
    ("dtype", "filters"),
    [
        ("<i4", [numcodecs.Delta("<i4", "<i1")]),
        (">u2", [numcodecs.Delta(">u2")]),
        ("<f4", [numcodecs.Delta("<f4")]),
        ("<f2", [numcodecs.Delta("<f2")]),
        ("<f8", [numcodecs.Delta("<f8", "<f4")]),
        ("<f4", [numcodecs.Delta("<f4", "<f8")]),
        ("<f4", [numcodecs.Delta("<f4", "<i4")]),
        ("<f4", [numcodecs.FixedScaleOffset(1000.1, 7, "<f4", "<i2")]),
        ("<f8", [numcodecs.FixedScaleOffset(3, 0.3, "<f8", ">f4")]),
        ("<f4", [numcodecs.FixedScaleOffset(0.1, 3.3, "<f4", "<f2")]),
        ("<i4", [numcodecs.FixedScaleOffset(-5, 0.3, "<i4", "|u1")]),
        ("<f8", [numcodecs.Quantize(2, "<f8", "<f4")]),
        ("<f4", [numcodecs.BitRound(5), numcodecs.Shuffle(4)]),
        ("<f8", [numcodecs.AsType("<i2", "<f8"), numcodecs.Delta("<i2"), numcodecs.Shuffle(2)]),
        ("<i8", [numcodecs.AsType(">f4", "<i8")]),
        ("|b1", [numcodecs.PackBits()]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("order", "CF")
def test_filters_give_the_bits_that_numcodecs_does(tmp_path, dtype, filters, order):
    array = (numpy.random.default_rng(0).random((61, 43)) * 100).astype(dtype)
    array[::3] = 0
    more = {"filters": filters, "order": order, "compressors": numcodecs.Zstd()}
    expected = write_v2(tmp_path, array, (45, 27), **more)
    assert_same(read(tmp_path), expected)


def test_version_3_takes_numcodecs_in_any_place(tmp_path):
    from zarr.codecs import TransposeCodec
    from zarr.codecs import numcodecs as wrapped

    array = values((9, 8, 7), "int32")
    filters = [
        wrapped.AsType(encode_dtype="int16", decode_dtype="int32"),
        TransposeCodec(order=(2, 0, 1)),
    ]
    compressors = [wrapped.CRC32(), wrapped.Shuffle(elementsize=2), wrapped.LZ4(), wrapped.BZ2()]
    zarr.create_array(
        tmp_path, data=array, chunks=(4, 5, 6), filters=filters, compressors=compressors
    )
    assert_same(read(tmp_path), array)


def test_a_codec_after_the_shards(tmp_path):
    from zarr.codecs import GzipCodec, ShardingCodec

    array = values((20, 13))
    array[:4, :3] = 0
    layout = {"serializer": ShardingCodec(chunk_shape=(4, 3)), "compressors": [GzipCodec()]}
    zarr.create_array(tmp_path, data=array, chunks=(8, 9), **layout)
    assert_same(read(tmp_path, numpy.s_[1:, 2::3]), array[1:, 2::3])


@st.composite
def layouts(draw):
    """A shape, and chunks within up to three levels of shards, each perhaps transposed."""
    rank = draw(st.integers(0, 4))
    each_axis = lambda low, high: st.lists(st.integers(low, high), min_size=rank, max_size=rank)  # noqa: E731
    orders = st.lists(st.permutations(range(rank)), max_size=2)
    tail = draw(st.lists(st.sampled_from([ZSTD, GZIP, BLOSC, CRC32C]), max_size=2))
    codecs = [
        *(transposed(*each) for each in draw(orders)),
        draw(st.sampled_from([BYTES, BIG])),
        *tail,
    ]
    chunks = draw(each_axis(1, 5))
    for _ in range(draw(st.integers(0, 3)) if rank else 0):
        index = draw(
            st.sampled_from([(BYTES, CRC32C), (BIG,), (transposed(rank, *range(rank)), BYTES)])
        )
        codecs = [sharded(chunks, codecs, draw(st.sampled_from(["start", "end"])), index)]
        chunks = [a * b for a, b in zip(chunks, draw(each_axis(1, 2)), strict=True)]
        for order in draw(orders):
            codecs.insert(0, transposed(*order))
            chunks = [chunks[order.index(axis)] for axis in range(rank)]
    return draw(each_axis(0, 14)), chunks, codecs


def indices(shape):
    def part(length):
        ends = st.integers(0, length)
        slices = st.builds(slice, ends | st.none(), ends | st.none(), st.integers(1, 7))
        return st.just(slice(None)) | slices | st.integers(0, length - 1) if length else slices

    return st.tuples(*map(part, shape))


@given(layouts(), st.sampled_from(["uint8", "float32", "complex128"]), st.data())
@settings(max_examples=200)
def test_any_selection_of_any_layout(device, layout, dtype, data):
    shape, chunks, codecs = layout
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="scratch-") as folder:
        fill = [111, 0] if dtype == "complex128" else 111
        store = create(folder, shape, dtype, chunks, codecs, fill_value=fill)
        expected = numpy.full(shape, 111, dtype)
        written = data.draw(st.just(...) | indices(shape))
        if expected[written].size:
            store[written] = expected[written] = values(expected[written].shape, dtype)
        wanted = data.draw(st.lists(indices(shape), min_size=1, max_size=4))
        cast = (
            data.draw(st.sampled_from([None, "float16", "float64"])) if dtype == "float32" else None
        )
        with tensorduct.open(folder, device) as checkpoint:
            for _ in ("from the files", "partly from the cache"):
                found = checkpoint.read_batch([("", index) for index in wanted], dtype=cast)
                for tensor, index in zip(found, wanted, strict=True):
                    assert_same(tensor, expected[index].astype(cast or dtype))
            tensorduct.convert(checkpoint, f"{folder}/out.zarr", durable=False)
        assert_same(tensorduct.load(f"{folder}/out.zarr")[""], expected)


@pytest.mark.parametrize("codecs", [[BYTES], [transposed(1, 0), BYTES], [BYTES, BLOSC]])
@pytest.mark.parametrize("chunks", [(1100, 4100), (700, 2000), (1, 4100)])
def test_chunks_larger_than_a_slot_into_strided_destinations(tmp_path, device, codecs, chunks):
    array = write(tmp_path, values((1100, 4100)), chunks, codecs)
    assert_same(tensorduct.load(tmp_path, device)[""], array)
    wide = torch.zeros(1100, 5000, dtype=torch.float64, device=device)
    tensorduct.load_into(tmp_path, {"": wide[:, 100:4200]})
    assert_same(wide, numpy.pad(array, [(0, 0), (100, 800)]).astype("float64"))
    backwards = numpy.zeros((550, 1367), "float32")
    tensorduct.load_into(tmp_path, {"": backwards[::-1]}, slices={"": numpy.s_[::2, ::3]})
    assert_same(backwards[::-1], array[::2, ::3])


@pytest.mark.parametrize("route", ["cached", "uncached"])
def test_cold_chunks_take_the_route_asked_for(tmp_path, route):
    noise = numpy.random.default_rng(0).integers(256, size=(9, 300_001), dtype="u1")
    write(tmp_path, noise, (9, 300_001), [sharded((1, 300_001), [BYTES, ZSTD])])
    evict(tmp_path)
    assert_same(tensorduct.load(tmp_path, route=route)[""], noise)
    assert route in tensorduct.last_report().routes


def evict(folder):
    for path in (each for each in folder.rglob("*") if each.is_file()):
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("io_uring", [True, False])
def test_chunks_are_fetched_as_ranges_are(tmp_path, configure, io_uring):
    configure(io_uring=io_uring, route="uncached")
    noise = numpy.random.default_rng(0).integers(256, size=(9, 300_001), dtype="u1")
    write(tmp_path / "a", noise, (1, 300_001), [BYTES, ZSTD])
    tensorduct.save({"": noise}, tmp_path / "a.safetensors")
    evict(tmp_path)
    vias = []
    for name in "a", "a.safetensors":
        assert_same(tensorduct.load(tmp_path / name)[""], noise)
        vias.append({each.via for each in tensorduct.last_report().reasons})
    assert vias[0] == vias[1]


@pytest.mark.parametrize("cache", ["keep", "bypass"])
@pytest.mark.parametrize("threads", [1, 3])
def test_overlapping_cold_reads_end_with_few_threads(tmp_path, configure, threads, cache):
    """Each read wants chunks that others are fetching, and that only a worker can decode."""
    configure(threads=threads, queue_depth=threads, cache=cache)
    noise = numpy.random.default_rng(0).integers(256, size=(6, 300_000), dtype="u1")
    write(tmp_path, noise, (1, 300_000), [BYTES, ZSTD])
    evict(tmp_path)
    array = tensorduct.open(tmp_path, framework="numpy")[""]
    indices = [numpy.s_[:, start : start + 999] for start in range(0, 40_000, 1000)]
    futures = [array.read_batch_async([index]) for index in indices]
    for index, future in zip(indices, futures, strict=True):
        assert_same(future.result(timeout=60)[0], noise[index])


def test_a_stream_of_slices_fills_no_cache(tmp_path):
    array = write(tmp_path, values((40, 40)), (20, 40), [BYTES, ZSTD])
    with tensorduct.open(tmp_path, framework="numpy") as store:
        for _ in range(2):
            streamed = dict(store.stream(slices={"": numpy.s_[:, :7]}))
            assert_same(streamed[""], array[:, :7])
        for is_cached in False, True:
            assert_same(store[""][:, :7], array[:, :7])
            assert (tensorduct.last_report().reasons[0].code == "chunk_cache") == is_cached


def test_a_billion_chunks_cost_nothing(tmp_path):
    store = create(tmp_path, [10**6, 10**6, 4], "int16", [10, 100, 4], fill_value=-1)
    store[999_990:, 500:600] = 7
    array = tensorduct.open(tmp_path, framework="numpy")[""]
    assert array.nbytes == 8 * 10**12
    assert array.chunk_shape == (10, 100, 4)
    assert array[999_989:999_991, 599:601, 0].tolist() == [[-1, -1], [7, -1]]
    assert array[5::333_330, 550::400_000, 1].tolist() == [[-1] * 3] * 3 + [[7, -1, -1]]


def test_a_selection_touches_only_its_chunks(tmp_path):
    array = write(tmp_path, values((40, 40)), (20, 20), [sharded((5, 5), [BYTES, CRC32C])])
    for name in ("0/1", "1/0", "1/1"):
        (tmp_path / "c" / name).write_bytes(b"damaged")
    with open(tmp_path / "c/0/0", "r+b") as shard:
        shard.seek(104)  # into its second chunk
        shard.write(b"damaged")
    assert_same(read(tmp_path, numpy.s_[:20, 2:20:10]), array[:20, 2:20:10])
    with pytest.raises(tensorduct.FormatError, match=r"c/0/0: at element \[0, 5\]: .* crc32c"):
        read(tmp_path, numpy.s_[:20, :20])


def test_a_batch_is_one_stacked_tensor(tmp_path, device):
    array = write(tmp_path, values((50, 60, 70)), (7, 30, 32), [BYTES, ZSTD])
    starts = numpy.random.default_rng(0).integers(0, 40, (700, 3)).tolist()
    patches = [(t, slice(y, y + 9), slice(x, x + 11)) for t, y, x in starts]
    stored = tensorduct.open(tmp_path, device)[""]
    expected = numpy.stack([array[each] for each in patches])
    assert_same(stored.read_batch(patches), expected)
    assert_same(stored.read_batch_async(patches, dtype="float16").result(), expected.astype("f2"))
    with pytest.raises(tensorduct.ArgumentError, match=r"one shape.*\(60, 70\) and \(70,\)"):
        stored.read_batch([0, (0, 0)])


def test_batches_work_on_other_formats(model):
    with tensorduct.open(model[0]) as checkpoint:
        rows = checkpoint["w"].read_batch([5, 2, 5])
        first, second = checkpoint.read_batch_async([("b", slice(1, 3)), ("w", 1)]).result()
    row = lambda number: model[1]["w"][8000 * number :][:8000]  # noqa: E731
    assert bytes_of(rows) == row(5) + row(2) + row(5)
    assert (bytes_of(first), bytes_of(second)) == (model[1]["b"][4:12], row(1))


def test_the_cache_serves_patches_within_its_bound(tmp_path, configure):
    array = write(tmp_path, values((3, 512, 512)), (1, 512, 512), [BYTES, ZSTD])
    configure(chunk_cache_bytes=3_100_000)
    tensorduct.trim()  # a chunk counts as the buffer that it is in, which may be a larger old one
    stored = tensorduct.open(tmp_path, framework="numpy")[""]

    def is_cached(number):
        assert_same(stored[number, 5:9], array[number, 5:9])
        return reasons() == {"chunk_cache"}

    stored[...]  # what is read whole is not kept
    assert list(map(is_cached, [0, 0, 1, 0, 2, 0, 1])) == [
        False,
        True,
        False,
        True,
        False,
        True,
        False,
    ]
    tensorduct.trim()
    assert not is_cached(1)
    configure(chunk_cache_bytes=1)
    assert list(map(is_cached, [0, 0])) == [False, False]


def test_threads_share_a_handle_and_a_small_cache(tmp_path, configure):
    array = write(
        tmp_path, values((16, 200, 200)), (4, 200, 200), [sharded((1, 100, 200), [BYTES, BLOSC])]
    )
    configure(chunk_cache_bytes=500_000)
    stored = tensorduct.open(tmp_path, framework="numpy")[""]

    def check(seed):
        t, y = numpy.random.default_rng(seed).integers((15, 190))
        assert_same(stored[t : t + 2, y : y + 9], array[t : t + 2, y : y + 9])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(600)))


class Rows:
    def __init__(self, stored):
        self.stored = stored

    def __len__(self):
        return self.stored.shape[0]

    def __getitems__(self, numbers):
        return list(self.stored.read_batch(numbers))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_handles_work_in_data_loader_workers(tmp_path, method):
    array = write(tmp_path, values((24, 100)), (8, 100), [BYTES, ZSTD])
    stored = tensorduct.open(tmp_path)[""]
    assert_same(stored[3], array[3])  # so that threads and the cache are there at the fork
    context = multiprocessing.get_context(method)
    loader = torch.utils.data.DataLoader(
        Rows(stored), 5, num_workers=1, multiprocessing_context=context
    )
    assert_same(torch.cat(list(loader)), array)


def test_a_pickle_opens_anew_from_anywhere(tmp_path, monkeypatch):
    array = write(tmp_path / "a", values((4, 4)), (2, 2))
    monkeypatch.chdir(tmp_path)
    checkpoint = tensorduct.open("a", framework="numpy")
    monkeypatch.chdir("/")
    assert_same(checkpoint[""][...], array)
    assert_same(pickle.loads(pickle.dumps(checkpoint[""]))[1:], array[1:])
    checkpoint.close()
    with pytest.raises(tensorduct.ArgumentError, match="closed"):
        pickle.dumps(checkpoint)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_groups_attributes_and_arrays_that_cannot_be_held(tmp_path, version):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=version, attributes={"n": 2**70})
    inner = root.create_group("größe 1", attributes={"k": [1, None]})
    inner.create_array("x", data=values((5, 4)), chunks=(2, 2), attributes={"nan": numpy.nan})
    root.create_array("scalar", data=numpy.array(3.5))
    root.create_array("empty", shape=(0, 3), dtype="i2")
    root.create_array("when", data=numpy.array([1, "NaT"], "M8[s]"))
    root.create_array("names", shape=(2,), dtype=str)
    (tmp_path / "notes.txt").write_text("not a node")
    (tmp_path / "thumbnails").mkdir()

    checkpoint = tensorduct.open(f"{tmp_path}/", framework="numpy")
    assert (checkpoint.format, checkpoint.metadata) == ("zarr", {"n": 2**70})
    assert checkpoint.groups == {"": {"n": 2**70}, "größe 1": {"k": [1, None]}}
    assert numpy.isnan(checkpoint["größe 1/x"].attributes["nan"])
    with pytest.warns(UserWarning, match="'names' is left out: its data type"):
        tensors = tensorduct.load(checkpoint)
    assert set(tensors) == {"größe 1/x", "scalar", "empty", "when"}
    assert_same(tensors["größe 1/x"], values((5, 4)))
    assert_same(tensors["empty"], numpy.empty((0, 3), "i2"))
    assert tensors["scalar"] == 3.5
    assert_same(tensors["when"].view(checkpoint["when"].stored_dtype), root["when"][...])
    with pytest.raises(tensorduct.UnsupportedError, match="'names' cannot be read"):
        checkpoint["names"]
    assert b"'names' cannot be read" in program("verify", tmp_path).stderr
    assert json.loads(program("inspect", tmp_path / "größe 1", "--json").stdout)["tensors"][0][
        "chunk_shape"
    ] == [2, 2]


def test_metadata_as_people_have_it(tmp_path):
    array = write(tmp_path, values((4, 4)), (2, 2), chunk_key_encoding={"name": "v2"})
    document = json.loads((tmp_path / "zarr.json").read_text())
    document |= {"codecs": ["bytes"], "made_by": {"must_understand": False}, "attributes": None}
    text = "\ufeff" + json.dumps(document, indent=1).replace("\n", "\r\n") + "\r\n"
    (tmp_path / "zarr.json").write_bytes(text.encode())
    (tmp_path / ".zarray").write_text("left over")
    assert_same(read(tmp_path), array)


@pytest.mark.parametrize("separator", "/.")
@pytest.mark.parametrize("unwritten_rows", [0, 2, 4])
def test_old_stores_that_do_not_say_whether_they_nest(tmp_path, separator, unwritten_rows):
    zarr.open_group(tmp_path, mode="w", zarr_format=2)
    held = write_without_separator(tmp_path / "a.b", values((4, 4, 4)), separator, unwritten_rows)
    assert_same(tensorduct.load(tmp_path)["a.b"], held)


def test_a_folder_is_walked_since_its_consolidated_metadata_may_be_stale(tmp_path):
    make_group(tmp_path)
    write(tmp_path / "gone", values(4), [2])
    zarr.consolidate_metadata(tmp_path)
    shutil.rmtree(tmp_path / "gone")
    write(tmp_path / "new", values(4), [2])
    assert list(tensorduct.open(tmp_path)) == ["new"]


def test_a_filters_byte_order_means_nothing_in_version_3(tmp_path):
    scaled = zarr.codecs.numcodecs.FixedScaleOffset(offset=0, scale=10, astype="i2")
    zarr.create_array(tmp_path, data=numpy.arange(3, dtype=">f4"), filters=[scaled])
    assert_same(read(tmp_path), numpy.arange(3, dtype="f4"))


def test_the_element_size_of_a_shuffle_that_states_none(tmp_path):
    array = values(300, "f8")
    zarr.create_array(tmp_path / "2", data=array, zarr_format=2, filters=[numcodecs.Shuffle(0)])
    assert_same(read(tmp_path / "2"), array)
    shuffle = zarr.codecs.numcodecs.Shuffle()
    zarr.create_array(tmp_path / "3", data=array, compressors=[shuffle])
    edit(tmp_path / "3/zarr.json", codecs=[BYTES, {"name": "numcodecs.shuffle"}])
    assert_same(read(tmp_path / "3"), array)


@pytest.mark.parametrize(
    "change", [{"codecs": [{"name": "packbits"}]}, {"shift": {"name": "example.offset"}}]
)
def test_an_extension_that_we_do_not_know_is_not_passed_over(tmp_path, change):
    write(tmp_path, numpy.ones(16, "bool"), [16])
    edit(tmp_path / "zarr.json", **change)
    with pytest.raises(tensorduct.UnsupportedError, match=r"'packbits' is not|extension 'shift'"):
        read(tmp_path)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_large_tiles(tmp_path, order):
    array = write(
        tmp_path, values((20, 500, 700)), (9, 200, 200), [transposed(*order), BYTES, ZSTD]
    )
    assert_same(read(tmp_path), array)
