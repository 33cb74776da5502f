"""Merges a run's figures into results.json, and redraws the manual's tables and chart from it."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
CHARTED_CASE = "first"
COLOURS = {"tensorduct": "#0b7a75", "ceiling": "#30343b"}
RIVAL_COLOUR = "#aab0b8"


def add_results(path: Path, new: Results) -> None:
    """A case is replaced whole, so that its rows are always from one run."""
    results = (json.loads(path.read_text()) if path.exists() else {}) | new
    # One line for each row, and one for the rest of each case.
    text = re.sub(r'(\{"name"|"[^"]+": \{"title")', r"\n\1", json.dumps(results))
    path.write_text(text.replace(" \n", "\n") + "\n")


def machine_of(entry: dict[str, Any]) -> str:
    card = entry["gpu"].removeprefix("NVIDIA ").split(" 80GB")[0] or f"{entry['cpus']} CPUs"
    return card + "†" * ("measured_at" in entry)


def _cells(row: dict[str, Any], baseline: float | None, is_cost: bool) -> list[str]:
    def number(key: str) -> str:
        return (f"{row[key]:g}" if is_cost else f"{row[key]:.2f}") if key in row else ""

    spread = f"{number('low')} to {number('high')}" if row.get("low") != row.get("high") else ""
    ratio = round(row["median"] / baseline, 2) if baseline else None
    target = number("target") if is_cost or ratio else ""
    if target and (row["median"] > row["target"] if is_cost else ratio < row["target"]):
        target = f"**{target}, missed**"
    ratios = [] if is_cost else [f"{ratio:.2f}" if ratio else ""]
    return [row["name"], number("median"), spread, str(row.get("runs", "")), *ratios, target]


def table(results: Results) -> str:
    is_cost = all(entry["is_cost"] for entry in results.values())
    figures = ["median", "range", "runs"] if is_cost else ["GB/s", "range", "runs", "ratio"]
    lines = [["case", "on", "", *figures, "target"], ["---"] * 3 + ["--:"] * (len(figures) + 1)]
    for name, entry in results.items():
        about = [f"`{name.removesuffix('@cpu')}`: {entry['title']}", machine_of(entry)]
        for row in entry["rows"]:
            peers = (each for each in entry["rows"] if each.get("group") == row.get("group"))
            baselines = [each["median"] for each in peers if each.get("is_baseline")]
            lines.append(about + _cells(row, max(baselines, default=None), is_cost))
            about = ["", ""]
    return "\n".join(f"| {' | '.join(line)} |".replace("  ", " ") for line in lines)


def with_tables(page: str, results: Results) -> str:
    """Puts a table after each comment `<!-- cases: NAME ... -->`, in place of the one there."""

    def fill(found: re.Match[str]) -> str:
        entries = {name: results[name] for name in found[2].split() if name in results}
        return f"{found[1]}\n\n{table(entries)}\n"

    return re.sub(r"(<!-- cases: ([^>]*) -->)\n(?:\n(?:\|.*\n)+)?", fill, page)


def draw(entry: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = sorted(entry["rows"], key=lambda row: row["median"])
    names = [row["name"] for row in rows]
    colours = [COLOURS.get(re.split(r"\W", name)[0], RIVAL_COLOUR) for name in names]
    figure = Figure(figsize=(8, 0.5 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [row["median"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    figure.suptitle(f"GB/s on an {machine_of(entry).rstrip('†')}: {entry['title']}", size="medium")
    axes.set_xticks([])
    axes.margins(x=0.07, y=0.02)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorduct"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="what run.py wrote")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder to write to")
    arguments = parser.parse_args()
    for path in arguments.runs:
        new = json.loads(path.read_text())
        if scaled := [name for name, entry in new.items() if entry["scale"] != 1]:
            parser.error(f"{path} was not measured at full size: {', '.join(scaled)}")
        add_results(RESULTS, new)
    results = json.loads(RESULTS.read_text())
    page = with_tables((DOCS / "benchmarks.md").read_text(), results)
    (arguments.docs / "benchmarks.md").write_text(page)
    draw(results[CHARTED_CASE], arguments.docs / "speed.svg")


if __name__ == "__main__":
    main()
