"""The templates and the `gen` entries of version 1 of kerchunk's references.

They are Jinja's expressions, written by a stranger. So only whole numbers and text are computed,
within bounds, and Jinja itself never sees them.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import LimitError, UnsupportedError

MOST_GENERATED = 10_000_000
_MOST_LETTERS = 4096
_EXPRESSION = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FORMAT = re.compile(r"(?:[^%]|%0?\d{0,2}[dsx%])*", re.DOTALL)


def _unsupported(text: str) -> UnsupportedError:
    return UnsupportedError(
        f"the template {text[:100]!r} needs more of Jinja than names, calls, arithmetic on whole "
        "numbers and `format`; have kerchunk write the references out in full"
    )


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> list[str | ast.expr]:
    if len(text) > _MOST_LETTERS or "{%" in text or "{#" in text:
        raise _unsupported(text)
    parts = _EXPRESSION.split(text)
    try:
        return [
            ast.parse(part.strip(), mode="eval").body if place % 2 else part
            for place, part in enumerate(parts)
        ]
    except SyntaxError:
        raise _unsupported(text) from None


def _compute(kind: type, left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int) and kind in _OPERATORS:
        return _OPERATORS[kind](left, right)
    if isinstance(left, str) and kind is ast.Add:
        return left + right
    if isinstance(left, str) and kind is ast.Mod and _FORMAT.fullmatch(left):
        return left % right
    raise NotImplementedError


def _evaluate(node: ast.expr, names: Mapping[str, Any]) -> Any:
    value: Any
    match node:
        case ast.Constant(value=int() | str()):
            value = node.value
        case ast.Name(id=name) if name in names:
            value = names[name]
        case ast.Name(id=name):
            raise ValueError(f"a template uses {name!r}, which is not defined")
        case ast.BinOp(left, ast.BitOr(), ast.Call(ast.Name(id="format"), arguments, [])):
            values = tuple(_evaluate(each, names) for each in arguments)
            value = _compute(ast.Mod, _evaluate(left, names), values)
        case ast.BinOp(left, kind, right):
            value = _compute(type(kind), _evaluate(left, names), _evaluate(right, names))
        case ast.Call(ast.Name() as template, [], keywords):
            # A template that is called sees only its arguments.
            inner = {str(each.arg): _evaluate(each.value, names) for each in keywords}
            text = _evaluate(template, names)
            if any("{{" in str(each) for each in inner.values()):
                raise NotImplementedError
            value = render(text, inner)
        case _:
            raise NotImplementedError
    if not isinstance(value, int | str | float):
        raise NotImplementedError
    if len(value) > _MOST_LETTERS if isinstance(value, str) else abs(value) >= 2**64:
        raise LimitError(f"a template gives a number over 64 bits or over {_MOST_LETTERS} letters")
    return value


def render(text: str, names: Mapping[str, Any]) -> str:
    try:
        parts = [
            part if isinstance(part, str) else str(_evaluate(part, names)) for part in _parse(text)
        ]
    except UnsupportedError:
        raise
    except NotImplementedError:
        raise _unsupported(text) from None
    if sum(map(len, parts)) > _MOST_LETTERS:
        raise LimitError(f"a template gives over {_MOST_LETTERS} letters")
    return "".join(parts)


def _values_of(dimension: Any) -> Any:
    if isinstance(dimension, list):
        return dimension
    return range(dimension.get("start", 0), dimension["stop"], dimension.get("step", 1))


def generate(entries: Any, templates: Mapping[str, str]) -> Iterator[tuple[str, list[Any]]]:
    """Yields each key with its reference."""
    spans = [
        {name: _values_of(each) for name, each in entry["dimensions"].items()} for entry in entries
    ]
    counts = [math.prod(map(len, each.values())) for each in spans]
    if sum(counts) > MOST_GENERATED:
        raise LimitError(f"it generates more references than the limit of {MOST_GENERATED}")
    for entry, span, count in zip(entries, spans, counts, strict=True):
        fields = ("offset", "length") if "offset" in entry or "length" in entry else ()
        for values in itertools.product(*span.values()) if count else ():
            names = {**templates, **dict(zip(span, values, strict=True))}
            place = [int(render(str(entry[each]), names)) for each in fields]
            yield render(entry["key"], names), [render(entry["url"], names), *place]
