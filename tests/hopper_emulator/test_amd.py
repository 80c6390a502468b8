"""The portable kernels in waves of 64 lanes, in a process of their own: each has one maker."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import emulator

import math
import torch
from cache_oracle import check_call
from caches import decode
from cases import packed
from foveate import _launch
from foveate._cli import main
from harness import check
from planes import Plane

with _launch.forced(poison=math.nan) as plans:
    ragged = packed((131, 0, 9), (70, 4, 150), heads=2, kv_heads=1, dim=40, margins=(2, 3))
    check(ragged.but(causal=True, softcap=2.0, mask=Plane("b1qk")), "cpu:0")
    step = decode((700, 13, 1), page_size=16, append=True, fp8="bg", dtype=torch.float16, splits=3)
    check_call(step, "cpu:0")
assert all("for gfx942" in plan for plan in plans), plans
main(["info", "--json"])
"""


@pytest.mark.quick
def test_an_amd_gpu_serves_training_and_decoding():
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = {"FOVEATE_EMULATOR_AMD": "gfx942", "FOVEATE_CHECK": "1", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | settings | {"FOVEATE_EMULATOR_SANITIZE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["driver"]["version"] == "6.3"
    assert [(x["capability"], x["backends"]) for x in report["devices"]] == [
        ("gfx942", ["portable"])
    ]
    assert report["advice"] == ["This PyTorch was built without ROCm. Install a ROCm build."]
