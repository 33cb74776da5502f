"""`from_pretrained` for transformers 5, with the weights read by the engine, and `Trainer`.

transformers is given a `state_dict` of tensors that are not read yet. So it still decides every
name, dtype and device, and each tensor then goes from the file to that place.
"""

import copy
import functools
import itertools
import logging
import os
from typing import TYPE_CHECKING, Any

import torch
import transformers
import transformers.integrations

from .._errors import ArgumentError, Error
from .._integration.file_lists import has_zarr_weights, in_file_order, open_files
from .._integration.tensor_reader import TensorReader
from ._lazy_tensor import LazyTensor, lazy_tensor
from ._model_files import ModelFiles

if TYPE_CHECKING:
    from ._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]

_log = logging.getLogger("tensorduct")

_HUB_OPTIONS = "cache_dir", "local_files_only", "revision", "token"
_FILE_OPTIONS = "subfolder", "variant", "use_safetensors", "trust_remote_code"
_MODEL_OPTIONS = (
    "attn_implementation",
    "device_map",
    "dtype",
    "experts_implementation",
    "generation_config",
    "ignore_mismatched_sizes",
    "key_mapping",
    "low_cpu_mem_usage",
    "max_memory",
    "output_loading_info",
    "torch_dtype",
    "weights_only",
)
# With any of these in its configuration, transformers looks at the files itself.
_UNSERVED_FEATURES = "quantization_config", "transformers_weights", "extra_files"


def __getattr__(name: str) -> Any:
    """The trainer takes seconds to import, and needs accelerate."""
    if name not in ("Trainer", "TrainerMixin"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _trainer

    return getattr(_trainer, name)


class _Unserved(Exception):
    """The stock call is needed, for this reason."""


def _split_off(keywords: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in names if name in keywords}


def _is_auto(model_class: type) -> bool:
    return not issubclass(model_class, transformers.PreTrainedModel)


def _chosen_by(auto_class: Any, config: Any) -> tuple[Any, Any]:
    """An auto class tells which class it means, and which part of the configuration, only by making
    a model. One on the meta device takes no memory, but may draw random numbers."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        trial = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(trial), config if type(trial.config) is type(config) else config.get_text_config()


def _configuration(
    model_class: Any, name: str, where: dict[str, Any], changes: dict[str, Any]
) -> Any:
    """A keyword that is no field of the configuration may be one that changes the loading."""
    if _is_auto(model_class):
        read = functools.partial(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
    else:
        read = model_class.config_class.from_pretrained
    config = read(name, **where)
    fields = {*config.to_dict(), *config.attribute_map, "num_labels"}
    if others := [key for key in changes if key not in fields]:
        raise _Unserved(f"it is given {', '.join(others)}")
    return read(name, **where, **changes) if changes else config


def _check_features(config: Any) -> None:
    for owner, feature in itertools.product([config, config.get_text_config()], _UNSERVED_FEATURES):
        if getattr(owner, feature, None):
            raise _Unserved(f"the configuration has {feature}")


def _generation_config(files: ModelFiles, changes: dict[str, Any]) -> Any:
    if path := files.find("generation_config.json"):
        return transformers.GenerationConfig.from_pretrained(os.path.dirname(path), **changes)
    return transformers.GenerationConfig.from_model_config(files.read_json("config.json") or {})


def _finish(model: Any, name: str) -> None:
    tensors = itertools.chain(model.parameters(), model.buffers())
    if any(isinstance(each, LazyTensor) for each in tensors):
        raise _Unserved("this transformers keeps the tensors that it is given")
    for module in model.modules():
        if getattr(module, "name_or_path", None) == "None":
            module.name_or_path = module.config.name_or_path = name


def _load(model_class: Any, name: str, rest: dict[str, Any]) -> Any:
    hub, choices, options = (
        _split_off(rest, names) for names in (_HUB_OPTIONS, _FILE_OPTIONS, _MODEL_OPTIONS)
    )
    if choices.get("trust_remote_code") or choices.get("use_safetensors") is False:
        raise _Unserved("it is to trust remote code, or to avoid safetensors")
    if transformers.integrations.is_deepspeed_zero3_enabled():
        raise _Unserved("DeepSpeed's ZeRO stage 3 is to partition it")
    subfolder = choices.get("subfolder") or ""
    files = ModelFiles(name, subfolder, hub)
    if files.find("config.json") is None or files.find("adapter_config.json"):
        raise _Unserved("it has no config.json, or it has an adapter")
    config = rest.pop("config", None)
    if config is None:
        where = files.hub_options | {"subfolder": subfolder}
        config = _configuration(model_class, name, where, rest)
    elif rest or not isinstance(config, transformers.PreTrainedConfig):
        raise _Unserved("config is a path, or comes with changes")
    _check_features(config)
    # An auto class takes the changes for the configuration, and passes none of them on.
    changes = {} if _is_auto(model_class) else rest
    if _is_auto(model_class):
        model_class, config = _chosen_by(model_class, config)
    stock = transformers.PreTrainedModel.from_pretrained
    if model_class.from_pretrained.__func__ is not stock.__func__:
        raise _Unserved(f"{model_class.__name__} has a from_pretrained of its own")
    found = files.safetensors(choices.get("variant"))
    if not found and not choices.get("variant") and has_zarr_weights(os.path.join(name, subfolder)):
        found = [os.path.join(name, subfolder)], {}
    if not found:
        raise _Unserved("it has no whole set of safetensors files")
    paths, index_metadata = found
    checkpoint, *more = open_files(paths)
    if more or (config.dtype is None and "dtype" in index_metadata):
        raise _Unserved("its files repeat a name, or its index gives the dtype")
    reader = TensorReader(checkpoint)
    # With no dtype given or configured, that of the first tensor counts.
    state = {key: lazy_tensor(reader, checkpoint[key]) for key in in_file_order(checkpoint)}
    outcome = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    model = outcome[0] if options.get("output_loading_info") else outcome
    _finish(model, name)
    if model.can_generate() and options.get("generation_config") is None:
        model.generation_config = _generation_config(files, changes)
    reader.tally.count(None)
    return outcome


def from_pretrained(
    model_class: Any, name_or_path: str | os.PathLike[str], *model_args: Any, **kwargs: Any
) -> Any:
    """What `model_class.from_pretrained(name_or_path, ...)` returns.

    Args:
        model_class: A model's class, or an auto class such as AutoModelForCausalLM.
        name_or_path: A folder, or a name on the Hugging Face hub.

    Whatever this cannot speed up goes to that call. The logger "tensorduct" says why, as INFO.
    """
    try:
        if model_args:
            raise _Unserved("the model is given arguments")
        return _load(model_class, os.fspath(name_or_path), dict(kwargs))
    except (Error, torch.cuda.OutOfMemoryError):
        raise
    except Exception as reason:  # if the input is at fault, the stock call raises its own error
        if has_zarr_weights(os.path.join(name_or_path, kwargs.get("subfolder") or "")):
            raise ArgumentError(
                f"{name_or_path}: transformers would have to read this model itself ({reason}), "
                "and cannot read model.zarr; convert it without compression"
            ) from reason
        _log.info("%s is left to transformers: %s", name_or_path, str(reason))
    return model_class.from_pretrained(name_or_path, *model_args, **kwargs)
