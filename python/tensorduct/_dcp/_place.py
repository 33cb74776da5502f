"""The `path` and `storage_options` of the reader and the writer."""

import inspect
from typing import Any

from .._loading.bucket import Bucket, is_url
from .._loading.remote_options import StorageOptions
from ._bucket_folder import BucketFolder
from ._folder import Folder
from ._local_folder import LocalFolder


def with_keywords(stock: Any, *names: str) -> inspect.Signature:
    """The stock arguments differ between versions of torch."""
    ours = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names)
    return inspect.Signature([*inspect.signature(stock).parameters.values(), *ours])


class Placed:
    """Comes before torch's class, whose own code would make a `pathlib.Path` of a URL."""

    fs: Any
    _folder: Folder

    def __init__(
        self, path: Any, *args: Any, storage_options: StorageOptions = None, **kwargs: Any
    ) -> None:
        self._storage_options = storage_options
        super().__init__(".", *args, **kwargs)  # type: ignore[call-arg]
        self.path = path

    @property
    def path(self) -> Any:
        return self._folder.path

    @path.setter
    def path(self, path: Any) -> None:
        if not isinstance(path, Bucket) and is_url(path):
            path = Bucket(path, self._storage_options)
        self.fs = self._folder = (
            BucketFolder(path) if isinstance(path, Bucket) else LocalFolder(path)
        )

    def reset(self, checkpoint_id: Any = None) -> None:
        super().reset()  # type: ignore[misc]
        if checkpoint_id:
            self.path = checkpoint_id
