"""An array of a store that is open for writing."""

from __future__ import annotations

import math
import operator
import struct
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _frameworks, _native
from .._engine.future import Future
from .._engine.job import Job, Progress
from .._errors import ArgumentError, Error, UnsupportedError
from .._frameworks.base import Shape
from .._frameworks.view import View
from .._loading.name_rules import ITEM_BYTES
from .._loading.stored_tensor import StoredTensor
from . import attributes as attribute_texts
from . import values
from .attributes import Attributes
from .catalog import StoreCatalog
from .description import MASK_KEYS, Description, are_same, numbers_of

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


def source_of(tensor: Any, encode: bool | None, stream: Any) -> View:
    if encode not in _SWITCHES:
        raise ArgumentError(f"encode must be True, False or None, not {encode!r}")
    source = _frameworks.source(tensor, stream)
    if source.dtype not in ITEM_BYTES:
        raise UnsupportedError(f"values of {source.dtype} cannot be written")
    return source


class WritableArray(StoredTensor):
    """A stored tensor that can be assigned to. It shows its store's resizes and attributes."""

    _catalog: StoreCatalog

    def __init__(self, catalog: StoreCatalog, name: str) -> None:
        self._catalog, self.name = catalog, name
        self._place = f"{catalog.path.rstrip('/')}/{name}" if name else catalog.path

    def _description(self) -> StoredTensor:
        return self._catalog.describe(self.name)

    def __getattr__(self, field: str) -> Any:
        if field.startswith("__") or "_place" not in vars(self):
            raise AttributeError(field)
        return getattr(self._description(), field)

    @property
    def attributes(self) -> Attributes:
        """Changing this dictionary, or assigning another, changes the stored attributes."""
        return Attributes(self._description().attributes, self._store_attributes)

    @attributes.setter
    def attributes(self, attributes: Mapping[str, Any]) -> None:
        self.attributes.replace_with(attributes)

    def _describe(self) -> Description:
        stored = self._description()
        fill = None if stored.fill_value is None else stored.fill_value.item()
        terms = stored.dtype, stored.stored_dtype, stored.attributes
        return Description(*terms, fill, stored.dimension_names, self._catalog.is_v2)

    def _store_attributes(self, changed: dict[str, Any], removed: tuple[str, ...]) -> None:
        dtype = self.dtype if changed.keys() & set(MASK_KEYS) else ""
        text = attribute_texts.text_of(self._place, changed, dtype, self._catalog.is_v2)
        stated = numbers_of(
            attribute_texts.with_held_masks(changed, dtype).get("_FillValue"), dtype
        )
        fill = self._describe().fill_value if stated and self._catalog.is_v2 else None
        if fill is not None and not are_same(fill, stated[0]):
            raise ArgumentError(
                f"{self._place}: version 2 masks its fill value {fill!r} in place of a _FillValue; "
                "set missing_value instead"
            )
        self._catalog.change(_native.store_set_attributes, self.name, text, removed)
        if {*changed, *removed} & {*MASK_KEYS, "scale_factor", "add_offset"}:
            self._catalog.vetted.discard(self.name)

    def _warn_of_fill_value(self) -> None:
        if self.name not in self._catalog.vetted:
            self._catalog.vetted.add(self.name)
            if self._description().attributes and (complaint := self._describe().complaint()):
                warnings.warn(f"{self._place}: {complaint}", stacklevel=4)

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
            tensor, encode = values.prepared(value, shape, index, encode, self._describe)
            source = source_of(tensor, encode, stream)
            region = values.region_of(shape, index, source)
        except Error as error:
            raise type(error)(f"{self._place}: {error}") from None
        if region.source.nbytes < math.prod(shape) * source.item_bytes:
            self._warn_of_fill_value()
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
            value: A tensor of any framework and device, or a number, a list, dates, a masked
                array or a DataArray. It is broadcast, a DataArray by its dimensions' names.
                Floats are rounded to the array's; no other cast may change a value.
            encode: True applies the inverse of `decode`: add_offset, scale_factor and _FillValue.
                Values for a scaled array need True, or False if they are scaled already.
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
        self._start(index, value, None, False, None, None).wait()

    def resize(self, shape: int | Iterable[int]) -> None:
        """Change the shape, after the pending writes. New elements are missing, if it can mark
        them so, and otherwise have the fill value."""
        lengths = lengths_of(self._place, "the shape", shape)
        self._catalog.change(_native.store_resize, self.name, packed(lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return WritableArray, (self._catalog, self.name)

    def __repr__(self) -> str:
        return f"<WritableArray {self.name!r} {self.dtype} {list(self.shape)}>"
