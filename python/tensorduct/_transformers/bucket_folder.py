"""A model folder in a bucket, as transformers needs it: with its small files on the disk."""

import pathlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import UnsupportedError
from .._loading.bucket import Bucket

_SMALL_FILE = re.compile(r"[^/]*config[^/]*\.json|custom_generate/[^/]+\.(py|txt)|[^/]+\.py")


def cannot_stream(bucket: Bucket, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{bucket}: from_pretrained cannot stream this model, since {reason}; "
        "`tensorduct.convert` it to a local folder, and load that"
    )


@contextmanager
def small_files(bucket: Bucket) -> Iterator[str]:
    """A temporary folder with the configuration and the model's own code."""
    try:
        names = bucket.names()
    except UnsupportedError:
        raise UnsupportedError(
            f"{bucket}: from_pretrained takes the URL of a bucket or hf://, not of a web server"
        ) from None
    if "adapter_config.json" in names:
        raise cannot_stream(bucket, "it has an adapter")
    with tempfile.TemporaryDirectory(prefix="tensorduct_") as folder:
        for name in filter(_SMALL_FILE.fullmatch, names):
            path = pathlib.Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(bucket.read(name))
        yield folder
