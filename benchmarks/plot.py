"""Draws the plots of docs/performance.md from the files that `foveate bench --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

Rows = dict[tuple[str, str], dict[str, Any]]

CONTENDERS = {
    "cudnn": ("cuDNN", "#b8b8b8"),
    "fa3": ("FlashAttention-3, in another run", "#e0a050"),
    "ours": ("Foveate", "#2060b0"),
}
# Each plot's suites, with their titles.
PLOTS = {
    "dense": {"dense.fwd": "Forward", "dense.bwd": "Backward"},
    "decode": {"decode": "A decoding step"},
}
# Words of a row's name that its label can do without.
UNSAID = ("h32/32", "h16/16", "h8/8", "full")


def read(folder: Path) -> Rows:
    """Joins the files' rows, so that one file may add a contender to another's."""
    rows: Rows = {}
    for file in sorted(folder.glob("*.json")):
        for row in json.loads(file.read_text())["rows"]:
            known = rows.setdefault((row["suite"], row["case"]), row)
            known["seconds"] = row["seconds"] | known["seconds"]
    return rows


def draw(axes: Axes, title: str, rows: list[dict[str, Any]]) -> None:
    height = 0.8 / len(CONTENDERS)
    for place, (name, (label, colour)) in enumerate(CONTENDERS.items()):
        rates = {
            index + (place - 1) * height: row["work"] / row["seconds"][name]
            for index, row in enumerate(rows)
            if name in row["seconds"]
        }
        axes.barh(list(rates), list(rates.values()), height, label=label, color=colour)
    labels = [" ".join(w for w in row["case"].split() if w not in UNSAID) for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(title=title, xlabel=rows[0]["unit"], ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=here / "h100")
    parser.add_argument("plots", nargs="?", type=Path, default=here.parent / "docs" / "plots")
    arguments = parser.parse_args()
    rows = read(arguments.results)
    missing = {suite for suites in PLOTS.values() for suite in suites} - {s for s, _ in rows}
    if missing:
        parser.error(f"no file in {arguments.results} has rows of {', '.join(sorted(missing))}")

    arguments.plots.mkdir(parents=True, exist_ok=True)
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "foveate"})
    for name, suites in PLOTS.items():
        figure, grid = plt.subplots(
            1, len(suites), figsize=(9, 6), sharey=True, squeeze=False, layout="constrained"
        )
        for axes, (suite, title) in zip(grid[0], suites.items(), strict=True):
            draw(axes, title, [row for (of, _), row in rows.items() if of == suite])
        figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(arguments.plots / f"{name}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
