"""Reading while the model is built, before it is known which stored tensors it uses."""

import bisect
import itertools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch

from .._errors import Error
from ._weights import Place, Weights

# Of the parameters made so far, since some may be cast to a narrower dtype, or dropped again.
_SHARE = 1 / 2
# A few large jobs need fewer calls to the driver's allocator than many small ones.
_GROWTH = 4


@contextmanager
def reading_early(weights: Weights, likely: Mapping[str, Place]) -> Iterator[None]:
    """Reads no more bytes than the parameters that this thread has made will take. So a wrong
    guess, which is freed before the rest is read, cannot raise the peak of memory."""
    places, thread = list(likely.items()), threading.get_ident()
    ends = list(itertools.accumulate(weights.nbytes_of(*each) for each in places))
    made = next_start = 0

    def count(_module: object, _name: str, parameter: torch.Tensor) -> None:
        nonlocal made, next_start
        # accelerate moves a new parameter to meta afterwards, so one that is there already is tied.
        is_new = type(parameter) is torch.nn.Parameter and not parameter.is_meta
        if not is_new or threading.get_ident() != thread:
            return
        made += parameter.nbytes
        if made >= next_start and (fitting := bisect.bisect(ends, made * _SHARE)):
            next_start = made * _GROWTH
            with suppress(Error):  # which comes again, if it is more than a wrong guess
                weights.start(dict(places[:fitting]))

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield
