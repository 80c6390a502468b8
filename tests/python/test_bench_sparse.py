"""The suite `sparse` at a small size, and its peer's call on a stand-in."""

from functools import partial

import pytest
import torch

import foveate
from foveate._bench import sparse, vllm_ops
from foveate._bench.results import OURS, Timings, run_case

CPU = torch.device("cpu")
SMALL = sparse.Shape(queries=40, keys=100, heads=2, keep=16)
CASES = [sparse.forward_case, sparse.backward_case, sparse.top_keys_case]

# As vLLM 0.33.0 declares it.
FLASHMLA = """sparse_prefill_fwd(Tensor q, Tensor kv, Tensor indices, float sm_scale, int d_v,
    Tensor? attn_sink, Tensor? topk_length, Tensor(a!)? out_) -> Tensor[]"""


def measured(make):
    torch.manual_seed(0)
    return run_case(make(SMALL, CPU, lambda call: [1.0])).timings


@pytest.mark.parametrize("make", CASES)
def test_a_row_agrees_with_its_reference(make):
    assert measured(make) == Timings({OURS: 1})


@pytest.mark.parametrize("make", CASES)
def test_a_wrong_result_fails_the_row(make, monkeypatch):
    monkeypatch.setattr(foveate, "sparse_attention", partial(foveate.sparse_attention, causal=True))
    monkeypatch.setattr(foveate, "top_keys", partial(foveate.top_keys, always=(2, 0)))
    assert measured(make).notes == {OURS: "the result differs from the reference's"}


def test_flashmla_gets_the_same_problem(monkeypatch):
    def kernel(q, kv, indices, sm_scale, d_v, *optional):
        assert indices.dtype == torch.int32 and all(x is None for x in optional)
        return [foveate.sparse_attention(q[None], kv[None], d_v, indices[None], scale=sm_scale)[0]]

    monkeypatch.setattr(vllm_ops, "FLASHMLA", "mock_sparse")
    monkeypatch.setattr(vllm_ops, "available", lambda library, device: True)
    monkeypatch.setattr(vllm_ops, "_load", lambda library: None)
    with torch.library._scoped_library("mock_sparse", "DEF") as library:
        library.impl(library.define(FLASHMLA), kernel, "CPU")
        assert measured(sparse.forward_case) == Timings({"flashmla": 1, OURS: 1})


def test_the_rows_count_their_work():
    work = {case.title: case.work * 1e12 for case in sparse.sparse(torch.device("cuda"))}
    assert work["sparse.fwd q4096 s32768 h128 keep2048"] == pytest.approx(2**31 * 1088)
    assert work["sparse.bwd q4096 s32768 h16 keep2048"] == pytest.approx(2**28 * 2752)
    visible = sum(range(32768 - 4095, 32769))
    assert work["sparse.top_keys q4096 s32768 h64 keep2048"] == pytest.approx(visible * 2**14)
