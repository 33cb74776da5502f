"""Measure Zarr, compressed checkpoints and models in an object store. Prints Markdown."""

import argparse
import importlib.metadata
import importlib.util
import itertools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import chunk_probes
import command
import probes
import remote_probes
from checkpoints import generate, llama_shapes
from probes import isolated
from table import Table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
import servers

CALLS = 4
"""In each process. The first is left out."""


STREAMER = "streamer"
MODULES = {
    "tensorduct": "tensorduct",
    "tensorstore": "tensorstore",
    "zarr-python": "zarr",
    STREAMER: "runai_model_streamer",
}


class Benchmark:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.sizes, self.rounds = folder, vars(arguments), arguments.rounds
        self.layouts = arguments.layouts
        self.gpu = isolated(probes.gpu_name)
        self.device = "cuda:0" if self.gpu else "cpu"
        installed = [each for each in arguments.readers if importlib.util.find_spec(MODULES[each])]
        self.readers = [each for each in installed if each != STREAMER]
        self.has_streamer = STREAMER in installed

    def describe(self) -> None:
        print(f"- GPU: {self.gpu or 'none'}; {len(os.sched_getaffinity(0))} CPUs")
        for each in importlib.metadata.distributions():
            if each.name.replace("_", "-") in ("tensorstore", "zarr", "runai-model-streamer"):
                print(f"- {each.name} {each.version}")

    def compare(self, title: str, probe: Callable[..., list[float]], *arguments: object) -> None:
        """zarr-python runs once: it is far behind, and takes minutes over small chunks."""
        table = Table(title)
        for turn, reader in itertools.product(range(self.rounds), self.readers):
            calls = CALLS if reader != "zarr-python" else 0 if turn else 2
            rates = calls and table.attempt(reader, probe, reader, *arguments, calls)
            table.rates[reader] += (rates or [])[1:]
        table.print(*self.readers[1:])

    def arrays(self) -> None:
        path = self.folder / "array"
        for layout in self.layouts:
            gigabytes = self.sizes["array"] / (4 if "shards" in layout else 1)
            array = isolated(chunk_probes.write_array, path, layout, gigabytes)
            for device in dict.fromkeys([self.device, "cpu"]):
                title = f"A warm array, {layout}, ratio {array.ratio:.2f}, into {device}"
                self.compare(title, chunk_probes.array_rates, array, device)
            shutil.rmtree(path)

    def patches(self) -> None:
        path = self.folder / "array"
        for layout in [each for each in self.layouts if "zstd" in each] or self.layouts[:1]:
            array = isolated(chunk_probes.write_array, path, layout, self.sizes["array"] / 4)
            title = f"Batches of random patches, {layout}, into {self.device}"
            self.compare(title, chunk_probes.patch_rates, array, self.device)
            shutil.rmtree(path)

    def compressed(self) -> None:
        shapes, path = llama_shapes(self.sizes["checkpoint"]), self.folder / "model.zarr"
        saves, table = Table("Saving it, durably"), Table("A compressed checkpoint, cold")
        for row, compress in {"tensorduct, raw": False, "tensorduct, compressed": True}.items():
            shutil.rmtree(path, ignore_errors=True)
            saves.measure(row, chunk_probes.save_weights, path, shapes, self.device, compress)
        weights = chunk_probes.Weights.found(path, shapes)
        for _ in range(self.rounds):
            for row, is_direct in probes.DISK_READS.items():
                table.measure(row, probes.cold_disk_rate, weights, is_direct)
            for cache in ("auto", "bypass"):
                weights.evict()
                table.measure(
                    f"tensorduct, cache={cache}",
                    chunk_probes.weight_rates,
                    weights,
                    self.device,
                    cache,
                )
        table.print(*probes.DISK_READS)
        print(f"\nIt shrank by {weights.nbytes / sum(map(os.path.getsize, weights.files)):.3f}.")
        saves.print("tensorduct, raw")
        shutil.rmtree(path)

    def minio(self) -> None:
        if not servers.find("minio"):
            print("\nMinIO is not installed.")
            return
        model = generate(self.folder / "model", llama_shapes(self.sizes["remote"]))
        rows: dict[str, dict[str, str] | None] = {"tensorduct": None}
        if self.has_streamer:
            rows |= remote_probes.STREAMER_SETTINGS
        with servers.minio(self.folder / "minio") as url:
            client = servers.s3_client(url)
            client.create_bucket(Bucket="models")
            for file in model.folder.iterdir():
                client.upload_file(str(file), "models", file.name)
            shutil.rmtree(model.folder)
            os.sync()
            table = Table("A model from MinIO on loopback")
            with remote_probes.delaying(url, 0) as near, remote_probes.delaying(url, 0.03) as far:
                endpoints = {"": url, ", by the relay": near, ", by the relay, 30 ms added": far}
                for _ in range(self.rounds):
                    for (ending, endpoint), row in itertools.product(endpoints.items(), rows):
                        if row == "tensorduct" or endpoint != near:
                            call = (
                                remote_probes.model_rates,
                                model,
                                endpoint,
                                rows[row],
                                self.device,
                                3,
                            )
                            table.rates[row + ending] += (table.attempt(row + ending, *call) or [])[
                                1:
                            ]
            table.print("tensorduct")


CASES = ["arrays", "patches", "compressed", "minio"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each row")
    for name, gigabytes in {"array": 2.0, "checkpoint": 16.0, "remote": 4.0}.items():
        parser.add_argument(f"--{name}", type=float, default=gigabytes, help="its gigabytes")
    for name, choices in {"readers": list(MODULES), "layouts": list(chunk_probes.LAYOUTS)}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    arguments = parser.parse_args()
    command.run_cases(arguments, lambda folder: Benchmark(Path(folder), arguments))


if __name__ == "__main__":
    main()
