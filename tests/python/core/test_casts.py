import itertools

import ml_dtypes
import numpy
import pytest
import safetensors.torch
import torch
from samples import (
    bytes_of,
    described,
    narrowed_once,
    need_gpu,
    program,
    same_values,
    write_random,
)

import tensorduct

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def awkward(dtype):
    """Every value of the top 16 bits; then again above bits that are often a tie or next to one."""
    width, generator = 8 * dtype.itemsize, numpy.random.default_rng(1)
    bits = numpy.arange(16 << 16 if width > 16 else 1 << 16, dtype="uint64") << numpy.uint64(
        width - 16
    )
    if width > 16:
        low = generator.integers(1 << 63, size=len(bits), dtype="uint64")
        low <<= generator.integers(width - 15, size=len(bits), dtype="uint64")
        low += generator.integers(3, size=len(bits), dtype="uint64") - numpy.uint64(1)
        bits[1 << 16 :] += (low % numpy.uint64(1 << width - 16))[1 << 16 :]
    return torch.from_numpy(bits.astype(f"uint{width}").view(f"int{width}")).view(dtype)


@pytest.mark.parametrize(("stored", "wanted"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_cast_gives_torchs_bits(tmp_path, device, stored, wanted):
    values = awkward(stored)
    safetensors.torch.save_file({"x": values}, tmp_path / "file")
    found = tensorduct.load(tmp_path / "file", device, dtype=wanted)["x"]
    assert same_values(found, narrowed_once(values, wanted))
    if device == "cuda" and stored != torch.float64:
        assert same_values(found, values.cuda().to(wanted))


def test_flushing_to_zero_in_the_caller_changes_nothing(tmp_path):
    values = torch.tensor([1e-40, -3e-42, 1e-39] * 5, dtype=torch.float64)
    expected = bytes_of(values.float())
    safetensors.torch.save_file({"x": values}, tmp_path / "file")
    tensorduct.trim()  # so that new threads start meanwhile
    assert torch.set_flush_denormal(True)
    try:
        found = tensorduct.load(tmp_path / "file", dtype="float32")["x"]
    finally:
        torch.set_flush_denormal(False)
    assert bytes_of(found) == expected


@pytest.fixture
def mixed(tmp_path):
    layout = {
        "layers.1.weight": ("F32", [5, 3]),
        "layers.1.norm.weight": ("F32", [3]),
        "layers.10.weight": ("F16", [2]),
        "ids": ("I64", [4]),
        "mask": ("BOOL", [4]),
        "phase": ("C64", [2]),
        "empty": ("F64", [0, 2]),
    }
    write_random(tmp_path / "mixed", layout, misalignment=3)
    return tmp_path / "mixed"


def dtypes(tensors):
    return " ".join(str(each.dtype).removeprefix("torch.") for each in tensors.values())


@pytest.mark.parametrize(
    ("dtype", "floats"),
    [
        (torch.bfloat16, "bfloat16 bfloat16 bfloat16 bfloat16"),
        (ml_dtypes.bfloat16, "bfloat16 bfloat16 bfloat16 bfloat16"),
        (numpy.dtype("float16"), "float16 float16 float16 float16"),
        ({"layers.1": "float64"}, "float64 float64 float16 float64"),
        ({"": "bfloat16", "*.norm.*": None}, "bfloat16 float32 bfloat16 bfloat16"),
        (
            {"layers.1.weight": None, "layers.1.weight*": "float16"},
            "float32 float32 float16 float64",
        ),
        (lambda name: None if "norm" in name else torch.half, "float16 float32 float16 float16"),
    ],
)
def test_only_floats_are_cast_and_a_rule_chooses_which(mixed, dtype, floats):
    *layers, empty = floats.split()
    found, plain = tensorduct.load(mixed, dtype=dtype), tensorduct.load(mixed)
    assert dtypes(found) == " ".join([*layers, "int64 bool complex64", empty])
    assert all(same_values(each, plain[name].to(each.dtype)) for name, each in found.items())


@pytest.mark.parametrize("framework", ["numpy", "jax", "cupy"])
def test_every_framework_gets_casts(mixed, framework):
    if framework == "cupy":
        need_gpu()
    pytest.importorskip(framework)
    found = tensorduct.load(mixed, dtype="bfloat16", framework=framework)
    assert described(found) == described(tensorduct.load(mixed, dtype="bfloat16"))


def test_devices_go_by_rule_too(mixed, device):
    found = tensorduct.load(mixed, {"layers": device, "": "cpu"})
    assert [each.device.type for each in found.values()] == 3 * [device] + 4 * ["cpu"]
    assert described(found) == described(tensorduct.load(mixed))
    with tensorduct.open(mixed, {"layers": device}) as checkpoint:
        assert checkpoint["layers.1.weight"][0].device.type == device
        assert checkpoint["ids"].read().device.type == "cpu"
        assert described(dict(checkpoint.stream())) == described(found)
    with pytest.raises(tensorduct.Error, match=r"mixed: .*not to 'meta'"):
        tensorduct.load(mixed, lambda name: "meta" if name == "mask" else device)


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [
        (torch.int8, "cannot cast float32 to int8"),
        ("half precision", "must be a dtype or a name"),
        ({"ids": "int32"}, "tensor 'ids': cannot cast int64 to int32"),
        (lambda _: torch.float8_e5m2, r"tensor 'layers\.1\.weight': cannot cast"),
    ],
)
def test_other_casts_are_refused(mixed, dtype, cause):
    with pytest.raises(tensorduct.ArgumentError, match=f"mixed: .*{cause}"):
        tensorduct.load(mixed, dtype=dtype)


def test_load_into_casts_unless_told_not_to(mixed, device):
    tensors = {"layers.1.weight": torch.zeros(5, 3, dtype=torch.bfloat16, device=device)}
    with pytest.raises(ValueError, match=r"is float32 \[5, 3\], but the destination is bfloat16"):
        tensorduct.load_into(mixed, tensors, strict=False, cast=False)
    assert not tensors["layers.1.weight"].any()
    tensorduct.load_into(mixed, tensors, strict=False)
    expected = tensorduct.load(mixed)["layers.1.weight"].bfloat16()
    assert same_values(tensors["layers.1.weight"], expected)


@pytest.mark.parametrize("wanted", FLOATS, ids=str)
@pytest.mark.parametrize("ending", ["safetensors", "pt"])
def test_convert_casts(tmp_path, configure, wanted, ending):
    configure(block_bytes=128 << 10)
    tied = torch.randn(300, 701)
    state = {"odd": torch.arange(3, dtype=torch.uint8), "a": tied, "b": tied, "t": tied.half().T}
    torch.save(state, tmp_path / "source.pt")
    tensorduct.convert(tmp_path / "source.pt", tmp_path / f"cast.{ending}", dtype=wanted)
    found = (torch.load if ending == "pt" else safetensors.torch.load_file)(
        tmp_path / f"cast.{ending}"
    )
    expected = {name: each if name == "odd" else each.to(wanted) for name, each in state.items()}
    assert described(found) == described(expected)
    assert ending != "pt" or found["a"].data_ptr() == found["b"].data_ptr()


def test_the_program_casts(mixed, tmp_path):
    program("convert", mixed, tmp_path / "half.safetensors", "--dtype", "float16")
    found = safetensors.torch.load_file(tmp_path / "half.safetensors")
    assert described(found) == described(tensorduct.load(mixed, dtype="float16"))
    assert b"bfloat16" in program("convert", mixed, tmp_path / "x", "--dtype=bf16", status=2).stderr
    refusal = program("convert", mixed, tmp_path / "x.pt", "--dtype=int8", status=1).stderr
    assert b"mixed: cannot cast float32 to int8" in refusal
