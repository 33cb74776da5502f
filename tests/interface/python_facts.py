"""What a Python program relies on: the names in `__all__`, their members and their signatures."""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap

import tensorduct

# Only the package makes these, so their constructors are free to change.
HANDED_OUT = {
    "Checkpoint",
    "FilesBufferOnDevice",
    "Future",
    "Reason",
    "Report",
    "Settings",
    "StoredTensor",
}
SET_BY_XARRAY = "open_dataset_parameters"
PROTOCOLS = {
    f"__{name}__"
    for name in ("enter", "exit", "getitem", "iter", "len", "contains", "array", "reduce")
}


def default_of(value):
    """Sentinels and other objects have no lasting text."""
    is_plain = isinstance(value, bool | int | float | str | tuple | None)
    return repr(value) if is_plain and not isinstance(value, enum.Enum) else "..."


def signature_of(function):
    """As it is written, without the annotations."""
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
    ]
    defaults = (
        default_of(each.default)
        for each in signature.parameters.values()
        if each.default is not each.empty
    )
    text = str(inspect.Signature(bare))
    return re.sub("=0", lambda _: f"={next(defaults)}", text)


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "tensorduct"


def assigned_attributes(constructor):
    if not inspect.isfunction(constructor) or constructor.__code__.co_filename.startswith("<"):
        return []  # there is none, or a dataclass made it
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]


def members_of(kind):
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        assigned = assigned_attributes(vars(base).get("__init__"))
        attributes = [*inspect.get_annotations(base), *assigned]
        members |= dict.fromkeys(attributes) | dict(vars(base))
    members.pop(SET_BY_XARRAY, None)
    constructor = set() if kind.__name__ in HANDED_OUT else {"__init__"}
    for name, member in members.items():
        if not name.startswith("_") or name in PROTOCOLS | constructor:
            is_method = isinstance(member, staticmethod | classmethod) or inspect.isfunction(member)
            yield name, signature_of(getattr(kind, name)) if is_method else "attribute"


def of_thing(name, thing):
    if not inspect.isclass(thing):
        return {f"Python {name}": signature_of(thing)}
    facts = {f"Python {name}": "class"}
    for base in thing.__mro__[1:-1]:
        # Frameworks rearrange their own classes.
        is_lasting = base.__module__ in ("builtins", "collections.abc", "concurrent.futures._base")
        if is_lasting or base.__name__ in tensorduct.__all__:
            facts[f"Python {name} is a {base.__module__}.{base.__name__}"] = "base"
    if hasattr(thing, "_fields"):
        facts[f"Python {name} unpacks"] = list(thing._fields)
    return facts | {f"Python {name}.{member}": fact for member, fact in members_of(thing)}


def of_package():
    names = (each.name for each in pkgutil.iter_modules(tensorduct.__path__))
    modules = ["tensorduct", *(f"tensorduct.{name}" for name in names if not name.startswith("_"))]
    facts = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                facts |= of_thing(f"{module.__name__}.{name}", thing)
    return facts
