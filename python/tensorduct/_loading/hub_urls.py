"""hf:// URLs as text. The library resolves and reads them."""

import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import ArgumentError

_URL = re.compile(
    r"hf://(?:(models|datasets|spaces)/)?([\w.-]+/[\w.-]+)"
    r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?",
    re.IGNORECASE | re.DOTALL,
)


class HubUrl(NamedTuple):
    kind: str
    name: str
    revision: str
    path: str

    @property
    def reference(self) -> str:
        """The same for URLs that must get the same commit."""
        return f"{self.kind}/{self.name}@{self.revision}"


def parse(path: object) -> HubUrl | None:
    if not (found := isinstance(path, str) and _URL.fullmatch(path)):
        return None
    kind, name, revision, inner = found.groups("")
    return HubUrl(kind or "models", name, urllib.parse.unquote(revision) or "main", inner)


def pinned(path: str, commits: Mapping[str, str]) -> str:
    """With the commit that its reference has there, if any."""
    if not (url := parse(path)) or url.reference not in commits:
        return path
    return f"hf://{url.kind}/{url.name}@{commits[url.reference]}/{url.path}"


def for_from_pretrained(path: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The name and the keywords by which Hugging Face's libraries know that model."""
    if not (url := parse(path)):
        return path, keywords
    if url.kind != "models":
        raise ArgumentError(f"{path}: from_pretrained takes only the repository of a model")
    if re.search(r"\.(safetensors|bin|pt|pth|ckpt|gguf|json)$", url.path):
        raise ArgumentError(
            f"{path}: from_pretrained takes a folder, and this names a file; leave out its name"
        )
    named = {"revision": url.revision} if "@" in path.removesuffix(url.path) else {}
    named |= {"subfolder": url.path.strip("/")} if url.path.strip("/") else {}
    for key, value in named.items():
        if keywords.get(key) not in (None, "", value):
            raise ArgumentError(f"{path}: the URL and the argument `{key}` differ")
    return url.name, keywords | named
