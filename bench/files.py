"""Measure `tensorduct.File` against the disk, the link, fio, kvikio and cuFile. Prints Markdown."""

import importlib.util
import json
import shutil
import subprocess
import sys
from typing import Any

import command
import file_probes as rates
import probes
from file_probes import Sample
from probes import READ_BYTES, isolated
from table import Table

Rows = dict[str, tuple[Any, ...]]
"""By name, a probe and its arguments."""

PLAIN = {"ceiling: O_DIRECT, 16 threads": True, "ceiling: buffered, 16 threads": False}


class Benchmark:
    def __init__(self, folder: str, gibibytes: float, rounds: int) -> None:
        doctor = [sys.executable, "-m", "tensorduct", "doctor", "--json", folder]
        self.machine = json.loads(subprocess.check_output(doctor))
        self.gpu = isolated(probes.gpu_name)
        self.rounds = rounds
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
            row: (rates.plain_rate, self.sample, is_write, direct) for row, direct in PLAIN.items()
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
        link = {"ceiling: pinned memory to GPU": (probes.link_rates, 3)} if self.gpu else {}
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


CASES = ["cold", "write", "warm", "random", "cufile"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each row")
    parser.add_argument("--gibibytes", type=float, default=4, help="the file's size")
    arguments = parser.parse_args()
    command.run_cases(
        arguments, lambda folder: Benchmark(folder, arguments.gibibytes, arguments.rounds)
    )


if __name__ == "__main__":
    main()
