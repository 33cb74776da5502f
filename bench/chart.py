"""Draws one table of a benchmark's output, or of docs/benchmarks.md, as bars, without probes."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"tensorduct": "#0b7a75", "ceiling": "#30343b"}
RIVAL_COLOUR = "#aab0b8"


def medians(markdown: str, title: str) -> dict[str, float]:
    section = markdown.partition(f"### {title}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (.+?) \| ([\d.]+) \|", section, re.MULTILINE)
    return {name: float(rate) for name, rate in rows if not name.startswith("probe:")}


def draw(rates: dict[str, float], caption: str, path: Path) -> None:
    names = sorted(rates, key=rates.__getitem__)
    colours = [COLOURS.get(re.split(r"\W", name)[0], RIVAL_COLOUR) for name in names]
    figure = Figure(figsize=(8, 0.5 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [rates[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_title(caption, loc="left", fontsize="medium")
    axes.set_xticks([])
    axes.margins(x=0.07, y=0.02)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorduct"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("markdown", type=Path)
    parser.add_argument("title", help="the table's heading")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--caption", default="median GB/s")
    arguments = parser.parse_args()
    if not (rates := medians(arguments.markdown.read_text(), arguments.title)):
        parser.error(f"{arguments.markdown} has no table of rates under '{arguments.title}'")
    draw(rates, arguments.caption, arguments.picture)


if __name__ == "__main__":
    main()
