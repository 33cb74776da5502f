"""Gathering rates, and printing them as Markdown."""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from probes import isolated


class Table:
    """Rates by row, gathered in turns so that a drifting machine treats all rows alike."""

    more_columns: tuple[str, ...] = ()

    def __init__(self, title: str) -> None:
        self.title = title
        self.rates: dict[str, list[float]] = defaultdict(list)
        self.failures: dict[str, str] = {}

    def attempt(self, row: str, probe: Callable[..., Any], *arguments: Any) -> Any:
        """None if a rival or a ceiling cannot run here. Our own failure ends the benchmark."""
        if row in self.failures:
            return None
        try:
            return isolated(probe, *arguments)
        except Exception as error:
            if row.startswith("tensorduct"):
                raise
            self.failures[row] = (
                "it crashed, or ran out of time"
                if isinstance(error, BrokenProcessPool)
                else f"{type(error).__name__}: {error}".splitlines()[0][:120]
            )
            return None

    def measure(self, row: str, probe: Callable[..., Any], *arguments: Any) -> None:
        """Adds the rate, or the rates, that the probe returns."""
        rates = self.attempt(row, probe, *arguments) or []
        self.rates[row] += rates if isinstance(rates, list) else [rates]

    def median(self, row: str) -> float:
        return statistics.median(self.rates[row])

    def is_far_behind(self, row: str, leader: str) -> bool:
        """So far that more runs could not change their order."""
        return bool(self.rates.get(row)) and self.median(row) < self.median(leader) / 2

    def more_cells(self, row: str) -> list[str]:
        return []

    def print(self, *baselines: str) -> None:
        """Each row is compared with the best of `baselines`."""
        measured = [row for row in baselines if self.rates[row]]
        baseline = max(measured, key=self.median, default=None)
        columns = "median GB/s", "range", "runs", "ratio", *self.more_columns
        print(f"\n### {self.title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for row, rates in self.rates.items():
            if rates:
                ratio = self.median(row) / self.median(baseline) if baseline else math.nan
                spread = f"{min(rates):.2f} to {max(rates):.2f}"
                cells = [f"{self.median(row):.2f}", spread, str(len(rates)), f"{ratio:.2f}"]
                print(
                    f"| {row} | {' | '.join(cells + self.more_cells(row))} |".replace("  |", " |")
                )
        for row, failure in self.failures.items():
            print(f"| {row} | failed: {failure} |{' |' * (len(columns) - 1)}")
        sys.stdout.flush()
