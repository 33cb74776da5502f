"""`install`, and real DeepSpeed on our handles. Each test has its own process, which it patches."""

import concurrent.futures
import importlib.util
import json
import os
import re
import sys
import types
from pathlib import Path

import pytest
from samples import ROOT, need_gpu, run, run_python

import tensorduct.deepspeed

SOURCES = importlib.util.find_spec("deepspeed")
needs_deepspeed = pytest.mark.skipif(SOURCES is None, reason="needs DeepSpeed")


def test_an_old_or_missing_deepspeed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", types.SimpleNamespace(__version__="0.9.5+abc"))
    with pytest.raises(tensorduct.Error, match=r"DeepSpeed 0\.9\.5\+abc is too old: .* 0\.16 to"):
        tensorduct.deepspeed.install()
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(tensorduct.Error, match="cannot import DeepSpeed"):
        tensorduct.deepspeed.install()


def test_a_newer_deepspeed_that_is_built_otherwise_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("deepspeed.")]:
        monkeypatch.delitem(sys.modules, name)  # another test may have imported the real one
    monkeypatch.setitem(sys.modules, "deepspeed", types.SimpleNamespace(__version__="1.0.0"))
    with (
        pytest.warns(RuntimeWarning, match=r"DeepSpeed 1\.0\.0 is untested"),
        pytest.raises(tensorduct.Error, match=r"1\.0\.0 has op builders that"),
    ):
        tensorduct.deepspeed.install()


@needs_deepspeed
@pytest.mark.parametrize("kind", ["aio", "gds"])
def test_the_handles_have_every_method_and_argument_of_the_originals(kind):
    bindings = next(Path(SOURCES.origin).parent.rglob(f"py_ds_{kind}.cpp")).read_text()
    ours = getattr(tensorduct.deepspeed, f"{kind}_handle")
    definitions = re.split(r"\s\.def\(\s*", bindings)[1:]
    assert len(definitions) > 15
    for definition in definitions:
        name = definition.split('"')[1] if definition.startswith('"') else "__init__"
        code = getattr(ours, name).__code__
        arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        theirs = re.findall(r'"(\w+)"_a', definition.replace('"async"', '"is_async"'))
        assert set(theirs) <= set(arguments), name
        assert "fd" in theirs or theirs == list(arguments[: len(theirs)]), name


@needs_deepspeed
def test_the_builders_and_fast_file_writer_need_no_compiler(tmp_path):
    code = """if True:
        import sys, zipfile, torch, deepspeed, tensorduct.deepspeed as ours
        from deepspeed.ops.aio import AsyncIOBuilder
        ours.install()
        ours.install()
        from deepspeed.io import FastFileWriter, FastFileWriterConfig
        from deepspeed.ops.op_builder import GDSBuilder
        assert AsyncIOBuilder().is_compatible() and GDSBuilder().is_compatible(verbose=True)
        assert AsyncIOBuilder().load().aio_handle is ours.aio_handle
        assert GDSBuilder().load(verbose=False).gds_handle is ours.gds_handle

        device = "cuda" if torch.cuda.is_available() else "cpu"
        state = {"w": torch.randn(1000, 333, device=device), "step": torch.tensor(7), "name": "é"}
        for handle in ours.aio_handle(intra_op_parallelism=3), ours.gds_handle():
            is_gpu = device == "cuda" and isinstance(handle, ours.gds_handle)
            new = handle.new_pinned_device_tensor if is_gpu else handle.new_cpu_locked_tensor
            pinned = new(3 << 16, torch.empty(0, dtype=torch.uint8))
            for is_double in True, False:
                path = f"{sys.argv[1]}/{type(handle).__name__}-{is_double}.pt"
                writer = FastFileWriter(path, FastFileWriterConfig(handle, pinned, is_double))
                torch.save(state, writer, _use_new_zipfile_serialization=is_double)
                writer.close()
                found = torch.load(path, weights_only=False)
                assert found["w"].equal(state["w"]) and (found["step"], found["name"]) == (7, "é")

            writer = FastFileWriter(f"{path}.raw", FastFileWriterConfig(handle, pinned))
            if hasattr(writer, "save"):  # from 0.20.4, as is the reader
                writer.save(state)
                writer.close()
                assert zipfile.ZipFile(f"{path}.raw").testzip() is None
                mapped = torch.load(f"{path}.raw", "cpu", mmap=True)["w"]
                [found] = deepspeed.io.FastFileReader().read_tensors([mapped], f"{path}.raw")
                assert found.equal(state["w"].cpu())
            else:
                storage = state["w"].untyped_storage()
                writer.save_torch_storage_object_list([(storage, torch.float32)], False)
                writer.close()
                assert open(f"{path}.raw", "rb").read() == state["w"].cpu().numpy().tobytes()
    """
    run_python(code, tmp_path, CXX="false", TORCH_EXTENSIONS_DIR=str(tmp_path / "built"))
    assert not (tmp_path / "built").exists()


def train(folder, *flags, ranks=1):
    """Returns the first rank's outcome."""
    folder.mkdir(exist_ok=True)

    def run_rank(rank):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        script = ROOT / "bench" / "zero_training.py"
        done = run(sys.executable, script, folder, *flags, env=os.environ | place, timeout=240)
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        outcomes = list(pool.map(run_rank, range(ranks)))
    return outcomes[0]


@needs_deepspeed
@pytest.mark.training
@pytest.mark.parametrize("use_gds", [False, True])
def test_zero_has_the_losses_of_cpu_offload_also_across_a_resume(tmp_path, use_gds):
    if use_gds:
        need_gpu()  # DeepSpeed insists
    flags = ["--use-gds"] if use_gds else []
    expected = train(tmp_path / "cpu", "--offload=cpu")["losses"]
    assert expected[-1] < expected[0] / 2
    first = train(tmp_path / "nvme", "--save-at=3", *flags)
    parameters = "gds_handle" if use_gds else "aio_handle"
    assert first["handles"] == ["tensorduct.aio_handle", f"tensorduct.{parameters}"]
    assert first["losses"] == expected
    assert len(list((tmp_path / "nvme" / "swap").rglob("*_param.tensor.swp"))) == 3
    assert train(tmp_path / "nvme", "--resume", "--pipeline", *flags)["losses"] == expected[3:]


@needs_deepspeed
@pytest.mark.training
def test_two_ranks_swap_into_one_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # they would each need a GPU
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    expected = train(tmp_path / "cpu", "--offload=cpu", "--steps=3", ranks=2)["losses"]
    assert train(tmp_path / "nvme", "--steps=3", ranks=2)["losses"] == expected
    assert len(list((tmp_path / "nvme" / "swap").rglob("*_param.tensor.swp"))) == 6
