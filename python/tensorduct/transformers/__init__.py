"""`from_pretrained` for transformers 5, with the weights read by the engine, and `Trainer`."""

import functools
import os
from typing import TYPE_CHECKING, Any

from .._integration.load_lock import load_lock
from .._loading import hub_urls
from .._offloading.pretrained import with_budget
from .._transformers.pretrained import PretrainedCall

if TYPE_CHECKING:
    from ._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "from_pretrained"]


def __getattr__(name: str) -> Any:
    """The trainer takes seconds to import, and needs accelerate."""
    if name not in ("Trainer", "TrainerMixin"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _trainer

    return getattr(_trainer, name)


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *model_args: Any,
    budget: int | str | None = None,
    pinned: int | str = 0,
    **kwargs: Any,
) -> Any:
    """What `model_class.from_pretrained(name_or_path, ...)` returns.

    Args:
        model_class: A model's class, or an auto class such as AutoModelForCausalLM.
        name_or_path: A folder, a name on the Hugging Face hub, or an hf:// URL.
        budget: If given, the weights stay in their files, and take at most this much memory on the
            one device of `device_map`, as with `tensorduct.offload`.
        pinned: With a budget, as for `tensorduct.offload`.

    If transformers has to read the weights itself, the logger "tensorduct" says why in a warning.
    """
    name, kwargs = hub_urls.for_from_pretrained(name_or_path, kwargs)
    loading = PretrainedCall(name)
    # Offloaded weights are read at every step, so those are better downloaded.
    if name != name_or_path and budget is None:
        kwargs = loading.stream_from_hub(kwargs)
    call = functools.partial(loading.run, model_class, name)
    with load_lock():
        return with_budget(
            lambda: call(*model_args, **kwargs), budget, pinned, kwargs.get("device_map")
        )
