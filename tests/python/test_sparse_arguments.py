"""Bad arguments of sparse attention and its indexer are named."""

import numpy as np
import pytest
import torch

import foveate

Q, K = torch.zeros(2, 3, 6, 8), torch.zeros(2, 5, 2, 8)
LISTS = torch.zeros(2, 3, 2, 4, dtype=torch.int32)
LENGTHS = torch.tensor([5, 5], dtype=torch.int32)
OFFSETS = torch.tensor([0, 3], dtype=torch.int32)
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": None}, TypeError, "indices has type NoneType"),
        ({"indices": LISTS.short()}, TypeError, "indices has dtype int16; expected int32 or int64"),
        ({"indices": LISTS.float()}, TypeError, "indices has dtype float32.* int32 or int64"),
        (
            {"indices": LISTS[0]},
            ValueError,
            r"indices has shape \(3, 2, 4\).*\(2, 3, lists, keep\)",
        ),
        ({"indices": LISTS[:, :2]}, ValueError, r"indices has shape \(2, 2, 2, 4\)"),
        ({"indices": LISTS[:, :, [0, 0, 0]]}, ValueError, "with 3 lists a query"),
        ({"indices": LISTS[:, :, :0]}, ValueError, "with 0 lists a query"),
        ({"indices": LISTS.to("meta")}, ValueError, "indices is on meta"),
        ({"indices": LISTS[..., :1].expand(-1, -1, -1, 10**9), "block": 2}, ValueError, "at most"),
        ({"block": 0}, ValueError, "block is 0"),
        ({"block": 1.5}, TypeError, "block has the value 1.5"),
        ({"v": None}, TypeError, "v has type NoneType"),
        ({"v": 0}, ValueError, "v is 0"),
        ({"v": 9}, ValueError, "the values have 9 columns"),
        ({"v": K[:, :4]}, ValueError, "v has shape .* len_k must be 5"),
        ({"k": K.half()}, TypeError, "k has dtype float16.* to match q"),
        ({"q": Q.to(FP8)}, TypeError, "q has dtype float8_e4m3"),
        ({"q": Q[:, :, :5]}, ValueError, "q has 5 heads"),
        ({"q": Q[0, 0]}, ValueError, "q has 2 dimensions"),
        ({"sinks": torch.zeros(2)}, ValueError, "sinks has shape"),
        ({"softcap": -1.0}, ValueError, "softcap is -1"),
        ({"scale": float("inf")}, ValueError, "scale is inf"),
        ({"cu_seqlens_q": OFFSETS}, ValueError, "cu_seqlens_k is missing"),
        ({"seqlens_k": LENGTHS.long()}, TypeError, "seqlens_k has dtype int64"),
    ],
)
def test_sparse_attention(changes, error, message):
    with pytest.raises(error, match=message):
        foveate.sparse_attention(**{"q": Q, "k": K, "v": K + 1, "indices": LISTS} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"keep": 0}, ValueError, "keep is 0"),
        ({"keep": 2**40}, ValueError, "keep is 1099511627776"),
        ({"ratio": 0}, ValueError, "ratio is 0"),
        ({"ratio": 2**40}, ValueError, "ratio is 1099511627776"),
        ({"always": 1}, TypeError, "always is 1"),
        ({"always": (-1, 0)}, ValueError, "always_first is -1"),
        ({"always": (2, 2)}, ValueError, "at most the 3 of keep"),
        ({"weights": Q[..., 0, 0]}, ValueError, "weights has 2 dimensions"),
        ({"weights": Q[..., 0].int()}, TypeError, "weights has dtype int32"),
        ({"k": K[..., :4]}, ValueError, "dim must be 8"),
        ({"q": Q.to(FP8)}, TypeError, "k has dtype float32.* to match q"),
        ({"key_factors": K[..., 0]}, ValueError, "key_factors is given.* isn't FP8"),
        ({"total_seqlens": LENGTHS, "causal": False}, ValueError, "total_seqlens is given"),
        ({"page_table": LENGTHS[:, None]}, ValueError, "cache_seqlens is missing"),
        ({"cache_seqlens": LENGTHS + 1}, ValueError, r"cache_seqlens\[0\] is 6"),
        (
            {"q": Q.clone().requires_grad_(), "k": K.to(FP8), "return_scores": True},
            ValueError,
            "q requires a gradient",
        ),
    ],
)
def test_top_keys(changes, error, message):
    with pytest.raises(error, match=message):
        foveate.top_keys(**{"q": Q, "k": K, "weights": Q[..., 0] + 1, "keep": 3} | changes)


ROWS = torch.zeros(2, 5, 1, 656, dtype=torch.uint8)
SCALED = {"q": torch.zeros(2, 3, 2, 576).half(), "k_cache": ROWS, "v_cache": ROWS[..., :512]}
SCALED["indices"] = LISTS[:, :, :1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": None, "block": 2}, ValueError, "block is 2; expected 1 without indices"),
        ({"window": (3, 0)}, ValueError, "window is given, but it can't be used with indices"),
        ({"chunk": 4}, ValueError, "chunk is given"),
        ({"alibi_slopes": torch.ones(6)}, ValueError, "alibi_slopes is given"),
        ({"mask": torch.ones(3, 5, dtype=torch.bool)}, ValueError, "mask is given"),
        ({"total_seqlens": LENGTHS}, ValueError, "total_seqlens is given"),
        ({"k_scale": 2.0}, ValueError, "k_scale is given.* a k_cache that isn't FP8"),
        ({"q_rope": Q[:1]}, ValueError, "q_rope has shape"),
        ({"out": Q}, ValueError, "out shares its memory with q"),
        ({"out": torch.zeros(2, 3, 6, 4)}, ValueError, r"out has shape \(2, 3, 6, 4\)"),
        ({"q": Q.clone().requires_grad_()}, ValueError, "q requires a gradient"),
        (SCALED | {"v_cache": ROWS[..., :512].clone()}, ValueError, "v_cache is not a view"),
        (SCALED | {"v_cache": ROWS[..., :384]}, ValueError, "with these dims is 780"),
        (SCALED | {"v_cache": ROWS[..., :500]}, ValueError, "multiples of 128"),
        (SCALED | {"q": SCALED["q"].float()}, TypeError, "scaled rows need bfloat16 or float16"),
        (SCALED | {"k": SCALED["q"][:, :, :1]}, NotImplementedError, "can't append"),
    ],
)
def test_lists_over_a_cache(changes, error, message):
    arguments = {"q": Q, "k_cache": K, "v_cache": K + 1, "cache_seqlens": LENGTHS, "indices": LISTS}
    with pytest.raises(error, match=message):
        foveate.attention_with_cache(**arguments | changes)


def test_integers_are_taken_as_in_the_dense_calls():
    assert foveate.sparse_attention(Q, K, np.int64(4), LISTS).shape == (2, 3, 6, 4)
    got, want = (foveate.top_keys(Q, K, None, 5, cache_seqlens=x) for x in (4, LENGTHS - 1))
    assert torch.equal(got, want)


def test_lists_take_no_schedule():
    with pytest.raises(ValueError, match="schedule is given"):
        foveate.schedule(Q, K, K + 1, LENGTHS, indices=LISTS)
