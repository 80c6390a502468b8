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
from foveate._call import _launch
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


FLUSHING = """
import emulator

import torch
from cases import dense
from harness import check
from test_distributions import test_fp16_weights_below_the_normal_range_count as check_weights

check_weights("cpu:0", lead=0)
check_weights("cpu:0", lead=10)
# Some of dout is subnormal, and a row with one key has no gradient.
check(dense(1, 300, 300, dim=128, dtype=torch.float16, window=(0, 0), seed=1), "cpu:0")
"""


def run_on(chip, program, **settings):
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"FOVEATE_EMULATOR_AMD": chip, "PYTHONPATH": path} | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.quick
def test_the_mi200_loses_no_small_fp16_weight():
    run_on("gfx90a", FLUSHING)


@pytest.mark.quick
def test_an_amd_gpu_serves_training_and_decoding():
    done = run_on("gfx942", PROGRAM, FOVEATE_CHECK="1", FOVEATE_EMULATOR_SANITIZE="1")
    report = json.loads(done.stdout)
    assert report["driver"]["version"] == "6.3"
    assert [(x["capability"], x["backends"]) for x in report["devices"]] == [
        ("gfx942", ["portable"])
    ]
    assert report["advice"] == ["This PyTorch was built without ROCm. Install a ROCm build."]
