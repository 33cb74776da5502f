"""`offload`."""

from typing import Any, TypeVar

from .._engine.sizes import size_in_bytes
from .._errors import ArgumentError
from .._in_place.matching import Rename
from .._loading.catalog import opened
from .._loading.checkpoint import Source, unwrapped
from .._loading.remote_options import StorageOptions

Model = TypeVar("Model")


def offload(
    model: Model,
    path: Source,
    device: Any,
    budget: int | str,
    *,
    pinned: int | str = 0,
    strict: bool = True,
    rename: Rename = None,
    part: str | None = None,
    storage_options: StorageOptions = None,
) -> Model:
    """Make a torch module run with its weights in their files, and return it.

    The weights are read ahead of their use, and as many as fit stay in memory. So does one
    that is written to. The files stay open for as long as the model lives.

    Args:
        model: A module on any device, "meta" included. Its dtypes are kept.
        path: As for `load_into`. Stored tensors that the model lacks are ignored.
        device: Where the model runs: a GPU or the CPU.
        budget: The most memory that its parameters and buffers take, in bytes or such as "4GB".
        pinned: The most pinned host memory for weights that do not stay on the GPU. They are read
            once, and then copied in each pass with no CPU work. It is ignored on the CPU.
        strict: Whether it is an error if no file holds a tensor of the model's `state_dict`. If
            not, that tensor keeps its values, and stays in memory.

    The other arguments are those of `load_into`.
    """
    import torch

    from .._frameworks.torch_adapter import resolve_device
    from .install import install, slots_of
    from .pairing import pair

    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model must be a torch module, not {type(model)}")
    nbytes, place = size_in_bytes("budget", budget, 0), resolve_device(device)
    pinned_bytes = size_in_bytes("pinned", pinned, 0)
    with opened(unwrapped(path), storage_options, part) as given:
        catalog = given.as_opened()
    slots = slots_of(model)
    pair(model, slots, catalog, place, strict, rename)
    install([model], slots, place, nbytes, pinned_bytes)
    return model
