"""The measurements of what servers ask for. Each has a process of its own; rates are in GB/s."""

import functools
import math
import os
from typing import Any

import safetensors.torch
import torch
from checkpoints import Checkpoint
from contender import Contender
from probes import repeated_rates, settle

import tensorduct

Tensors = dict[str, torch.Tensor]
BUDGET = 2 << 30


def stream_rates(
    checkpoint: Checkpoint, device: str, rival: bool, calls: int
) -> tuple[list[float], list[int]]:
    """Each tensor is copied into a parameter. Also gives the peaks of what torch had allocated and
    reserved beyond those."""
    parameters = {name: each.zero_() for name, each in checkpoint.tensors(device).items()}
    peaks = [0, 0]

    def pairs() -> Any:
        if not rival:
            return tensorduct.stream(checkpoint.folder, device, budget=BUDGET)
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
        from fastsafetensors import ParallelLoader

        options = {"device_memory_budget": BUDGET, "accumulate_resident": False, "nogds": True}
        options |= {"use_tqdm_on_load": False, "borrowed_tensors": True}
        return ParallelLoader(None, checkpoint.files, device=device, **options).iterate_weights()

    def work() -> None:
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        for name, tensor in pairs():
            parameters[name].copy_(tensor)
            if rival:  # it is only lent
                settle(device)
        after = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        peaks[:] = map(max, peaks, (high - low for high, low in zip(after, before, strict=True)))

    def check(_: None) -> None:
        checkpoint.check(parameters)
        for each in parameters.values():
            each.zero_()

    return repeated_rates(work, check, checkpoint.nbytes, device, calls), peaks


def slice_rates(checkpoint: Checkpoint, device: str, slicer: Contender, calls: int) -> list[float]:
    """Of the share's own bytes."""
    load, check = slicer.prepare(), functools.partial(checkpoint.check_share, device=device)
    return repeated_rates(
        lambda: dict(load(checkpoint, device)), check, checkpoint.share_bytes, device, calls
    )


def fused_rates(checkpoint: Checkpoint, device: str, calls: int) -> list[float]:
    """Each matrix goes into the left half of one twice as wide, so the destinations are strided."""
    views = {
        name: torch.zeros(*shape[:-1], 2 * shape[-1], dtype=torch.bfloat16, device=device)[
            ..., : shape[-1]
        ]
        for name, shape in checkpoint.shapes.items()
    }

    def check(_: object) -> None:
        checkpoint.check(views)
        for each in views.values():
            each.zero_()

    work = functools.partial(tensorduct.load_into, checkpoint.folder, views)
    return repeated_rates(work, check, checkpoint.nbytes, device, calls)


def cast_rates(checkpoint: Checkpoint, device: str, way: str, calls: int) -> list[float]:
    """Of the file's bytes, which are float32 here."""

    def work() -> Tensors:
        if way == "safetensors":
            files = (safetensors.torch.load_file(path, device) for path in checkpoint.files)
            return {name: each.bfloat16() for file in files for name, each in file.items()}
        return tensorduct.load(checkpoint.folder, device, dtype=None if way == "plain" else way)

    def check(found: Tensors) -> None:
        first = 0
        for name, shape in checkpoint.shapes.items():
            expected = checkpoint.words(first, math.prod(shape) // 4, device).view(torch.float32)
            first += len(expected) // 2
            own = found[name].flatten()
            expected = expected.to(own.dtype)
            assert ((own == expected) | (own.isnan() & expected.isnan())).all(), name

    return repeated_rates(work, check, checkpoint.nbytes, device, calls)


def pretrained_rates(checkpoint: Checkpoint, device: str, is_ours: bool, calls: int) -> list[float]:
    import transformers

    transformers.logging.disable_progress_bar()
    model_class, shapes = transformers.AutoModelForCausalLM, checkpoint.shapes
    transformers.LlamaConfig(
        vocab_size=shapes["lm_head.weight"][0],
        num_hidden_layers=sum("input_layernorm" in name for name in shapes),
        intermediate_size=14336,
        num_key_value_heads=8,
        dtype="bfloat16",
    ).save_pretrained(checkpoint.folder)
    transformers.LlamaForCausalLM.config_class()  # imports its module
    ours = functools.partial(tensorduct.transformers.from_pretrained, model_class)
    load = ours if is_ours else model_class.from_pretrained
    work = functools.partial(load, checkpoint.folder, device_map=device)
    return repeated_rates(
        work, lambda model: checkpoint.check(model.state_dict()), checkpoint.nbytes, device, calls
    )
