"""Fills a table from a kerchunk references file, which maps Zarr's keys to data or to ranges."""

from __future__ import annotations

import base64
import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from .. import _native
from .._errors import Error, FormatError, LimitError
from . import templates
from .table import WHOLE_FILE, Chunks, Table

_MOST_BYTES = 2_000_000_000
_MOST_DOCUMENT_BYTES = 100_000_000
_DOCUMENTS = "zarr.json", ".zarray", ".zgroup"  # in order of precedence
_OTHER_KEYS = ".zattrs", ".zmetadata"
# What JSON of another form than the specification's leads to.
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class Targets(Protocol):
    """The files that the references name."""

    def add(self, urls: Iterable[str]) -> dict[str, int]:
        """Adds them to the table, and gives their numbers."""

    def open(self, url: str) -> Table:
        """One that has been added, to read metadata from it."""


@contextmanager
def _naming_damage(subject: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if isinstance(error, OSError) or str(error).startswith(subject):
            raise
        raise type(error)(f"{subject}: {error}") from None
    except _DAMAGE as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise FormatError(f"{subject}: the references are damaged: {cause}") from error


def _read(table: Table, offset: int, nbytes: int, most_bytes: int) -> bytes:
    if nbytes > most_bytes:
        raise LimitError(f"{table.path}: its {nbytes} bytes are over the limit of {most_bytes}")
    return _native.table_read(table.handle, offset, nbytes)


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    """Either version, as version 0."""
    if "version" not in document and not isinstance(document.get("refs"), dict):
        return document
    if document.get("version", 1) != 1:
        raise ValueError(f"their version is {document['version']!r}, not 0 or 1")
    names, references = document.get("templates") or {}, document.get("refs") or {}
    if names:
        render = functools.cache(functools.partial(templates.render, names=names))
        for value in references.values():
            if isinstance(value, list) and value and "{{" in str(value[0]):
                value[0] = render(value[0])
    references.update(templates.generate(document.get("gen") or [], names))
    flat: dict[str, Any] = references
    return flat


def _url_of(key: str, reference: list[Any]) -> str:
    url, *place = reference or [None]
    is_place = len(place) in (0, 2) and all(type(n) is int and 0 <= n < 2**63 for n in place)
    if not (isinstance(url, str) and url and "\0" not in url and is_place):
        raise ValueError(f"{key!r} must be [url] or [url, offset, length]")
    return url


def _inline_bytes(value: Any) -> bytes:
    if isinstance(value, dict):
        return json.dumps(value).encode()
    if value.startswith("base64:"):
        return base64.b64decode(value.removeprefix("base64:"), validate=True)
    data: bytes = value.encode()
    return data


def _bytes_of(value: Any, targets: Targets, most_bytes: int) -> bytes:
    if isinstance(value, list):
        file = targets.open(value[0])
        offset, nbytes = value[1:] or (0, file.size)
        return _read(file, offset, nbytes, most_bytes)
    return _inline_bytes(value)


def _chunk_counts(metadata: str) -> list[int] | None:
    """Along each axis. None for a group, and for what the library will refuse or omit."""
    try:
        fields = json.loads(metadata)
        chunks = fields.get("chunk_grid", {}).get("configuration", {}).get("chunk_shape")
        pairs = zip(fields["shape"], fields["chunks"] if chunks is None else chunks, strict=True)
        return [-(-int(length) // max(int(each), 1)) for length, each in pairs]
    except _DAMAGE:
        return None


def _index_of(key: str, counts: list[int]) -> int | None:
    """None for a chunk beyond the shape, as an array that has shrunk leaves them."""
    places = key.replace("/", ".").split(".")
    places = places[1:] if places[0] == "c" else [] if places == ["0"] and not counts else places
    if len(places) != len(counts) or not all(map(str.isdecimal, places)):
        raise ValueError(f"{key!r} is not the key of a chunk with {len(counts)} axes")
    index = 0
    for place, count in zip(map(int, places), counts, strict=True):
        if place >= count:
            return None
        index = index * count + place
    return index


def _list_chunks(
    subject: str, entries: list[tuple[str, Any]], counts: list[int], numbers: dict[str, int]
) -> Chunks:
    chunks = Chunks()
    with _naming_damage(subject):
        for key, value in entries:
            if (index := _index_of(key, counts)) is None:
                continue
            if isinstance(value, list):
                offset, nbytes = value[1:] or (0, WHOLE_FILE)
                chunks.add(index, offset, nbytes, numbers[value[0]])
            else:
                chunks.add_inline(index, _inline_bytes(value))
    return chunks


def _find_nodes(references: dict[str, Any]) -> dict[str, str]:
    """The key of each node's document."""
    nodes: dict[str, str] = {}
    for document in _DOCUMENTS:
        for key in references:
            if key.endswith(document) and key.rpartition("/")[2] == document:
                nodes.setdefault(key.rpartition("/")[0], key)
    if not nodes:
        raise ValueError("they describe no Zarr array or group")
    return nodes


def _group_by_node(
    references: dict[str, Any], nodes: dict[str, str]
) -> dict[str, list[tuple[str, Any]]]:
    entries = defaultdict(list)
    for key, value in references.items():
        owner, _, last = key.rpartition("/")
        if last in _DOCUMENTS or last in _OTHER_KEYS:
            continue
        while owner and owner not in nodes:
            owner = owner.rpartition("/")[0]
        entries[owner].append((key[len(owner) + bool(owner) :], value))
    return entries


class References:
    """What zarr-python needs to describe the arrays, and to read those that the library omits."""

    def __init__(self, path: str, targets: Targets) -> None:
        self._path, self._targets = path, targets
        self.documents: dict[str, bytes] = {}
        self.chunks: dict[str, Any] = {}

    def add_document(self, key: str, value: Any) -> str:
        self.documents[key] = _bytes_of(value, self._targets, _MOST_DOCUMENT_BYTES)
        return self.documents[key].decode()

    def read(self, key: str) -> bytes | None:
        if key not in self.chunks:
            return self.documents.get(key)
        with _naming_damage(self._path):
            return _bytes_of(self.chunks[key], self._targets, _MOST_BYTES)


def open(table: Table, targets: Targets) -> tuple[_native.CheckpointHandle, References]:
    kept = References(table.path, targets)
    with _naming_damage(table.path):
        references = _flatten(json.loads(_read(table, 0, table.size, _MOST_BYTES)))
        urls = (_url_of(key, each) for key, each in references.items() if isinstance(each, list))
        numbers = targets.add(dict.fromkeys(urls))
        nodes = _find_nodes(references)
        entries = _group_by_node(references, nodes)
        for name, key in sorted(nodes.items()):
            metadata = kept.add_document(key, references[key])
            attributes_key = f"{name}/.zattrs".removeprefix("/")
            attributes = references.get(attributes_key)
            counts = _chunk_counts(metadata)
            subject = f"{table.path}: the array {name!r}"
            lister = functools.partial(_list_chunks, subject, entries[name], counts or [], numbers)
            table.add(
                name,
                metadata,
                None if attributes is None else kept.add_document(attributes_key, attributes),
                # A lone chunk may be a plain range, which the library must know at once.
                chunks=None if counts is None else lister() if math.prod(counts) == 1 else lister,
            )
    handle = table.open("kerchunk")
    for name, _, problem in _native.nodes(handle):
        if problem:
            kept.chunks.update((f"{name}/{key}", value) for key, value in entries[name])
    return handle, kept
