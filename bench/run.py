"""Measure this machine's ceilings, then tensorduct and each installed rival. Prints Markdown."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import command
import machine
import probes
from checkpoints import Checkpoint, generate, llama_shapes, small_shapes
from contender import Contender
from loaders import CPUS, FASTSAFETENSORS, INSTANTTENSOR, OURS, PARALLEL_LOADER, SAFETENSORS
from probes import DISK_READS, LINK, isolated
from table import Table

OURS_UNCACHED = OURS.at("tensorduct, route uncached", route="uncached")
PREAD = SAFETENSORS.at("safetensors load_file, pread", backend="pread")
CLONE = SAFETENSORS.at("safetensors load_file, clone")
# These bypass the page cache unless told otherwise. rivals.py searches for their best settings.
_FAST = FASTSAFETENSORS.at(nogds=True, max_copy_block_size=64 << 20)
WARM_RIVALS = [
    _FAST.at("fastsafetensors, buffered", FASTSAFETENSORS_ODIRECT=0),
    PARALLEL_LOADER.at(f"{PARALLEL_LOADER.name}, buffered", nogds=True, FASTSAFETENSORS_ODIRECT=0),
    INSTANTTENSOR.at("InstantTensor, mmap", INSTANTTENSOR_BACKEND="MMAP"),
    INSTANTTENSOR.at("InstantTensor, buffered io_uring", INSTANTTENSOR_BACKEND="URING_BUFFERED"),
]
COLD_RIVALS = [_FAST.at("fastsafetensors, O_DIRECT"), INSTANTTENSOR.at("InstantTensor, O_DIRECT")]


@contextmanager
def busy_cpus() -> Iterator[None]:
    # Each ends by itself if we are killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100000))"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(CPUS)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


class Benchmark:
    def __init__(self, folder: Path, gigabytes: float, rounds: int, rival_rounds: int) -> None:
        self.folder = folder
        self.gigabytes = gigabytes
        self.rounds = rounds
        self.rival_rounds = rival_rounds
        self.gpu = isolated(probes.gpu_name)
        self.device = "cuda:0" if self.gpu else "cpu"
        self.reference = SAFETENSORS if self.gpu else CLONE

    def installed(self, rivals: list[Contender]) -> list[Contender]:
        return [rival for rival in rivals if self.gpu and rival.is_installed]

    def generate(self, name: str, shapes: Any, odd_start: bool = False) -> Checkpoint:
        return probes.warmed(generate(self.folder / name, shapes, odd_start))

    @cached_property
    def model(self) -> Checkpoint:
        return self.generate("model", llama_shapes(self.gigabytes))

    def describe(self) -> None:
        contenders = [OURS, SAFETENSORS, *self.installed(WARM_RIVALS)]
        machine.describe(self.gpu, self.folder, (each.package for each in contenders))
        model = self.model
        print(
            f"- Checkpoint: {model.nbytes / 1e9:.2f} GB of bfloat16, {len(model.shapes)} tensors, "
            f"{len(model.files)} files"
        )

    def compare(
        self,
        title: str,
        checkpoint: Checkpoint,
        loaders: list[Contender],
        device: str,
        cpus: int = 0,
    ) -> None:
        """A table of the loads after each process's first, against the second loader's."""
        table = Table(title)
        for _ in range(self.rival_rounds):
            for loader in loaders:
                calls = 4 if loader is OURS or checkpoint is not self.model else 2
                rates = table.attempt(
                    loader.name, probes.load_rates, loader, checkpoint, device, calls, cpus
                )
                table.rates[loader.name] += (rates or [])[1:]
        table.print(loaders[1].name)

    def warm(self) -> None:
        table = Table("Warm page cache")
        rivals = [self.reference, PREAD, *self.installed(WARM_RIVALS)]
        for turn in range(self.rounds):
            if self.gpu:
                table.rates[LINK] += isolated(probes.link_rates, 3)
            for loader in [OURS, *(rivals if turn < self.rival_rounds else [])]:
                calls = 4 if loader is OURS else 2
                rates = table.attempt(
                    loader.name, probes.load_rates, loader, self.model, self.device, calls
                )
                table.rates[loader.name] += (rates or [])[1:]
                if loader is OURS:
                    table.rates[f"{OURS.name}, a process's first call"].append(rates[0])
        table.print(LINK if self.gpu else self.reference.name)

    def cold(self) -> None:
        table = Table("Cold")
        after = Table("The load after a cold one")
        for turn in range(self.rounds):
            for row, direct in DISK_READS.items():
                table.measure(row, probes.cold_disk_rate, self.model, direct)
            rivals = [OURS_UNCACHED, PREAD, *self.installed(COLD_RIVALS)]
            for loader in [*(rivals if turn == 0 else []), self.reference, OURS]:
                self.model.evict()
                calls = 4 if loader is OURS else 1
                rates = table.attempt(
                    loader.name, probes.load_rates, loader, self.model, self.device, calls
                )
                table.rates[loader.name] += (rates or [])[:1]
            after.rates["tensorduct, the next load"] += rates[1:2]
            after.rates["tensorduct, the two after that"] += rates[2:]
        table.print(*DISK_READS)
        after.print("tensorduct, the two after that")

    def odd(self) -> None:
        shifted = self.generate("odd", self.model.shapes, odd_start=True)
        table = Table("Data that starts at an odd offset, warm")
        for _ in range(self.rounds):
            for row, checkpoint in (
                ("tensorduct, aligned", self.model),
                ("tensorduct, odd", shifted),
            ):
                table.rates[row] += isolated(probes.load_rates, OURS, checkpoint, self.device, 4)[
                    1:
                ]
        table.print("tensorduct, aligned")
        shutil.rmtree(shifted.folder)

    def small(self) -> None:
        count = min(20000, round(self.gigabytes * 1e9 / 65536))
        checkpoint = self.generate("small", small_shapes(count))
        loaders = [OURS, self.reference, PREAD]
        self.compare(f"{count:,} tensors of 64 KiB, warm", checkpoint, loaders, self.device)

    def starved(self) -> None:
        loaders = [OURS, self.reference]
        self.compare("Held to 2 CPUs, warm", self.model, loaders, self.device, cpus=2)
        with busy_cpus():
            self.compare("All CPUs busy, warm", self.model, loaders, self.device)

    def host(self) -> None:
        self.compare("Into host memory, warm", self.model, [OURS, CLONE], "cpu")

    def memory(self) -> None:
        if not self.gpu:
            return
        print("\n### Memory beyond the tensors\n\n| | pinned MiB | GPU MiB |\n|---|--:|--:|")
        for checkpoint in self.generate("tenth", llama_shapes(self.gigabytes / 10)), self.model:
            for state in "warm", "cold":
                if state == "cold":
                    checkpoint.evict()
                pinned, on_gpu = isolated(probes.extra_memory, checkpoint, self.device)
                size = f"{checkpoint.nbytes / 1e9:.1f} GB"
                print(f"| {size}, {state} | {pinned / 2**20:.0f} | {on_gpu / 2**20:.0f} |")


CASES = ["warm", "odd", "small", "starved", "host", "memory", "cold"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each of our rows")
    parser.add_argument("--gigabytes", type=float, default=16, help="the checkpoint's size")
    parser.add_argument("--rival-rounds", type=int, default=2, help="the same, for slow rows")
    arguments = parser.parse_args()
    command.run_cases(
        arguments,
        lambda folder: Benchmark(
            Path(folder), arguments.gigabytes, arguments.rounds, arguments.rival_rounds
        ),
    )


if __name__ == "__main__":
    main()
