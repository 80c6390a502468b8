"""The `foveate` command, as a user meets it."""

import json
import subprocess
import sys

import pytest
import torch

import foveate
from foveate import _native
from foveate._bench import clocks
from foveate._bench.race import race
from foveate._bench.results import OURS, Case, Timings
from foveate._bench.suites import SUITES
from foveate._cli import main
from harness import record_runs

H100 = {
    "index": 0,
    "name": "NVIDIA H100",
    "capability": "9.0",
    "multiprocessors": 132,
    "backends": ["hopper"],
    "obstacles": [],
}
HEALTHY = {
    "version": "1.2.3",
    "cpu": {"instruction_set": "avx2", "threads": 4},
    "driver": {"version": "13.0"},
    "nvrtc": {"version": "13.0", "path": "/lib/[red]/libnvrtc.so.13"},
    "devices": [H100],
    "backends": ["cpu", "hopper"],
    "cache": {"folder": "/cache", "usable": True, "entries": 3, "bytes": 2_500_000, "error": None},
}


@pytest.fixture
def info(monkeypatch, capsys):
    """Runs `foveate info` on a machine that differs from a healthy one as told."""

    def run(*options, torch_cuda="13.0", **changes):
        monkeypatch.setattr(_native, "system_report", lambda: json.dumps(HEALTHY | changes))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        assert main(["info", *options]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def bench(monkeypatch):
    """Runs `foveate bench` on a CPU suite whose second row is measured as told."""

    def good():
        return Timings({"peer": 3e-6, OURS: 2e-6})

    def run(*options, second=good):
        cases = [Case("toy.fwd", "small one", good), Case("toy.bwd", "small two", second)]
        monkeypatch.setitem(SUITES, "cpu", {"toy": lambda device: cases})
        return main(["bench", "--device", "cpu", *map(str, options)])

    return run


def wrong():
    return Timings({"peer": 3e-6, OURS: 2e-6}, {OURS: "the result differs"})


def test_info_describes_this_machine(capsys):
    command = [sys.executable, "-m", "foveate", "info", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report.keys() == {*HEALTHY, "torch", "advice"}
    assert report["version"] == foveate.__version__
    assert report["torch"]["version"] == torch.__version__
    assert "cpu" in report["backends"]

    assert main(["info"]) == 0
    assert report["cpu"]["instruction_set"] in capsys.readouterr().out


@pytest.mark.gpu
def test_info_finds_the_gpu(capsys):
    assert main(["info", "--json"]) == 0
    device = json.loads(capsys.readouterr().out)["devices"][0]
    assert device["name"] == torch.cuda.get_device_name(0)
    assert device["backends"]


def test_info_on_a_healthy_machine_has_no_advice(info):
    text = info()
    for fact in ["NVIDIA H100", "hopper", "avx2, 4 threads", "/lib/[red]/", "3 kernels, 2.5 MB"]:
        assert fact in text
    assert json.loads(info("--json"))["advice"] == []


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"driver": {"error": "no libcuda"}, "devices": []}, "no libcuda", "nvidia-smi"),
        ({"devices": []}, "shows no GPU", "CUDA_VISIBLE_DEVICES"),
        ({"nvrtc": {"error": "no libnvrtc"}}, "no libnvrtc", "FOVEATE_NVRTC"),
        ({"torch_cuda": None}, "no CUDA", "Install a CUDA build"),
        (
            {"devices": [H100 | {"backends": [], "obstacles": ["too old"]}]},
            "too old",
            "another GPU",
        ),
        (
            {"cache": HEALTHY["cache"] | {"usable": False, "error": "read-only"}},
            "read-only",
            "FOVEATE_CACHE_DIR",
        ),
    ],
)
def test_info_names_the_cause_and_the_remedy(info, changes, cause, remedy):
    text = info(**changes)
    assert cause in text
    assert remedy in text


def test_bench_runs_a_real_suite(device, tmp_path):
    path = tmp_path / "results.json"
    options = ["--device", device, "--filter", "foveate.attention", "--json", str(path)]
    assert main(["bench", "host", *options]) == 0
    (row,) = json.loads(path.read_text())["rows"]
    assert {"sdpa", OURS} <= row["seconds"].keys()


def test_bench_times_a_scheduled_call_on_the_host(device, tmp_path, monkeypatch):
    monkeypatch.setattr(clocks, "_HOST_CALLS", 2)
    runs, path = record_runs(monkeypatch), tmp_path / "results.json"
    assert (
        main(["bench", "host", "--device", device, "--filter", "mixed paged", "--json", str(path)])
        == 0
    )
    (row,) = json.loads(path.read_text())["rows"]
    assert OURS in row["seconds"]
    assert OURS not in row["notes"]
    assert len({id(run.tensors["step_schedule"]) for run in runs}) == 1


@pytest.mark.parametrize(("peers", "timed"), [("none", []), ("flex,fa3", ["fa3", "flex"])])
def test_bench_times_only_the_chosen_peers(bench, tmp_path, peers, timed):
    def measure():
        contenders = dict.fromkeys(("fa2", "fa3", "flex", OURS), lambda: torch.ones(1))
        return race(contenders, lambda _: [1.0])

    assert bench("--peers", peers, "--json", tmp_path / "out", second=measure) == 0
    assert list(json.loads((tmp_path / "out").read_text())["rows"][1]["seconds"]) == [*timed, OURS]


def test_bench_filters_by_every_word_and_replaces_its_json(bench, tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text("old")
    assert bench("--filter", "small bwd", "--json", path) == 0
    document = json.loads(path.read_text())
    assert [(row["suite"], row["case"]) for row in document["rows"]] == [("toy.bwd", "small two")]
    assert document["leads"] == {"toy.bwd": pytest.approx(1.5)}
    assert list(tmp_path.iterdir()) == [path]
    assert "small two" in capsys.readouterr().out


def test_a_failed_run_is_written_beside_an_existing_file(bench, tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text("old")
    assert bench("--json", path, second=wrong) == 1
    assert path.read_text() == "old"
    rows = json.loads((tmp_path / "results.json.failed").read_text())["rows"]
    assert rows[1]["notes"] == {OURS: "the result differs"}
    assert "failed in 1 of 2 rows" in capsys.readouterr().err


def test_an_interrupted_run_shows_its_rows_and_writes_nothing(bench, tmp_path, capsys):
    def interrupt():
        raise KeyboardInterrupt

    assert bench("--json", tmp_path / "results.json", second=interrupt) == 130
    assert list(tmp_path.iterdir()) == []
    assert "small one" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["nonesuch"], "no suite 'nonesuch' on cpu; choose from toy"),
        (["--filter", "huge"], "'huge' matches no row"),
        (["--peers", "fa2,nonesuch"], "no peer 'nonesuch'; choose from bf16, cudnn,"),
        (["--device", "tpu"], "expected cpu, cuda or cuda:N"),
        (["--device", "cuda:-1"], "expected cpu, cuda or cuda:N"),
        (["--device", "cuda:999"], "but PyTorch sees"),
        (["--json", "."], "is not a regular file"),
        (["--json", "missing/results.json"], "is not a folder"),
    ],
)
def test_bad_arguments_stop_bench_before_it_measures(
    bench, options, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        bench(*options)
    assert stop.value.code == 2
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
