"""Folders of torch.distributed.checkpoint, read without torch's reader."""

import io
import itertools
import os
import pickle
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import servers
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import (
    ROOT,
    bytes_read,
    described,
    driver_environment,
    gds_environment,
    program,
    random_tensor,
    run,
    run_python,
)
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorduct
import tensorduct.dcp

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*left out", "ignore:.*existing checkpoint"
)

MATRIX = torch.arange(48.0).reshape(6, 8)
HALVES = [[(0, 3), (0, 8)], [(3, 6), (0, 8)]]


def grid(*edges):
    return list(itertools.product(*map(itertools.pairwise, edges)))


def write(folder, tensors, stored=torch.clone, change=None, files=2, rank=None, protocol=4):
    """As torch does, with any shards. Each value is a tensor and its boxes."""
    folder.mkdir(exist_ok=True)
    entries, places, data = {}, {}, {}
    for name, (tensor, boxes) in tensors.items():
        chunks = []
        for number, box in enumerate(boxes):
            start = torch.Size(low for low, _ in box)
            shard = tensor[tuple(slice(*each) for each in box)].contiguous()
            chunks.append(meta.ChunkStorageMetadata(start, shard.shape))
            file = f"__{number % files if rank is None else rank}_0.distcp"
            archive, stream = io.BytesIO(), data.setdefault(file, bytearray())
            torch.save(stored(shard), archive)
            place = _StorageInfo(file, len(stream), archive.tell())
            key = meta.MetadataIndex(name, start, number)
            if shard.numel() or key not in places:
                places[key] = place
            stream += archive.getvalue()
        properties = meta.TensorProperties(tensor.dtype)
        entries[name] = meta.TensorStorageMetadata(properties, tensor.shape, chunks)
    metadata = meta.Metadata(entries, storage_data=places)
    if change:
        change(metadata)
    for file, stream in data.items():
        (folder / file).write_bytes(stream)
    name = ".metadata" if rank is None else f"__{rank}.metadata"
    (folder / name).write_bytes(pickle.dumps(metadata, protocol))
    return folder


def transposed(shard):
    axes = list(reversed(range(shard.ndim)))
    return shard.permute(axes).contiguous().permute(axes)


def at_an_offset(shard):
    return torch.cat([shard.new_zeros(3), shard.flatten(), shard.new_zeros(2)])[3:-2].view_as(shard)


def flip(path, needle):
    data = bytearray(path.read_bytes())
    data[data.index(needle)] ^= 1
    path.write_bytes(data)


def converted(source, path, **options):
    tensorduct.convert(source, path, durable=False, **options)
    return tensorduct.load(path, "cpu")


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, tensorduct.dcp.FileSystemWriter])
def test_what_the_writers_write(tmp_path, writer):
    kinds = "bfloat16", "bool", "int64", "complex128", "float8_e4m3fn", "uint16"
    model = {kind: random_tensor(kind, (3, 5)) for kind in kinds}
    model |= {"é": MATRIX.t(), "scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    model["parameter"] = torch.nn.Parameter(MATRIX[1:, ::2])
    dcp.save({"model": model, "step": 7}, storage_writer=writer(tmp_path / "c", thread_count=2))
    dcp_to_torch_save(tmp_path / "c", tmp_path / "reference.pt")
    expected = described(tensorduct.load(tmp_path / "reference.pt", "cpu"))
    with pytest.warns(UserWarning, match="'step' is left out: it is a pickled object"):
        assert described(tensorduct.load(tmp_path / "c", "cpu")) == expected
    assert described(dict(tensorduct.stream(tmp_path / "c/.metadata", "cpu"))) == expected
    assert described(converted(tmp_path / "c", tmp_path / "m.pt")) == expected
    assert described(tensorduct.load(tmp_path / "c", "cpu", part="model")) == described(model)
    with tensorduct.open(tmp_path / "c") as checkpoint:
        assert (checkpoint.format, list(checkpoint.omitted)) == ("dcp", ["step"])
    assert b"checksums match" in program("verify", tmp_path / "c").stdout


def test_the_stored_folder(tmp_path):
    folder = ROOT / "tests/stored/1/dcp"
    dcp_to_torch_save(folder, tmp_path / "reference.pt")
    expected = described(tensorduct.load(tmp_path / "reference.pt", "cpu"))
    assert expected
    assert described(tensorduct.load(folder, "cpu")) == expected


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_the_metadata_of_older_versions(tmp_path, monkeypatch, protocol):
    """Their properties have five fields, and they have no version and no storage_meta."""
    state = meta.TensorProperties.__getstate__
    monkeypatch.setattr(meta.TensorProperties, "__getstate__", lambda self: state(self)[:5])

    def change(metadata):
        del metadata.version, metadata.storage_meta

    write(tmp_path, {"w": (MATRIX, HALVES)}, change=change, protocol=protocol)
    assert torch.equal(tensorduct.load(tmp_path, "cpu")["w"], MATRIX)


@st.composite
def boxes_of(draw, box, depth=4):
    """Cut again and again, so that the edges need not line up. Some boxes are empty."""
    if not box or not depth or not draw(st.integers(0, 5)):
        return [box]
    axis = draw(st.integers(0, len(box) - 1))
    low, high = box[axis]
    cut = draw(st.integers(low, high))
    halves = [[*box[:axis], each, *box[axis + 1 :]] for each in ((low, cut), (cut, high))]
    return [each for half in halves for each in draw(boxes_of(half, depth - 1))]


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_sharding_slice_cast_and_destination(tmp_path, device, data):
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3))
    tensor = torch.arange(float(numpy.prod(shape))).reshape(shape)
    boxes = data.draw(boxes_of([(0, length) for length in shape]))
    boxes = data.draw(st.permutations(boxes + boxes[: data.draw(st.integers(0, 2))]))
    stored = data.draw(st.sampled_from([torch.clone, transposed, at_an_offset]))
    folder = write(tmp_path / "c", {"w": (tensor, boxes)}, stored)
    bounds = st.none() | st.integers(0, 9)
    index = tuple(slice(*data.draw(st.tuples(bounds, bounds, st.integers(1, 4)))) for _ in shape)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16, torch.float64]))
    assert torch.equal(tensorduct.load(folder, device)["w"].cpu(), tensor)
    with tensorduct.open(folder) as checkpoint:
        assert torch.equal(
            checkpoint["w"].read(index, device, dtype).cpu(), tensor[index].to(dtype)
        )
    around = torch.full([2 * each + 1 for each in tensor[index].shape], -1, dtype=dtype)
    inside = (slice(1, None, 2),) * len(shape)
    found = transposed(around).clone().to(device)
    tensorduct.load_into(folder, {"w": found[inside]}, slices={"w": index})
    around[inside] = tensor[index].to(dtype)
    assert torch.equal(found.cpu(), around)
    assert torch.equal(converted(folder, tmp_path / "m.pt", dtype=dtype)["w"], tensor.to(dtype))


@pytest.mark.parametrize("route", ["cached", "uncached"])
def test_large_shards_take_the_routes_of_plain_ranges(tmp_path, device, route):
    tensor = torch.randn(1500, 1001)
    tensors = {
        "rows": (tensor, grid([0, 700, 701, 1500], [0, 1001])),
        "tiles": (tensor, grid([0, 900, 1500], [0, 333, 1001])),
    }
    folder = write(tmp_path / "c", tensors)
    pending = tensorduct.load_async(folder, device, route=route)
    assert all(torch.equal(each.cpu(), tensor) for each in pending.result().values())
    assert {each.route for each in pending.report.reasons} == {route}
    assert "decoded" not in {each.code for each in pending.report.reasons}
    assert (pending.report.bytes, pending.report.unchecked_bytes) == (2 * tensor.nbytes, 0)


ON_THE_DOUBLE = """
import random, sys, numpy, gpu_stage_checks as checks
array, chance = numpy.load(sys.argv[2]), random.Random(1)
for side in "gpu", "host":
    checks.tensorduct.configure(decode_on=side)
    for name in "rows", "tiles":
        for dtype, layout in (None, "dense"), ("f2", "dense"), ("f8", "padded"):
            for index in ..., checks.random_index(chance, array.shape):
                checks.load(sys.argv[1], array, name, index, dtype, layout, strict=False)
"""


@pytest.mark.parametrize("route", ["auto", "cufile"])
def test_on_the_cuda_double(tmp_path, route):
    tensor = torch.randn(9, 100, 211)
    tensors = {
        "rows": (tensor, grid([0, 4, 9], [0, 100], [0, 211])),
        "tiles": (tensor, grid([0, 4, 9], [0, 33, 100], [0, 100, 211])),
    }
    numpy.save(tmp_path / "w.npy", tensor)
    machine = gds_environment() if route == "cufile" else driver_environment("double")
    folder = write(tmp_path / "c", tensors)
    run_python(ON_THE_DOUBLE, folder, tmp_path / "w.npy", **machine | {"TENSORDUCT_ROUTE": route})


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.zarr"])
def test_a_conversion_joins_shards_across_blocks(tmp_path, name):
    tensor = torch.randn(7, 300, 501, dtype=torch.float64)
    boxes = grid([0, 2, 7], [0, 299, 300], [0, 100, 501])
    folder = write(
        tmp_path / "c", {"w": (tensor, boxes), "v": (tensor, grid([0, 3, 7], [0, 300], [0, 501]))}
    )
    assert described(converted(folder, tmp_path / name)) == described({"w": tensor, "v": tensor})


def test_only_what_is_needed_is_read(tmp_path):
    tensor = torch.randn(300, 16)
    boxes = grid(range(301), [0, 16])
    write(tmp_path, {"a.w": (tensor, boxes), "b.w": (tensor, boxes)}, files=300)
    tensorduct.load(tmp_path, "cpu", slices={"*": 0})
    before = bytes_read()
    with tensorduct.open(tmp_path, "cpu") as checkpoint:
        assert torch.equal(checkpoint["b.w"][17], tensor[17])
        assert bytes_read() - before < (tmp_path / ".metadata").stat().st_size + 30_000
        with ThreadPoolExecutor(4) as threads:
            found = threads.map(lambda _: checkpoint["a.w"].read(), range(4))
            assert all(torch.equal(each, tensor) for each in found)


def test_a_part_needs_only_its_own_files(tmp_path):
    write(tmp_path, {"a.w": (MATRIX, grid([0, 6], [0, 8])), "b.w": (MATRIX, HALVES)})
    (tmp_path / "__1_0.distcp").unlink()
    assert torch.equal(tensorduct.load(tmp_path, "cpu", part="a")["w"], MATRIX)
    with pytest.raises(FileNotFoundError, match=r"a data file is missing: .*__1_0.distcp"):
        tensorduct.open(tmp_path)


def test_by_url(tmp_path, need_server):
    need_server("nginx")
    tensor = torch.randn(400, 300)
    write(tmp_path / "c", {"w": (tensor, grid([0, 150, 400], [0, 100, 300]))})
    with servers.nginx(tmp_path) as url:
        for path in "c", "c/", "c/.metadata":
            assert torch.equal(tensorduct.load(f"{url}/{path}", "cpu")["w"], tensor)
        assert torch.equal(converted(f"{url}/c", tmp_path / "m.pt")["w"], tensor)


def set_places(**fields):
    return lambda metadata: [vars(each).update(fields) for each in metadata.storage_data.values()]


def set_entry(**fields):
    return lambda metadata: vars(metadata.state_dict_metadata["w"]).update(fields)


@pytest.mark.parametrize(
    ("boxes", "change", "message"),
    [
        ([], None, r"\.metadata: tensor 'w': its shards leave a gap at \[0, 0\]"),
        (grid([0, 3, 6], [0, 4, 8])[:3], None, r"a gap at \[3, 4\]"),
        (
            [[(0, 4), (0, 8)], [(3, 5), (0, 8)]],  # as many elements as the tensor has
            None,
            r"at \[0, 0\] in __0_0.distcp and at \[3, 0\] in __1_0.distcp overlap",
        ),
        (HALVES, set_entry(size=torch.Size([5, 8])), r"\[3, 0\] does not fit its shape \[5, 8\]"),
        (HALVES, set_entry(size=torch.Size([2**62, 8])), "overflows"),
        (HALVES, set_entry(size=(-1, 8)), "whole numbers"),
        (HALVES, lambda each: each.storage_data.popitem(), r"no file is given for .* \[3, 0\]"),
        (HALVES, lambda each: vars(each).update(storage_data=None), "lacks .* storage_data"),
        (HALVES, set_places(relative_path="../x"), r"'\.\./x' lies outside the folder"),
        (HALVES, set_places(relative_path="/x"), "'/x' lies outside the folder"),
        (HALVES, set_places(offset=None), "FileSystemWriter did not write it"),
        (HALVES, set_places(length=10**6), r"__0_0.distcp: the file is truncated: .* 'w' ends"),
        (HALVES, set_places(transform_descriptors=["stream.zstd/1"]), "transform 'stream.zstd/1'"),
    ],
)
def test_what_is_refused_on_opening(tmp_path, boxes, change, message):
    write(tmp_path, {"w": (MATRIX, boxes)}, change=change)
    with pytest.raises(tensorduct.Error, match=f"^{tmp_path}/.*{message}"):
        tensorduct.open(tmp_path)


@pytest.mark.parametrize(
    ("stored", "change", "message"),
    [
        (torch.Tensor.double, None, r"float64 \[3, 8\], but the metadata describes float32"),
        (torch.Tensor.t, None, r"float32 \[8, 3\], but the metadata describes float32 \[3, 8\]"),
        (lambda shard: [shard], None, "not a plain tensor"),
        (torch.clone, set_places(offset=1, length=900), "was not written by torch.save"),
    ],
)
def test_an_archive_that_is_not_its_shard(tmp_path, stored, change, message):
    folder = write(tmp_path / "c", {"w": (MATRIX, HALVES)}, stored, change)
    for read in tensorduct.load, lambda path: converted(path, tmp_path / "m.pt"):
        with pytest.raises(
            tensorduct.Error, match=rf"'w', shard at \[0, 0\]: .*distcp: .*{message}"
        ):
            read(folder)


@pytest.mark.parametrize("stored", [torch.clone, transposed, at_an_offset])
@pytest.mark.parametrize("boxes", [HALVES, grid([0, 6], [0, 4, 8])])
def test_a_flipped_bit(tmp_path, device, configure, stored, boxes):
    folder = write(tmp_path / "c", {"w": (MATRIX, boxes)}, stored)
    flip(folder / "__1_0.distcp", numpy.float32(47).tobytes())
    for read in (
        lambda: tensorduct.load(folder, device),
        lambda: converted(folder, tmp_path / "m.pt"),
    ):
        with pytest.raises(tensorduct.FormatError, match=r"__1_0\.distcp: .* its CRC-32"):
            read()
    assert not (tmp_path / "m.pt").exists()
    configure(checksums=False)
    assert (tensorduct.load(folder, device)["w"].cpu() != MATRIX).sum() == 1
    assert (converted(folder, tmp_path / "m.pt")["w"] != MATRIX).sum() == 1


@pytest.mark.parametrize("needle", [numpy.float32(47).tobytes(), b"a note"])
def test_verify_reads_tensors_and_objects(tmp_path, needle):
    dcp.save({"w": MATRIX, "note": "a note"}, checkpoint_id=tmp_path)
    flip(tmp_path / "__0_0.distcp", needle)
    assert b"CRC-32" in program("verify", tmp_path, status=1).stderr


def test_many_objects_give_few_warnings(tmp_path):
    dcp.save({"w": MATRIX} | dict.fromkeys("abcdefgh", 1), checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="left out") as caught:
        tensorduct.load(tmp_path, "cpu")
    assert len(caught) == 4
    assert str(caught[-1].message).endswith("besides these: 5")
    for command in "inspect", "verify":
        [line] = program(command, tmp_path).stderr.splitlines()
        assert line == b"tensorduct: values that are not tensors are left out: 8"


def test_a_runs_folder_names_its_checkpoints(tmp_path):
    for step in 1, 2:
        dcp.save({"w": MATRIX}, checkpoint_id=tmp_path / f"step-{step}")
    said = program("inspect", tmp_path, status=1).stderr
    assert b"holds several checkpoints; name one of: step-1, step-2" in said


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("rest", [{"step": 1}, {"optimizer": {"state": {"0": {"m": MATRIX}}}}])
@pytest.mark.parametrize("wrapper", ["", "._orig_mod"])
def test_a_training_state_does_not_replace_a_model(tmp_path, has_weights, rest, wrapper):
    source, target, part = tmp_path / "step-8", tmp_path / "out", f"model{wrapper}"
    dcp.save(rest | {part: {"model.w": MATRIX}}, checkpoint_id=source)
    target.mkdir()
    (target / "config.json").write_text("{}")
    if has_weights:
        tensorduct.save({"model.w": MATRIX + 1}, target)
    assert f"`--part {part}`" in program("convert", source, target, status=1).stderr.decode()
    program("convert", source, target, "--part", part)
    assert list(tensorduct.load(target, "cpu")) == ["model.w"]


def test_an_unfinished_folder(tmp_path):
    write(tmp_path, {"w": (MATRIX, HALVES)})
    whole = (tmp_path / ".metadata").read_bytes()
    (tmp_path / ".metadata").write_bytes(whole[:-20])
    with pytest.raises(tensorduct.FormatError, match=r"\.metadata: the pickle is damaged"):
        tensorduct.open(tmp_path)
    (tmp_path / ".metadata").rename(tmp_path / ".metadata.tmp")
    torch.save({"w": MATRIX}, tmp_path / "meta.pt")
    with pytest.raises(FileNotFoundError, match=r"is unfinished: it has no \.metadata"):
        tensorduct.open(tmp_path)


def test_metadata_for_each_rank(tmp_path):
    whole = grid([0, 6], [0, 8])
    for rank in range(2):
        tensors = {"w": (MATRIX, [HALVES[rank]]), "same": (MATRIX, whole)}
        tensors |= {"own": (MATRIX + rank, whole), "odd": (MATRIX[rank:], [[(0, 5), (0, 8)]])}
        write(tmp_path, tensors, rank=rank)
    with tensorduct.open(tmp_path, "cpu") as checkpoint:
        assert all(torch.equal(checkpoint[name].read(), MATRIX) for name in ("w", "same"))
        assert "different shapes" in checkpoint.omitted["odd"]
        with pytest.raises(tensorduct.FormatError, match="hold different values"):
            checkpoint["own"].read()
    (tmp_path / "__1.metadata").unlink()
    with pytest.raises(FileNotFoundError, match=r"unfinished: it has no __1\.metadata"):
        tensorduct.open(tmp_path)


@pytest.mark.parametrize("has_read", [False, True])
def test_an_open_folder_that_is_overwritten_in_place(tmp_path, has_read):
    folder = write(tmp_path / "c", {"w": (MATRIX, HALVES)})
    servers.back_date(folder)
    with tensorduct.open(folder, "cpu") as checkpoint:
        if has_read:
            checkpoint["w"].read()
        write(folder, {"w": (MATRIX + 1, HALVES)})
        for read in checkpoint["w"].read, lambda: converted(checkpoint, tmp_path / "m.pt"):
            with pytest.raises(tensorduct.Error, match=r"distcp: .*(written to|CRC-32)"):
                read()


def test_loads_while_our_writer_replaces_the_folder(tmp_path):
    def save(step):
        state = {name: torch.full([1000], step) for name in "abcd"} | {"step": step}
        writer = tensorduct.dcp.FileSystemWriter(tmp_path, sync_files=False)
        dcp.save(state, storage_writer=writer)

    save(0)
    with tensorduct.open(tmp_path, "cpu") as first, ThreadPoolExecutor(1) as thread:
        saves = thread.map(save, range(1, 20))
        for _ in range(60):
            assert len(torch.cat(list(tensorduct.load(tmp_path, "cpu").values())).unique()) == 1
        list(saves)
        assert not first["a"].read().any()


@pytest.mark.parametrize("kind", ["dcp", "set"])
def test_a_link_to_the_latest_folder_that_moves(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    for step in range(2):
        tensor, folder = torch.full([40], step), Path(str(step))
        if kind == "dcp":
            write(folder, {"w": (tensor, grid(range(41)))}, files=40)
        else:
            folder.mkdir()
            tensors = {str(index): tensor.clone() for index in range(40)}
            tensorduct.save(tensors, folder, max_shard_size=1, durable=False)

    def move(step):
        time.sleep(step / 20_000)
        os.symlink(str(step % 2), "next")
        os.replace("next", "latest")

    move(0)
    with ThreadPoolExecutor(1) as thread:
        for step in range(60):
            moving = thread.submit(move, step)
            assert len(torch.cat(list(tensorduct.load("latest", "cpu").values())).unique()) == 1
            moving.result()


def test_shards_that_unfold_beyond_the_limit(tmp_path):
    empty = torch.Size([0] * 64)
    write(
        tmp_path,
        {"w": (MATRIX, [])},
        change=set_entry(chunks=[meta.ChunkStorageMetadata(empty, empty)] * 500_000),
    )
    with pytest.raises(tensorduct.LimitError, match="unfold to more than the limit"):
        tensorduct.open(tmp_path)


def test_other_checkpoints_in_the_folder(tmp_path):
    write(tmp_path, {"w": (MATRIX, HALVES)})
    for name in "meta.pt", "common.pt", "optimizer.pt":
        torch.save({"other": MATRIX}, tmp_path / name)
    assert list(tensorduct.load(tmp_path, "cpu")) == ["w"]
    tensorduct.save({"new": MATRIX}, tmp_path)
    assert list(tensorduct.load(tmp_path, "cpu")) == ["new"]
    assert list(tensorduct.load([tmp_path / ".metadata", tmp_path / "meta.pt"], "cpu")) == [
        "w",
        "other",
    ]


def test_no_conversion_or_save_loses_the_folder(tmp_path):
    folder = tmp_path / "c"
    dcp.save({"a": {"w": MATRIX}, "b": {"w": MATRIX}, "step": 1}, checkpoint_id=folder)
    before = {each.name: each.read_bytes() for each in folder.iterdir()}
    for path, options, message in [
        (folder, {}, "would lose its array 'step'"),
        (folder, {"part": "a"}, "more than this part"),
        (folder / ".metadata", {"format": "torch"}, "one of its source's files"),
        (folder / "__0_0.distcp", {"format": "torch"}, "one of its source's files"),
        (folder, {"format": "zarr"}, ""),
        (folder, {"compress": True}, "would lose its array 'step'"),
    ]:
        with pytest.raises(tensorduct.Error, match=message or None):
            tensorduct.convert(folder, path, **options)
        assert {each.name: each.read_bytes() for each in folder.iterdir()} == before
    shutil.copytree(folder, tmp_path / "c.zarr")
    with pytest.raises(tensorduct.Error):
        tensorduct.save({"w": MATRIX}, tmp_path / "c.zarr")
    assert sorted(os.listdir(tmp_path / "c.zarr")) == sorted(before)


def test_dtensors_of_several_ranks(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).parents[1] / "dcp_ranks.py"
    run(sys.executable, script, tmp_path, "format", env=env, timeout=200)
