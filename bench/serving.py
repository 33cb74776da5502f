"""Measure streams, slices, casts and `from_pretrained`, from the page cache. Prints Markdown."""

import importlib.util
import os
import shutil
from functools import cached_property
from pathlib import Path

import command
import probes
import serving_probes
from checkpoints import Checkpoint, generate, llama_shapes
from loaders import GET_SLICE, OUR_SHARE
from probes import LINK, isolated
from table import Table

CALLS = 4
"""In each process. The first is left out."""


class Benchmark:
    def __init__(self, folder: Path, gigabytes: float, rounds: int) -> None:
        self.folder, self.gigabytes, self.rounds = folder, gigabytes, rounds
        self.gpu = isolated(probes.gpu_name)
        self.device = "cuda:0" if self.gpu else "cpu"

    def describe(self) -> None:
        print(f"- GPU: {self.gpu or 'none'}; {len(os.sched_getaffinity(0))} CPUs")

    def generate(self, name: str, as_float32: bool) -> Checkpoint:
        shapes = llama_shapes(self.gigabytes)
        return probes.warmed(generate(self.folder / name, shapes, as_float32=as_float32))

    @cached_property
    def model(self) -> Checkpoint:
        return self.generate("model", False)

    def link(self, table: Table) -> None:
        if self.gpu:
            table.measure(LINK, probes.link_rates, 3)

    def stream(self) -> None:
        table, peaks = Table("A stream into parameters, with a budget of 2 GiB"), [0, 0]
        rows = {"tensorduct": False}
        if self.gpu and importlib.util.find_spec("fastsafetensors"):
            rows["fastsafetensors ParallelLoader"] = True
        for _ in range(self.rounds):
            self.link(table)
            for row, is_rival in rows.items():
                call = serving_probes.stream_rates, self.model, self.device, is_rival, CALLS
                rates, own = table.attempt(row, *call) or ([], peaks)
                table.rates[row] += rates[1:]
                peaks = peaks if is_rival else list(map(max, peaks, own))
        table.print(LINK, "tensorduct")
        print(f"\nPeak MiB beside those: {peaks[0] >> 20} allocated, {peaks[1] >> 20} reserved")
        assert peaks[0] <= serving_probes.BUDGET

    def slices(self) -> None:
        table = Table("One rank's share of an 8-way split")
        rivals = [GET_SLICE, GET_SLICE.at(f"{GET_SLICE.name}, then to the GPU", by_host=True)]
        for turn in range(self.rounds):
            for each in [OUR_SHARE, *(rivals if turn == 0 else [])]:
                call = serving_probes.slice_rates, self.model, self.device, each, CALLS
                table.rates[each.name] += (table.attempt(each.name, *call) or [])[1:]
        table.print(*(each.name for each in rivals))

    def strided(self) -> None:
        table = Table("Into strided destinations")
        for _ in range(self.rounds):
            self.link(table)
            call = serving_probes.fused_rates, self.model, self.device, CALLS
            table.rates["tensorduct"] += isolated(*call)[1:]
        table.print(LINK, "tensorduct")

    def pretrained(self) -> None:
        table = Table("from_pretrained")
        for _ in range(self.rounds):
            for row, is_ours in {"tensorduct": True, "transformers": False}.items():
                call = serving_probes.pretrained_rates, self.model, self.device, is_ours, CALLS
                first, *later = isolated(*call)
                table.rates[row] += later
                table.rates[f"{row}, a process's first call"].append(first)
        table.print("transformers")

    def cast(self) -> None:
        table, checkpoint = Table("float32 to bfloat16"), self.generate("float32", True)
        rows = {"tensorduct, with no cast": "plain", "tensorduct": "bfloat16"}
        for turn in range(self.rounds):
            rival = {"safetensors load_file, then a cast": "safetensors"} if turn == 0 else {}
            for row, way in (rows | rival).items():
                call = serving_probes.cast_rates, checkpoint, self.device, way
                table.rates[row] += isolated(*call, CALLS if row in rows else 2)[1:]
        table.print("tensorduct, with no cast")
        shutil.rmtree(checkpoint.folder)


CASES = ["stream", "slices", "strided", "pretrained", "cast"]


def main() -> None:
    parser = command.parser_for(__doc__, CASES, "processes for each row")
    parser.add_argument("--gigabytes", type=float, default=16, help="the checkpoint's size")
    arguments = parser.parse_args()
    command.run_cases(
        arguments, lambda folder: Benchmark(Path(folder), arguments.gigabytes, arguments.rounds)
    )


if __name__ == "__main__":
    main()
