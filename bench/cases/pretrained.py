"""transformers' `from_pretrained` from the page cache, as a new process's first call."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ceilings import LINK
from harness import Bench, Rows, Run, Samples, case, probe
from workloads import LLAMA, SHARD_BYTES, Checkpoint, Tensors, in_groups, model, provide

FP8_BLOCK = 128


def _compare(
    bench: Bench, source: Checkpoint, path: Path, nbytes: int, check: Run, **settings: Any
) -> Rows:
    def measure(is_ours: bool) -> Samples:
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.LlamaForCausalLM.config_class(  # which imports the model's module
            architectures=["LlamaForCausalLM"],
            vocab_size=source.shapes["lm_head.weight"][0],
            num_hidden_layers=sum("input_layernorm" in name for name in source.shapes),
            intermediate_size=14336,
            num_key_value_heads=8,
            dtype="bfloat16",
            **settings,
        ).save_pretrained(path)
        if "quantization_config" in settings:  # or the call would import it, and triton with it
            importlib.import_module("transformers.integrations.finegrained_fp8")
        load: Run = transformers.AutoModelForCausalLM.from_pretrained
        if is_ours:
            ours = importlib.import_module("tensorduct.transformers")
            load = partial(ours.from_pretrained, transformers.AutoModelForCausalLM)
        work = partial(load, path, device_map=bench.device)
        return bench.rates(work, lambda built: check(built.state_dict()), nbytes)

    stock = probe("transformers", partial(measure, False), is_slow=True)
    return bench.compare([LINK, stock], [probe("tensorduct", partial(measure, True))])


def _write_shards(
    source: Checkpoint, name: str, save: Run, change: Callable[[str, Any], Tensors], folder: Path
) -> None:
    """With their index. `name` is that of a single file."""
    folder.mkdir(exist_ok=True)
    tensors = source.each_tensor("cpu")
    places: dict[str, str] = {}
    for number, group in enumerate(in_groups(source.shapes, SHARD_BYTES), 1):
        shard: Tensors = {}
        for _ in group:
            shard |= change(*next(tensors))
        file = name.replace(".", f"-{number:05}.")
        save(shard, folder / file)
        places |= dict.fromkeys(shard, file)
    (folder / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _as_fp8(name: str, tensor: torch.Tensor) -> Tensors:
    """The layers' matrices keep half of their bytes, and get a scale for each block."""
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    rows, columns = tensor.shape
    weight = tensor.view(torch.float8_e4m3fn).view(2, rows, columns)[0].clone()
    scales = torch.ones(rows // FP8_BLOCK, columns // FP8_BLOCK, device=tensor.device)
    return {name: weight, f"{name}_scale_inv": scales}


@case("pretrained", "16 GB by `from_pretrained`, first call", {"tensorduct": 0.75}, imports=LLAMA)
def pretrained(bench: Bench) -> Rows:
    source = model(bench)
    check = partial(source.check, device=bench.device)
    return _compare(bench, source, source.path, source.nbytes, check)


@case("pretrained-bin", "the same from `.bin` shards", {"tensorduct": 0.65}, imports=LLAMA)
def pretrained_bin(bench: Bench) -> Rows:
    source = model(bench)
    write = partial(
        _write_shards, source, "pytorch_model.bin", torch.save, lambda *one: dict([one])
    )
    path = provide(bench.scratch / "bin", write)
    return _compare(bench, source, path, source.nbytes, partial(source.check, device=bench.device))


@case("pretrained-fp8", "the same model in FP8, 9 GB", {"tensorduct": 0.65}, imports=LLAMA)
def pretrained_fp8(bench: Bench) -> Rows:
    source = model(bench)

    def write(folder: Path) -> None:
        save = importlib.import_module("safetensors.torch").save_file
        _write_shards(source, "model.safetensors", save, _as_fp8, folder)

    def check(found: Tensors) -> None:
        for pair in source.each_tensor(bench.device):
            expected = _as_fp8(*pair)
            if bench.gpu or len(expected) == 1:  # with no GPU, transformers dequantises them
                for name, tensor in expected.items():
                    assert found[name].view(torch.uint8).equal(tensor.view(torch.uint8)), name

    path = provide(bench.scratch / "fp8", write)
    nbytes = sum(each.stat().st_size for each in path.glob("*.safetensors"))
    fp8 = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    return _compare(bench, source, path, nbytes, check, quantization_config=fp8)
