"""The benchmarks run, at a size that yields no figure."""

import json
import re
import sys

import pytest
import torch
from samples import ROOT, libcufile_environment, run, run_python

import tensorduct


@pytest.mark.benchmarks
def test_the_cases_run_and_clean_up(tmp_path, model):
    """But not those that are slow at any size, or much like another."""
    usage = run(sys.executable, ROOT / "bench/run.py", "--help").stdout
    names = re.findall(r"^  (\S+)", usage.partition("\ncases:\n")[2], re.MULTILINE)
    assert "first" in names
    left_out = "upload|refusals|zero|pretrained|weather-(raw|lz4|zstd)|zarr-(raw|zstd)|patches$"
    cases = {name for name in names if not re.match(left_out, name)}
    out = tmp_path / "figures.json"
    flags = ["--scale=0.001", "--rounds=1", "--calls=1", "--dir", tmp_path, "--out", out]
    flags += ["--model", model[0]]
    run(
        sys.executable, ROOT / "bench/run.py", *cases, *flags, "--only", "tensorduct", "safetensors"
    )
    measured = {name.removesuffix("@cpu") for name in json.loads(out.read_text())}
    optional = {"cufile", "decoders", "memory", "minio", "product", "swap-in-gpu", "swap-out-gpu"}
    assert measured | optional == cases
    assert set(tmp_path.iterdir()) == {out, model[0]}


def test_the_benchmarks_bare_loop_reads_through_the_real_libcufile(model):
    code = """
import os, sys
sys.path.append(sys.argv[1])
import bare_cufile, driver_arrays
array = driver_arrays.Array(2 << 20)
with bare_cufile.reader(os.environ["TENSORDUCT_CUFILE_LIBRARY"], sys.argv[2], True) as read:
    read(array.address, array.nbytes, 1 << 19)
print(array.read() == open(sys.argv[2], "rb").read(2 << 20))
"""
    environment = libcufile_environment("modules,udev")
    assert run_python(code, ROOT / "bench", model[0], **environment).stdout == "True\n"


def test_the_benchmark_notices_a_wrong_byte(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from workloads import Checkpoint, write_shards

    checkpoint = Checkpoint(tmp_path, dict.fromkeys("abc", (128, 256)))
    write_shards(tmp_path, checkpoint.shapes)
    tensors = tensorduct.load(tmp_path)
    checkpoint.check(tensors, "cpu")
    tensors["c"].view(torch.uint8)[-1, -1] ^= 1
    with pytest.raises(AssertionError, match="wrong bytes in a to c"):
        checkpoint.check(tensors, "cpu")
