"""Measures the named cases, or all of them, and writes the figures as JSON after each case."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import cases  # noqa: F401
import report
import torch
from harness import CASES, Bench, isolated

# Their versions are recorded with the figures.
PACKAGES = """deepspeed fastsafetensors h5py instanttensor kvikio-cu13 nvidia-libnvcomp-cu13
    runai-model-streamer safetensors tensorstore torch transformers xarray zarr"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:18}{each.title}" for name, each in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE")
    add("--dir", type=Path, default=Path("build"), help="a folder on the disk to measure")
    add("--out", type=Path, default=Path("build/bench.json"), help="is added to, if it exists")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="baselines, and rows with this")
    add("--rounds", type=int, default=3, help="processes for a row of first calls")
    add("--calls", type=int, default=3, help="timed calls for a row of later calls")
    add("--scale", type=float, default=1, help="multiplies the sizes")
    add("--model", help="a real bfloat16 model's folder or hub name, for compressed-size")
    add("--keep", action="store_true", help="leave the shared files for the next run with --keep")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return arguments


def describe_machine() -> dict[str, Any]:
    versions = {}
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "gpu": isolated(lambda: torch.cuda.get_device_name() if torch.cuda.is_available() else ""),
        "cpus": len(os.sched_getaffinity(0)),
        "linux": platform.release(),
        "versions": versions,
    }


def run_case(name: str, bench: Bench, machine: dict[str, Any], out: Path) -> None:
    case, start = CASES[name], time.monotonic()
    shutil.rmtree(bench.scratch, ignore_errors=True)
    bench.scratch.mkdir(parents=True)
    try:
        rows = case.run(bench)
    except Exception:
        traceback.print_exc()
        bench.has_failed, rows = True, []
    for row in rows:
        if row["name"] in case.targets:
            row["target"] = case.targets[row["name"]]
    if rows:
        entry = {"title": case.title, "is_cost": case.is_cost, "scale": bench.scale, **machine}
        entry["rows"] = rows
        report.add_results(out, {name if bench.gpu else f"{name}@cpu": entry})
        print(report.table({name: entry}))
    print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)


def main() -> int:
    given, machine = parse_arguments(), describe_machine()
    for each in given.dir, given.out.parent:
        each.mkdir(parents=True, exist_ok=True)
    if given.keep:
        folder = given.dir.absolute() / f"tensorduct-bench-{given.scale}"
    else:
        folder = Path(tempfile.mkdtemp(prefix="tensorduct-bench-", dir=given.dir)).absolute()
    bench = Bench(
        folder, machine["gpu"], given.scale, given.rounds, given.calls, given.only, given.model
    )
    try:
        for name in given.cases or CASES:
            run_case(name, bench, machine, given.out)
    finally:
        shutil.rmtree(bench.scratch if given.keep else folder)
    return bench.has_failed


if __name__ == "__main__":
    sys.exit(main())
