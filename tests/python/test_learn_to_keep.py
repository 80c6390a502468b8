"""examples/learn_to_keep.py learns what a sliding window can't, and draws it."""

import re
import runpy
import struct
import zlib
from pathlib import Path

import pytest
import torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "learn_to_keep.py"))


def test_learned_scores_keep_the_facts(tmp_path, capsys):
    path = tmp_path / "keys.png"
    EXAMPLE["main"]([str(path), "--steps", "100"])
    window, learned = map(int, re.findall(r"(\d+)% of the answers", capsys.readouterr().out))
    assert window < 30
    assert learned > 90

    png = path.read_bytes()
    width, height = struct.unpack(">II", png[16:24])
    rows = bytearray(zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :]))
    last_row = torch.frombuffer(rows, dtype=torch.uint8).view(height, -1)[-1, 1:].view(width, 3)
    learned_half = last_row[width // 2 :: EXAMPLE["PIXELS_A_TOKEN"]].tolist()
    assert learned_half.count([*EXAMPLE["KEPT_FACT"]]) == EXAMPLE["NAMES"]
    assert learned_half.count([*EXAMPLE["PAPER"]]) == EXAMPLE["LENGTH"] - EXAMPLE["KEEP"]


def test_an_existing_picture_is_left_alone(tmp_path, capsys):
    path = tmp_path / "keys.png"
    path.write_text("mine")
    with pytest.raises(SystemExit):
        EXAMPLE["main"]([str(path)])
    assert "exists" in capsys.readouterr().err
    assert path.read_text() == "mine"
