"""`from_pretrained` for transformers 5, with the weights read by the engine, and `Trainer`."""

import functools
import os
from typing import TYPE_CHECKING, Any

from .._engine.paths import names_url
from .._errors import ArgumentError
from .._integration.load_lock import load_lock
from .._loading import hub_urls
from .._loading.bucket import Bucket
from .._loading.remote_options import StorageOptions
from .._offloading.pretrained import with_budget
from .._transformers.bucket_folder import small_files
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
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> Any:
    """What `model_class.from_pretrained(name_or_path, ...)` returns.

    Args:
        model_class: A model's class, or an auto class such as AutoModelForCausalLM.
        name_or_path: A folder, a name on the Hugging Face hub, an hf:// URL, or a bucket's URL.
        budget: If given, the weights stay in their files, and take at most this much memory on the
            one device of `device_map`, as with `tensorduct.offload`.
        pinned: With a budget, as for `tensorduct.offload`.
        storage_options: For a folder in a bucket.

    If transformers has to read the weights itself, the logger "tensorduct" says why in a warning.
    """
    name, kwargs = hub_urls.for_from_pretrained(name_or_path, kwargs)

    def load(loading: PretrainedCall, folder: Any) -> Any:
        call = functools.partial(loading.run, model_class, folder, *model_args, **kwargs)
        with load_lock():
            return with_budget(call, budget, pinned, kwargs.get("device_map"))

    if name and names_url(os.fspath(name)):
        bucket = Bucket(name, storage_options)
        if subfolder := (kwargs.pop("subfolder", None) or "").strip("/"):
            bucket = bucket.inside(subfolder)
        with small_files(bucket) as folder:
            loading = PretrainedCall(folder)
            loading.stream_from_bucket(bucket, kwargs)
            outcome = load(loading, folder)
        model = outcome[0] if kwargs.get("output_loading_info") else outcome
        model.name_or_path = model.config.name_or_path = str(bucket)
        return outcome
    if storage_options:
        raise ArgumentError(f"{name_or_path}: storage_options are only for a folder in a bucket")
    loading = PretrainedCall(name)
    # Offloaded weights are read at every step, so those are better downloaded.
    if name != name_or_path and budget is None:
        kwargs = loading.stream_from_hub(kwargs)
    return load(loading, name)
