"""Pre-quantised models of transformers under a budget."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._loading import name_rules
from .tensor import OffloadedTensor, stand_in
from .weight import Weight

_PLAIN_METHODS = "awq", "compressed-tensors", "fp8", "gptq"

_Tensors = dict[str, torch.Tensor]


def obstacle(quantizer: Any) -> str | None:
    """Why the weights cannot stay in their files."""
    config = quantizer.quantization_config
    method = getattr(config.quant_method, "value", config.quant_method)
    if not quantizer.pre_quantized:
        return "they are quantised as they are loaded; save the quantised model first"
    if method not in _PLAIN_METHODS:
        return (
            f"they are quantised with {method}, and only those of {', '.join(_PLAIN_METHODS)} are "
            "known to be plain tensors that torch's operators use"
        )
    if getattr(config, "dequantize", False):
        return "transformers would dequantise all of them as it loads them"
    return None


def _decompressed(stored: _Tensors, scheme: Any) -> _Tensors:
    """What a module of compressed-tensors computes with. Unchanged tensors are those given."""
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    with torch.no_grad():
        copies = {name: each.clone() for name, each in stored.items()}  # for its Triton kernels
        result = compressor.decompress(copies.copy(), scheme)
    return {name: stored[name] if copies.get(name) is at else at for name, at in result.items()}


def _computed(decompress: Callable[[], _Tensors], name: str) -> torch.Tensor:
    return decompress()[name]


def _decompress_on_use(module: Any, path: str, other: Weight) -> None:
    """`other` is any weight of the model, and gives the file and the device."""
    everything = module._parameters | module._buffers
    stored = {name: each for name, each in everything.items() if each is not None}
    decompress = functools.partial(_decompressed, stored, module.quantization_scheme)
    values = decompress()
    for name, each in stored.items():
        if values.get(name) is not each:
            delattr(module, name)
    for name, each in values.items():
        if stored.get(name) is not each:
            dtype, shape = name_rules.dtype_name(each.dtype), tuple(each.shape)
            spec = other.spec._replace(name=f"{path}.{name}", dtype=dtype, shape=shape)
            fetch = functools.partial(_computed, decompress, name)
            weight = Weight(other.catalog, spec, other.device, each.stride(), fetch=fetch)
            setattr(module, name, torch.nn.Parameter(stand_in(weight), requires_grad=False))
    module.quantization_status = type(module.quantization_status).DECOMPRESSED


def keep_compressed(model: Any) -> None:
    """compressed-tensors would decompress the whole model into memory in its first pass. Here each
    weight is decompressed for the operator that uses it."""
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()
        other = next(at.offloaded for at in model.parameters() if isinstance(at, OffloadedTensor))
        for path, module in model.named_modules():
            if getattr(module, "quantization_status", None) == "compressed":
                _decompress_on_use(module, path, other)
