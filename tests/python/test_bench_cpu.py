"""The benchmark's CPU suite, under a clock and limits that the tests choose."""

import json

import pytest
import torch
from rich.console import Console

from foveate import _native
from foveate._bench import cpu, report
from foveate._bench.results import run_case
from foveate._bench.training import Heads

FORWARD_FLOP = 4 * 2 * 4 * 16 * 40**2


def unit_clock(call):
    call()
    return [1.0]


@pytest.mark.parametrize(
    ("kind", "causal", "works", "limit"),
    [
        ("prefill", True, [FORWARD_FLOP / 2] * 2, "of 0.002 GFLOP/s"),
        ("encoder", False, [FORWARD_FLOP] * 2, "of 0.002 GFLOP/s"),
        ("training", True, [3.5 * FORWARD_FLOP / 2] * 2, "of 0.002 GFLOP/s"),
        ("decode", False, [2 * 2 * 40 * 2 * 16 * size for size in (4, 2)], "of 0.002 GB/s"),
    ],
)
def test_workloads_agree_with_sdpa_and_show_their_share(
    kind, causal, works, limit, monkeypatch, tmp_path
):
    rates = iter([(1e6, 1e6), (2e6, 2e6)] * 8)
    monkeypatch.setattr(_native, "cpu_limits", lambda memory, threads: next(rates))
    workload = cpu.Workload(kind, 2, 40, Heads(query=4, kv=2, dim=16), causal)
    rows = [run_case(case) for case in workload.cases(unit_clock)]
    assert [row.timings.notes for row in rows] == [{}, {}]
    assert [row.share for row in rows] == pytest.approx([work / 2e6 for work in works])

    console = Console(width=120, color_system=None)
    with console.capture() as capture:
        report.print_tables(console, rows)
    assert f"{works[0] / 2e6:.0%} {limit}" in capture.get()
    report.write_json(tmp_path / "out", {}, rows)
    assert json.loads((tmp_path / "out").read_text())["rows"][0]["limit"]["rate"] == 0.002


def test_limits_are_measured_on_contiguous_memory_only():
    memory = torch.ones(1 << 16)
    assert min(_native.cpu_limits(memory, 1)) > 0
    with pytest.raises(ValueError, match="contiguous"):
        _native.cpu_limits(memory[:1].expand(1 << 30), 1)
