"""The arguments that the loading calls share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._engine.job import Progress
from .remote_options import StorageOptions

Names = Iterable[str] | None

DEFAULT_BUDGET = 2 << 30


class LoadOptions(NamedTuple):
    """As the caller gave them. `load` and `stream` explain each."""

    device: Any = None
    dtype: Any = None
    framework: str | None = None
    stream: Any = None
    route: str | None = None
    cache: str | None = None
    progress: Progress = None
    names: Names = None
    slices: Any = None
    storage_options: StorageOptions = None
    part: str | None = None
    group: Any = None
    budget: int | str = DEFAULT_BUDGET
    decode: bool = False
