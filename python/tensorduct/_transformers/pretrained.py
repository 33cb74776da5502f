"""One call of `from_pretrained`.

transformers' own functions run, so they still find the files, build the model, and apply
quantisers and adapters. Only the steps that lead to reading the weights are replaced.
"""

import contextlib
import functools
import inspect
import logging
import os
import re
import urllib.parse
import zipfile
from typing import Any

import transformers
from transformers import core_model_loading, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.models.auto import auto_factory

from .._errors import ArgumentError, FormatError, UnsupportedError
from .._integration.file_lists import complete, has_zarr_weights, open_files
from .._integration.substitution import Overlay, with_attributes, with_names
from .._loading.bucket import Bucket
from .._loading.checkpoint import Checkpoint, catalog_of
from .._offloading import pretrained as offloading
from .._offloading import quantised
from . import weights
from .batched_reads import BatchedReads
from .bucket_folder import cannot_stream

_log = logging.getLogger("tensorduct")

_DOWNLOAD_OPTIONS = (
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "proxies",
    "variant",
    "gguf_file",
)
_STREAMED_FILE = re.compile(r"/model(-v\d+)?(-\d+-of-\d+)?\.safetensors$|/model\.zarr/")


class _ClassOverlay(Overlay):
    """Calling it makes an instance of the class itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._overlaid(*args, **kwargs)


def _code_of(owner: Any, name: str) -> Any:
    """Each auto class has its own copy of a method, with the same code."""
    return getattr(getattr(owner, name, None), "__code__", None)


def _is_known_version() -> bool:
    """Whether transformers' functions call the ones that are replaced here."""
    model, load = modeling_utils.PreTrainedModel, "_load_pretrained_model"
    convert = "convert_and_load_state_dict_in_model"
    steps = {"get_hf_quantizer", "_get_resolved_checkpoint_files", "_get_dtype", load}
    for owner, caller, called in (
        (model, "from_pretrained", steps),
        (model, load, {convert, "caching_allocator_warmup"}),
        (core_model_loading, convert, {"spawn_materialize"}),
    ):
        if not called.issubset(getattr(_code_of(owner, caller), "co_names", ())):
            return False
    parameters = "model", "state_dict", "checkpoint_files", "load_config"
    return bool(_code_of(model, load).co_varnames[:4] == parameters)


def _refusal(model_class: Any, options: dict[str, Any]) -> str | None:
    """Why the stock call is needed, as far as the arguments show it."""
    if not _is_known_version():
        return f"transformers {transformers.__version__} loads weights in an unknown way"
    is_model = issubclass(model_class, modeling_utils.PreTrainedModel)
    base = modeling_utils.PreTrainedModel if is_model else auto_factory._BaseAutoModelClass
    for method in "from_pretrained", "_load_pretrained_model":
        if _code_of(model_class, method) is not _code_of(base, method):
            return f"{model_class.__name__} has a {method} of its own"
    if is_deepspeed_zero3_enabled():
        return "DeepSpeed's ZeRO stage 3 is to partition it"
    splitting = "distributed_config", "device_mesh", "tp_plan", "tp_size"
    for option in "gguf_file", "state_dict", "disable_mmap", *splitting:
        if options.get(option) is not None and options[option] is not False:
            return f"it is given {option}"
    return None


class PretrainedCall:
    def __init__(self, name: Any) -> None:
        self._name = name
        self._cleanup = contextlib.ExitStack()
        self._opened: dict[tuple[str, ...], BatchedReads | None] = {}
        self._files: list[str] = []
        self._streamed: Checkpoint | None = None
        self._bucket: Bucket | None = None
        self._quantizer: Any = None
        self._device_map: Any = None
        self._has_warned = self._has_memory_limits = False

    def stream_from_hub(self, options: dict[str, Any]) -> dict[str, Any]:
        """Have the weights read from the hub, unless transformers is told how to get or to choose
        them. Returns the options, with the commit of those weights."""
        if any(options.get(each) for each in _DOWNLOAD_OPTIONS) or (
            options.get("use_safetensors") is False
        ):
            return options
        revision = urllib.parse.quote(options.get("revision") or "main", safe="")
        try:
            checkpoint = Checkpoint(
                f"hf://{self._name}@{revision}/{options.get('subfolder') or ''}"
            )
        except (FormatError, UnsupportedError):
            return options
        if not all(_STREAMED_FILE.search(each.file) for each in checkpoint.values()):
            return options
        self._streamed = complete(checkpoint)
        (commit,) = catalog_of(checkpoint).commits.values()
        return options | {"revision": commit}

    def stream_from_bucket(self, bucket: Bucket, options: dict[str, Any]) -> None:
        """This call's name is a local folder with the bucket's small files."""
        if options.get("variant") or options.get("use_safetensors") is False:
            raise cannot_stream(bucket, "it is told to choose other files")
        checkpoint = Checkpoint(bucket.url_of(""), storage_options=bucket.storage_options)
        if not all(_STREAMED_FILE.search(each.file) for each in checkpoint.values()):
            raise cannot_stream(bucket, "its weights are neither model.safetensors nor model.zarr")
        self._bucket, self._streamed = bucket, complete(checkpoint)

    def _warn(self, reason: str) -> None:
        offloading.refuse_if_active(self._name, reason)
        if not self._has_warned:
            _log.warning("%s is left to transformers: %s", self._name, reason)
        self._has_warned = True

    def run(self, model_class: Any, name: Any, /, *args: Any, **options: Any) -> Any:
        if reason := _refusal(model_class, options):
            if self._bucket:
                raise cannot_stream(self._bucket, reason)
            if name and has_zarr_weights(os.path.join(name, options.get("subfolder") or "")):
                raise ArgumentError(
                    f"{name}: transformers would have to read this model itself ({reason}), "
                    "and cannot read model.zarr; convert it without compression"
                )
            self._warn(reason)
            return model_class.from_pretrained(name, *args, **options)
        self._has_memory_limits = options.get("max_memory") is not None
        stock = model_class.from_pretrained.__func__
        if not issubclass(model_class, modeling_utils.PreTrainedModel):
            # An auto class gets its own class from the first, and remote code's from the second.
            choosers = "_get_model_class", "add_generation_mixin_to_remote_model"
            replaced = {each: functools.partial(self._choose, each) for each in choosers}
            outcome = with_names(stock, **replaced)(model_class, name, *args, **options)
        else:
            call = with_names(
                stock,
                get_hf_quantizer=self._get_quantizer,
                _get_resolved_checkpoint_files=self._resolve_files,
                _get_dtype=functools.partial(self._get_dtype, model_class),
            )
            overlay = _ClassOverlay(model_class, _load_pretrained_model=self._load_model)
            with self._cleanup:
                outcome = call(overlay, name, *args, **options)
        if not self._opened:
            self._warn("transformers reads this kind of checkpoint in a way of its own")
        return outcome

    def _choose(self, chooser: str, *args: Any, **kwargs: Any) -> Any:
        chosen = getattr(auto_factory, chooser)(*args, **kwargs)
        ours = functools.partial(self.run, chosen)
        return _ClassOverlay(chosen, from_pretrained=ours, __module__=chosen.__module__)

    def _get_quantizer(self, *args: Any, **kwargs: Any) -> Any:
        found = modeling_utils.get_hf_quantizer(*args, **kwargs)
        self._quantizer, _, self._device_map = found
        if self._quantizer is not None and (reason := quantised.obstacle(self._quantizer)):
            offloading.refuse_if_active(self._name, reason)
        return found

    def _resolve_files(self, **where: Any) -> Any:
        name = where["pretrained_model_name_or_path"]
        folder = os.path.join(name or "", where["download_kwargs"].get("subfolder") or "")
        is_usual = name == self._name and not where.get("transformers_explicit_filename")
        if self._streamed is not None and is_usual:
            found = [self._streamed.path], None
        elif self._bucket:
            raise cannot_stream(self._bucket, "its configuration names other weights")
        elif name and not where["variant"] and has_zarr_weights(folder):
            found = [folder], None
        else:
            found = modeling_utils._get_resolved_checkpoint_files(**where)
        self._files = found[0] or []
        return found

    def _open(self, files: list[str]) -> BatchedReads | None:
        is_pickled = os.path.isfile(files[0]) and not files[0].endswith(".safetensors")
        if is_pickled and not all(map(zipfile.is_zipfile, files)):
            self._warn("its files are not in the zip format of torch 1.6 and later")
            return None
        try:
            streamed = self._streamed
            checkpoint, *more = (
                [streamed] if streamed and files == [streamed.path] else open_files(files)
            )
        except (FormatError, UnsupportedError) as error:
            if not is_pickled:
                raise
            self._warn(str(error))
            return None
        if more:
            self._warn("its files repeat a name")
            return None
        reads = BatchedReads(checkpoint)
        self._cleanup.callback(reads.close)
        return reads

    def _reads_of(self, files: list[str] | None) -> BatchedReads | None:
        key = tuple(map(os.fspath, files or ()))
        if key and key not in self._opened:
            self._opened[key] = self._open(list(key))
        return self._opened.get(key)

    def _get_dtype(self, model_class: type, *args: Any, **kwargs: Any) -> Any:
        """The last step before the model is built."""
        reads = self._reads_of(self._files)
        call = inspect.signature(modeling_utils._get_dtype).bind(*args, **kwargs)
        if reads is not None and (
            reads.checkpoint.format == "zarr" or reads.checkpoint is self._streamed
        ):
            call.arguments["state_dict"] = weights.placeholders(reads.checkpoint)
        config, dtype = modeling_utils._get_dtype(*call.args, **call.kwargs)
        is_rationed = offloading.is_active() or self._has_memory_limits
        if reads is not None and not is_rationed:
            weights.start_early(reads, model_class, config, self._device_map, self._quantizer)
        return config, dtype

    def _load_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # `load_adapter` goes through the instance.
        self._cleanup.enter_context(with_attributes(model, _load_pretrained_model=self._load))
        return self._load(model, *args, **kwargs)

    def _load(
        self, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any
    ) -> Any:
        reads = self._reads_of(checkpoint_files) if state_dict is None else None
        if reads is not None:
            return weights.load_weights(reads, model, checkpoint_files, load_config, **more)
        stock = modeling_utils.PreTrainedModel._load_pretrained_model
        return stock(model, state_dict, checkpoint_files, load_config, **more)
