"""An array of strings in a store that is open for writing. zarr-python encodes its chunks."""

from __future__ import annotations

import errno
import json
import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _native
from .._errors import ArgumentError, Error, SliceError, StorageError, UnsupportedError
from .._frameworks.base import Shape
from .._loading import indexing
from . import labels, values
from .array import lengths_of
from .attributes import Attributes, text_of
from .catalog import StoreCatalog, layout_of
from .description import MASK_KEYS

_TYPES = "string", "fixed_length_utf32", "null_terminated_bytes", "variable_length_bytes", "bytes"
_MOST_ATTEMPTS = 100


def holds_strings(metadata: Mapping[str, Any]) -> bool:
    if "data_type" in metadata:
        kind = metadata["data_type"]
        return (kind.get("name") if isinstance(kind, dict) else kind) in _TYPES
    codecs = {each.get("id") for each in metadata.get("filters") or ()}
    return str(metadata.get("dtype"))[1:2] in ("S", "U") or bool(
        codecs & {"vlen-utf8", "vlen-bytes"}
    )


def _missing(objects: Any) -> str | None:
    """What xarray masks, in an array of text."""
    stated = (objects.attributes.get(key) for key in MASK_KEYS if not objects.holds_bytes)
    return next((each for each in stated if isinstance(each, str)), None)


def _checked(value: Any, dtype: Any, are_bytes: bool, missing: str | None) -> Any:
    """zarr-python would cut a long string short, turn a number into text, and drop a mask."""
    import numpy

    value = value.compute() if hasattr(value, "__dask_graph__") else value
    given = numpy.asarray(value, object)
    if values.has_masked(value):
        if missing is None:
            raise ArgumentError("some are masked, and it has no missing_value to stand for them")
        given = numpy.where(value.mask, numpy.array(missing, object), given)
    if not all(isinstance(each, bytes if are_bytes else str) for each in given.flat):
        raise ArgumentError(f"it holds only {'bytes' if are_bytes else 'text'}")
    cast = given.astype(dtype)
    if (cast.astype(object) != given).any():
        raise ArgumentError(f"its dtype {dtype} would cut these strings short")
    return cast


class StringArray:
    """Its indexing gives NumPy's strings."""

    def __init__(self, catalog: StoreCatalog, name: str) -> None:
        self._catalog, self.name = catalog, name
        self._place = f"{catalog.path.rstrip('/')}/{name}"

    def _attempt(self, call: Callable[[Any], Any]) -> Any:
        """Calls it again if another writer comes first."""
        try:
            from .zarr_objects import Objects
        except ImportError as error:
            raise UnsupportedError(f"{self._place}: strings need zarr-python 3: {error}") from None
        for attempt in range(_MOST_ATTEMPTS):
            try:
                known = list(self._catalog.layouts_of_omitted(self.name))
                objects = Objects(self._catalog, self.name)
                known += self._catalog.layouts_of_omitted(self.name)  # a thread may resize it
                if layout_of(objects.metadata) not in known:
                    break
                return call(objects)
            except StorageError as error:
                if error.errno != errno.ESTALE or attempt == _MOST_ATTEMPTS - 1:
                    raise
            except (ArgumentError, SliceError) as error:
                raise type(error)(f"{self._place}: {error}") from None
            except Error:
                raise
            except (TypeError, ValueError, IndexError) as error:
                raise ArgumentError(f"{self._place}: {error}") from error
            time.sleep(random.random() * attempt / 500)
        raise StorageError(
            errno.ESTALE,
            f"{self._place}: it was replaced or reshaped after it was opened; open it again",
        )

    @property
    def shape(self) -> Shape:
        return tuple(self._attempt(lambda objects: objects.metadata["shape"]))

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        names = self._attempt(lambda objects: objects.dimension_names)
        return None if names is None else tuple(names)

    @property
    def attributes(self) -> Attributes:
        return Attributes(self._attempt(lambda objects: objects.attributes), self._store_attributes)

    @attributes.setter
    def attributes(self, attributes: Mapping[str, Any]) -> None:
        self.attributes.replace_with(attributes)

    def _store_attributes(self, changed: dict[str, Any], removed: tuple[str, ...]) -> None:
        text = text_of(self._place, changed, "", False)
        self._catalog.change(_native.store_set_attributes, self.name, text, removed)

    def __getitem__(self, index: Any) -> Any:
        return self._attempt(lambda objects: objects.array()[index])

    def write(self, index: Any, value: Any) -> None:
        """The index holds integers, slices with a positive step, and Ellipsis."""
        import numpy

        def assign(objects: Any) -> None:
            array = objects.array()
            region = indexing.select(array.shape, index).shape
            given = values.aligned(
                labels.labelled(value), array.shape, index, objects.dimension_names
            )
            cast = _checked(given, array.dtype, objects.holds_bytes, _missing(objects))
            values.check_within(array.shape, index, region, cast.shape)
            array[index] = numpy.broadcast_to(cast, region) if region else cast.reshape(()).item()

        self._attempt(assign)

    __setitem__ = write

    def resize(self, shape: int | Iterable[int]) -> None:
        """New elements have its missing_value, or else its fill value, which is usually empty."""
        lengths = lengths_of(self._place, "the shape", shape)

        def clear(objects: Any, smaller: Shape, larger: Shape) -> None:
            array = objects.array(larger)
            blank = _missing(objects) or array.fill_value or (b"" if objects.holds_bytes else "")
            for axis, length in enumerate(smaller):
                if length < larger[axis] and array.size:
                    array[(*[slice(None)] * axis, slice(length, None))] = blank

        def reshape(objects: Any) -> None:
            old = tuple(objects.metadata["shape"])
            if len(old) != len(lengths):
                raise ArgumentError(f"it has {len(old)} axes, but the new shape has {len(lengths)}")
            objects.must_keep_shape = True
            clear(objects, old, lengths)
            metadata = {**objects.metadata, "shape": list(lengths)}
            known = self._catalog.layouts_of_omitted(self.name)
            known.append(layout_of(metadata))
            objects.set_document(json.dumps(metadata).encode())
            del known[:-1]
            clear(objects, lengths, old)

        self._attempt(reshape)

    def __repr__(self) -> str:
        return f"<StringArray {self.name!r} {list(self.shape)}>"
