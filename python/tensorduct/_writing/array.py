"""An array of a store that is open for writing."""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _frameworks, _native
from .._engine.future import Future
from .._engine.job import Job, Progress
from .._errors import ArgumentError, Error, UnsupportedError
from .._frameworks.base import Shape
from .._loading.catalog import Catalog
from .._loading.name_rules import ITEM_BYTES
from .._loading.stored_tensor import StoredTensor
from . import attributes as attribute_texts
from . import times, values
from .attributes import Attributes
from .catalog import StoreCatalog

# As duct_switch.
_SWITCHES = {None: 0, False: 1, True: 2}


def lengths_of(place: str, role: str, given: int | Iterable[int]) -> Shape:
    try:
        lengths = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        lengths = (-1,)
    if not all(0 <= length < 1 << 63 for length in lengths):
        raise ArgumentError(f"{place}: {role} must be whole numbers from 0 up, not {given!r}")
    return lengths


def packed(lengths: Shape) -> bytes:
    return struct.pack(f"{len(lengths)}Q", *lengths)


class WritableArray(StoredTensor):
    """A stored tensor that can be assigned to. It shows its store's resizes and attributes."""

    _catalog: StoreCatalog

    def __init__(self, catalog: StoreCatalog, name: str) -> None:
        self._catalog, self.name = catalog, name
        self._place = f"{catalog.path.rstrip('/')}/{name}" if name else catalog.path
        self._described: tuple[Catalog, StoredTensor] | None = None

    def _description(self) -> StoredTensor:
        version, described = self._catalog.version(), self._described
        if described is None or described[0] is not version:
            described = self._described = version, StoredTensor(version, self.name)
        return described[1]

    def __getattr__(self, field: str) -> Any:
        if field.startswith("__") or "_described" not in vars(self):
            raise AttributeError(field)
        return getattr(self._description(), field)

    @property
    def attributes(self) -> Attributes:
        """Changing this dictionary, or assigning another, changes the stored attributes."""
        return Attributes(self._description().attributes, self._store_attributes)

    @attributes.setter
    def attributes(self, attributes: Mapping[str, Any]) -> None:
        self.attributes.replace_with(attributes)

    def _store_attributes(self, changed: dict[str, Any], removed: tuple[str, ...]) -> None:
        dtype = self.dtype if "_FillValue" in changed else ""
        text = attribute_texts.text_of(self._place, changed, dtype, self._catalog.is_v2)
        self._catalog.change(_native.store_set_attributes, self.name, text, removed)

    def _start(
        self,
        index: Any,
        value: Any,
        encode: bool | None,
        snapshot: bool,
        stream: Any,
        progress: Progress,
    ) -> Job[None]:
        store = self._catalog.store()
        shape = _native.store_shape(store, self.name)
        try:
            if encode not in _SWITCHES:
                raise ArgumentError(f"encode must be True, False or None, not {encode!r}")
            tensor = values.as_tensor(value)
            if times.is_time(getattr(tensor, "dtype", None)):
                tensor = times.as_numbers(tensor, self.dtype, self.stored_dtype, self.attributes)
            source = _frameworks.source(tensor, stream)
            if source.dtype not in ITEM_BYTES:
                raise UnsupportedError(f"values of {source.dtype} cannot be written")
            region = values.region_of(shape, index, source)
        except Error as error:
            raise type(error)(f"{self._place}: {error}") from None
        switches = _SWITCHES[encode], _SWITCHES[bool(snapshot)]
        return Job(
            _native.store_write(store, self.name, *region, *switches), lambda: None, progress
        )

    def write(
        self,
        index: Any,
        value: Any,
        *,
        encode: bool | None = None,
        stream: Any = None,
        progress: Progress = None,
    ) -> None:
        """Store `value` at `index`, as NumPy's assignment would, and wait until it is stored.

        Args:
            index: Integers, slices, None and Ellipsis.
            value: A tensor of any framework and device, or a number, a list or dates. It is
                broadcast. Floats are rounded to the array's; no other cast may change a value.
            encode: True applies the inverse of `decode`: add_offset, scale_factor and _FillValue.
                Floats for a scaled array need True, or False if they are scaled already.
            stream: The CUDA stream whose work must run first; by default the current one.
            progress: Called with the bytes stored and the bytes in all; True draws a bar.
        """
        self._start(index, value, encode, False, stream, progress).wait()

    def write_async(
        self,
        index: Any,
        value: Any,
        *,
        encode: bool | None = None,
        snapshot: bool = True,
        stream: Any = None,
        progress: Progress = None,
    ) -> Future[None]:
        """Like `write`, but return once `value` has been copied, and may be changed.

        With `snapshot=False` it returns at once, and `value` must stay unchanged until the future
        is done. Writes that overlap take effect in the order of their calls.
        """
        job = self._start(index, value, encode, snapshot, stream, progress)
        return self._catalog.in_background(self.name, job)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.write(index, value)

    def resize(self, shape: int | Iterable[int]) -> None:
        """Change the shape, after the pending writes. New elements have the fill value."""
        lengths = lengths_of(self._place, "the shape", shape)
        self._catalog.change(_native.store_resize, self.name, packed(lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return WritableArray, (self._catalog, self.name)

    def __repr__(self) -> str:
        return f"<WritableArray {self.name!r} {self.dtype} {list(self.shape)}>"
