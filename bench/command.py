"""What the benchmarks' command lines share."""

import argparse
import os
import tempfile
from collections.abc import Callable
from typing import Any


def parser_for(description: str | None, cases: list[str], rounds: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dir", default="build", help="where the files are written")
    parser.add_argument("--rounds", type=int, default=3, help=rounds)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    return parser


def run_cases(arguments: argparse.Namespace, benchmark_in: Callable[[str], Any]) -> None:
    """In a new folder, which is removed. Each case is a method of the benchmark."""
    os.makedirs(arguments.dir, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tensorduct-bench-", dir=arguments.dir) as folder:
        benchmark = benchmark_in(folder)
        benchmark.describe()
        for case in arguments.cases:
            getattr(benchmark, case)()
