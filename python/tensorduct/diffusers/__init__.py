"""`from_pretrained` for diffusers' models and pipelines, with the weights read by the engine.

diffusers' own functions run, as copies in which a few names are replaced. So it still finds the
files, chooses the classes and assembles the pipeline.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoModel, DiffusionPipeline, ModelMixin
from diffusers.models import model_loading_utils
from diffusers.models.modeling_utils import LegacyModelMixin
from diffusers.pipelines import pipeline_loading_utils
from diffusers.utils import get_class_from_dynamic_module

from .._engine.paths import names_url
from .._errors import UnsupportedError
from .._integration.load_lock import load_lock
from .._integration.substitution import Overlay, with_names
from .._loading import hub_urls
from .._offloading.pretrained import with_budget
from ._model import load_model
from ._stock import call_with_names, hand_over

__all__ = ["from_pretrained"]

_Load = Callable[..., Any]


def _served(cls: Any) -> Any:
    """The class, but with our `from_pretrained`."""
    return cls and Overlay(cls, from_pretrained=functools.partial(from_pretrained, cls))


def _serving(choose: _Load) -> _Load:
    return lambda *arguments, **keywords: _served(choose(*arguments, **keywords))


def _load_pipeline(cls: Any, name: Any, /, **keywords: Any) -> Any:
    def load_method(owner: Any, attribute: str, *default: Any) -> Any:
        is_model = isinstance(owner, type) and issubclass(owner, torch.nn.Module)
        is_served = is_model and attribute == "from_pretrained"
        return getattr(_served(owner) if is_served else owner, attribute, *default)

    load_component = with_names(pipeline_loading_utils.load_sub_model, getattr=load_method)
    return call_with_names(cls.from_pretrained, cls, name, keywords, load_sub_model=load_component)


def _load_auto_pipeline(cls: Any, name: Any, /, **keywords: Any) -> Any:
    from diffusers.pipelines import auto_pipeline  # which imports every pipeline

    choose = _serving(auto_pipeline._get_task_class)
    return call_with_names(cls.from_pretrained, cls, name, keywords, _get_task_class=choose)


def _load_auto_model(cls: Any, name: Any, /, **keywords: Any) -> Any:
    def choose(*arguments: Any, **options: Any) -> tuple[Any, Any]:
        chosen, others = pipeline_loading_utils.get_class_obj_and_candidates(*arguments, **options)
        return _served(chosen), others

    utilities = Overlay(pipeline_loading_utils, get_class_obj_and_candidates=choose)
    names = {
        pipeline_loading_utils.__name__: utilities,
        "get_class_from_dynamic_module": _serving(get_class_from_dynamic_module),
    }
    return call_with_names(cls.from_pretrained, cls, name, keywords, **names)


def _load_legacy_model(cls: Any, name: Any, /, **keywords: Any) -> Any:
    """Its configuration may call for a newer class."""

    def choose(config: Any, given: Any) -> Any:
        chosen = model_loading_utils._fetch_remapped_cls_from_config(config, given)
        load = load_model if chosen is given else from_pretrained
        return Overlay(chosen, from_pretrained=functools.partial(load, chosen))

    utilities = Overlay(model_loading_utils, _fetch_remapped_cls_from_config=choose)
    return call_with_names(
        cls.from_pretrained, cls, name, keywords, **{model_loading_utils.__name__: utilities}
    )


def _load_transformers_model(cls: Any, name: Any, /, **keywords: Any) -> Any:
    from .._transformers.pretrained import PretrainedCall

    return PretrainedCall(name).run(cls, name, **keywords)


def _loader_of(cls: Any) -> _Load | None:
    """By the class that defines its `from_pretrained`."""
    owner = next(each for each in inspect.getmro(cls) if "from_pretrained" in vars(each))
    if owner.__module__.startswith("transformers.model"):
        return _load_transformers_model
    if owner.__module__ == "diffusers.pipelines.auto_pipeline":
        return _load_auto_pipeline
    loaders: dict[type, _Load] = {
        ModelMixin: load_model,
        LegacyModelMixin: _load_legacy_model,
        AutoModel: _load_auto_model,
        DiffusionPipeline: _load_pipeline,
    }
    return loaders.get(owner)


def from_pretrained(
    cls: Any,
    name_or_path: str | os.PathLike[str],
    *,
    budget: int | str | None = None,
    pinned: int | str = 0,
    **kwargs: Any,
) -> Any:
    """What `cls.from_pretrained(name_or_path, ...)` returns.

    Args:
        cls: The class of a model or a pipeline, or an auto class such as AutoPipelineForText2Image.
        name_or_path: A folder, a name on the Hugging Face hub, or an hf:// URL.
        budget: If given, the weights stay in their files, and take at most this much memory on the
            one device of `device_map`, as with `tensorduct.offload`. A pipeline's models share it.
        pinned: With a budget, as for `tensorduct.offload`. The models share it too.

    A model that this cannot speed up is read by the stock code. The logger "tensorduct" then says
    why, as a warning.
    """
    name_or_path, kwargs = hub_urls.for_from_pretrained(name_or_path, kwargs)
    if names_url(os.fspath(name_or_path)):
        raise UnsupportedError(
            "tensorduct.diffusers.from_pretrained takes no URL but hf://org/name; copy the folder "
            "to a local disk first"
        )
    if budget is not None or pinned:
        whole = functools.partial(from_pretrained, cls, name_or_path, **kwargs)
        return with_budget(whole, budget, pinned, kwargs.get("device_map"))
    stock = cls.from_pretrained
    with load_lock():
        if load := _loader_of(cls):
            return load(cls, name_or_path, **kwargs)
        hand_over(name_or_path, f"{cls.__name__} has a from_pretrained of its own")
        return stock(name_or_path, **kwargs)
