"""The benchmark harness, under clocks whose readings the tests choose."""

import json

import pytest
import torch
from rich.console import Console

from foveate._bench import (
    clocks,
    decode,
    dynamic_mask,
    extras,
    features,
    fp8,
    report,
    startup,
    training,
)
from foveate._bench.race import REFERENCE, only_peers, race, race_backward
from foveate._bench.results import OURS, Case, Row, Timings, run_case
from foveate._bench.steps import Step, decoding
from foveate._bench.suites import SUITES

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)


def unit_clock(call):
    call()
    return [1.0]


def ones():
    return torch.ones(100)


def broken():
    raise RuntimeError("no kernel\nmore detail")


def row(seconds, notes=None, name="case", work=None, unit="us"):
    return Row(Case("group", name, Timings, unit, work), Timings(seconds, notes or {}))


def rendered(rows):
    console = Console(width=100, color_system=None, markup=False)
    with console.capture() as capture:
        report.print_tables(console, rows)
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_contenders_take_turns_and_get_their_median():
    contenders = {"peer": lambda: ones(), OURS: lambda: ones()}
    readings = iter([[1, 2], [10, 20], [3, 4], [30, 40], [5, 900], [50, 9000]])
    order = []

    def clock(call):
        order.append(call)
        return next(readings)

    assert race(contenders, clock) == Timings({"peer": 3.5, OURS: 35})
    assert order == list(contenders.values()) * 3


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: ones() * 1.05,
        lambda: ones().index_fill(0, torch.tensor(7), torch.nan),
        lambda: ones()[:1],
        lambda: (ones(), ones()),
    ],
)
def test_a_wrong_result_is_noted(wrong):
    timings = race({OURS: wrong, "peer": ones, "near": lambda: ones() * 1.01}, unit_clock)
    assert timings.notes == {OURS: "the result differs from peer's"}


def test_a_stale_buffer_does_not_pass_for_a_result():
    left_behind = ones()
    assert OURS in race({"peer": ones, OURS: lambda: left_behind}, unit_clock).notes


def test_a_peer_that_raises_is_left_out():
    timings = race({"bad": broken, "peer": ones, OURS: ones}, unit_clock)
    assert timings == Timings({"peer": 1, OURS: 1}, {"bad": "RuntimeError: no kernel"})


@pytest.mark.parametrize(
    "measure",
    [
        lambda: race({"peer": ones, OURS: broken}, unit_clock),
        lambda: race({"peer": broken, OURS: ones}, unit_clock),
        broken,
    ],
    ids=["ours raises", "nothing to compare with", "the case raises"],
)
def test_failed_rows(measure):
    result = run_case(Case("group", "case", measure))
    assert result.failed
    assert result.lead is None


def test_a_reference_judges_everyone_and_is_not_timed():
    timings = race({"peer": lambda: 2 * ones(), OURS: ones, REFERENCE: ones}, unit_clock)
    notes = {"peer": "the result differs from the reference's"}
    assert timings == Timings({"peer": 1, OURS: 1}, notes)
    assert OURS in race({"peer": ones, OURS: ones, REFERENCE: broken}, unit_clock).notes


def test_random_results_are_compared_under_one_seed_and_only_ours():
    def draw():
        return torch.rand(100)

    contenders = {"peer": ones, OURS: draw, REFERENCE: draw}
    assert race(contenders, unit_clock, random=True).notes == {}
    assert list(race(contenders | {OURS: ones}, unit_clock, random=True).notes) == [OURS]


def test_a_peer_that_is_not_chosen_runs_only_if_nothing_else_can_judge():
    with only_peers(["chosen"]):
        timings = race({"other": broken, "chosen": ones, OURS: ones}, unit_clock)
        assert timings == Timings({"chosen": 1, OURS: 1})
        timings = race({"other": ones, OURS: lambda: 2 * ones()}, unit_clock)
        assert timings == Timings({OURS: 1}, {OURS: "the result differs from other's"})


def test_backward_race_runs_forward_once_and_compares_gradients():
    x = torch.ones(100, requires_grad=True)
    calls = []

    def right():
        calls.append(None)
        return 2 * x

    forwards = {"peer": right, "same": lambda: x + x, OURS: lambda: x + x.detach()}
    assert list(race_backward(forwards, [x], unit_clock).notes) == [OURS]
    assert len(calls) == 1


def test_lead_is_over_the_fastest_peer_that_is_right():
    assert row({"slow": 9, "fast": 3, "wrong": 1, OURS: 2}, {"wrong": "differs"}).lead == 1.5


def test_table_shows_rates_and_geometric_means():
    lines = rendered(
        [
            row({"peer": 4, OURS: 1}, name="a", work=400, unit="TFLOP/s"),
            row({"peer": 1, OURS: 1}, name="b", work=900, unit="TFLOP/s"),
        ]
    )
    assert "group (TFLOP/s) peer ours lead" in lines
    assert "a 100 400 4.00" in lines
    assert "geometric mean 300 600 2.000" in lines


def test_a_failed_row_shows_its_cause_and_voids_the_mean(tmp_path):
    rows = [row({"peer": 2e-6, OURS: 1e-6}), row({"peer": 5e-5}, {OURS: "Error: [x]"}, name="bad")]
    lines = rendered(rows)
    assert "bad 50.0 - FAILED" in lines
    assert "bad: ours: Error: [x]" in lines
    assert not any("geometric" in line for line in lines)
    report.write_json(tmp_path / "out", {}, rows)
    assert json.loads((tmp_path / "out").read_text())["leads"] == {"group": None}


@pytest.mark.parametrize(("clock", "calls"), [(clocks.wall_clock, 1), (clocks.host_clock, 150)])
def test_host_side_clocks_give_the_time_of_one_call(clock, calls, monkeypatch):
    ticks = []
    monkeypatch.setattr(clocks.time, "perf_counter", lambda: 0.25 * len(ticks))
    samples = clock(lambda: ticks.append(None))
    assert set(samples) == {0.25}
    assert len(ticks) == calls * len(samples)


def test_gpu_suites_count_their_work():
    cases = {case.title: case for suite in SUITES["cuda"].values() for case in suite(CUDA)}
    assert sum(title.startswith("dense.fwd") for title in cases) == 19
    assert cases["dense.fwd b32 s1024 h32/32 d64 full"].work == 2**38 / 1e12
    assert cases["dense.bwd b2 s8192 h32/8 d128 causal"].work == pytest.approx(2.5 * 2**40 / 1e12)
    assert cases["fp8.fwd b2 s16384 h16/16 d128 causal"].work == 2**41 / 1e12
    assert cases["uneven.fwd b16 s1500 h28/4 d128 causal"].work == 0.258048
    assert "varlen.bwd short h32/8 d128 causal" in cases
    assert cases["decode ragged h32/8 d128 page16"].work == 0.679948288
    assert cases["decode b64 s4k h32/8 d128 page1"].work == 2**30 / 1e9
    assert cases["decode b64 s4k h32/8 d128 fp8"].work == 2**29 / 1e9
    assert cases["decode b128 s8k h16/1 d576/512 latent"].work == 1152 * 2**20 / 1e9
    assert cases["bias.fwd b4 s4096 h16 d128 with dbias"].work == 2**39 / 1e12
    assert cases["features.bwd b4 s4096 h16 d128 causal window1024"].unit == "us"


@pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA on why cuDNN declines the CPU
def test_small_training_cases_agree_with_their_peers(device):
    device, clock = (CPU, clocks.wall_clock) if device == "cpu" else (CUDA, clocks.gpu_clock)
    heads = training.Heads(query=4, kv=2, dim=128)
    cases = training.dense_cases(training.DenseShape(2, 130, heads, True), device, clock)
    if device.type == "cuda":  # PyTorch has no packed attention for the CPU
        cases += training.packed_cases("small", [200, 7, 64], heads, device, clock)
    for case in cases:
        result = run_case(case)
        assert not result.failed, result.timings.notes
        assert result.lead > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": [64, 64]},
        {"page_size": 16},
        {"page_size": 1},
        {"fp8": True},
        {"heads": training.Heads(query=16, kv=1, dim=576), "latent_dim": 512, "page_size": 64},
    ],
    ids=lambda changes: "-".join(changes),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_small_decode_cases_agree_with_their_reference(device, changes):
    device, clock = (CPU, unit_clock) if device == "cpu" else (CUDA, clocks.gpu_clock)
    fields = {"lengths": [150, 7], "heads": training.Heads(query=4, kv=2, dim=64)} | changes
    step = Step("small", decoding(fields.pop("lengths")), **fields)
    result = run_case(decode.decode_case(step, device, clock))
    assert not result.failed, result.timings.notes
    assert ("fa2" in result.figures) == ("lengths" in changes)
    assert "fa2" not in result.timings.notes


def test_a_small_fp8_case_reports_its_errors(tmp_path):
    heads = training.Heads(query=2, kv=2, dim=64)
    result = run_case(fp8.fp8_case(training.DenseShape(2, 300, heads, True), CPU, unit_clock))
    assert result.timings.notes == {}
    report.write_json(tmp_path / "out", {}, [result])
    errors = json.loads((tmp_path / "out").read_text())["rows"][0]["errors"]
    assert 0 < max(errors[OURS], errors["bf16"]) < 2**-7 < errors["rescaled"] < 2**-4
    assert any(f"error: rescaled {errors['rescaled']:.2%}," in line for line in rendered([result]))


def test_widely_spread_scores_lose_fewer_weights_to_rounding():
    shape = training.DenseShape(1, 600, training.Heads(query=2, kv=2, dim=64), False)
    narrow, wide = (run_case(fp8.fp8_case(shape, CPU, unit_clock, spread)) for spread in (1, 5))
    assert wide.case.name == f"{narrow.case.name} spread5"
    assert wide.timings.errors["rescaled"] < narrow.timings.errors["rescaled"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_small_feature_cases_agree_with_their_reference():
    """On the CPU alone, as each row would cost a GPU several compiles."""
    shape = features.Shape(batch=2, length=64, heads=2, dim=64)
    suites = (features.bias_cases, features.feature_cases)
    with only_peers([]):
        rows = [run_case(case) for suite in suites for case in suite(shape, CPU, unit_clock)]
    assert {r.case.title: r.timings for r in rows if r.timings != Timings({OURS: 1})} == {}
    assert len(rows) == 18


def test_the_extras_agree_with_the_plain_call():
    shape = training.DenseShape(1, 64, training.Heads(query=2, kv=2, dim=64), causal=True)
    timings = [run_case(case).timings for case in extras.extra_cases(shape, CPU, unit_clock)]
    assert timings == [Timings({"plain": 1, OURS: 1})] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_small_dynamic_mask_cases_agree_with_their_reference(device):
    device, clock = (CPU, unit_clock) if device == "cpu" else (CUDA, clocks.gpu_clock)
    shape = dynamic_mask.Shape(200, keep=48, heads=training.Heads(query=4, kv=2, dim=128))
    cases = dynamic_mask.training_cases(shape, device, clock)
    for case in (*cases, dynamic_mask.decode_case(shape, device, clock)):
        result = run_case(case)
        assert not result.failed, result.timings.notes


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
def test_startup_times_new_processes_with_a_cache_of_their_own(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEATE_CACHE_DIR", str(tmp_path))
    rows = [run_case(case) for case in startup.startup(device)]
    assert [result.timings.notes for result in rows] == [{}] * 6
    assert all(result.timings.seconds[OURS] > 0 for result in rows)
    assert list(tmp_path.iterdir()) == []
