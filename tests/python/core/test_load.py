"""`load` and `open` give what the reference reader gives."""

import gc
import os
import re
import weakref

import numpy
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from samples import DTYPES, bytes_of, contents_of, entry, file_bytes, need_gpu, write_random

import tensorduct

TORCH_DTYPES = [name for name in DTYPES if not name.startswith("F6")]


@pytest.mark.parametrize(
    ("framework", "place"),
    [
        ("torch", "cpu"),
        ("numpy", "cpu"),
        ("jax", "cpu"),
        ("torch", "cuda"),
        ("cupy", "cuda:0"),
        ("jax", "cuda"),
    ],
)
def test_every_dtype_in_every_framework(tmp_path, framework, place):
    if place != "cpu":
        need_gpu()
        pytest.importorskip("cupy" if framework == "cupy" else framework)
        if framework == "jax" and pytest.importorskip("jax").default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA plug-in")
    layout = {name: (name, [3, 8]) for name in DTYPES}
    layout |= {"twin": ("F32", [3, 8]), "empty": ("F32", [2, 0])}
    layout |= {"scalar": ("I32", []), "other scalar": ("I32", [])}
    contents = write_random(tmp_path / "all", layout, misalignment=3)
    tensors = tensorduct.load(tmp_path / "all", place, framework=framework)
    assert contents_of(tensors) == contents
    assert list(tensors) == list(layout)
    assert ("cuda" in str(tensors["F32"].device).lower()) == (place != "cpu")
    for name, (dtype, bits) in DTYPES.items():
        as_bytes = {"torch": (), "cupy": ("F4", "F8")}.get(framework, ("F4",))
        expected = "uint8" if name.startswith(as_bytes) else dtype
        assert str(tensors[name].dtype).removeprefix("torch.") == expected
        assert tuple(tensors[name].shape) == (3, min(bits, 8))
    assert (tuple(tensors["empty"].shape), tuple(tensors["scalar"].shape)) == ((2, 0), ())
    if framework != "jax":
        contents = write_random(tmp_path / "other", layout, seed=1)
        tensorduct.load_into(tmp_path / "other", tensors)
        assert contents_of(tensors) == contents


def test_the_reference_knows_these_dtypes_and_no_others():
    with pytest.raises(safetensors.SafetensorError) as refusal:
        safetensors.deserialize(file_bytes({"a": entry("?")}, b"1234"))
    assert set(str(refusal.value).split("`")[3::2]) == set(DTYPES)


def test_rows_of_no_whole_bytes_arrive_flat(tmp_path):
    contents = write_random(tmp_path / "odd", {"a": ("F4", [2, 3]), "b": ("F6_E2M3", [4, 1])})
    with tensorduct.open(tmp_path / "odd") as checkpoint:
        stored = checkpoint["a"]
        assert (stored.shape, stored.stored_dtype, stored.stored_shape) == ((3,), "F4", (2, 3))
        assert contents_of(tensorduct.load(checkpoint)) == contents


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
LAYOUTS = st.dictionaries(
    NAMES,
    st.tuples(
        st.sampled_from([name for name in TORCH_DTYPES if name != "F4"]),
        st.lists(st.sampled_from([0, 1, 2, 7, 31]), max_size=3),
    ),
    max_size=12,
)


@settings(max_examples=60)
@given(
    layout=LAYOUTS,
    metadata=st.none() | st.dictionaries(st.text(max_size=5), st.text(max_size=5), max_size=3),
    misalignment=st.integers(0, 7),
    route=st.sampled_from(["auto", "cached", "uncached"]),
)
def test_any_file_equals_the_reference(tmp_path, device, layout, metadata, misalignment, route):
    path = tmp_path / "any.safetensors"
    path.unlink(missing_ok=True)
    write_random(path, layout, misalignment, metadata)
    expected = safetensors.torch.load_file(path)
    found = tensorduct.load(path, device, route=route)
    assert contents_of(found) == contents_of(expected)
    for name, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape)
        assert tensor.device.type == device
    assert tensorduct.open(path).metadata == (metadata or {})


def test_what_the_reference_writes(tmp_path, device):
    tensors = {
        name: torch.randint(2, (5, 16), dtype=torch.uint8).view(getattr(torch, DTYPES[name][0]))
        for name in TORCH_DTYPES
    }
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    found = tensorduct.load(tmp_path / "theirs", device)
    assert contents_of(found) == contents_of(tensors)
    assert all(found[name].shape == tensor.shape for name, tensor in tensors.items())


@settings(max_examples=150)
@given(data=st.data())
def test_any_index_equals_numpys(tmp_path, device, data):
    shape = data.draw(st.lists(st.integers(0, 6), max_size=4).map(tuple))
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    path = tmp_path / "sliced"
    path.unlink(missing_ok=True)
    whole = numpy.frombuffer(write_random(path, {"t": ("I16", shape)})["t"], "int16").reshape(shape)
    with tensorduct.open(path, device) as checkpoint:
        found = checkpoint["t"][index]
    assert tuple(found.shape) == whole[index].shape
    assert bytes_of(found) == whole[index].tobytes()


@pytest.mark.parametrize("index", [300, -301, (0, 0, 0), (..., ...)])
def test_a_wrong_index_names_the_tensor(model, index):
    with pytest.raises(IndexError, match=r"model\.safetensors: tensor 'w'"):
        tensorduct.open(model[0])["w"][index]


@pytest.mark.parametrize("index", [True, [0], torch.tensor([1]), torch.tensor(True)])
def test_an_index_that_means_something_else_is_not_taken_for_an_integer(model, index):
    found = tensorduct.open(model[0])["b"][index]
    expected = tensorduct.load(model[0], framework="numpy")["b"][numpy.asarray(index)]
    assert (tuple(found.shape), bytes_of(found)) == (expected.shape, expected.tobytes())


def test_a_float_is_no_index(model):
    with pytest.raises(tensorduct.UnsupportedError, match="not an integer"):
        tensorduct.open(model[0])["w"][1.0]


def test_a_tensor_beyond_4_gib(tmp_path, device):
    size = (4 << 30) + 4096
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.write(file_bytes({"big": entry("U8", [size], [0, size])}, b"first"))
        file.seek(size - 9, os.SEEK_CUR)
        file.write(b"last")
    with tensorduct.open(path, device) as checkpoint:
        assert bytes_of(checkpoint["big"][-5:]) == b"\0last"
        assert bytes_of(checkpoint["big"][2 :: size - 3]) == b"rt"
    if device == "cuda":
        big = tensorduct.load(path, device)["big"]
        assert bytes_of(big[:5]) + bytes_of(big[-4:]) == b"firstlast"


def test_a_checkpoint_is_a_mapping_in_storage_order(model):
    path, contents = model
    with tensorduct.open(os.fsencode(path), framework="numpy") as checkpoint:
        assert (list(checkpoint), checkpoint.format) == (["w", "b", "step"], "safetensors")
        assert "w" in checkpoint
        assert checkpoint.get("nothing") is None
        stored = checkpoint["b"]
        assert (stored.dtype, stored.shape, stored.nbytes) == ("float32", (7,), 28)
        assert path.read_bytes()[stored.offset :][:28] == contents["b"]
        assert isinstance(stored.read(), numpy.ndarray)
        assert isinstance(stored.read(framework="torch"), torch.Tensor)
    with pytest.raises(tensorduct.ArgumentError, match="closed"):
        stored.read()


def test_names_choose_and_order(model):
    path, contents = model
    found = contents_of(tensorduct.load(path, names=iter(["step", "w", "step"])))
    assert list(found.items()) == [(name, contents[name]) for name in ("step", "w")]
    assert list(tensorduct.load(path, names="step")) == ["step"]
    assert tensorduct.load(path, names=[]) == {}
    with pytest.raises(KeyError, match=r"model\.safetensors: there is no tensor 'x'"):
        tensorduct.load(path, names=["w", "x"])


def test_tensors_own_their_memory_and_nothing_else_holds_them(model, device):
    path, contents = model
    gc.disable()
    try:
        tensors = tensorduct.load(path, device)
        write_random(path, {"w": ("BF16", [300, 4000])}, seed=1)
        tensorduct.load(path, device)
        assert contents_of(tensors) == contents
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors.values())
        watch = weakref.ref(tensors.pop("w"))
        assert watch() is None
    finally:
        gc.enable()


def test_many_small_tensors(tmp_path, device):
    layout = {f"t{index}": ("U8", [index % 700]) for index in range(3000)}
    contents = write_random(tmp_path / "many", layout)
    assert contents_of(tensorduct.load(tmp_path / "many", device)) == contents
    assert gc.isenabled()


def test_reports_and_progress(model, device):
    path, contents = model
    total = sum(map(len, contents.values()))
    seen = []
    tensorduct.load(path, device, route="auto", progress=lambda *counts: seen.append(counts))
    report = tensorduct.last_report()
    assert (report.bytes, report.routes, seen[-1]) == (total, {"cached": total}, (total, total))
    assert [(each.code, each.dma) for each in report.reasons] == [("resident", "no")]
    assert "already in the page cache" in str(report)
    tensorduct.load(path, device, route="uncached")
    assert tensorduct.last_report().routes == {"uncached": total}


def test_an_open_checkpoint_does_not_invite_the_kernel_to_cache_it(model):
    # khugepaged reads a mapping marked for huge pages ("hg") in, seconds later.
    with tensorduct.open(model[0]) as checkpoint, open("/proc/self/smaps") as mappings:
        tensorduct.load(checkpoint, cache="bypass")
        if str(model[0]) not in (text := mappings.read()):
            pytest.skip("files in memory are not mapped")
        flags = re.search(r"VmFlags:(.*)", text.split(str(model[0]))[1])[1]
    assert "hg" not in flags.split()


def test_settings(model, configure, capfd):
    default = tensorduct.settings()
    configure(threads=3, route="uncached")
    configure(log="info", io_uring=False, block_bytes=1 << 17)
    assert (tensorduct.settings().threads, tensorduct.settings().log) == (3, "info")
    assert contents_of(tensorduct.load(model[0])) == model[1]
    assert {each.via for each in tensorduct.last_report().reasons} == {"threads"}
    assert capfd.readouterr().err.count("tensorduct: loaded") == 1
    for wrong in {"threads": 0}, {"threads": 2**32 + 1}, {"route": "fast"}, {"log": "loud"}:
        with pytest.raises(tensorduct.ArgumentError, match=next(iter(wrong))):
            configure(**wrong)
    configure(threads=None)
    assert (tensorduct.settings().threads, tensorduct.settings().route) == (
        default.threads,
        "uncached",
    )


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"framework": "theano"}, ValueError, "must be one of torch, numpy"),
        ({"framework": "numpy", "device": "cuda"}, ValueError, "host memory"),
        ({"device": "gpu0"}, ValueError, "device is 'gpu0'"),
        ({"device": "meta"}, NotImplementedError, "not to 'meta'"),
        ({"device": "cuda:99"}, RuntimeError, "no GPU 99"),
        ({"device": "cuda:99", "framework": "jax"}, RuntimeError, "no device 'cuda:99'"),
        ({"cache": "never"}, ValueError, "one of auto, keep, bypass"),
    ],
)
def test_wrong_options(model, options, kind, cause):
    with pytest.raises(kind, match=cause) as refusal:
        tensorduct.load(model[0], **options)
    assert isinstance(refusal.value, tensorduct.Error)


@pytest.mark.models
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_real_models(name, device):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(name, "model.safetensors")
    expected = safetensors.torch.load_file(file)
    snapshot = os.path.dirname(file)
    for path, route in (file, "uncached"), (snapshot, "auto"), (f"{snapshot}/../..", "cached"):
        found = tensorduct.load(path, device, route=route)
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape)
            assert bytes_of(found[key]) == bytes_of(tensor)


def test_local_ranks_divide_the_cpus_unless_threads_are_set(configure):
    configure(local_ranks=1024)
    assert tensorduct.settings().threads == 1
    configure(threads=5)
    assert tensorduct.settings().threads == 5


def test_the_side_that_decodes_is_configured_over_the_environment(configure, monkeypatch):
    configure(decode_on=None, gpu_scratch_bytes=None)
    assert tensorduct.settings().gpu_scratch_bytes == 512 << 20
    monkeypatch.setenv("TENSORDUCT_DECODE_ON", "host")
    monkeypatch.setenv("TENSORDUCT_GPU_SCRATCH_BYTES", "3M")
    for chosen in "auto", "gpu", None:
        configure(decode_on=chosen)
        settings = tensorduct.settings()
        assert (settings.decode_on, settings.gpu_scratch_bytes) == (chosen or "host", 3 << 20)
    with pytest.raises(tensorduct.ArgumentError, match="must be one of auto, host, gpu"):
        configure(decode_on="cpu")
    monkeypatch.undo()


def test_a_size_among_the_settings_may_be_text(configure):
    configure(staging_bytes="64MB", block_bytes="512K")
    with pytest.raises(tensorduct.ArgumentError, match="staging_bytes is 'plenty'"):
        configure(staging_bytes="plenty")
    settings = tensorduct.settings()
    assert (settings.staging_bytes, settings.block_bytes) == (64 << 20, 512 << 10)
