"""Measure `tensorduct.deepspeed` against the disk and DeepSpeed's own I/O. Prints Markdown."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

import command
import probes
import swap_probes
from probes import isolated
from swap_probes import Swap
from table import Table

DIRECTIONS = {"in": False, "out": True}
RIVAL = "DeepSpeed aio_handle"


def describe(swap: Swap) -> str:
    block, depth, _, _, threads = swap.settings
    return f"{swap.kind}, {block >> 20} MiB, depth {depth}, parallelism {threads}"


class Benchmark:
    def __init__(self, folder: str, count: int, rounds: int) -> None:
        self.gpu = isolated(probes.gpu_name)
        self.rounds = rounds
        self.swap = Swap(folder, count)
        self.devices = ["cpu", "cuda:0"] if self.gpu else ["cpu"]
        for each in folder, f"{folder}/plain":
            isolated(swap_probes.generate, replace(self.swap, folder=each))

    def describe(self) -> None:
        print(f"- GPU: {self.gpu or 'none'}; {len(os.sched_getaffinity(0))} CPUs")
        print(f"- {self.swap.count} tensors of {swap_probes.TENSOR_BYTES >> 20} MiB")

    @functools.cached_property
    def has_rival(self) -> bool:
        try:
            isolated(swap_probes.build, replace(self.swap, kind=RIVAL))
        except (ImportError, RuntimeError) as error:
            print(f"- {RIVAL} is left out: {error}")
            return False
        return True

    def contenders(self, device: str) -> list[Swap]:
        kinds = ["tensorduct aio_handle"]
        kinds += ["tensorduct gds_handle"] * (device != "cpu") + [RIVAL] * self.has_rival
        return [replace(self.swap, device=device, kind=kind) for kind in kinds]

    def rates(self) -> None:
        ceiling = "ceiling: O_DIRECT, 16 threads"
        for (direction, is_write), device in itertools.product(DIRECTIONS.items(), self.devices):
            table = Table(f"Swapping {direction}, {device}")
            call = swap_probes.compared_rates, self.contenders(device), is_write, self.rounds
            for swap, rates in isolated(*call).items():
                table.rates[describe(swap) if swap else ceiling] = rates
            table.print(ceiling)

    def submit(self) -> None:
        print("\n### Submitting, median µs\n\n| | in | in, idle | out | out, idle |")
        print("|---|--:|--:|--:|--:|")
        for swap in (each for device in self.devices for each in self.contenders(device)):
            cells = " | ".join(f"{cost:.0f}" for cost in isolated(swap_probes.submit_costs, swap))
            print(f"| {swap.kind}, {swap.device} | {cells} |", flush=True)

    def sharing(self) -> None:
        table = Table("A swap-in, a swap-out and a save at the same time")
        swap = replace(self.swap, device=self.devices[-1], settings=(1 << 20, 128, False, False, 1))
        names = ["swap-in", "swap-out", "save"]
        for _ in range(self.rounds):
            rates = isolated(swap_probes.shared_rates, swap, names, 20)
            for name, rate in zip(names, rates, strict=True):
                table.measure(f"{name}, alone", swap_probes.shared_rates, swap, [name], 6)
                table.rates[f"{name}, together"].append(rate)
        table.print(*table.rates)

    def product(self) -> None:
        if not self.gpu:
            return
        print("\n### A matrix product's time beside swapping\n\n| | in | out |\n|---|--:|--:|")
        for device in self.devices:
            swap = replace(self.swap, device=device, settings=(1 << 20, 32, False, True, 2))
            ratios = [isolated(swap_probes.product_slowdown, swap, each) for each in (False, True)]
            print(f"| {device} | {ratios[0]:.3f} | {ratios[1]:.3f} |", flush=True)

    def _train(self, flags: list[str]) -> dict[str, Any]:
        script = os.path.join(os.path.dirname(__file__), "zero_training.py")
        with tempfile.TemporaryDirectory(dir=self.swap.folder) as folder:
            size = ["--width=4000", "--layers=6", "--steps=6"]
            output = subprocess.check_output([sys.executable, script, folder, *size, *flags])
        return json.loads(output.splitlines()[-1])

    def training(self) -> None:
        if not self.has_rival:
            return
        rows = {"CPU offload": ["--offload=cpu"], "NVMe, DeepSpeed's I/O": ["--io=deepspeed"]}
        rows |= {"NVMe, tensorduct": []}
        rows |= {"NVMe, tensorduct, use_gds": ["--use-gds"]} if self.gpu else {}
        print("\n### ZeRO stage 3\n\n| | median seconds a step | range |\n|---|--:|--:|")
        runs = [
            {row: self._train(flags) for row, flags in rows.items()} for _ in range(self.rounds)
        ]
        for row in rows:
            assert all(run[row]["losses"] == runs[0]["CPU offload"]["losses"] for run in runs), row
            seconds = [each for run in runs for each in run[row]["seconds"][2:]]
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"| {row} | {statistics.median(seconds):.2f} | {spread} |")


CASES = ["rates", "submit", "sharing", "product", "training"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "measurements for each row")
    parser.add_argument("--tensors", type=int, default=8, help="of 256 MiB each")
    arguments = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join(
        [os.path.dirname(sys.executable), os.environ["PATH"]]
    )  # ninja
    command.run_cases(
        arguments, lambda folder: Benchmark(folder, arguments.tensors, arguments.rounds)
    )


if __name__ == "__main__":
    main()
