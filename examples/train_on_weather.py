"""Trains a tiny forecaster on patches of a weather-like Zarr store, read while it computes.

python examples/train_on_weather.py [PATH_OR_URL]

The store needs an array "temperature" of (time, latitude, longitude). Without one, this makes it.
"""

import collections
import random
import sys
import tempfile
from collections.abc import Iterator

import torch

import tensorduct

STEPS, BATCH, PATCH, AHEAD = 150, 16, 32, 3


def make_store(path: str) -> None:
    """Waves that drift eastward, an hour at a time."""
    hour, north, east = torch.meshgrid(*map(torch.arange, (96.0, 90.0, 180.0)), indexing="ij")
    field = 280 + 10 * torch.sin((east - 2 * hour) / 5) * torch.cos(north / 9)
    tensorduct.save({"temperature": field}, path, {"title": "made-up weather"}, compress=True)


def random_patch(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The same place at two hours in a row."""
    sizes = 2, PATCH, PATCH
    starts = [random.randint(0, length - size) for length, size in zip(shape, sizes, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def batches(array: tensorduct.StoredTensor) -> Iterator[torch.Tensor]:
    """Each batch is one call, and the next few are on their way meanwhile."""
    pending: collections.deque[tensorduct.Future[torch.Tensor]] = collections.deque()
    for _ in range(STEPS):
        patches = [random_patch(array.shape) for _ in range(BATCH)]
        pending.append(array.read_batch_async(patches, dtype="float32"))
        if len(pending) > AHEAD:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def train(path: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Conv2d(1, 1, 5, padding=2, padding_mode="replicate").to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    with tensorduct.open(path, device) as store:
        for batch in batches(store["temperature"]):
            now, later = ((batch - 280) / 10).split(1, dim=1)
            loss = torch.nn.functional.mse_loss(model(now), later)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(
        f"{len(losses)} steps on {device}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}"
    )


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) == 1:
            make_store(f"{folder}/weather.zarr")
        train(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/weather.zarr")
