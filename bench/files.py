"""Measure `tensorduct.File` against the disk, the link, fio, kvikio and cuFile. Prints Markdown."""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

import command
import file_probes as rates
import probes
import ring_probes
from file_probes import Sample
from probes import DISK_READS, LINK, READ_BYTES, isolated
from table import Table

Rows = dict[str, tuple[Any, ...]]
"""By name, a probe and its arguments."""


class Benchmark:
    def __init__(self, folder: str, gibibytes: float, rounds: int, ram_folder: str) -> None:
        doctor = [sys.executable, "-m", "tensorduct", "doctor", "--json", folder]
        self.machine = json.loads(subprocess.check_output(doctor))
        self.gpu = isolated(probes.gpu_name)
        self.rounds, self.ram_folder = rounds, ram_folder
        nbytes = max(1, round(gibibytes * 2**30 / READ_BYTES)) * READ_BYTES
        self.sample = Sample(f"{folder}/raw", nbytes, "cuda:0" if self.gpu else "cpu")
        isolated(self.sample.generate)

    def describe(self) -> None:
        system, volume = self.machine["system"], self.machine["volume"]
        print(f"- GPU: {self.gpu or 'none, so everything goes to and from host memory'}")
        print(f"- Host: {system['cpus']} CPUs, Linux {system['kernel']}")
        print(f"- Storage: {volume['file_system']} on {volume['device']} ({volume['transport']})")
        print(f"- cuFile: {self.machine['routes']['cufile']['reason']}")
        print(f"- File: {self.sample.nbytes / 2**30:.2f} GiB")

    def compare(self, title: str, baselines: Rows, others: Rows) -> None:
        table = Table(title)
        for _ in range(self.rounds):
            for row, call in (baselines | others).items():
                table.measure(row, *call)
        table.print(*(baselines or others))

    def plain(self, is_write: bool) -> Rows:
        return {
            row: (rates.plain_rate, self.sample, is_write, direct)
            for row, direct in DISK_READS.items()
        }

    def bare_cufile(self, is_warm: bool) -> Rows:
        if not self.machine["routes"]["cufile"]["available"]:
            return {}
        call = rates.cufile_rate, self.sample, self.machine["cufile"]["library"], is_warm
        return {
            "cuFileRead, 16 MiB at a time": (*call, 16 << 20),
            "cuFileRead, 1 GiB at a time": (*call, 1 << 30),
        }

    def cold(self) -> None:
        ours = rates.our_read_rate, self.sample, False
        rows = {"tensorduct": ours, "tensorduct, route cached": (*ours, "cached")}
        self.compare("Cold read", self.plain(False), rows)

    def write(self) -> None:
        self.compare(
            "Durable write", self.plain(True), {"tensorduct": (rates.our_write_rate, self.sample)}
        )

    def warm(self) -> None:
        link = {LINK: (probes.link_rates, 3)} if self.gpu else {}
        rows = {"tensorduct": (rates.our_read_rate, self.sample, True)} | self.bare_cufile(True)
        if self.gpu and importlib.util.find_spec("kvikio"):
            for threads in 4, 8, 16, 32:
                rows[f"kvikio, {threads} threads"] = rates.kvikio_rate, self.sample, threads
        self.compare("Warm read", link, rows)

    def random(self) -> None:
        engines = ["io_uring", "libaio"] if shutil.which("fio") else []
        self.compare(
            "Random 64 KiB reads, 256 in flight, cold",
            {
                f"fio, {engine}, batches of {batch}": (rates.fio_rate, self.sample, engine, batch)
                for engine in engines
                for batch in (32, 1)
            },
            {
                f"tensorduct, batches of {batch}": (rates.our_random_rate, self.sample, batch)
                for batch in (32, 1)
            },
        )

    def cufile(self) -> None:
        if bare := self.bare_cufile(False):
            ours = {"tensorduct, route cufile": (rates.our_read_rate, self.sample, False, "cufile")}
            self.compare("Route cufile, cold", bare, ours)

    def depth(self) -> None:
        """With the file in memory no drive holds the route back. tmpfs needs Linux 6.6 for it."""
        with tempfile.TemporaryDirectory(dir=self.ram_folder) as folder:
            in_memory = replace(self.sample, path=f"{folder}/raw")
            isolated(in_memory.generate)
            ceilings = {probes.DIRECT: (rates.plain_rate, in_memory, False, True)}
            ours = rates.our_read_rate, in_memory, True, "uncached"
            self.compare("Route uncached, from tmpfs", ceilings, {"tensorduct": ours})
            print("\n| | requests in flight, median | most | CPU microseconds a request |")
            print("|---|--:|--:|--:|")
            for row, sample in {"tmpfs": in_memory, "the disk": self.sample}.items():
                runs = [isolated(ring_probes.ring_costs, sample) for _ in range(self.rounds)]
                depths = [depth for found, _ in runs for depth in found] or [0]
                cost = 1e6 * statistics.median(seconds for _, seconds in runs)
                print(f"| {row} | {statistics.median(depths):.0f} | {max(depths)} | {cost:.0f} |")


CASES = ["cold", "write", "warm", "random", "cufile", "depth"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each row")
    parser.add_argument("--gibibytes", type=float, default=4, help="the file's size")
    parser.add_argument("--ram-dir", default="/dev/shm", help="a folder on tmpfs")
    arguments = parser.parse_args()
    command.run_cases(
        arguments,
        lambda folder: Benchmark(folder, arguments.gibibytes, arguments.rounds, arguments.ram_dir),
    )


if __name__ == "__main__":
    main()
