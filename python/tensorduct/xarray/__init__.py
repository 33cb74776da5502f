"""The xarray back end: `xarray.open_dataset(url, engine="tensorduct")`."""

from __future__ import annotations

import importlib
import posixpath
from collections.abc import Iterable
from typing import Any

import xarray
from xarray.backends import BackendEntrypoint, StoreBackendEntrypoint
from xarray.backends.common import datatree_from_dict_with_io_cleanup
from xarray.backends.plugins import get_backend
from xarray.core.utils import close_on_error

from .._engine.paths import names_url
from .._errors import FormatError, UnsupportedError
from .._frameworks import allocator_for
from .._frameworks.base import gpu_number
from .._loading.remote_options import StorageOptions
from ._arrays import Place, deliver_to
from ._sources import Source, in_other_files, open_source, references_store

__all__ = ["TensorductBackendEntrypoint"]


def _place_for(device: Any) -> Place | None:
    if device is None or (isinstance(device, str) and gpu_number(device) is None):
        return None
    allocator_for("cupy", device, None)  # so that a wrong device fails now
    return Place("cupy", device)


def _describer(name: str, needed: str, path: str) -> Any:
    """Imported late, since xarray imports every back end for any file that it opens."""
    try:
        return importlib.import_module(name, __name__)
    except ImportError as error:
        raise UnsupportedError(
            f"{path}: xarray needs {needed} to describe it ({error}); install tensorduct[xarray]"
        ) from error


def _hierarchy(source: Source, dropped: set[str], options: dict[str, Any]) -> Any:
    catalog = source.acquire().catalog
    if catalog.format == "hdf5":
        module = _describer("._netcdf", "h5netcdf", catalog.path)
        return module.Hierarchy(source, dropped, options["phony_dims"])
    if catalog.format not in ("zarr", "kerchunk"):
        raise FormatError(
            f"{catalog.path}: xarray needs a Zarr group or a NetCDF-4 file, not {catalog.format}"
        )
    module = _describer("._zarr", "zarr-python 3", catalog.path)
    hierarchy = module.Hierarchy(source, dropped, options["use_zarr_fill_value_as_mask"])
    hierarchy.check(options["consolidated"], options["zarr_format"])
    return hierarchy


def _other_engine(given: Any, source: Source | None) -> tuple[str, Any] | None:
    """The engine for what the library does not read, and what to give it."""
    if source is None:
        is_file = isinstance(given, bytes | memoryview) or hasattr(given, "read")
        return "h5netcdf" if is_file else "zarr", given
    catalog = source.acquire().catalog
    if names_url(catalog.path) or not in_other_files(catalog):
        return None
    source.close()
    return "h5netcdf", catalog.path


def _open_by(
    name: str, given: Any, is_tree: bool, keywords: dict[str, Any]
) -> dict[str, xarray.Dataset]:
    engine = get_backend(name)
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if is_tree:
        return engine.open_groups_as_dict(given, **keywords)
    return {"/": engine.open_dataset(given, **keywords)}


def _open_groups(
    given: Any,
    is_tree: bool,
    *,
    drop_variables: str | Iterable[str] | None = None,
    group: str | None = None,
    device: Any = None,
    storage_options: StorageOptions = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    consolidated: bool | None = None,
    zarr_format: int | None = None,
    phony_dims: str | None = None,
    **decoders: Any,
) -> dict[str, xarray.Dataset]:
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    options = {
        "use_zarr_fill_value_as_mask": use_zarr_fill_value_as_mask,
        "consolidated": consolidated,
        "zarr_format": zarr_format,
        "phony_dims": phony_dims,
    }
    place = _place_for(device)
    if (references := references_store(given, storage_options)) is not None:
        given, storage_options = references, None
        options["consolidated"] = consolidated or False
    source = open_source(given, storage_options, consolidated)
    if other := _other_engine(given, source):
        common = {"drop_variables": dropped, "group": group, "storage_options": storage_options}
        datasets = _open_by(*other, is_tree, {**common, **options, **decoders})
        for dataset in datasets.values():
            deliver_to(place, dataset, {})
        return datasets
    assert source is not None
    datasets, top = {}, (group or "").strip("/")
    with close_on_error(source):
        hierarchy = _hierarchy(source, dropped, options)
        for path in hierarchy.paths_from(top) if is_tree else [top]:
            store = hierarchy.group(path)
            dataset = StoreBackendEntrypoint().open_dataset(store, **decoders)
            dataset.set_close(source.close)
            deliver_to(place, dataset, store.arrays)
            datasets[posixpath.relpath(f"/{path}", f"/{top}") if group else f"/{path}"] = dataset
    return datasets


class TensorductBackendEntrypoint(BackendEntrypoint):
    """Opens Zarr as the zarr engine does, and NetCDF-4 as the h5netcdf engine does."""

    description = "Open Zarr and NetCDF-4, local or in the cloud, into host or GPU memory"
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        concat_characters: Any = True,
        decode_coords: Any = True,
        drop_variables: str | Iterable[str] | None = None,
        use_cftime: Any = None,
        decode_timedelta: Any = None,
        group: str | None = None,
        device: Any = None,
        storage_options: StorageOptions = None,
        use_zarr_fill_value_as_mask: bool | None = None,
        consolidated: bool | None = None,
        zarr_format: int | None = None,
        phony_dims: str | None = None,
    ) -> xarray.Dataset:
        """With a GPU for `device`, data variables load as CuPy arrays."""
        (dataset,) = _open_groups(
            filename_or_obj,
            is_tree=False,
            mask_and_scale=mask_and_scale,
            decode_times=decode_times,
            concat_characters=concat_characters,
            decode_coords=decode_coords,
            drop_variables=drop_variables,
            use_cftime=use_cftime,
            decode_timedelta=decode_timedelta,
            group=group,
            device=device,
            storage_options=storage_options,
            use_zarr_fill_value_as_mask=use_zarr_fill_value_as_mask,
            consolidated=consolidated,
            zarr_format=zarr_format,
            phony_dims=phony_dims,
        ).values()
        return dataset

    def open_groups_as_dict(
        self, filename_or_obj: Any, **keywords: Any
    ) -> dict[str, xarray.Dataset]:
        """Takes the keywords of `open_dataset`."""
        return _open_groups(filename_or_obj, is_tree=True, **keywords)

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> xarray.DataTree:
        """Takes the keywords of `open_dataset`."""
        groups = self.open_groups_as_dict(filename_or_obj, **keywords)
        return datatree_from_dict_with_io_cleanup(groups)
