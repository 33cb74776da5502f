"""Trains a tiny forecaster on packed weather data, writes its forecast to Zarr, and plots that.

python examples/train_on_weather.py [SOURCE] [--out FOLDER]

SOURCE is a Zarr store or a NetCDF-4 file, by path or URL, with a variable "temperature" in kelvins
of (time, latitude, longitude). Without one, this makes it. It needs xarray, zarr and matplotlib.
"""

import argparse
import collections
import random
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
import xarray
from matplotlib.figure import Figure

import tensorduct

NAME = "temperature"
STEPS, BATCH, PATCH, AHEAD = 150, 16, 32, 3
LEAD_STEPS = 6
MEAN, SPREAD = 280, 10


def make_source(path: str) -> None:
    """Waves that drift eastward, with a gap in the data, packed into int16 as ERA5 is."""
    hour, north, east = numpy.ogrid[:96, :90, :180]
    field = MEAN + SPREAD * numpy.sin((east - 2 * hour) / 5) * numpy.cos(north / 9)
    field[:, 20:26, 40:50] = numpy.nan
    coordinates = {
        "time": xarray.date_range("2026-01-01", periods=96, freq="h"),
        "latitude": numpy.arange(-89.0, 90, 2),
        "longitude": numpy.arange(0.0, 360, 2),
    }
    variable = xarray.DataArray(field, coordinates, name=NAME, attrs={"units": "K"})
    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": MEAN, "_FillValue": -32768}
    variable.encoding = packing | {"chunks": (2, 45, 45)}
    tensorduct.save(variable, path, compress=True)


def random_patch(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The same place at two times in a row."""
    sizes = 2, PATCH, PATCH
    starts = [random.randint(0, length - size) for length, size in zip(shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def batches(array: tensorduct.StoredTensor, times: int) -> Iterator[torch.Tensor]:
    """Kelvins as float32, with NaN in the gaps. The next few batches are on their way meanwhile."""
    pending: collections.deque[tensorduct.Future[torch.Tensor]] = collections.deque()
    for _ in range(STEPS):
        patches = [random_patch((times, *array.shape[1:])) for _ in range(BATCH)]
        pending.append(array.read_batch_async(patches, decode=True))
        if len(pending) > AHEAD:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def predict(model: torch.nn.Module, now: torch.Tensor) -> torch.Tensor:
    later: torch.Tensor = model(((now - MEAN) / SPREAD).nan_to_num())
    return later * SPREAD + MEAN


def train(array: tensorduct.StoredTensor, times: int, device: str) -> torch.nn.Module:
    model = torch.nn.Conv2d(1, 1, 5, padding=2, padding_mode="replicate").to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in batches(array, times):
        now, later = batch.split(1, dim=1)
        loss = (predict(model, now) - later)[~later.isnan()].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{STEPS} steps on {device}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    return model


@torch.no_grad()
def forecast(model: torch.nn.Module, now: torch.Tensor, truth: xarray.DataArray, path: str) -> None:
    """Writes each map from the device, while the next is computed."""
    tensorduct.save(truth.coords.to_dataset(), path, overwrite=True)
    with tensorduct.open(path, mode="r+") as store:
        out = store.create(
            NAME,
            shape=truth.shape,
            dtype="float32",
            chunks=(1, *truth.shape[1:]),
            dimension_names=[str(name) for name in truth.dims],
            fill_value=float("nan"),
            attributes={"units": "K"},
            compress=True,
        )
        gaps = now.isnan()
        for step in range(len(truth)):
            now = predict(model, now).masked_fill(gaps, torch.nan)
            out.write_async(step, now[0])


def plot(path: str, truth: xarray.DataArray, picture: Path) -> None:
    predicted = xarray.open_zarr(path, chunks=None)[NAME]
    error = float(((predicted - truth) ** 2).mean() ** 0.5)
    figure = Figure(figsize=(11, 3), layout="constrained")
    maps = {"forecast": predicted[-1], "truth": truth[-1]}
    for axes, (title, last) in zip(figure.subplots(1, 2), maps.items(), strict=True):
        last.plot.pcolormesh(ax=axes, vmin=float(truth.min()), vmax=float(truth.max()))
        axes.set_title(f"{title}, {axes.get_title()}")
    figure.savefig(picture)
    print(f"wrote {path} and {picture}: the error is {error:.2f} K")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?")
    parser.add_argument("--out", type=Path, default=Path("weather"), help="a folder")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    source, result = given.source or f"{given.out}/source.zarr", f"{given.out}/forecast.zarr"
    if not given.source:
        make_source(source)
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The last times are kept out of the training, to judge the forecast by.
    truth = xarray.open_dataset(source, engine="tensorduct")[NAME][-LEAD_STEPS:]
    with tensorduct.open(source, device) as store:
        array = store[NAME]
        known = len(array) - LEAD_STEPS
        model = train(array, known, device)
        forecast(model, array.read([known - 1], decode=True), truth, result)
    plot(result, truth, given.out / "forecast.png")


if __name__ == "__main__":
    main()
