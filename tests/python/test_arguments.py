"""A bad argument raises an error that names it, and no option is silently ignored."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import foveate
from cases import dense, packed
from foveate import _native
from harness import assert_same_bits

DENSE = dense(2, 5, 7)
PACKED = packed((2, 3), (4, 3))


def arguments_of(case, device="cpu"):
    inputs = case.inputs(device)
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.indices}


def ints(*values):
    return lambda given: torch.tensor(values, dtype=torch.int32, device=given["q"].device)


def call(case, device, changes):
    """A change is a value, or a function of the good arguments."""
    given = arguments_of(case, device)
    changed = {name: x(given) if callable(x) else x for name, x in changes.items()}
    return foveate.attention(**given | changed)


BAD_VALUES = [
    (DENSE, {"q": lambda a: a["q"][0]}, "q has 3 dimensions"),
    (DENSE, {"q": lambda a: a["q"][0, 0, 0, 0]}, "q has 0 dimensions"),
    (DENSE, {"v": lambda a: a["v"][0, 0, 0, 0]}, "v has 0 dimensions"),
    (DENSE, {"k": lambda a: a["k"][None]}, "k has 5 dimensions"),
    (DENSE, {"k": lambda a: a["k"][:1]}, "k has shape (1, 7, 2, 64)"),
    (DENSE, {"k": lambda a: a["k"][..., :32]}, "k has shape (2, 7, 2, 32)"),
    (DENSE, {"v": lambda a: a["v"][:, :6]}, "v has shape (2, 6, 2, 64)"),
    (DENSE, {"v": lambda a: a["v"][:, :, :1]}, "v has shape (2, 7, 1, 64)"),
    (DENSE, {"v": lambda a: a["v"][..., :0]}, "v has shape (2, 7, 2, 0)"),
    (DENSE, {"q": lambda a: a["q"][:, :, :3]}, "q has 3 heads"),
    (DENSE, {"k": lambda a: a["k"].to("meta")}, "k is on meta, but q is on"),
    (DENSE, {"seqlens_k": ints(1, 2, 3)}, "seqlens_k has shape (3,)"),
    (DENSE, {"cu_seqlens_q": ints(0, 5), "cu_seqlens_k": ints(0, 7)}, "q has 4 dimensions"),
    (PACKED, {"cu_seqlens_k": None}, "cu_seqlens_k is missing"),
    (PACKED, {"cu_seqlens_k": ints(0, 7)}, "cu_seqlens_k has shape (2,)"),
    (PACKED, {"cu_seqlens_q": ints()}, "cu_seqlens_q has shape (0,)"),
    (DENSE, {"scale": math.nan}, "scale is nan"),
    (DENSE, {"scale": math.inf}, "scale is inf"),
    (DENSE, {"window": (-2, 0)}, "window_left is -2"),
    (DENSE, {"window": (0, -5)}, "window_right is -5"),
    (DENSE, {"window": (2**63, 0)}, f"window has the value {2**63}"),
    (DENSE, {"chunk": 0}, "chunk is 0"),
    (DENSE, {"chunk": -3}, "chunk is -3"),
    (DENSE, {"splits": 0}, "splits is 0"),
    (DENSE, {"dropout": -0.1}, "dropout is -0.1"),
    (DENSE, {"dropout": 1.0}, "dropout is 1.0"),
]
BAD_TYPES = [
    (DENSE, {"q": None}, "q has type NoneType"),
    (DENSE, {"v": np.zeros((2, 7, 2, 64))}, "v has type ndarray"),
    (DENSE, {"seqlens_q": [1, 2]}, "seqlens_q has type list"),
    (DENSE, {"q": lambda a: a["q"].double()}, "q has dtype torch.float64"),
    (DENSE, {"q": lambda a: a["q"].int()}, "q has dtype int32"),
    (DENSE, {"k": lambda a: a["k"].half()}, "k has dtype float16"),
    (PACKED, {"cu_seqlens_q": lambda a: a["cu_seqlens_q"].long()}, "cu_seqlens_q has dtype"),
    (PACKED, {"cu_seqlens_k": lambda a: a["cu_seqlens_k"].float()}, "cu_seqlens_k has dtype"),
    (DENSE, {"scale": "0.1"}, "scale is '0.1'"),
    (DENSE, {"scale": torch.tensor(0.5)}, "scale is tensor"),
    (DENSE, {"window": 3}, "window is 3"),
    (DENSE, {"window": (1, 2, 3)}, "window is (1, 2, 3)"),
    (DENSE, {"window": (1.5, 2)}, "window has the value 1.5"),
    (DENSE, {"chunk": 2.0}, "chunk has the value 2.0"),
    (PACKED, {"max_seqlen_k": "long"}, "max_seqlen_k is 'long'"),
]


@pytest.mark.parametrize(
    ("error", "case", "changes", "message"),
    [
        pytest.param(error, *row, id=row[-1])
        for error, rows in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for row in rows
    ],
)
def test_a_bad_argument_is_named(error, case, changes, message):
    with pytest.raises(error, match=re.escape(message)):
        call(case, "cpu", changes)


@pytest.mark.parametrize("option", ["q_scale", "k_scale", "v_scale"])
def test_an_unsupported_option_is_named(option):
    with pytest.raises(NotImplementedError, match=option):
        call(DENSE, "cpu", {option: torch.ones(2)})


def test_equivalent_spellings_of_options():
    want = {"out": call(DENSE, "cpu", {"scale": 1.0, "window": (2, None), "chunk": 4})}
    for changes in (
        {"scale": 1, "window": [2, -1], "chunk": 4, "splits": 1, "dropout": 1e-30},
        {"scale": np.float32(1), "window": (np.int64(2), sys.maxsize), "chunk": np.int32(4)},
    ):
        assert_same_bits({"out": call(DENSE, "cpu", changes)}, want, str(changes))


@pytest.mark.parametrize("name", ["q", "v", "cu_seqlens_k"])
def test_a_tensor_left_on_the_cpu_is_named(gpu, name):
    with pytest.raises(ValueError, match=rf"\b{name} is on cpu") as caught:
        call(PACKED, gpu, {name: lambda given: given[name].cpu()})
    assert "is on cuda:0" in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": torch.float32}, "float32|fp32"),
        ({"dim": 264}, "256|264"),
        ({"dim_v": 264}, "256|264"),
    ],
    ids=["float32", "dim", "dim_v"],
)
def test_what_no_gpu_back_end_serves_is_named(gpu, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        call(DENSE.but(**changes), gpu, {})


def test_the_report_and_the_package_agree_on_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", foveate.__version__)
    assert json.loads(_native.system_report())["version"] == foveate.__version__


def test_importing_starts_no_gpu_and_no_second_openmp():
    program = """
import pathlib, foveate, foveate.flash_attn, torch
maps = pathlib.Path("/proc/self/maps").read_text().split()
print(torch.cuda.is_initialized(), any(word.startswith("/dev/nvidia") for word in maps))
print(len({word for word in maps if word.endswith("/libgomp.so.1") or "/libgomp.so.1." in word}))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert done.stdout.split() == ["False", "False", "1"], done.stderr
