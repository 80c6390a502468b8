"""Caches that each hold some of a sequence's keys, as under context parallelism."""

import math
import re

import pytest
import torch

import foveate
from cache_oracle import expect_of
from caches import decode, mixed
from foveate.flash_attn import v3
from harness import assert_all, assert_same_bits, quick_if
from planes import Plane

LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "latent": True}
# The whole sequences, and how many ranks share them.
WHOLE = {
    "decode": (decode((70, 601, 4, 131), len_q=4), 3),
    "one-query": (decode((70, 1, 131)), 2),
    "mixed": (mixed((1, 140, 0, 5, 3), (70, 700, 9, 5, 2)), 4),
    "more-ranks-than-keys": (decode((3, 9, 0), len_q=3), 8),
    "long-prompt": (decode((600,), len_q=500, heads=2), 2),
    "split-softcap": (decode((900, 260), len_q=40, splits=3, softcap=2.0), 2),
    "negative-scale": (decode((70, 131), len_q=4, scale=-0.1), 2),
    "fp8-cache": (mixed((4, 70), (131, 300), fp8="g"), 2),
    "latent": (mixed((1, 4), (150, 71), **LATENT), 2),
    "not-causal": (decode((70, 131), len_q=4, causal=False), 2),
    "one-rank": (mixed((1, 140), (70, 300)), 1),
}


def shard_of(call, stride, offset):
    """The arguments with which a rank reads its own keys of a contiguous cache."""
    totals = call.tensors["cache_seqlens"]
    return {
        **{f"{side}_cache": call.cache(side)[:, offset::stride] for side in "kv"},
        "cache_seqlens": (totals - offset + stride - 1) // stride,
        "total_seqlens": totals,
        "key_stride": stride,
        "key_offset": offset,
    }


def merged(parts):
    """In fp32, so that only the ranks round."""
    outs, lses = ([part[name].cpu().float() for part in parts] for name in ("out", "lse"))
    out, lse = foveate.merge(outs, lses)
    return {"out": out.to(parts[0]["out"].dtype), "lse": lse}


@pytest.mark.parametrize("name", [pytest.param(x, marks=quick_if(x == "decode")) for x in WHOLE])
def test_the_ranks_results_merge_to_the_whole(backend, name):
    case, ranks = WHOLE[name]
    before = case.call()
    call = before.copy(backend)
    parts = [call.run(**shard_of(call, ranks, rank)) for rank in range(ranks)]
    expect_of(before, call).assert_met_by(merged(parts))


def as_a_mask(case, totals, stride, offset):
    """A call whose keys are one rank's, and the same with their causality as a mask."""
    call, masked = case.call(), case.but(causal=False, mask=Plane("b1qk")).call()
    masked.tensors |= call.tensors
    masked.storage = call.storage
    mask = masked.tensors["mask"]
    for index, (len_q, total) in enumerate(zip(case.spans_q, totals, strict=True)):
        queries = total - len_q + torch.arange(mask.size(2))
        mask[index, 0] = offset + stride * torch.arange(mask.size(3)) <= queries[:, None]
    call.tensors["total_seqlens"] = torch.tensor(totals, dtype=torch.int32)
    return call, masked


SHARDS = {
    "paged": (mixed((1, 70, 6), (70, 150, 2), page_size=16), (281, 600, 6), 4, 1),
    "padded-sinks": (decode((70, 9), 6, leftpad=(3, 20), rows=True, sinks=True), (210, 27), 3, 2),
    "fewer-keys-than-its-share": (decode((70, 0, 64), len_q=8), (142, 50, 999), 2, 0),
    "a-run-of-keys": (decode((70, 70, 70), len_q=8), (170, 173, 400), 1, 100),
    "huge-positions": (decode((3,), len_q=4), (2**31 - 1,), 10**9, 2**31 - 3 - 2 * 10**9),
    "q_rope-fp8-queries": (
        decode((70,), 4, fp8="g", fp8_q=True, rope_dim=16, dtype=torch.bfloat16),
        (140,),
        2,
        1,
    ),
}


@pytest.mark.parametrize("name", SHARDS)
def test_a_rank_sees_the_keys_up_to_each_query(backend, name):
    case, totals, stride, offset = SHARDS[name]
    before, masked = as_a_mask(case, totals, stride, offset)
    call = before.copy(backend)
    expect_of(masked, call).assert_met_by(call.run(key_stride=stride, key_offset=offset))


def test_a_rank_s_token_has_the_same_bits_prefilled_or_decoded(backend):
    call = decode((700,), len_q=300).call(backend)
    whole = call.run(**shard_of(call, 2, 1), batch_invariant=True)
    q = call.tensors["q"]
    for token in (299, 298, 111, 0):
        call.tensors["cache_seqlens"].fill_(401 + token)
        got = call.run(**shard_of(call, 2, 1), q=q[:, token, None], batch_invariant=True)
        want = {"out": whole["out"][:, token, None], "lse": whole["lse"][..., token, None]}
        assert_same_bits(got, want, f"token {token}")


def test_a_skipped_sequence_s_total_may_be_anything(checking):
    call = decode((70, 70), len_q=4).call(checking)
    shard = shard_of(call, 2, 1)
    shard["cache_seqlens"][0] = -1
    shard["total_seqlens"][0] = -(2**31)
    results = call.run(**shard)
    assert_all(results["out"][0] == 0, "0 in the skipped sequence")
    assert_all(results["lse"][0] == -math.inf, "an LSE of -inf")
    assert_all(results["out"][1].isfinite(), "numbers in the other")


def with_a_key_past_the_total(device, len_q, total):
    """The second sequence's last key stands at 599. Gives the results with that total too."""
    call = decode((70, 600), len_q=len_q, splits=2).call(device)
    shard = shard_of(call, 2, 1)
    clean = call.run(**shard)
    shard["total_seqlens"][1] = total
    return call.run(**shard), clean


@pytest.mark.parametrize("total", [599, -5])
def test_an_error_names_a_total_that_is_too_small(checking, total):
    with pytest.raises(ValueError, match=rf"total_seqlens\[1\] is {total}, .* at position 599"):
        with_a_key_past_the_total(checking, 4, total)


@pytest.mark.parametrize("len_q", [1, 4, 140])
@pytest.mark.parametrize("total", [599, -(2**31)])
def test_a_total_that_is_too_small_gives_nan(gpu, len_q, total):
    results, clean = with_a_key_past_the_total(gpu, len_q, total)
    for name, got in results.items():
        assert_all(got[1].isnan(), f"NaN in the second sequence's {name}")
        assert_same_bits({name: got[0]}, {name: clean[name][0]}, "the first sequence")


@pytest.mark.parametrize("function", ["flash_attn_with_kvcache", "_flash_attn_forward"])
def test_release_3_takes_context_parallelism(device, function):
    call = decode((70, 131), len_q=4, splits=2).call(device)
    shard = shard_of(call, 3, 1)
    lengths = "cache_seqlens" if function == "flash_attn_with_kvcache" else "seqused_k"
    more = {"return_softmax_lse": True} if function == "flash_attn_with_kvcache" else {}
    out, lse, *_ = getattr(v3, function)(
        *(call.tensors["q"], shard["k_cache"], shard["v_cache"]),
        **{lengths: shard["cache_seqlens"]} | more,
        causal=True,
        num_splits=2,
        cp_world_size=3,
        cp_rank=1,
        cp_tot_seqused_k=shard["total_seqlens"],
    )
    assert_same_bits({"out": out, "lse": lse}, call.run(**shard), "release 3")


@pytest.mark.parametrize("function", [v3.flash_attn_with_kvcache, v3._flash_attn_forward])
def test_release_3_refuses_ranks_that_it_cannot_place(function):
    x = torch.zeros(1, 3, 2, 16)
    with pytest.raises(ValueError, match="cp_rank is 2; expected one of the cp_world_size, 2"):
        function(x, x, x, cp_world_size=2, cp_rank=2)
    with pytest.raises(ValueError, match="must be 1 without total_seqlens"):
        function(x, x, x, cp_world_size=2)


def test_a_rank_s_call_takes_a_schedule(backend):
    case, totals, stride, offset = SHARDS["paged"]
    before, masked = as_a_mask(case.but(rope_dim=16), totals, stride, offset)
    call = before.copy(backend)
    shard = {"key_stride": stride, "key_offset": offset}
    schedule = foveate.schedule(**call.arguments(), **shard)
    expect_of(masked, call).assert_met_by(call.run(**shard, schedule=schedule))


def test_requests_that_share_pages_keep_their_own_totals(backend):
    case = decode((450, 460, 470) * 4, len_q=3, page_size=16)
    totals = [2 * n + index % 4 for index, n in enumerate(case.spans_k)]
    before, masked = as_a_mask(case, totals, 2, 1)
    table = before.tensors["page_table"]
    table[1:, :25] = table[0, :25]
    call, shard = before.copy(backend), {"key_stride": 2, "key_offset": 1}
    schedule = foveate.schedule(**call.arguments(), **shard)
    expect_of(masked, call).assert_met_by(call.run(**shard, schedule=schedule))


def test_a_compiled_call_follows_the_stride_and_the_offset():
    call = decode((70, 131), len_q=4).call()
    torch.compiler.reset()
    compiled = torch.compile(foveate.attention_with_cache, backend="aot_eager", fullgraph=True)
    for stride, offset in ((2, 0), (3, 1), (4, 3)):
        shard = shard_of(call, stride, offset)
        out = compiled(**call.arguments() | shard)
        assert_same_bits({"out": out}, call.run(**shard), f"rank {offset} of {stride}")


NEW = dict.fromkeys("kv", torch.zeros(1, 2, 2, 64, dtype=torch.float16))


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (ValueError, {"key_stride": 0}, "key_stride is 0; expected at least 1"),
        (ValueError, {"key_stride": 2**40}, "key_stride is 1099511627776, but it must be from"),
        (ValueError, {"key_offset": -1}, "key_offset is -1, but it must be from 0"),
        (TypeError, {"key_stride": 2.0}, "key_stride has the value 2.0; expected an integer"),
        (TypeError, {"key_offset": 0.0}, "key_offset has the value 0.0; expected an integer"),
        (ValueError, {"total_seqlens": None}, "it must be 1 without total_seqlens"),
        (ValueError, {"total_seqlens": None, "key_stride": 1}, "must be 0 without total_seqlens"),
        (TypeError, {"total_seqlens": torch.tensor([9])}, "total_seqlens has dtype int64"),
        (ValueError, {"total_seqlens": torch.tensor([9, 9]).int()}, "batch must be 1"),
        (ValueError, {"window": (4, 0)}, "a window is given, but it can't be used with total_seq"),
        (ValueError, {"chunk": 4}, "chunk is given"),
        (ValueError, {"alibi_slopes": torch.ones(4)}, "alibi_slopes is given"),
        (ValueError, {"mask": torch.ones(9, dtype=torch.bool)}, "mask is given"),
        (ValueError, {"bias": torch.ones(9)}, "bias is given"),
        (ValueError, {"tail_mask": torch.ones(1, 2, 2, dtype=torch.bool)}, "tail_mask is given"),
        (ValueError, NEW, "k is given, but it can't be used with total_seqlens"),
    ],
)
def test_what_a_shard_refuses(error, changes, message):
    call = decode((9,), len_q=2, dtype=torch.float16).call()
    with pytest.raises(error, match=re.escape(message)):
        call.run(**shard_of(call, 2, 1) | changes)
