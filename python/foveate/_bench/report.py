"""Rows as tables for people and as JSON for programs."""

import json
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from foveate._bench.results import Row


def one_line(row: Row) -> str:
    figures = [f"{name} {_number(figure)}" for name, figure in row.figures.items()]
    outcome = ", ".join([*figures, "FAILED"] if row.failed else figures)
    return f"{row.case.title} [{row.case.unit}]: {outcome}"


def print_tables(console: Console, rows: Sequence[Row]) -> None:
    for group, members in _by_group(rows).items():
        console.print()
        console.print(_table(group, members))
        for row in members:
            if errors := [f"{name} {error:.2%}" for name, error in row.timings.errors.items()]:
                console.print(f"{row.case.name}: error: {', '.join(errors)}", soft_wrap=True)
            for name, note in row.timings.notes.items():
                console.print(f"{row.case.name}: {name}: {note}", soft_wrap=True)
    if any(row.lead for row in rows):
        console.print("\nlead: the fastest peer's time over Foveate's; above 1, Foveate is faster.")


def write_json(path: Path, machine: Mapping[str, object], rows: Sequence[Row]) -> None:
    """Replaces `path` in one step, so that it is never left half written."""
    document = {
        **machine,
        "rows": [
            {
                "suite": row.case.group,
                "case": row.case.name,
                "seconds": row.timings.seconds,
                "work": row.case.work,
                "unit": row.case.unit,
                "notes": row.timings.notes,
                "lead": row.lead,
                **({"limit": asdict(row.timings.limit)} if row.timings.limit else {}),
                **({"errors": row.timings.errors} if row.timings.errors else {}),
            }
            for row in rows
        ],
        "leads": {group: _mean_lead(members) for group, members in _by_group(rows).items()},
    }
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _by_group(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.case.group, []).append(row)
    return groups


def _table(group: str, rows: Sequence[Row]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.timings.seconds))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(f"{group} ({rows[0].case.unit})")
    for name in [*names, "lead"]:
        table.add_column(name, justify="right", no_wrap=True)
    if any(row.share for row in rows):
        table.add_column("share of limit", no_wrap=True)

    for row in rows:
        figures = [_number(row.figures.get(name)) for name in names]
        lead = "FAILED" if row.failed else _number(row.lead)
        table.add_row(
            row.case.name, *figures, lead, *_share(row), style="red" if row.failed else None
        )
    lead_over_all = _mean_lead(rows)
    if len(rows) > 1 and lead_over_all:
        means = [_number(_mean_figure(rows, name)) for name in names]
        table.add_row("geometric mean", *means, f"{lead_over_all:.3f}", style="bold")
    return table


def _share(row: Row) -> list[str]:
    limit = row.timings.limit
    return [f"{row.share:.0%} of {_number(limit.rate)} {limit.unit}"] if limit and row.share else []


def _mean_figure(rows: Sequence[Row], name: str) -> float | None:
    """None unless the contender was right in every row, as the means must be comparable."""
    if any(name not in row.figures or name in row.timings.notes for row in rows):
        return None
    return statistics.geometric_mean(row.figures[name] for row in rows)


def _mean_lead(rows: Sequence[Row]) -> float | None:
    """None if a row failed, as a mean without it would flatter."""
    leads = [row.lead for row in rows if row.lead]
    if not leads or any(row.failed for row in rows):
        return None
    return statistics.geometric_mean(leads)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:.{decimals}f}"
