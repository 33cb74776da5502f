"""A stored CRC is compared whenever all of its bytes are read, by whichever call."""

import io
import os
import struct
import zipfile

import numpy
import pytest
import servers
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import contents_of, described, gds_environment, program, run_python

import tensorduct
import tensorduct.dcp
import tensorduct.safetensors
import tensorduct.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BLOCK = 128 << 10


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def span_of(path, ending):
    """Where a member's stored bytes lie."""
    with zipfile.ZipFile(path) as archive:
        [member] = [each for each in archive.infolist() if each.filename.endswith(ending)]
    lengths = struct.unpack_from("<HH", path.read_bytes(), member.header_offset + 26)
    start = member.header_offset + 30 + sum(lengths)
    return range(start, start + member.compress_size)


def damage(path, ending="data/0"):
    span = span_of(path, ending)
    flip(path, span[len(span) // 2])


def refusal(member="data/0"):
    return pytest.raises(tensorduct.FormatError, match=f"{member}' is damaged.*`checksums`")


def saved(path, layout):
    flat = torch.arange(200_000.0)
    torch.save(LAYOUTS[layout](flat), path)
    return LAYOUTS[layout](flat)


LAYOUTS = {
    "whole": lambda flat: {"a": flat},
    "tied": lambda flat: {"a": flat, "b": flat},
    "transposed": lambda flat: {"a": flat.view(400, 500).T},
    "flat": lambda flat: dict(zip("cab", flat.split([7, 150_000, 49_993]), strict=True)),
    "mixed": lambda flat: {"a": flat[:160_000], "b": flat[160_000:].view(200, 200).T},
    "overlapping": lambda flat: {"a": flat[70_001:], "b": flat[:120_003]},
    "most": lambda flat: {"a": flat[1:]},
    "little": lambda flat: {"a": flat[99_990:100_010]},
    "a little, transposed": lambda flat: {"a": flat[99_990:100_010].view(4, 5).T},
}


def converted(ending, **options):
    def read(path):
        tensorduct.convert(path, path.with_name(f"new{ending}"), durable=False, **options)
        return tensorduct.load(path.with_name(f"new{ending}"))

    return read


def one_by_one(path):
    with tensorduct.open(path) as checkpoint:
        return {name: stored.read() for name, stored in checkpoint.items()}


def into(path):
    with tensorduct.open(path) as checkpoint:
        targets = {name: torch.empty(stored.shape) for name, stored in checkpoint.items()}
        tensorduct.load_into(checkpoint, targets)
    return targets


def from_file_object(path):
    return tensorduct.torch.load(io.BytesIO(path.read_bytes()))


READERS = {
    "load": tensorduct.load,
    "cast": lambda path: tensorduct.load(path, dtype="float64"),
    "uncached": lambda path: tensorduct.load(path, route="uncached"),
    "stream": lambda path: dict(tensorduct.stream(path, budget=BLOCK)),
    "one by one": one_by_one,
    "into": into,
    "stand-in": tensorduct.torch.load,
    "stand-in with a function": lambda path: tensorduct.torch.load(path, lambda each, _: each),
    "stand-in with a file object": from_file_object,
    "safetensors stand-in": tensorduct.safetensors.load_file,
    "to torch": converted(".pt"),
    "to safetensors with a cast": converted(".safetensors", dtype="float64"),
    "to Zarr": converted(".zarr"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_wrong_bit_in_a_storage(tmp_path, configure, layout, reader):
    configure(block_bytes=BLOCK)
    path = tmp_path / "model.pt"
    tensors = saved(path, layout)
    damage(path)
    with refusal():
        READERS[reader](path)
    assert os.listdir(tmp_path) == ["model.pt"]
    damage(path)
    found = {name: each.float() for name, each in READERS[reader](path).items()}
    assert described(found) == described(tensors)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", ["whole", "transposed"])
def test_the_setting_lets_a_file_that_was_updated_in_place_load(
    tmp_path, configure, layout, reader
):
    path = tmp_path / "model.pt"
    saved(path, layout)
    damage(path)
    flip(path, path.read_bytes().index(b"X\1\0\0\0a") + 5, bit=1)
    with refusal("data.pkl"):
        READERS[reader](path)
    configure(checksums=False)
    assert torch.equal(READERS[reader](path)["c"].float(), torch.load(path)["c"])


def test_a_costly_remainder_is_read_only_by_a_conversion(tmp_path):
    path, flat = tmp_path / "a.pt", torch.zeros(36 << 20, dtype=torch.uint8)
    torch.save({"most": flat[17 << 20 :], "little": flat[:1000]}, path)
    flip(path, span_of(path, "data/0")[5])
    tensorduct.load(path, names="little")
    assert tensorduct.last_report().unchecked_bytes == 1000
    with refusal():
        tensorduct.load(path, names="most")
    torch.save({"little": flat[:1000]}, path)
    flip(path, span_of(path, "data/0")[5])
    with refusal():
        tensorduct.convert(path, tmp_path / "b.pt")
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("start", [0, 1])
def test_a_thin_last_slice_completes_the_check(tmp_path, start):
    torch.save({"a": torch.ones(9000)[start:]}, tmp_path / "a")
    damage(tmp_path / "a")
    with tensorduct.open(tmp_path / "a") as checkpoint:
        checkpoint["a"][:-1]
        with refusal():
            checkpoint["a"][-1:]


def test_verify_checks_whatever_the_setting(tmp_path):
    saved(tmp_path / "a", "whole")
    damage(tmp_path / "a")
    said = program("verify", tmp_path / "a", status=1, env={"TENSORDUCT_CHECKSUMS": "off"})
    assert b"data/0' has CRC-32" in said.stderr


def test_damage_fails_every_read_of_its_storage_and_no_other(tmp_path, device):
    torch.save({"a": torch.ones(9000), "b": torch.ones(9)}, tmp_path / "a")
    damage(tmp_path / "a")
    with tensorduct.open(tmp_path / "a", device) as checkpoint:
        assert checkpoint["a"][:2].tolist() == [1, 1]
        for index in ..., ..., slice(2):
            with refusal():
                checkpoint["a"][index]
        assert checkpoint["b"].read().sum() == 9


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 12)), min_size=1, max_size=12))
def test_parts_in_any_order_are_checked_once_they_cover_it(tmp_path, parts):
    path = tmp_path / "a.npz"
    numpy.savez(path, a=numpy.arange(20))
    with tensorduct.open(path) as checkpoint:
        for start, count in parts * 2:
            assert checkpoint["a"][start : start + count].tolist() == [*range(20)][start:][:count]
    flip(path, span_of(path, "a.npy")[-1])
    unread = set(range(20))
    with tensorduct.open(path) as checkpoint:
        for start, count in [*parts, (0, 20)]:
            unread -= set(range(start, start + count))
            if not unread:
                break
            checkpoint["a"][start : start + count]
        with refusal("a.npy"):
            checkpoint["a"][start : start + count]


def test_no_wrong_bit_in_a_pickle_passes(tmp_path):
    path = tmp_path / "a"
    torch.save({"a": torch.ones(2, 3)}, path)
    for offset in span_of(path, "data.pkl"):
        flip(path, offset, offset % 8)
        with pytest.raises(tensorduct.FormatError, match="CRC-32"):
            tensorduct.open(path)
        flip(path, offset, offset % 8)


@pytest.mark.parametrize("save", [numpy.savez, numpy.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_no_wrong_bit_in_an_npz_file_changes_what_it_gives(tmp_path, save, order):
    path = tmp_path / "a.npz"
    arrays = {"a": numpy.arange(9, dtype="u2").reshape(3, 3).copy(order), "b": numpy.ones(1)}
    save(path, **arrays)
    refused = 0
    for offset in range(path.stat().st_size):
        flip(path, offset)
        try:
            with tensorduct.open(path, framework="numpy") as checkpoint:
                found = tensorduct.load(checkpoint)
                expected = {name: arrays[name] for name in arrays if name not in checkpoint.omitted}
            assert contents_of(found) == contents_of(expected), offset
            assert all(found[name].shape == arrays[name].shape for name in found), offset
        except tensorduct.Error:
            refused += 1
        flip(path, offset)
    assert refused > len(span_of(path, "a.npy"))


def test_a_conversion_keeps_ties(tmp_path):
    saved(tmp_path / "a.pt", "tied")
    tensorduct.convert(tmp_path / "a.pt", tmp_path / "b.pt", durable=False)
    found = torch.load(tmp_path / "b.pt")
    assert found["a"].data_ptr() == found["b"].data_ptr()


@pytest.mark.parametrize("layout", ["flat", "little"])
def test_behind_a_url(tmp_path, configure, need_server, no_cloud_settings, layout):
    need_server("nginx")
    configure(block_bytes=BLOCK, queue_depth=2)
    tensors = saved(tmp_path / "a.pt", layout)
    with servers.nginx(tmp_path) as url:
        assert described(tensorduct.load(f"{url}/a.pt")) == described(tensors)
        damage(tmp_path / "a.pt")
        servers.back_date(tmp_path)
        with refusal():
            tensorduct.load(f"{url}/a.pt")


@pytest.mark.parametrize("needle", [struct.pack("<f", 1.5) * 4, b"a note"])
def test_a_distributed_checkpoint(tmp_path, needle):
    state = {"w": torch.full([4], 1.5), "note": "a note"}
    dcp.save(state, checkpoint_id=tmp_path)
    [path] = tmp_path.glob("*.distcp")
    flip(path, path.read_bytes().index(needle))
    with pytest.raises(dcp.CheckpointException, match="is damaged: its CRC-32"):
        dcp.load(state, storage_reader=tensorduct.dcp.FileSystemReader(tmp_path))


BY_DMA = """
import sys, tensorduct
from driver_arrays import Array
for checksums, side in (True, "auto"), (True, "host"), (False, "host"):
    tensorduct.configure(checksums=checksums, decode_on=side)
    tensorduct.load_into(sys.argv[1], {"a": Array(800_000)}, route="cufile")
    report = tensorduct.last_report()
    print(*report.routes, report.reasons[0].code, report.unchecked_bytes)
"""


def test_crcs_keep_a_load_from_dma_only_without_the_kernels(tmp_path):
    torch.save({"a": torch.ones(800_000, dtype=torch.uint8)}, tmp_path / "a.pt")
    said = run_python(BY_DMA, tmp_path / "a.pt", **gds_environment()).stdout
    assert said.splitlines() == ["cufile forced 0", "uncached needs_checksum 0", "cufile forced 0"]
    tensorduct.load(tmp_path / "a.pt")
    assert tensorduct.last_report().unchecked_bytes == 0
