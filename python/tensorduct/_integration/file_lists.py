"""Opening the lists of files that servers hand to their loaders."""

import os
from collections.abc import Sequence

from .._engine.paths import Path
from .._errors import FormatError
from .._loading import hub_urls
from .._loading.checkpoint import Checkpoint, catalog_of


def complete(checkpoint: Checkpoint) -> Checkpoint:
    """Raises if an array is damaged, which other libraries would take for an unsaved one."""
    catalog_of(checkpoint).check_complete()
    return checkpoint


def open_at(path: Path, commits: dict[str, str]) -> Checkpoint:
    """Files of the hub that are opened with the same `commits` are of one commit."""
    checkpoint = complete(Checkpoint(hub_urls.pinned(os.fsdecode(path), commits)))
    commits.update(catalog_of(checkpoint).commits)
    return checkpoint


def open_files(paths: Sequence[Path], gds: str | None = None) -> list[Checkpoint]:
    """As one checkpoint unless names repeat, so that caching is decided by the total size."""
    try:
        checkpoints = [complete(Checkpoint(paths))] if paths else []
    except FormatError:
        commits: dict[str, str] = {}
        checkpoints = [open_at(path, commits) for path in paths]
    for checkpoint in checkpoints:
        catalog_of(checkpoint).gds = gds
    return checkpoints


def has_zarr_weights(folder: str) -> bool:
    """Whether a load of this model folder takes its model.zarr, which no other loader reads."""
    if not os.path.isdir(os.path.join(folder, "model.zarr")):
        return False
    with Checkpoint(folder) as checkpoint:
        return checkpoint.format == "zarr"


def in_file_order(checkpoint: Checkpoint) -> list[str]:
    """By name within each file, as in servers' own loaders. That keeps a layer's tensors together,
    where storage order groups them by dtype."""
    if checkpoint.format == "zarr":  # where each tensor is a file
        return sorted(checkpoint)
    places: dict[str, int] = {}
    files = {name: places.setdefault(checkpoint[name].file, len(places)) for name in checkpoint}
    return sorted(files, key=lambda name: (files[name], name))
