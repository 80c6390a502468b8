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
from caches import CacheCase, decode, mixed
from cases import dense, packed
from foveate import _native
from harness import assert_same_bits

DENSE = dense(2, 5, 7)
PACKED = packed((2, 3), (4, 3))
CACHE = decode((5, 7), append=True, spare=1)
PAGED = mixed((2, 3), (5, 7), append=True, page_size=4, rotary_dim=8, fp8="g")


def arguments_of(case, device="cpu"):
    if isinstance(case, CacheCase):
        return case.call(device).arguments()
    inputs = case.inputs(device)
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.indices}


def ints(*values):
    return lambda given: torch.tensor(values, dtype=torch.int32, device=given["q"].device)


def call(case, device, changes):
    """A change is a value, or a function of the good arguments."""
    given = arguments_of(case, device)
    changed = {name: x(given) if callable(x) else x for name, x in changes.items()}
    function = foveate.attention_with_cache if "k_cache" in given else foveate.attention
    return function(**given | changed)


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool)


def learned(name):
    return lambda given: given[name].requires_grad_()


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
    (DENSE, {"scale": torch.ones((), requires_grad=True)}, "scale requires a gradient"),
    (DENSE, {"k_scale": 0.5}, "k_scale is given, but it needs FP8"),
    (
        DENSE,
        {"mask": bools(2, 5, 7)},
        "mask[:, None] for one a sequence, or mask[None] for one a KV",
    ),
    (
        DENSE,
        {"mask": lambda _: foveate.summarize_mask(bools(2, 1, 7))},
        "(2, 1, 7), which is ambig",
    ),
    (CACHE, {"bias": torch.ones(2, 1, 8)}, "bias has shape (2, 1, 8), which is ambiguous"),
    (packed((1, 1), (4, 3)), {"mask": bools(2, 4)}, "or mask[None, None] for one a query"),
    (DENSE, {"mask": bools(2, 7), "seqlens_q": ints(1, 1)}, "(2, 7), which is ambiguous"),
    (DENSE, {"window": (-2, 0)}, "window_left is -2"),
    (DENSE, {"window": (0, -5)}, "window_right is -5"),
    (DENSE, {"window": (2**63, 0)}, f"window has the value {2**63}"),
    (DENSE, {"chunk": 0}, "chunk is 0"),
    (DENSE, {"chunk": -3}, "chunk is -3"),
    (DENSE, {"splits": 0}, "splits is 0"),
    (DENSE, {"dropout": -0.1}, "dropout is -0.1"),
    (DENSE, {"dropout": 1.0}, "dropout is 1.0"),
    (DENSE, {"dropout": math.nan}, "dropout is nan"),
    (DENSE, {"softcap": -1.0}, "softcap is -1"),
    (DENSE, {"softcap": math.inf}, "softcap is inf"),
    (DENSE, {"alibi_slopes": torch.ones(2)}, "alibi_slopes has shape"),
    (DENSE, {"alibi_slopes": torch.ones(3, 4)}, "alibi_slopes has shape (3, 4)"),
    (DENSE, {"alibi_slopes": torch.ones(4, requires_grad=True)}, "alibi_slopes requires a grad"),
    (DENSE, {"q_scale": torch.ones(2)}, "q_scale is given, but it needs FP8 inputs"),
    (CACHE, {"q_scale": torch.ones(2)}, "q_scale is given, but it needs FP8 inputs"),
    (DENSE, {"k_scale": torch.ones(2)}, "k_scale is given, but it needs FP8 inputs"),
    (DENSE, {"v_scale": torch.ones(2)}, "v_scale is given, but it needs FP8 inputs"),
    (DENSE, {"sinks": torch.ones(2)}, "sinks has shape (2,)"),
    (DENSE, {"sinks": torch.ones(1, 4)}, "sinks has 2 dimensions"),
    (DENSE, {"mask": bools(2, 3, 5, 7)}, "mask has shape (2, 3, 5, 7)"),
    (DENSE, {"mask": bools(1, 1, 5, 8)}, "mask has shape (1, 1, 5, 8)"),
    (DENSE, {"mask": bools(1, 2, 4, 5, 7)}, "mask has 5 dimensions"),
    (DENSE, {"mask": bools(7).expand(6, 7)}, "mask has shape (6, 7)"),
    (DENSE, {"mask": lambda _: foveate.summarize_mask(bools(1).expand(8))}, "mask has shape (8,)"),
    (DENSE, {"mask": bools(5, 7).to("meta")}, "mask is on meta"),
    (PACKED, {"bias": torch.ones(9, 9).expand(3, 1, 9, 9)}, "bias has shape (3, 1, 9, 9)"),
    (PACKED, {"return_weights": True, "max_seqlen_q": 3}, "max_seqlen_k is None"),
    (PACKED, {"return_weights": True, "max_seqlen_q": -1}, "max_seqlen_q is -1"),
    (CACHE, {"k_cache": lambda a: a["k_cache"][:1]}, "k_cache has shape (1, 8, 2, 64)"),
    (CACHE, {"v_cache": lambda a: a["v_cache"][:, :7]}, "v_cache has shape (2, 7, 2, 64)"),
    (CACHE, {"k_cache": lambda a: a["k_cache"][:1].expand(2, -1, -1, -1)}, "must not overlap"),
    (CACHE, {"k": lambda a: a["k"][:, :, :1]}, "k has shape (2, 1, 1, 64)"),
    (CACHE, {"v": None}, "v is missing, but k needs it when v_cache is given"),
    (CACHE, {"k": None}, "k is missing, but v needs it"),
    (CACHE, {"cache_seqlens": ints(1)}, "cache_seqlens has shape (1,)"),
    (CACHE, {"cache_seqlens": -1}, "cache_seqlens is -1"),
    (CACHE, {"cache_seqlens": 2**31}, f"cache_seqlens is {2**31}"),
    (CACHE, {"leftpad": ints(0, 0, 0)}, "leftpad has shape (3,)"),
    (CACHE, {"k_scale": torch.ones(2)}, "k_scale is given, but it needs an FP8 cache"),
    (CACHE, {"out": lambda a: a["q"][:1].clone()}, "out has shape (1, 1, 4, 64)"),
    (CACHE, {"out": lambda a: a["q"][..., :8].clone()}, "out has shape (2, 1, 4, 8)"),
    (CACHE, {"out": lambda a: a["q"]}, "out shares its memory with q"),
    (CACHE, {"q": learned("q")}, "q requires a gradient"),
    (CACHE, {"v": learned("v")}, "v requires a gradient"),
    (CACHE, {"sinks": torch.ones(4, requires_grad=True)}, "sinks requires a gradient"),
    (PAGED, {"page_table": lambda a: a["page_table"][0]}, "page_table has 1 dimension"),
    (PAGED, {"k": lambda a: a["k"][None]}, "k has 4 dimensions"),
    (PAGED, {"k": None, "v": None}, "k is missing, but rotary_cos needs it"),
    (PAGED, {"rotary_sin": None}, "rotary_sin is missing"),
    (PAGED, {"v_scale": torch.ones(3, 2)}, "v_scale has shape (3, 2)"),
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
    (DENSE, {"scale": torch.ones(2)}, "scale is tensor"),
    (DENSE, {"dropout": torch.zeros(2)}, "dropout is tensor"),
    (DENSE, {"chunk": torch.tensor(2.5)}, "chunk has the value 2.5"),
    (DENSE, {"q": lambda a: a["q"].to_sparse()}, "q has layout torch.sparse_coo"),
    (DENSE, {"mask": bools(5, 7).to_sparse()}, "mask has layout torch.sparse_coo"),
    (CACHE, {"v": lambda a: a["v"].to_sparse()}, "v has layout torch.sparse_coo"),
    (DENSE, {"mask": torch.ones(5, 7).long()}, "mask has dtype int64"),
    (PAGED, {"k_scale": "1"}, "k_scale has type str"),
    (DENSE, {"window": 3}, "window is 3"),
    (DENSE, {"window": (1, 2, 3)}, "window is (1, 2, 3)"),
    (DENSE, {"window": (1.5, 2)}, "window has the value 1.5"),
    (DENSE, {"chunk": 2.0}, "chunk has the value 2.0"),
    (PACKED, {"max_seqlen_k": "long"}, "max_seqlen_k is 'long'"),
    (DENSE, {"softcap": "30"}, "softcap is '30'"),
    (DENSE, {"splits": 2.0}, "splits has the value 2.0"),
    (DENSE, {"sinks": [0.0] * 4}, "sinks has type list"),
    (DENSE, {"sinks": ints(0, 0, 0, 0)}, "sinks has dtype int32"),
    (DENSE, {"mask": "causal"}, "mask has type str"),
    (DENSE, {"mask": torch.ones(5, 7)}, "mask has dtype float32"),
    (DENSE, {"bias": bools(5, 7)}, "bias has dtype bool"),
    (DENSE, {"bias": torch.ones(5, 7).half()}, "bias has dtype float16"),
    (CACHE, {"v_cache": None}, "v_cache has type NoneType"),
    (CACHE, {"k": [1.0]}, "k has type list"),
    (CACHE, {"cache_seqlens": None}, "cache_seqlens has the value None"),
    (CACHE, {"cache_seqlens": lambda a: a["cache_seqlens"].long()}, "cache_seqlens has dtype"),
    (CACHE, {"k_cache": lambda a: a["k_cache"].half()}, "k_cache has dtype float16"),
    (CACHE, {"out": lambda a: a["q"].float()}, "out has dtype float32"),
    (PAGED, {"v_cache": lambda a: a["v_cache"].bfloat16()}, "v_cache has dtype bfloat16"),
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


def test_a_summary_refuses_a_wrong_mask_and_one_that_changed():
    with pytest.raises(TypeError, match="mask has dtype float32"):
        foveate.summarize_mask(torch.ones(5, 7))
    with pytest.raises(ValueError, match="mask has 5 dimensions"):
        foveate.summarize_mask(bools(1, 1, 1, 5, 7))
    mask = bools(5, 7)
    summary = foveate.summarize_mask(mask)
    mask[0] = False
    with pytest.raises(ValueError, match="mask was changed in place"):
        call(DENSE, "cpu", {"mask": summary})


def test_equivalent_spellings_of_options():
    want = {"out": call(DENSE, "cpu", {"scale": 1.0, "window": (2, None), "chunk": 4})}
    for changes in (
        {"scale": 1, "window": [2, -1], "chunk": 4, "splits": 1, "dropout": 1e-30},
        {"scale": np.float32(1), "window": (np.int64(2), sys.maxsize), "chunk": np.int32(4)},
        {"scale": torch.tensor(1.0), "window": torch.tensor([2, -1]), "chunk": torch.tensor([4])},
        {"scale": 1.0, "window": (2, None), "chunk": 4, "k_scale": 1.0, "dropout": torch.zeros(())},
    ):
        assert_same_bits({"out": call(DENSE, "cpu", changes)}, want, str(changes))


@pytest.mark.parametrize("cached", [False, True])
def test_a_scale_may_be_a_number(cached):
    eight_bits = {x: lambda given, x=x: given[x].to(torch.float8_e4m3fn) for x in "qkv"}
    case, changes = (PAGED, {}) if cached else (DENSE, eight_bits)
    numbers = {"k_scale": 0.3, "v_scale": 2}
    tensors = {name: torch.tensor(float(x)) for name, x in numbers.items()}
    got, want = ({"out": call(case, "cpu", changes | scales)} for scales in (numbers, tensors))
    assert_same_bits(got, want, "with numbers")


@pytest.mark.parametrize(("batch", "count"), [(3, 2), (4, 4)])
def test_three_axes_with_one_reading_start_with_the_heads(batch, count):
    bias = torch.randn(count, 5, 7, generator=torch.Generator().manual_seed(0))
    got, want = ({"out": call(dense(batch, 5, 7), "cpu", {"bias": x})} for x in (bias, bias[None]))
    assert_same_bits(got, want, "with three axes")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("case", "layout"),
    [(DENSE, torch.strided), (CACHE, torch.strided), (CACHE, torch.jagged)],
    ids=["strided", "cache-strided", "cache-jagged"],
)
def test_a_nested_tensor_is_named(case, layout):
    nested = {"q": lambda given: torch.nested.nested_tensor([*given["q"]], layout=layout)}
    with pytest.raises(NotImplementedError, match="q is a nested tensor"):
        call(case, "cpu", nested)


@pytest.mark.parametrize("name", ["q", "v", "cu_seqlens_k"])
def test_a_tensor_left_on_the_cpu_is_named(gpu, name):
    with pytest.raises(ValueError, match=rf"\b{name} is on cpu") as caught:
        call(PACKED, gpu, {name: lambda given: given[name].cpu()})
    assert "is on cuda:0" in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 584}, "576|584"),
        ({"dim_v": 520}, "512|520"),
    ],
    ids=["dim", "dim_v"],
)
def test_what_no_gpu_back_end_serves_is_named(gpu, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        call(DENSE.but(**changes), gpu, {})


def test_a_backward_pass_that_no_gpu_back_end_serves_is_named(gpu):
    out = call(DENSE.but(dim=520, dim_v=64), gpu, {"q": learned("q")})
    with pytest.raises(NotImplementedError, match="520"):
        out.sum().backward()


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
