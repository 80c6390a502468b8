"""Draws time against length from a file that `sparse_lengths.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

# Each panel's lines: a label, a colour, and the calls whose times it adds.
PANELS = {
    "Forward": (
        ("Dense, causal", "#b8b8b8", ("dense forward",)),
        ("Sparse", "#2060b0", ("sparse forward",)),
        ("Sparse, with top_keys", "#e0a050", ("sparse forward", "top_keys")),
    ),
    "Backward": (
        ("Dense, causal", "#b8b8b8", ("dense backward",)),
        ("Sparse", "#2060b0", ("sparse backward",)),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())["lengths"]
    lengths = sorted(map(int, rows))

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "foveate"})
    figure, grid = plt.subplots(1, len(PANELS), figsize=(9, 4), sharey=True, layout="constrained")
    for axes, (title, lines) in zip(grid, PANELS.items(), strict=True):
        for label, colour, calls in lines:
            times = [sum(rows[str(n)][call]["ms"] for call in calls) for n in lengths]
            axes.loglog(lengths, times, "o-", color=colour, label=label)
        axes.set(title=title, xlabel="Tokens", ylabel="ms")
        axes.set_xticks(lengths, [f"{n:,}" for n in lengths])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(arguments.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
