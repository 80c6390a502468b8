"""FP8 queries on an FP8 cache."""

import re

import pytest
import torch

import foveate
from cache_oracle import assert_right, check_call, expect_of
from caches import FP8, decode, mixed
from foveate.flash_attn import v3
from harness import assert_same_bits, quick_if
from test_tail_mask import with_tail_mask

QUANTIZED = {"fp8": "bg", "fp8_q": True, "dtype": torch.bfloat16}
PAGED = {"page_size": 16, **QUANTIZED}
LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "latent": True}
STEP = mixed((1, 70, 0, 5), (70, 300, 9, 131), **PAGED)
CASES = {
    "decode": decode((70, 600, 0, 131), **PAGED),
    "split": decode((70, 600), len_q=3, splits=3, **PAGED),
    "mixed": STEP,
    "mixed-split-sinks": STEP.but(splits=2, sinks=True),
    "append": STEP.but(append=True),
    "window-softcap": STEP.but(window=(40, 0), freed=True, softcap=2.0),
    "alibi-chunk": STEP.but(alibi="h", chunk=100),
    "contiguous": decode((150, 260), len_q=40, dim=128, leftpad=(3, 20), rows=True, **QUANTIZED),
    "no-scales": STEP.but(fp8=""),
    "latent": mixed((1, 2), (150, 70), append=True, splits=2, **LATENT, **PAGED),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=quick_if(x == "append")) for x in CASES])
def test_fp8_queries_against_the_oracle(backend, name):
    check_call(CASES[name], backend)


def test_fp8_queries_that_hopper_s_kernels_leave_to_others(planned):
    check_call(STEP.but(fnuz=True, dim=40, dim_v=24, layout="tight"), planned)


def test_fp8_queries_with_a_tail_mask(backend):
    before, whole = with_tail_mask(STEP)
    call = before.copy(backend)
    expect_of(whole, call).assert_met_by(call.run())


@pytest.mark.parametrize("factor", [0, -1])
def test_a_query_s_scale_may_be_zero_or_negative(backend, factor):
    before = CASES["split"].call()
    before.tensors["q_scale"][1, 0] *= factor
    call = before.copy(backend)
    assert_right(before, call, call.run())


def test_fp8_queries_sum_a_long_row_of_values_with_a_mean(backend):
    before = decode((20000,), heads=2, kv_heads=1, splits=1, **PAGED).call()
    before.storage["v"] = (before.storage["v"].float().abs() + 100).to(FP8)
    call = before.copy(backend)
    assert_right(before, call, call.run())


def test_an_fp8_query_has_the_same_bits_prefilled_or_decoded(backend):
    call = decode((200,), len_q=70, **PAGED).call(backend)
    whole = call.run(batch_invariant=True)
    for token in (0, 33, 69):
        lengths = call.tensors["cache_seqlens"] - 69 + token
        q = call.tensors["q"][:, token : token + 1]
        want = {"out": whole["out"][:, token, None], "lse": whole["lse"][..., token, None]}
        got = call.run(q=q, cache_seqlens=lengths, batch_invariant=True)
        assert_same_bits(got, want, f"token {token}")


def test_fp8_queries_on_a_cache_in_release_3(backend):
    call = STEP.but(splits=2).call(backend)
    given = call.arguments()
    out, lse, *_ = v3.flash_attn_with_kvcache(
        **{x: given[x] for x in ("q", "k_cache", "v_cache", "cache_seqlens", "page_table")},
        **{f"{x}_descale": given[f"{x}_scale"] for x in "qkv"},
        cu_seqlens_q=given["cu_seqlens_q"],
        causal=True,
        num_splits=2,
        return_softmax_lse=True,
    )
    assert_same_bits({"out": out, "lse": lse}, call.run(), "release 3")


@pytest.mark.parametrize("name", ["mixed", "append"])
@pytest.mark.parametrize("q_scale", [torch.tensor([0.03, 0.04]), 0.03], ids=["tensor", "number"])
def test_fp8_queries_under_pytorch_s_tools(name, q_scale):
    case = CASES[name]
    want = case.call().run(q_scale=q_scale)
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(case.call().run(q_scale=q_scale), want, "autocast")
    torch.compiler.reset()
    compiled = torch.compile(foveate.attention_with_cache, backend="aot_eager", fullgraph=True)
    out = compiled(**case.call().arguments() | {"q_scale": q_scale})
    assert_same_bits({"out": out}, want, "compiled")


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (ValueError, {"k_cache": torch.bfloat16}, "k_scale is given, but it needs an FP8 cache"),
        (
            TypeError,
            {"k_cache": torch.bfloat16, "k_scale": None, "v_scale": None},
            "k_cache has dtype bfloat16, but it must be float8_e4m3 to match q",
        ),
        (TypeError, {"q": torch.float8_e4m3fnuz}, "must be float8_e4m3_fnuz to match q"),
        (TypeError, {"k": FP8}, "k has dtype float8_e4m3, but it must be bfloat16 with FP8 inputs"),
        (TypeError, {"out": torch.ones(1, 2, 4, 64).half()}, "must be bfloat16 with FP8 inputs"),
        (ValueError, {"q": torch.bfloat16}, "q_scale is given, but it needs FP8 inputs"),
        (NotImplementedError, {"mask": torch.ones(80, dtype=torch.bool)}, "used with mask"),
        (NotImplementedError, {"bias": torch.ones(80)}, "used with bias"),
        (
            NotImplementedError,
            dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(80, 8)),
            "FP8 inputs can't be used with rotary_cos",
        ),
    ],
)
def test_what_fp8_queries_refuse(error, changes, message):
    given = decode((9,), len_q=2, append=True, **QUANTIZED).call().arguments()
    given |= {
        x: given[x].to(to) if isinstance(to, torch.dtype) else to for x, to in changes.items()
    }
    with pytest.raises(error, match=re.escape(message)):
        foveate.attention_with_cache(**given)
