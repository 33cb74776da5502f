"""Calling diffusers' own loading code."""

import inspect
import logging
from typing import Any

from huggingface_hub.utils import validate_hf_hub_args

from .._integration.substitution import with_names
from .._offloading.pretrained import refuse_if_active

_log = logging.getLogger("tensorduct")


def hand_over(name: Any, reason: object) -> None:
    refuse_if_active(name, reason)
    _log.warning("%s is left to diffusers: %s", name, str(reason))


def call_with_names(
    method: Any, cls: Any, name: Any, keywords: dict[str, Any], /, **names: Any
) -> Any:
    """Call a `from_pretrained` for `cls`, with these of its global names replaced."""
    copy = with_names(inspect.unwrap(method.__func__), **names)
    return validate_hf_hub_args(copy)(cls, name, **keywords)
