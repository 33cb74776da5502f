"""`ModelMixin.from_pretrained`, whose reading starts while the model is built."""

import os
from contextlib import suppress
from typing import Any

import torch
from diffusers.models import model_loading_utils, modeling_utils

from .._errors import ArgumentError, Error
from .._frameworks.torch_adapter import torch_dtype
from .._integration.file_lists import complete, has_zarr_weights
from .._integration.substitution import Overlay, with_names
from .._loading.checkpoint import Checkpoint, catalog_of
from .._offloading import pretrained as offloading
from ._early_reads import reading_early
from ._stock import call_with_names, hand_over
from ._weights import Place, Weights, is_served, place_of

_STOCK: Any = modeling_utils.ModelMixin
_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"
_UNSERVED_OPTIONS = "quantization_config", "parallel_config", "use_flashpack"
# With these, diffusers does not simply take the tensors that it is given.
_VALUE_OPTIONS = "offload_state_dict", "ignore_mismatched_sizes"
_REPLACED_NAMES = (
    "_caching_allocator_warmup",
    "_fetch_index_file",
    "_get_checkpoint_shard_files",
    "_get_model_file",
    "load_state_dict",
)


def _dtype_of(name: str, dtype: Any, kept_in_float32: Any) -> Any:
    """Of a floating-point tensor, when the call has a dtype."""
    return torch.float32 if set(kept_in_float32 or ()) & set(name.split(".")) else dtype


def _places_in(
    model: Any, weights: Weights, stored_as: dict[str, str], options: dict[str, Any]
) -> dict[str, Place]:
    """By stored name, and by the rules of `load_model_dict_into_meta`."""
    dtype, kept, places = options["dtype"], options["keep_in_fp32_modules"], {}
    for name, present in model.state_dict().items():
        if name in stored_as:
            stored, wanted = weights.stored_dtype(stored_as[name]), present.dtype
            if dtype is not None and stored.is_floating_point:
                wanted = _dtype_of(name, dtype, kept)
            device = model_loading_utils._determine_param_device(name, options["device_map"])
            if weights.stored_shape(stored_as[name]) != present.shape:
                device = "disk"  # so it stays on the host, since diffusers drops or refuses it
            places[stored_as[name]] = place_of(stored, device, wanted)
    return places


def _offloaded(weights: Weights, places: dict[str, Place]) -> dict[str, torch.Tensor]:
    catalog = catalog_of(weights.checkpoint).as_opened()
    return {
        name: offloading.stored_tensor(catalog, name, torch_dtype(place.dtype))
        for name, place in places.items()
    }


def _holds(model: Any, state: dict[str, torch.Tensor]) -> bool:
    """Whether it has these very tensors, and no copies of them."""
    present = model.state_dict()
    return all(present[name].data_ptr() == each.data_ptr() for name, each in state.items())


def _obstacle(cls: Any, keywords: dict[str, Any]) -> str | None:
    """Why the stock code must read the weights, as far as the arguments tell."""
    if not all(hasattr(modeling_utils, name) for name in _REPLACED_NAMES):
        return "this version of diffusers loads in another way"
    if given := [key for key in _UNSERVED_OPTIONS if keywords.get(key)]:
        return f"it is given {given[0]}"
    if not keywords.get("low_cpu_mem_usage", True) or not modeling_utils.is_accelerate_available():
        return "low_cpu_mem_usage is off, or accelerate is not installed"
    methods = "_load_pretrained_model", "_fix_state_dict_keys_on_load"
    if any(name in vars(each) for each in cls.__mro__ if each is not _STOCK for name in methods):
        return f"{cls.__name__} has loading code of its own"
    device_map = keywords.get("device_map")
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    if others := [
        each for each in devices if not (each in (None, "disk", *_STRATEGIES) or is_served(each))
    ]:
        return f"it goes to {others[0]}"
    return None


class _Call:
    """One call. Its methods replace those of diffusers' that find and read the weights."""

    def __init__(self, cls: Any, name: Any, keywords: dict[str, Any]) -> None:
        self._cls, self._name, self._keywords = cls, name, keywords
        folder = os.path.join(name, keywords.get("subfolder") or "")
        self._is_zarr = not keywords.get("variant") and has_zarr_weights(folder)
        self._files = [folder] if self._is_zarr else []
        self._weights: Weights | None = None
        self._reason: object = None
        """Why there are no `_weights`, until that has been said."""

    def run(self) -> Any:
        if reason := _obstacle(self._cls, self._keywords):
            self._hand_over(reason)
            stock = _STOCK.from_pretrained.__func__
            return stock(self._cls, self._name, **self._keywords)
        cls = Overlay(self._cls, from_config=self._build, _load_pretrained_model=self._fill)
        names: dict[str, Any] = {
            "_get_model_file": self._find_file,
            "_get_checkpoint_shard_files": self._find_shards,
            "load_state_dict": self._list_tensors,
        }
        if self._is_zarr:
            names["_fetch_index_file"] = lambda **_: None
        try:
            return call_with_names(_STOCK.from_pretrained, cls, self._name, self._keywords, **names)
        finally:
            if self._weights is not None:
                self._weights.clear()
                self._weights.checkpoint.close()

    def _hand_over(self, reason: object) -> None:
        if self._is_zarr:
            raise ArgumentError(
                f"{self._files[0]}: diffusers would have to read this model itself ({reason}), "
                "and cannot read model.zarr; convert it without compression"
            )
        hand_over(os.path.join(self._name, self._keywords.get("subfolder") or ""), reason)

    def _find_file(self, *arguments: Any, **options: Any) -> Any:
        if not self._is_zarr:
            self._files = [modeling_utils._get_model_file(*arguments, **options)]
        return self._files[0]

    def _find_shards(self, *arguments: Any, **options: Any) -> Any:
        self._files, metadata = modeling_utils._get_checkpoint_shard_files(*arguments, **options)
        return self._files, metadata

    def _build(self, config: Any, **changes: Any) -> Any:
        """diffusers has found the files, and has made the model's dtype the default. An error here
        would leave it so."""
        likely: dict[str, Place] = {}
        self._reason = "it is quantised" if config.get("quantization_config") else None
        if self._reason is None:
            try:
                checkpoint = complete(Checkpoint(self._files[0] if self._is_zarr else self._files))
            except Error as error:  # if the files are at fault, the stock code raises its own
                self._reason = error
            else:
                may_map = not self._keywords.get("disable_mmap")
                self._weights = Weights(checkpoint, may_map)
                with suppress(Error):  # which comes again, if it is more than a wrong guess
                    likely = self._likely_places(self._weights)
        if self._weights is None or not likely:
            return self._cls.from_config(config, **changes)
        with reading_early(self._weights, likely):
            return self._cls.from_config(config, **changes)

    def _likely_places(self, weights: Weights) -> dict[str, Place]:
        """Empty if the devices depend on the model, or the weights are to stay in their files."""
        device = self._keywords.get("device_map")
        if isinstance(device, dict):
            device = device[""] if device.keys() == {""} else "auto"
        if device in _STRATEGIES or offloading.is_active():
            return {}
        given = self._keywords.get("dtype") or self._keywords.get("torch_dtype")
        kept = self._cls._keep_in_fp32_modules if given else None
        dtype = given if isinstance(given, torch.dtype) else torch.get_default_dtype()
        places = {}
        for name in weights.checkpoint:
            stored = weights.stored_dtype(name)
            wanted = _dtype_of(name, dtype, kept) if stored.is_floating_point else stored
            places[name] = place_of(stored, "cpu" if device is None else device, wanted)
        return places

    def _list_tensors(self, file: Any, **options: Any) -> Any:
        """Gives the stored names in place of values, since diffusers goes on to rename some."""
        if self._weights is not None:
            return {name: name for name in self._weights.checkpoint}
        self._report_reason()
        return modeling_utils.load_state_dict(file, **options)

    def _report_reason(self) -> None:
        reason, self._reason = self._reason, None
        if reason is not None:
            self._hand_over(reason)

    def _fill(self, model: Any, listed: Any, *arguments: Any, **options: Any) -> Any:
        weights = self._weights
        if weights is None:
            self._report_reason()
            return self._cls._load_pretrained_model(model, listed, *arguments, **options)
        stored_as = listed or {name: name for name in weights.checkpoint}
        places = _places_in(model, weights, stored_as, options)
        tensors = _offloaded(weights, places) if offloading.is_active() else weights.start(places)
        state = {name: tensors[stored] for name, stored in stored_as.items() if stored in places}
        # The warm-up would allocate half of the model once more.
        assign = with_names(
            _STOCK._load_pretrained_model.__func__, _caching_allocator_warmup=lambda *_, **__: None
        )
        options["is_parallel_loading_enabled"] = False
        try:
            # Usually diffusers only wraps each tensor in a parameter, which needs no values yet.
            is_final = all(place.is_final for place in places.values())
            is_loading = not offloading.is_active()
            if is_loading and is_final and not any(map(options.get, _VALUE_OPTIONS)):
                outcome = assign(self._cls, model, state, *arguments, **options)
                weights.wait()
                if _holds(model, state):
                    return outcome
            weights.wait()
            return assign(self._cls, model, state, *arguments, **options)
        finally:
            state.clear()


def load_model(cls: Any, name: Any, /, **keywords: Any) -> Any:
    return _Call(cls, name, keywords).run()
