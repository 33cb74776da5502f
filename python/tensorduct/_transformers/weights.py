"""Serving transformers' weight loader, which decides each tensor's name, device and dtype."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import core_model_loading, modeling_utils

from .._errors import UnsupportedError
from .._frameworks.torch_adapter import torch_dtype
from .._integration.file_lists import in_file_order
from .._integration.substitution import with_names
from .._loading import name_rules
from .._loading.checkpoint import Checkpoint, catalog_of
from .._loading.options import DEFAULT_BUDGET
from .._offloading import pretrained as offloading
from .batched_reads import BatchedReads, Target

# More than a PCIe 5 link moves while a model is built.
_MOST_EARLY_BYTES = 12 << 30
# If the model takes less of a lone GPU's free memory, transformers puts all of it there, even once
# the early reads have taken their share.
_SURE_TO_FIT = 0.4
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def placeholders(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """A state dict on the meta device. With no dtype configured, its first tensor's counts."""
    state = {}
    for name in in_file_order(checkpoint):
        _, dtype, shape, _ = catalog_of(checkpoint).entry(name)
        state[name] = torch.empty(shape, dtype=torch_dtype(dtype), device="meta")
    return state


def _unpickled(checkpoint: Checkpoint, files: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The state dict as transformers maps it, and the names for which the engine gives the same.

    A pickle may also hold other objects, and tensors whose strides the stock call keeps.
    """
    state: dict[str, Any] = {}
    for file in files:
        state.update(modeling_utils.load_state_dict(file))
    served = []
    for name, like in placeholders(checkpoint).items():
        found: Any = state.get(name)
        is_dense = type(found) is torch.Tensor and found.layout == torch.strided
        if is_dense and (found.dtype, found.stride()) == (like.dtype, like.stride()):
            state[name] = found.detach()  # tied names may hold one object
            served.append(name)
    return state, served


def _quantises_on_loading(quantizer: Any) -> bool:
    return quantizer is not None and not quantizer.pre_quantized


def _layer_targets(
    checkpoint: Checkpoint, layers: int, device: Any, dtype: torch.dtype | None
) -> Iterator[Target]:
    """Outside the layers, a tensor may be tied or unused. Beyond them, it is unused. With a second
    number in its name, it is likely an expert's, to be fused."""
    for name, stored, _, _ in catalog_of(checkpoint).entries.values():
        numbers = _NUMBER.findall(name)
        if len(numbers) == 1 and int(numbers[0]) < layers:
            yield Target(name, device, dtype if stored in name_rules.CASTABLE else None)


def _lone_device(checkpoint: Checkpoint, device_map: Any, dtype: torch.dtype | None) -> Any:
    """Where the whole model will be. None if that is not known before it is built."""
    if not isinstance(device_map, str):
        return (device_map or {"": "cpu"}).get("") if len(device_map or ()) <= 1 else None
    if dtype is None or torch.cuda.device_count() != 1:
        return None
    nbytes = sum(math.prod(each.shape) for each in checkpoint.values()) * dtype.itemsize
    return 0 if nbytes < _SURE_TO_FIT * torch.cuda.mem_get_info(0)[0] else None


def start_early(
    reads: BatchedReads, model_class: type, config: Any, device_map: Any, quantizer: Any
) -> None:
    """Start on the tensors that the model is all but sure to want, before it is built.

    A wrong guess costs only time. It is at most three quarters of the layers of a checkpoint that
    this class wrote, so it takes less memory than the model will.
    """
    dtype = config.dtype if quantizer is None else None
    device = _lone_device(reads.checkpoint, device_map, dtype)
    if device is None or device == "disk" or _quantises_on_loading(quantizer):
        return
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    if not isinstance(layers, int) or model_class.__name__ not in (config.architectures or ()):
        return
    targets = list(_layer_targets(reads.checkpoint, layers, device, dtype))
    sizes = [reads.nbytes_of(target) for target in targets]
    most_bytes = min(sum(sizes) * 3 // 4, _MOST_EARLY_BYTES)
    reads.guess(targets[: bisect.bisect(list(itertools.accumulate(sizes)), most_bytes)])


def _most_ahead(load_config: Any) -> float:
    """How many bytes may wait for the loader without raising the stock call's peak memory."""
    devices = (load_config.device_map or {}).values()
    if _quantises_on_loading(load_config.hf_quantizer) or "disk" in devices:
        return 0  # the tensors as stored need not fit
    # A conversion's sources are freed, but leave holes in torch's cache that its results may not
    # fit. Otherwise the tensors become the parameters.
    mappings = load_config.weight_mapping or ()
    converts = any(isinstance(each, core_model_loading.WeightConverter) for each in mappings)
    return DEFAULT_BUDGET if converts else math.inf


def load_weights(
    reads: BatchedReads, model: Any, files: list[str], load_config: Any, **more: Any
) -> Any:
    """As `PreTrainedModel._load_pretrained_model`. That orders every tensor before it takes the
    first, so the whole load is known by then."""
    is_pickled = reads.checkpoint.format == "torch"
    if is_pickled:
        state, served = _unpickled(reads.checkpoint, files)
    else:
        state = placeholders(reads.checkpoint)
        served = list(state)
    names = {id(state[name]): name for name in served}
    ordered: list[Target] = []
    most_bytes = _most_ahead(load_config)
    catalog = catalog_of(reads.checkpoint).as_opened()

    def take(target: Target) -> torch.Tensor:
        if ordered:
            reads.expect(ordered if most_bytes else (), most_bytes)
            ordered.clear()
        return reads.take(target)

    def order(_pool: Any, tensor: Any, device: Any = None, dtype: Any = None, **rest: Any) -> Any:
        target = Target(names.get(id(tensor), ""), device, dtype)
        if target.name and offloading.is_active():
            return functools.partial(offloading.stored_tensor, catalog, target.name, dtype)
        # What stays in host memory as it is stored keeps the mapping that torch.load made.
        if not target.name or (is_pickled and not reads.nbytes_of(target)):
            return core_model_loading.spawn_materialize(None, tensor, device, dtype, **rest)
        if rest.get("sharding_op") is not None:
            raise UnsupportedError(
                f"{reads.checkpoint.path}: {type(model).__name__} shards its parameters as it is "
                "built; use its own from_pretrained"
            )
        ordered.append(target)
        return functools.partial(take, target)

    convert = core_model_loading.convert_and_load_state_dict_in_model
    replaced = {convert.__name__: with_names(convert, spawn_materialize=order)}
    if reads.has_started or offloading.is_active():  # it would reserve the whole model's memory
        replaced["caching_allocator_warmup"] = lambda *_, **__: None
    load = with_names(modeling_utils.PreTrainedModel._load_pretrained_model, **replaced)
    return load(model, state, files, load_config, **more)
