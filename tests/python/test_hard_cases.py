"""Inputs of kinds that have broken other attention libraries.

Devices, streams and graphs are in test_streams.py.
"""

import math

import pytest
import torch

import foveate
from cases import Inputs, dense, packed, untouched
from foveate import flash_attn
from harness import assert_all, assert_same_bits, check, expect, run


@pytest.mark.large
def test_packed_dout_with_offsets_past_32_bits(gpu):
    # Used lengths keep the work small; the sequences still start where 32 bits run out.
    spans = (225304, 185319, 300)
    compact = packed((300,) * 3, (300,) * 3, heads=16, kv_heads=1, dim=96, causal=True)
    compact = compact.but(dtype=torch.bfloat16)
    case = compact.but(spans_q=spans, used_q=(300,) * 3)
    rows = torch.cat([torch.arange(r.start, r.stop) for _, r, _ in case.sequences()]).to(gpu)
    small = compact.inputs(gpu)
    q = untouched(410923 * 16 * 96, gpu).view(410923, 16, 96)
    dout = untouched(410923 * 9728, gpu).as_strided(q.shape, (9728, 96, 1))
    for (_, far, _), (_, near, _) in zip(case.sequences(), compact.sequences(), strict=True):
        q[far], dout[far] = small.q[near], small.dout[near]

    inputs = Inputs(q, small.k, small.v, dout, None, case.indices()).to(gpu)
    results = run(case, inputs, deterministic=True)
    results["out"], results["dq"] = results["out"][rows], results["dq"][rows]
    results["lse"] = results["lse"][:, rows]
    expect(compact, small).assert_met_by(results)


@pytest.mark.large
@pytest.mark.parametrize(
    "small",
    [
        dense(8, 16, 16, heads=1, kv_heads=1, dim=80),
        dense(1, 16, 16, heads=8, kv_heads=8, dim=80),
        dense(1, 2, 3, heads=8, kv_heads=8, dim=256),  # rows end up 32 MiB apart
    ],
    ids=["sequences", "heads", "wide-heads"],
)
def test_65536_sequences_or_heads(device, small):
    # The oracle checks 8 of them, which are then repeated.
    batch, heads = 65536 // 8, 1
    if small.heads == 8:
        batch, heads = heads, batch
    repeats, lse_repeats = (batch, 1, heads, 1), (batch, heads, 1)
    inputs = small.inputs(device)
    want = check(small, device, inputs, deterministic=True)
    big = Inputs(
        *(x.repeat(repeats) for x in (inputs.q, inputs.k, inputs.v, inputs.dout)), None, {}
    )
    for name, got in run(small, big, deterministic=True).items():
        tiled = want[name].repeat(lse_repeats if name == "lse" else repeats)
        assert_same_bits({name: got}, {name: tiled}, "against the small problem")


def test_an_empty_sequence_in_decode(backend):
    case = packed((1, 0, 1), (3, 0, 5), heads=9, kv_heads=3, causal=True)
    inputs = case.inputs(backend)
    expectation = expect(case, inputs)
    expectation.assert_met_by(run(case, inputs))
    offsets = (inputs.indices["cu_seqlens_q"], inputs.indices["cu_seqlens_k"])
    longest = [vector.diff().max() for vector in offsets]
    out = flash_attn.flash_attn_varlen_func(
        inputs.q, inputs.k, inputs.v, *offsets, *longest, causal=True
    )
    assert out.shape == (2, 9, 64)
    expectation.assert_met_by({"out": out})


@pytest.mark.parametrize("causal", [False, True])
def test_backward_ends_when_sequences_have_no_queries(backend, causal):
    case = packed((0, 0, 1023), (0, 1, 2045), heads=1, kv_heads=1, dim=128, causal=causal)
    results = check(case, backend)
    assert_all((results["dk"][0] == 0) & (results["dv"][0] == 0), "no gradient for the unused key")


@pytest.mark.parametrize("len_q", [1, 20])
def test_stale_slots_hold_nan(backend, len_q):
    case = dense(4, len_q, 128, used_k=(32, 64, 96, 48))
    inputs = case.inputs(backend)
    assert inputs.k[0, 32:].isnan().all()
    assert inputs.v[3, 48:].isnan().all()
    check(case, backend, inputs)


def test_rows_after_the_last_offset(backend):
    results = check(packed((50, 80), (50, 80), margins=(0, 300), causal=True), backend)
    for name in ("out", "dq", "dk", "dv"):
        assert_all(results[name][130:] == 0, f"a {name} of 0 in the tail")


def test_a_very_low_score_is_not_taken_for_a_masked_one(backend):
    v = torch.ones(1, 1, 1, 128, dtype=torch.bfloat16, device=backend)
    out, lse = foveate.attention(64 * v, -64 * v, v, return_lse=True)
    assert_all(out == 1, "an output of 1")
    assert lse.item() == pytest.approx(-64 * 64 * math.sqrt(128), rel=1e-6)


def test_more_queries_than_keys(backend):
    results = check(dense(2, 4, 2, heads=8, causal=True), backend)
    assert_all(results["out"][:, :2] == 0, "an output of 0")
    assert_all(results["lse"][..., :2].isneginf(), "an LSE of -inf")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("causal", [False, True])
def test_queries_that_are_all_nan(backend, causal, dtype):
    inputs = dense(1, 20, 150, dtype=dtype).inputs(backend)
    q = torch.full_like(inputs.q, math.nan)
    out, lse = foveate.attention(q, inputs.k, inputs.v, causal=causal, return_lse=True)
    assert_all(out.isnan(), "NaN in the output")
    assert_all(lse.isnan(), "NaN in the LSE")


def test_one_kv_head_and_a_transposed_dout(backend):
    case = dense(2, 100, 140, kv_heads=1)
    inputs = case.inputs(backend)
    inputs.dout = inputs.dout.transpose(1, 2).contiguous().transpose(1, 2)
    check(case, backend, inputs)


def test_backward_of_a_sum(backend):
    case = dense(1, 5, 5, heads=2, kv_heads=2, dim=8)
    inputs = case.inputs(backend)
    q, k, v = (x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    foveate.attention(q, k, v).sum().backward()
    inputs.dout.fill_(1)
    expect(case, inputs).assert_met_by({"dq": q.grad, "dk": k.grad, "dv": v.grad})


def test_scale_zero_averages_the_visible_values(backend):
    case = dense(1, 140, 140, heads=2, causal=True, scale=0.0)
    inputs = case.inputs(backend)
    counts = torch.arange(1, 141, device=backend)[:, None, None]
    means = inputs.v.double().cumsum(1) / counts
    out = check(case, backend, inputs)["out"]
    torch.testing.assert_close(out, means.to(out.dtype))


def test_tensors_that_start_right_after_unmapped_memory(gpu):
    """Empty sequences and short tiles make the copy engine's boxes leave the tensor."""
    case = packed((70, 0, 5), (0, 9, 131), margins=(0, 3), heads=2, kv_heads=1)
    inputs = case.inputs(gpu)
    # Each of these has an address range to itself, and freeing one unmaps it.
    blocks = [torch.empty(32 << 20, dtype=torch.uint8, device=gpu) for _ in range(9)]
    kept = sorted(blocks, key=torch.Tensor.data_ptr)[1::2]
    del blocks
    torch.cuda.empty_cache()
    for name, block in zip(("q", "k", "v", "dout"), kept, strict=True):
        tensor = getattr(inputs, name)
        moved = block.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
        setattr(inputs, name, moved.copy_(tensor))
    check(case, gpu, inputs)
