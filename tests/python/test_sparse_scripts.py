"""The example of sparse attention learns, and its benchmark runs."""

import json
import re
import runpy
from pathlib import Path

import pytest

import foveate

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "train_sparse.py"))
BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "sparse_lengths.py"))
SMALL = ["--device", "cpu", "--lengths", "12", "40", "--heads", "2", "--keep", "16"]


def test_the_indexer_learns_to_find_the_key(capsys):
    EXAMPLE["main"](["--steps", "100"])
    trained, untrained = map(int, re.findall(r"(\d+)% of the answers", capsys.readouterr().out))
    assert trained > 90
    assert untrained < 35


def test_the_benchmark_records_every_pass(tmp_path):
    path = tmp_path / "times.json"
    BENCHMARK["main"]([*SMALL, "--json", str(path)])
    lengths = json.loads(path.read_text())["lengths"]
    assert [*lengths] == ["12", "40"]
    passes = [f"{kind} {way}" for kind in ("sparse", "dense") for way in ("forward", "backward")]
    assert [*lengths["40"]] == ["top_keys", *passes]


def test_the_benchmark_notices_a_wrong_result(monkeypatch):
    right = foveate.sparse_attention
    monkeypatch.setattr(foveate, "sparse_attention", lambda *x: right(*x, scale=1.0))
    with pytest.raises(SystemExit, match="the output is off"):
        BENCHMARK["main"](SMALL)
