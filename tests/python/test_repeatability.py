"""Bits that must not change: between runs, with hints, with capacity, or with the batch."""

import math

import pytest
import torch

from cases import Inputs, dense, packed
from harness import assert_same_bits, check, run


def forward_only(results):
    return {name: results[name] for name in ("out", "lse")}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        dense(2, 300, 520, heads=6),
        packed((400, 7, 130), (400, 300, 50), heads=6, kv_heads=1, dim=128, causal=True),
    ],
    ids=["dense", "packed"],
)
def test_runs_repeat(backend, case, deterministic):
    inputs = case.inputs(backend)
    first = run(case, inputs, deterministic=deterministic)
    for _ in range(3 if backend == "cpu" else 20):
        again = run(case, inputs, deterministic=deterministic)
        assert_same_bits(again if deterministic else forward_only(again), first, "a repeat")


def test_length_hints_change_nothing_even_when_wrong(device):
    case = packed((200, 7), (140, 300), causal=True)
    inputs = case.inputs(device)
    want = check(case, device, inputs, deterministic=True)
    for hint in (0, 1, 300, 10**9, torch.tensor(2), torch.tensor(2, device=device)):
        got = run(case, inputs, deterministic=True, max_seqlen_q=hint, max_seqlen_k=hint)
        assert_same_bits(got, want, f"with a hint of {hint}")


@pytest.mark.parametrize("len_q", [1, 150])
def test_spare_capacity_changes_nothing(backend, len_q):
    case = dense(2, len_q, 3000, used_k=(200, 77), causal=True)
    roomy = case.inputs(backend)
    tight = Inputs(roomy.q, roomy.k[:, :200], roomy.v[:, :200], roomy.dout, None, roomy.indices)
    got, want = (run(case, inputs, deterministic=True) for inputs in (roomy, tight))
    got["dk"], got["dv"] = got["dk"][:, :200], got["dv"][:, :200]
    assert_same_bits(got, want, "with spare capacity")


@pytest.mark.parametrize("causal", [False, True])
def test_a_sequence_does_not_depend_on_its_batch(backend, causal):
    case = packed((700, 1, 150, 33), (500, 900, 333, 5), causal=causal)
    inputs = case.inputs(backend)
    together = run(case, inputs, batch_invariant=True)
    for _, queries, keys in case.sequences():
        single = packed([queries.stop - queries.start], [keys.stop - keys.start], causal=causal)
        tensors = (inputs.q[queries], inputs.k[keys], inputs.v[keys], inputs.dout[queries])
        alone = run(
            single, Inputs(*tensors, None, single.indices()).to(backend), batch_invariant=True
        )
        want = {"out": together["out"][queries], "lse": together["lse"][:, queries]}
        assert_same_bits(forward_only(alone), want, f"rows from {queries.start} alone")


def test_inputs_are_left_as_they_were(backend):
    case = packed((70, 140), (140, 9), used_k=(131, 9), margins=(1, 2), lse_gradient=True)
    inputs = case.inputs(backend)
    assert math.isnan(inputs.k[0, 0, 0])
    run(case, inputs)
    assert_same_bits(inputs.tensors(), case.inputs(backend).tensors(), "after both passes")
