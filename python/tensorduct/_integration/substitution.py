"""Running a library's own function with some of its names replaced.

The library still decides what each file holds, and only the calls that move tensors are ours.
Patching its module would reach other threads, so a copy of the function runs instead.
"""

import builtins
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Overlay:
    """Reads as the object or module, also to `isinstance`, except for the given attributes."""

    def __init__(self, base: object, /, **attributes: Any) -> None:
        vars(self).update(attributes, _overlaid=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._overlaid.__class__


def with_names(function: Any, **names: Any) -> Any:
    """A copy in which these globals are replaced, and so are modules of these names that it
    imports itself."""

    def import_module(name: str, *arguments: Any) -> Any:
        module = builtins.__import__(name, *arguments)
        return names.get(module.__name__, module)

    own_builtins = vars(builtins) | {"__import__": import_module}
    namespace = function.__globals__ | names | {"__builtins__": own_builtins}
    copy = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def with_attributes(instance: object, **attributes: Any) -> Iterator[None]:
    """For the trainer's own objects, never for a class or a module."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
