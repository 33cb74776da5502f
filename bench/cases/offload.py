"""Later forward passes of models whose weights stay in their files, in GB/s of the whole model."""

import importlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ceilings import LINK
from harness import Bench, Contender, Rows, Run, Samples, case, now, probe
from workloads import FLUX, LLAMA, provide

BUDGET = 4_000_000_000
# The bound takes this much of the model to stay in memory.
RESIDENT_BYTES = 2_000_000_000
# A pass may take 1.15 times the bound's time, and the Llama's 0.9 times from compressed weights.
TARGETS = {"tensorduct": 0.87}
LLAMA_TARGETS = TARGETS | {"tensorduct, compressed": 1.11}


@dataclass
class Workload:
    library: str
    class_name: str
    build: Callable[[Any], Any]
    """Takes the class. The weights are random numbers, so that outputs can be compared."""
    inputs: Callable[[], dict[str, Any]]

    @property
    def model_class(self) -> Any:
        return getattr(importlib.import_module(self.library), self.class_name)

    def load(self, path: Path, **options: Any) -> Any:
        return self.model_class.from_pretrained(path, torch_dtype=torch.bfloat16, **options)


def _is_small(bench: Bench) -> bool:
    return bench.scale < 0.1


def _inputs(bench: Bench, workload: Workload) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(bench.device):
        return workload.inputs()


@torch.no_grad()
def _write(bench: Bench, workload: Workload, folder: Path) -> None:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(bench.device):
        workload.build(workload.model_class).save_pretrained(folder, max_shard_size="5GB")
    torch.set_default_dtype(torch.float32)
    output = workload.load(folder, device_map=bench.device)(**_inputs(bench, workload))[0]
    assert output.isfinite().all()
    torch.save(output.cpu(), bench.scratch / "expected")


@torch.no_grad()
def _pass_rates(bench: Bench, workload: Workload, nbytes: int, make: Run) -> list[float]:
    """Passes follow each other at once: a pause would let the next one be read ahead for free."""
    model, inputs = make(), _inputs(bench, workload)
    outputs = [model(**inputs)[0] for _ in range(2)]
    times = [now()]
    for _ in range(bench.calls):
        outputs.append(model(**inputs)[0])
        times.append(now())
    expected = torch.load(bench.scratch / "expected").to(bench.device)
    assert all(each.to(bench.device).equal(expected) for each in outputs), "wrong outputs"
    return [nbytes / (times[at + 1] - times[at]) / 1e9 for at in range(bench.calls)]


def _compare(bench: Bench, workload: Workload, rivals: dict[str, Run]) -> Rows:
    """A rival takes the folder and the budget, and returns its model."""
    path = provide(bench.scratch / "model", partial(_write, bench, workload))
    nbytes = sum(each.stat().st_size for each in path.glob("*.safetensors"))
    budget = nbytes // 2 if _is_small(bench) else int(BUDGET * bench.scale)
    rates = partial(_pass_rates, bench, workload, nbytes)

    def compress(folder: Path) -> None:
        importlib.import_module("tensorduct").convert(path, f"{folder}/", compress=True)

    def bound() -> Samples:
        resident = rates(partial(workload.load, path, device_map=bench.device))
        if not bench.gpu:
            return resident
        link = statistics.median(LINK.run(None))
        streamed = nbytes - RESIDENT_BYTES * bench.scale
        return [min(each, link * nbytes / streamed) for each in resident]

    def ours(module: Any, folder: Path, pinned: int = 0) -> Any:
        options = {"torch_dtype": torch.bfloat16, "device_map": bench.device, "budget": budget}
        return module.from_pretrained(workload.model_class, folder, pinned=pinned, **options)

    plain = Contender("tensorduct", f"tensorduct.{workload.library}", ours, {"folder": path})
    others = [plain, replace(plain.at("pinned", pinned=nbytes), needs_gpu=True)]
    if workload.library == "transformers":  # only its pass is short enough to gain much
        others.append(plain.at("compressed", folder=provide(bench.scratch / "small", compress)))
    others += [
        probe(name, partial(rates, partial(make, path, budget)), needs_gpu=True)
        for name, make in rivals.items()
    ]
    baseline = probe("ceiling: the resident model, or the link for all but 2 GB", bound)
    return bench.compare([baseline], others, rates, once=True)


@case(
    "offload-llama",
    "a pass of 512 tokens through 16 GB, in a budget of 4 GB",
    LLAMA_TARGETS,
    imports=LLAMA,
)
def llama(bench: Bench) -> Rows:
    shrink = 32 if _is_small(bench) else 1

    def build(model_class: Any) -> Any:
        config = model_class.config_class(
            vocab_size=128256 // shrink**2,
            hidden_size=4096 // shrink,
            intermediate_size=14336 // shrink,
            num_hidden_layers=max(4, round(32 * bench.scale)),
            num_key_value_heads=8,
            use_cache=False,
        )
        return model_class(config)

    def inputs() -> dict[str, Any]:
        return {"input_ids": torch.randint(100, (1, 512 // shrink))}

    def accelerate(host_bytes: int, path: Path, budget: int) -> Any:
        memory, spill = {0: budget, "cpu": host_bytes}, bench.scratch / "accelerate"
        return workload.load(path, device_map="auto", max_memory=memory, offload_folder=spill)

    workload = Workload("transformers", "LlamaForCausalLM", build, inputs)
    rivals: dict[str, Run] = {
        "accelerate, from host memory": partial(accelerate, 1 << 40),
        "accelerate, from files": partial(accelerate, 0),
    }
    return _compare(bench, workload, rivals)


@case(
    "offload-flux",
    "a pass of 4608 tokens through 12 GB of Flux, in a budget of 4 GB",
    TARGETS,
    imports=FLUX,
)
def flux(bench: Bench) -> Rows:
    image, text, heads, width = (16, 4, 1, 32) if _is_small(bench) else (4096, 512, 24, 4096)

    def build(model_class: Any) -> Any:
        return model_class(
            num_layers=max(2, round(10 * bench.scale)),
            num_single_layers=max(2, round(19 * bench.scale)),
            num_attention_heads=heads,
            joint_attention_dim=width,
        )

    def inputs() -> dict[str, Any]:
        random = partial(torch.rand, dtype=torch.bfloat16)
        return {
            "hidden_states": random(1, image, 64),
            "encoder_hidden_states": random(1, text, width),
            "pooled_projections": random(1, 768),
            "timestep": random(1),
            "img_ids": random(image, 3),
            "txt_ids": random(text, 3),
        }

    def group_offload(path: Path, _budget: int, **options: Any) -> Any:
        """It takes no budget, and keeps two blocks on the GPU."""
        model = workload.load(path)
        options |= {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
        model.enable_group_offload(torch.device(bench.device), non_blocking=True, **options)
        return model

    workload = Workload("diffusers", "FluxTransformer2DModel", build, inputs)
    rivals: dict[str, Run] = {
        "diffusers' group offload, all of it pinned": group_offload,
        "diffusers' group offload, from files": partial(
            group_offload, offload_to_disk_path=str(bench.scratch / "groups")
        ),
    }
    return _compare(bench, workload, rivals)
