"""Queries that come as two tensors."""

import re

import pytest
import torch

import foveate
from cache_oracle import check_call
from caches import decode, mixed
from foveate._call import _launch
from foveate.flash_attn import v3
from harness import assert_same_bits, quick_if, record_runs

LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "latent": True, "rope_dim": 64}
STEP = mixed((1, 70, 0, 5), (70, 300, 9, 131), page_size=16, dim=96, dim_v=64, rope_dim=32)
QUANTIZED = {"fp8": "bg", "fp8_q": True, "dtype": torch.bfloat16}
CASES = {
    "latent-decode": decode((70, 300, 1), page_size=16, append=True, **LATENT),
    "latent-mixed-split": mixed((1, 5), (150, 70), page_size=16, splits=2, **LATENT),
    "latent-fp8-queries": mixed((1, 2), (150, 70), page_size=16, **LATENT, **QUANTIZED),
    "mixed": STEP,
    "within-a-panel": STEP.but(rope_dim=72),
    "odd-last-columns": STEP.but(dim=61, rope_dim=5, dim_v=40),
    "fp8-cache-and-rules": STEP.but(fp8="g", window=(40, 0), softcap=2.0, sinks=True),
}
NOT_HOPPER_S = {
    "latent-float32": decode((40,), dtype=torch.float32, **LATENT),
    "fp8-queries-within-a-line": STEP.but(rope_dim=24, **QUANTIZED),
}


def check_in_place(case, device, monkeypatch):
    runs = record_runs(monkeypatch)
    check_call(case, device)
    assert ["q_rope" in run.tensors for run in runs] == [True]


@pytest.mark.parametrize("name", [pytest.param(x, marks=quick_if(x == "mixed")) for x in CASES])
def test_q_rope_is_read_in_place(backend, name, monkeypatch):
    check_in_place(CASES[name], backend, monkeypatch)


@pytest.mark.parametrize("name", NOT_HOPPER_S)
def test_q_rope_is_read_in_place_by_other_kernels(planned, name, monkeypatch):
    check_in_place(NOT_HOPPER_S[name], planned, monkeypatch)


@pytest.mark.parametrize("rope_dim", [1, 35, 95])
def test_q_rope_may_start_at_any_column(backend, rope_dim):
    check_call(STEP.but(rope_dim=rope_dim), backend)


@pytest.mark.parametrize(
    "relaid",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    ],
    ids=["heads-first", "heads-last", "unaligned"],
)
@pytest.mark.parametrize("name", ["q", "q_rope"])
def test_q_rope_with_any_strides(backend, name, relaid):
    check_call(STEP, backend, **{name: relaid(STEP.call(backend).arguments()[name])})


@pytest.mark.parametrize("rope_dim", [32, 35])
def test_q_rope_with_a_schedule(backend, rope_dim):
    case = STEP.but(rope_dim=rope_dim)
    check_call(case, backend, schedule=foveate.schedule(**case.call(backend).arguments()))


def test_q_rope_in_an_empty_batch(backend):
    out = mixed((0, 0), (5, 9), **LATENT).call(backend).run()["out"]
    assert out.shape == (0, 16, 512)


@pytest.mark.parametrize("fields", [{}, QUANTIZED], ids=["plain", "fp8"])
def test_release_3_passes_q_rope_on_without_a_copy(backend, fields, monkeypatch):
    call = decode((70, 130), page_size=16, **LATENT, **fields).call(backend)
    given, want = call.arguments(), call.run()
    runs = record_runs(monkeypatch)
    out = v3.flash_attn_with_kvcache(
        given["q_rope"],
        given["k_cache"][..., 512:],
        given["v_cache"],
        qv=given["q"],
        **{x: given[x] for x in ("cache_seqlens", "page_table")},
        q_descale=given.get("q_scale"),
        **dict.fromkeys(("k_descale", "v_descale"), given.get("k_scale")),
        causal=True,
    )
    assert_same_bits({"out": out}, want, "release 3")
    assert all(runs[0].tensors[x] is given[x] for x in ("q", "q_rope"))


def test_warming_up_loads_the_kernels_of_q_rope(gpu, tmp_path, monkeypatch):
    """No other test has these widths."""
    widths = {"dim": 88, "dim_v": 24, "rope_dim": 16}
    with _launch.forced():
        foveate.warm_up(decode((5,), **widths).call(gpu).run)
        monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
        monkeypatch.setenv("FOVEATE_CACHE_DIR", str(tmp_path))
        check_call(decode((200,), len_q=100, **widths), gpu)


@pytest.mark.parametrize("name", ["mixed", "latent-decode"])
def test_q_rope_under_pytorch_s_tools(name):
    case = CASES[name]
    want = case.call().run()
    given = case.call().arguments()
    with torch.autocast("cpu", torch.float16):
        out = foveate.attention_with_cache(**given | {"q_rope": given["q_rope"].float()})
    assert_same_bits({"out": out}, want, "autocast")
    torch.compiler.reset()
    compiled = torch.compile(foveate.attention_with_cache, backend="aot_eager", fullgraph=True)
    assert_same_bits({"out": compiled(**case.call().arguments())}, want, "compiled")


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (ValueError, {"q_rope": lambda x: x[..., :8]}, "have 48 and 8 columns, but together they"),
        (ValueError, {"q_rope": lambda x: x[..., :0]}, "dim_rope must be at least 1"),
        (ValueError, {"q_rope": lambda x: x[:, :, :2]}, "heads must be 4 to match q"),
        (ValueError, {"q_rope": lambda x: x[0]}, "q_rope has 3 dimensions"),
        (ValueError, {"q_rope": lambda x: x.requires_grad_()}, "q_rope requires a gradient"),
        (TypeError, {"q_rope": lambda x: x.float()}, "q_rope has dtype float32"),
        (TypeError, {"q_rope": 1.0}, "q_rope has type float"),
        (
            ValueError,
            dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(80, 8)),
            "can't be used with q_rope",
        ),
    ],
)
def test_what_q_rope_refuses(error, changes, message):
    given = decode((9,), len_q=2, append=True, rope_dim=16).call().arguments()
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=re.escape(message)):
        foveate.attention_with_cache(**given)


def test_out_must_not_overlap_q_rope():
    call = decode((9,), len_q=2, rope_dim=16).call()
    out = torch.zeros_like(call.tensors["q"])
    with pytest.raises(ValueError, match="out shares its memory with q_rope"):
        call.run(out=out, q_rope=out[..., 48:])
