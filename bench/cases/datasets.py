"""The weather field as scientists keep it: packed, in HDF5 and NetCDF, and written by regions."""

import itertools
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from ceilings import LINK, disk_write, files_in, remove
from harness import Bench, Contender, Rows, Run, Samples, case, isolated, probe
from workloads import provide

from .arrays import CODECS, SLAB, WEATHER, Field, open_tensorstore

NAME, DIMENSIONS = "t2m", ("time", "y", "x")
# Both directions are exact, so every contender must give the field's own bits.
SCALE, OFFSET, MISSING = 1 / 64, 280.0, -32768
MISSING_COLUMNS = slice(100, 200)
DEFLATE_LEVEL = 4  # netCDF4's default


def _slabs(field: Field, device: str) -> Iterator[tuple[slice, torch.Tensor]]:
    for first in range(0, field.shape[0], SLAB):
        yield slice(first, first + SLAB), field.slab(first, device)


def _reads(field: Field, path: Path, check: Run, bench: Bench, read: Run) -> Samples:
    work = partial(read, path, bench.device)
    return bench.rates(work, check, 4 * math.prod(field.shape), later=True)


def _our_read(module: Any, path: Path, device: str, **options: Any) -> torch.Tensor:
    with module.open(path, device) as store:
        return store[NAME].read(**options)


OUR_READ = Contender("tensorduct", "tensorduct", _our_read)


def _write_packed(field: Field, device: str, path: Path) -> None:
    """With the codecs that xarray would choose."""
    import zarr

    array = zarr.create_group(path).create_array(
        NAME,
        shape=field.shape,
        chunks=tuple(field.chunks),
        dtype="int16",
        dimension_names=DIMENSIONS,
        attributes={"scale_factor": SCALE, "add_offset": OFFSET, "_FillValue": MISSING},
    )
    for times, slab in _slabs(field, device):
        packed = ((slab - OFFSET) / SCALE).short()
        packed[..., MISSING_COLUMNS] = MISSING
        array[times] = packed.cpu().numpy()


def _xarray(module: Any, path: Path, device: str, chunks: Any = None) -> torch.Tensor:
    """It decodes to float64. With dask, the cast to float32 runs on all CPUs."""
    variable = module.open_zarr(path, chunks=chunks, consolidated=False)[NAME]
    return torch.from_numpy(variable.astype("float32").values).to(device)


@case("packed", "2 GB of weather from packed int16, masked and scaled", {"tensorduct": 10})
def packed(bench: Bench) -> Rows:
    field, device = WEATHER.scaled(bench.scale), bench.device
    path = provide(bench.scratch / "packed.zarr", partial(_write_packed, field, device))

    def check(tensor: torch.Tensor) -> None:
        assert (tensor.shape, tensor.dtype) == (field.shape, torch.float32)
        for times, slab in _slabs(field, device):
            slab[..., MISSING_COLUMNS] = torch.nan
            torch.testing.assert_close(tensor[times], slab, rtol=0, atol=0, equal_nan=True)

    rival = Contender("xarray", "xarray", _xarray)
    rivals = [rival, rival.at("with dask", chunks={"time": field.chunks[0], "y": -1, "x": -1})]
    trial = partial(_reads, field, path, check, bench)
    return bench.compare(rivals, [OUR_READ.at("", decode=True)], trial, once=True)


def _write_contiguous(field: Field, device: str, path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(NAME, field.shape, "float32")
        for times, slab in _slabs(field, device):
            dataset[times] = slab.cpu().numpy()


def _write_deflated(field: Field, device: str, path: Path) -> None:
    """HDF5 compresses on one thread, which would take a minute, so the chunks are made here."""
    import h5netcdf
    import h5py

    with h5netcdf.File(path, "w") as file:
        file.dimensions = dict(zip(DIMENSIONS, field.shape, strict=True))
        filters = {"compression": "gzip", "compression_opts": DEFLATE_LEVEL, "shuffle": True}
        file.create_variable(NAME, DIMENSIONS, "float32", chunks=tuple(field.chunks), **filters)

    def compress(slab: Any, corner: tuple[int, ...]) -> bytes:
        box = tuple(slice(at, at + side) for at, side in zip(corner, field.chunks, strict=True))
        planes = numpy.ascontiguousarray(slab[box]).view("uint8").reshape(-1, 4).T
        return zlib.compress(planes.tobytes(), DEFLATE_LEVEL)

    corners = list(
        itertools.product(*map(range, (0, 0, 0), (SLAB, *field.shape[1:]), field.chunks))
    )
    with h5py.File(path, "r+") as file, ThreadPoolExecutor() as pool:
        for times, slab in _slabs(field, device):
            chunks = pool.map(partial(compress, slab.cpu().numpy()), corners)
            for (time, *place), chunk in zip(corners, chunks, strict=True):
                file[NAME].id.write_direct_chunk((times.start + time, *place), chunk)


def _h5py(module: Any, path: Path, device: str) -> torch.Tensor:
    with module.File(path) as file:
        return torch.from_numpy(file[NAME][...]).to(device)


H5PY = Contender("h5py", "h5py", _h5py)


def _hdf5(write: Run, baselines: list[Contender], others: list[Contender], bench: Bench) -> Rows:
    field, device = WEATHER.scaled(bench.scale), bench.device
    path = provide(bench.scratch / "weather.h5", partial(write, field, device))
    trial = partial(_reads, field, path, partial(field.check, device=device), bench)
    return bench.compare(baselines, others, trial, once=True)


case("hdf5", "2 GB of weather, contiguous in HDF5", {"tensorduct": 0.8})(
    partial(_hdf5, _write_contiguous, [LINK], [OUR_READ, H5PY])
)
case("netcdf", "2 GB of weather in NetCDF-4, deflate and shuffle", {"tensorduct": 8})(
    partial(_hdf5, _write_deflated, [H5PY], [OUR_READ])
)


def _our_write(module: Any, field: Field, values: torch.Tensor, path: Path) -> None:
    with module.open(path, mode="a") as store:
        layout = {"shape": field.shape, "chunks": field.chunks, "dimension_names": DIMENSIONS}
        store.create(NAME, dtype="float32", compress=True, **layout)[...] = values


def _tensorstore_write(
    module: Any, field: Field, values: torch.Tensor, path: Path, codecs: list[Any]
) -> None:
    """In slabs, so that the copies from the GPU overlap the encoding. It syncs by default."""
    store = open_tensorstore(module, path / NAME, metadata=field.metadata(codecs), create=True)
    writes = [
        store[first : first + SLAB].write(
            slab.cpu().numpy(), can_reference_source_data_indefinitely=True
        )
        for first, slab in zip(itertools.count(0, SLAB), values.split(SLAB))
    ]
    for each in writes:
        each.result()


@case("weather-write", "a durable compressed write of 2 GB of weather", {"tensorduct": 1.5})
def weather_write(bench: Bench) -> Rows:
    field, device, path = WEATHER.scaled(bench.scale), bench.device, bench.scratch / "out.zarr"
    nbytes = 4 * math.prod(field.shape)

    def whole() -> torch.Tensor:
        return torch.cat([slab for _, slab in _slabs(field, device)])

    def check(_: None) -> None:
        import tensorstore

        found = open_tensorstore(tensorstore, path / NAME).read().result()
        field.check(torch.from_numpy(found).to(device), device)
        remove(path)

    def trial(write: Run) -> Samples:
        return bench.rates(partial(write, field, whole(), path), check, nbytes)

    def stored_bytes() -> int:
        import tensorduct

        _our_write(tensorduct, field, whole(), path)
        total = sum(each.stat().st_size for each in files_in(path))
        remove(path)
        return total

    stored = isolated(stored_bytes)
    disk = disk_write(bench.scratch / "plain", stored)
    ceiling = probe(
        "ceiling: O_DIRECT, for the bytes that tensorduct stores",
        lambda: [rate * nbytes / stored for rate in disk.run(None)],
    )
    rival = Contender("tensorstore", "tensorstore", _tensorstore_write)
    rivals = [rival.at(name, codecs=CODECS[name]) for name in ("lz4", "blosc-zstd")]
    return bench.compare(
        rivals, [Contender("tensorduct", "tensorduct", _our_write), ceiling], trial
    )
