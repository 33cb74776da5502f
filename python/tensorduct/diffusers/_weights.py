"""A model's weights on their way to the devices and dtypes that diffusers would give them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._engine.job import Job, Tally
from .._frameworks.torch_adapter import resolve_device, torch_dtype
from .._integration.torch_mapping import Mappings
from .._loading import name_rules, new_tensors, tensor_specs
from .._loading.checkpoint import Checkpoint, catalog_of
from .._loading.options import LoadOptions


class Place(NamedTuple):
    device: torch.device
    dtype: str
    is_final: bool = True


def is_served(device: Any) -> bool:
    if isinstance(device, int):  # of whichever accelerator there is
        return torch.cuda.is_available()
    return str(device).partition(":")[0] in ("cpu", "cuda")


def place_of(stored_dtype: torch.dtype, device: Any, dtype: torch.dtype) -> Place:
    """diffusers takes from the host what the engine cannot cast, or cannot put on its device."""
    stored, wanted = (str(each).removeprefix("torch.") for each in (stored_dtype, dtype))
    if not is_served(device) or not name_rules.can_deliver(stored, wanted):
        return Place(torch.device("cpu"), stored, is_final=False)
    return Place(resolve_device(device), wanted)


class Weights:
    """Tensors are handed out before they are filled. Call `wait` before anything reads them."""

    def __init__(self, checkpoint: Checkpoint, may_map: bool) -> None:
        self.checkpoint, self._may_map, self._tally = checkpoint, may_map, Tally()
        self._mappings: Mappings | None = None
        self._jobs: list[Job[Any]] = []
        self._places: dict[str, Place] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def _mapped(self, name: str, place: Place) -> torch.Tensor | None:
        """As in the stock call, a tensor that needs no copy is a mapping of its file."""
        is_as_stored = place.dtype == catalog_of(self.checkpoint).entries[name][1]
        if not (self._may_map and place.device.type == "cpu" and is_as_stored):
            return None
        self._mappings = self._mappings or Mappings(self.checkpoint)
        return self._mappings.view(self.checkpoint[name])

    def start(self, places: Mapping[str, Place]) -> Mapping[str, torch.Tensor]:
        """Keeps what an earlier call has started for the same places, and first frees the rest."""
        if wrong := [name for name, place in self._places.items() if places.get(name) != place]:
            if len(wrong) < len(self._places):
                self.wait()
            self._stop()
            for name in wrong:
                del self._tensors[name], self._places[name]
        catalog, specs = catalog_of(self.checkpoint), []
        new = {name: places[name] for name in catalog.entries if name in places}
        new = {name: place for name, place in new.items() if name not in self._places}
        for name, place in new.items():
            if (mapped := self._mapped(name, place)) is not None:
                self._tensors[name] = mapped
            else:
                specs.append(tensor_specs.narrowed(catalog, name, ..., place.dtype, place.device))
        if specs:
            options = LoadOptions("cpu")
            allocators, unfilled = new_tensors.Allocators(catalog, options), dict[str, Any]()
            self._jobs.append(new_tensors.start(catalog, specs, options, allocators, unfilled))
            self._tensors |= unfilled
        self._places |= new
        return self._tensors

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch_dtype(catalog_of(self.checkpoint).entries[name][1])

    def stored_shape(self, name: str) -> tuple[int, ...]:
        return catalog_of(self.checkpoint).entries[name][2]

    def nbytes_of(self, name: str, place: Place) -> int:
        return math.prod(self.stored_shape(name)) * torch_dtype(place.dtype).itemsize

    def wait(self) -> None:
        while self._jobs:
            self._tally.wait(self._jobs.pop(0))

    def _stop(self) -> None:
        while self._jobs:
            self._jobs.pop().abandon()

    def clear(self) -> None:
        """Cancel what is running, and let go of the memory."""
        self._stop()
        self._tensors.clear()
        self._places.clear()
