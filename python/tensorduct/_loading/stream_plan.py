"""What a stream is to deliver, whether one process reads it or a group does."""

from typing import NamedTuple

from .._engine.paths import Paths
from .._engine.sizes import size_in_bytes
from . import tensor_specs
from .catalog import Agreement, Catalog, opened
from .new_tensors import Allocators
from .options import LoadOptions
from .tensor_specs import TensorSpec


class StreamPlan(NamedTuple):
    catalog: Catalog
    specs: list[TensorSpec]
    options: LoadOptions
    """Without the progress callback, which follows the whole stream and not each of its jobs."""
    allocators: Allocators
    budget: int


def plan_stream(
    source: Paths | Catalog, options: LoadOptions, agree: Agreement = None
) -> StreamPlan:
    with opened(source, options.storage_options, options.part, agree) as given:
        catalog = given.as_opened()
        specs = list(tensor_specs.choose(catalog, options))
    budget = size_in_bytes(f"{catalog.path}: budget", options.budget, 1)
    allocators = Allocators(catalog, options)
    return StreamPlan(catalog, specs, options._replace(progress=None), allocators, budget)
