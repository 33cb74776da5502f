"""tensorduct beside each installed rival, at its defaults and at its best. Prints Markdown."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import command
import file_probes
import machine
import probes
from array_readers import READERS
from checkpoints import Checkpoint, Shapes, generate, llama_shapes, small_shapes
from chunk_probes import write_array
from contender import Contender
from costs import CostTable
from loaders import COLD_LOADERS, CPUS, LOADERS, SLICERS
from probes import isolated
from races import Load, Race, ReadArray, Save, Share, enter
from savers import SAVERS
from table import Table

WARM_CALLS, TRIAL_CALLS = 3, 1
Ceilings = dict[str, Callable[[], float | list[float]]]


class Benchmark:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments = folder, arguments
        self.gpu = isolated(probes.gpu_name)
        self.device = "cuda:0" if self.gpu else "cpu"
        # What is measured, and the smaller sample on which the settings are found.
        self.sizes = {"model": arguments.gigabytes, "sample": arguments.sample_gigabytes}

    def present(self, contenders: list[Contender]) -> list[Contender]:
        chosen = self.arguments.only
        return [
            each
            for each in contenders
            if each.is_installed
            and (self.gpu or not each.needs_gpu)
            and (not chosen or each.package in ("tensorduct", *chosen))
        ]

    def describe(self) -> None:
        packages = (each.package for each in self.present(LOADERS + SAVERS + READERS))
        machine.describe(self.gpu, self.folder, packages)

    def generate(self, folder: Path, shapes_of: Callable[[float], Shapes]) -> list[Checkpoint]:
        folder.mkdir(exist_ok=True)
        model_shapes, sample_shapes = map(shapes_of, self.sizes.values())
        model = generate(folder / "model", model_shapes)
        if self.arguments.no_tuning or sample_shapes == model_shapes:
            return [model, model]
        return [model, generate(folder / "sample", sample_shapes)]

    @cached_property
    def models(self) -> list[Checkpoint]:
        return self.generate(self.folder, llama_shapes)

    @staticmethod
    def warmed(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        for each in {each.folder: each for each in checkpoints}.values():
            probes.warmed(each)
        return checkpoints

    def trial_rate(self, sample: Race, contender: Contender, rate_to_beat: float) -> float:
        table = Table("")
        costs = table.attempt("", enter, sample, contender, self.device, TRIAL_CALLS, rate_to_beat)
        rate = max(sample.nbytes / each.seconds for each in costs) if costs else 0.0
        outcome = table.failures.get("", f"{rate / 1e9:.2f}")
        print(f"{contender.name} {contender.settings}: {outcome}", file=sys.stderr)
        return rate

    def at_its_best(self, title: str, sample: Race, contender: Contender) -> Contender:
        """The search takes longer than the race, so what it finds is kept as it goes."""
        path = self.arguments.settings or self.folder / "settings.json"
        found = json.loads(path.read_text()) if path.exists() else {}
        known = found.setdefault(title, {})
        if contender.name not in known and not self.arguments.no_tuning:
            known[contender.name] = contender.tuned(partial(self.trial_rate, sample)).settings
            path.write_text(json.dumps(found, indent=2))
        return contender.at(f"{contender.name}, tuned", **known.get(contender.name, {}))

    def compare(
        self, title: str, races: Sequence[Race], contenders: list[Contender], ceilings: Ceilings
    ) -> None:
        race, sample = races
        rows = []
        for each in self.present(contenders):
            best = self.at_its_best(title, sample, each)
            rows += [each, best] if best.settings else [each]
        table = CostTable(f"{title}, {race.nbytes / 1e9:.1f} GB", race.nbytes)
        for _ in range(self.arguments.rounds):
            for row, probe in ceilings.items():
                table.measure(row, probe)
            for each in (each for each in rows if not table.is_far_behind(each.name, "tensorduct")):
                costs = table.attempt(each.name, enter, race, each, self.device, WARM_CALLS)
                table.add(each.name, costs or [])
                print(
                    each.name, *(f"{cost.seconds:.3f} s" for cost in costs or []), file=sys.stderr
                )
        table.print(*[row for row in ceilings if row.startswith("ceiling")] or ["tensorduct"])
        print()
        for each in rows:
            if each.settings:
                pairs = (f"`{key}={value}`" for key, value in each.settings.items())
                print(f"- {each.name}: {', '.join(pairs)}", flush=True)

    def warm_ceilings(self, checkpoint: Checkpoint) -> Ceilings:
        """On a busy host the CPUs' copying out of the page cache is slower than the link."""
        ceilings: Ceilings = {
            probes.LINK: partial(probes.link_rates, 3),
            "probe: plain reads, to no GPU": partial(probes.disk_rate, checkpoint, False, CPUS),
            "probe: the link during those": partial(
                probes.link_rates_beside_reads, checkpoint, CPUS
            ),
        }
        return ceilings if self.gpu else {}

    def warm(self) -> None:
        races = [Load(each) for each in self.warmed(self.models)]
        self.compare("Warm", races, LOADERS, self.warm_ceilings(races[0].checkpoint))

    def sliced(self) -> None:
        races = [Share(each) for each in self.warmed(self.models)]
        self.compare("One rank's share of eight, warm", races, SLICERS, {})

    def small(self) -> None:
        def shapes_of(gigabytes: float) -> Shapes:
            return small_shapes(min(20000, round(gigabytes * 1e9 / 65536)))

        checkpoints = self.generate(self.folder / "small", shapes_of)
        races = [Load(each) for each in self.warmed(checkpoints)]
        self.compare(f"{len(checkpoints[0].shapes):,} tensors of 64 KiB, warm", races, LOADERS, {})
        shutil.rmtree(self.folder / "small")

    def tmpfs(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.arguments.ram_dir) as folder:
            races = [Load(each) for each in self.generate(Path(folder), llama_shapes)]
            self.compare("From tmpfs", races, LOADERS, self.warm_ceilings(races[0].checkpoint))

    def cold(self) -> None:
        ceilings: Ceilings = {
            row: partial(probes.cold_disk_rate, self.models[0], direct)
            for row, direct in probes.DISK_READS.items()
        }
        self.compare("Cold", [Load(each, False) for each in self.models], COLD_LOADERS, ceilings)

    def saving(self) -> None:
        sizes = self.sizes.values()
        races = [Save(Checkpoint(self.folder, [], llama_shapes(size))) for size in sizes]
        disk = partial(file_probes.new_file_rate, self.folder, races[0].nbytes)
        self.compare("Durable save", races, SAVERS, {probes.DIRECT: disk})

    def zarr(self) -> None:
        for layout in self.arguments.layouts:
            path = self.folder / "array"
            race = ReadArray(isolated(write_array, path, layout, self.sizes["sample"]))
            self.compare(f"A warm Zarr array, {layout}", [race, race], READERS, {})
            shutil.rmtree(path)


CASES = ["warm", "sliced", "small", "tmpfs", "cold", "saving", "zarr"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each row")
    parser.add_argument("--gigabytes", type=float, default=16, help="the checkpoint's size")
    parser.add_argument(
        "--sample-gigabytes", type=float, default=2, help="what settings are tried on, and an array"
    )
    parser.add_argument("--ram-dir", default="/dev/shm", help="a folder on tmpfs")
    parser.add_argument("--layouts", nargs="+", default=["raw", "blosc-lz4", "zstd"])
    parser.add_argument("--only", nargs="+", metavar="MODULE", help="these rivals alone")
    parser.add_argument("--no-tuning", action="store_true", help="search for no settings")
    parser.add_argument(
        "--settings", type=Path, metavar="FILE", help="keeps the best settings for later runs"
    )
    arguments = parser.parse_args()
    command.run_cases(arguments, lambda folder: Benchmark(Path(folder), arguments))


if __name__ == "__main__":
    main()
