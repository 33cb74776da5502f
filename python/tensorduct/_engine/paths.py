"""Paths, as callers write them."""

import os
import re
import urllib.parse
from collections.abc import Sequence

from .._errors import ArgumentError

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = Path | Sequence[Path]


def names_url(path: str) -> bool:
    """Raises for a URL that has been through pathlib, which would name a local folder."""
    if broken := re.match(r"(s3|gs|gcs|az|abfss?|https?|hf):/(?!/)", path, re.IGNORECASE):
        raise ArgumentError(
            f"{broken[1]}://: pathlib drops one of the slashes; give a URL as a string"
        )
    return bool(re.match(r"[A-Za-z0-9+]+://", path))


def path_text(path: Path) -> str:
    text = os.fsdecode(path)
    if local := re.fullmatch(r"file://(?:localhost)?(/.*)", text, re.IGNORECASE | re.DOTALL):
        return os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(local[1])))
    return text if names_url(text) else os.path.expanduser(text)
