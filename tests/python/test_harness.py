"""The suite's own instruments: a right oracle, a check that can fail, and poison that is laid."""

import math

import pytest
import torch

import oracle
from cases import dense, packed
from foveate import _native
from foveate._call import _launch
from harness import GPU_BACKEND, expect, run, unit_of_rounding


def test_the_oracle_agrees_with_sdpa():
    case = dense(2, 30, 30, causal=True, dim_v=24, dtype=torch.float64)
    inputs = case.inputs()
    leaves = [x.clone().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    exact = oracle.evaluate(case, inputs, torch.float64)
    torch.testing.assert_close(
        [exact[name] for name in ("out", "dq", "dk", "dv")],
        [out, *torch.autograd.grad(out, leaves, inputs.dout)],
    )


@pytest.mark.parametrize(
    ("len_q", "rules", "picture"),
    [
        (3, {"causal": True}, "111.. 1111. 11111"),
        (3, {"window": (1, 1)}, ".111. ..111 ...11"),
        (3, {"chunk": 2}, "..11. ..11. ....1"),
        (7, {"window": (0, 1), "chunk": 3}, "..... ..... 11... .11.. ..1.. ...11 ....1"),
    ],
)
def test_the_keys_that_the_oracle_shows(len_q, rules, picture):
    case = dense(1, len_q, 5, heads=1, kv_heads=1, dim_v=5, **rules)
    inputs = case.inputs()
    inputs.v[0, :, 0] = torch.eye(5)
    weights = oracle.evaluate(case, inputs, torch.float64)["out"][0, :, 0]
    assert " ".join("".join("1" if x else "." for x in row) for row in weights) == picture


@pytest.mark.parametrize(
    ("name", "index", "change"),
    [
        ("out", (3, 1, 5), 0.1),
        ("dq", (0, 0, 0), math.nan),
        ("dk", (49, 1, 63), 0.2),
        ("dv", (51, 0, 2), 1e-20),  # in the padding
        ("lse", (2, 7), -math.inf),
    ],
)
def test_one_wrong_element_is_found(name, index, change):
    case = packed([40], [50], margins=(0, 2))
    expectation = expect(case, case.inputs())
    results = {key: x.to(case.dtype) for key, x in expectation.exact.items()}
    results["lse"] = expectation.exact["lse"].float()
    expectation.assert_met_by(results)
    results[name][index] += change
    with pytest.raises(AssertionError) as caught:
        expectation.assert_met_by(results)
    assert f"{name}{list(index)} is" in str(caught.value)


def test_a_unit_of_rounding_is_the_gap_to_the_next_value():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for size in (0.0, 0.75, 1.0, 3.0):
            value = torch.tensor(size, dtype=dtype)
            assert unit_of_rounding(size, dtype) == (value.nextafter(value + 1) - value).item()


def test_a_back_end_that_writes_nothing_leaves_poison(monkeypatch):
    workspaces = []

    def idle(tensors, options, gpu, stream, threads, backend, schedule, warms_up, allocate, *_):
        workspaces.append(allocate(tensors["q"], 8))
        return f"{backend} {schedule}"

    monkeypatch.setattr(_native, "run", idle)
    case = dense(1, 3, 3)
    with _launch.forced(GPU_BACKEND, "dynamic_persistent", poison=math.nan) as summaries:
        results = run(case, case.inputs())
    assert summaries == ["2 3", "2 3"]
    assert all(result.isnan().all() for result in results.values())
    assert all((workspace == 0xFF).all() for workspace in workspaces)
