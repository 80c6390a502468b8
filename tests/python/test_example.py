"""examples/train_gpt.py learns, follows its SDPA twin, and turns bad input away."""

import dataclasses
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveate

SCRIPT = Path(__file__).parents[2] / "examples" / "train_gpt.py"
CPU_GAP = 1e-3  # fp32 twins differ by rounding alone
GPU_GAP = 0.02  # in bf16 that rounding is 2^16 times as coarse


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("train_gpt", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def curves(example, device, context):
    config = dataclasses.replace(example.CONFIGS[device], steps=30, context=context)
    trainers = example.train(example.read_text(None, context), config, device)
    return [torch.tensor(trainer.losses) for trainer in trainers]


def test_loss_falls_and_follows_sdpa(example, device):
    context, gap = (96, CPU_GAP) if device == "cpu" else (1024, GPU_GAP)
    ours, twin = curves(example, device, context)
    assert ours[-5:].mean() < 0.65 * ours[0]
    assert (ours - twin).abs().max() < gap


def test_a_wrong_attention_would_show_in_the_curves(example, monkeypatch):
    monkeypatch.setattr(example, "foveate_attention", foveate.attention)  # sees the future
    ours, twin = curves(example, "cpu", 96)
    assert (ours - twin).abs().max() > GPU_GAP


def test_script_trains_on_a_given_file():
    options = ["--device", "cpu", "--steps", "3", "--context", "32"]
    command = [sys.executable, SCRIPT, SCRIPT, *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"({SCRIPT.stat().st_size:,} bytes)" in output
    assert re.findall(r"^ +(\d+)  \d\.\d{4} #+ +\d\.\d{4} #+$", output, re.M) == ["1", "2", "3"]
    assert re.findall(r"^(\w+) +[\d.]+ +[\d,]+$", output, re.M) == ["Foveate", "SDPA"]
    assert float(re.search(r"Largest gap between the curves: (\S+),", output)[1]) < CPU_GAP


def test_one_byte_more_than_the_context_is_enough(example, tmp_path, capsys):
    path = tmp_path / "text"
    path.write_bytes(b"\xff\x00not UTF")
    example.main([str(path), "--device", "cpu", "--steps", "1", "--context", "8"])
    assert "Largest gap" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"12345678", ["--context", "8"], "has 8 bytes, and a context of 8 needs 9"),
        (b"text", ["--steps", "0"], "expected a positive integer, not '0'"),
        (b"text", ["--context", "-1"], "expected a positive integer, not '-1'"),
    ],
)
def test_bad_input_is_named(example, tmp_path, capsys, content, options, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        example.main([str(path), "--device", "cpu", *options])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
