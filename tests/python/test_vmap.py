"""`vmap`, `vmap(grad)` and `is_grads_batched`: one call gives each sample's results."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveate
from cases import dense, packed
from foveate import flash_attn
from harness import expect, record_runs
from planes import Plane
from sdpa_contract import SDPA, assert_like_pytorch, make_inputs

SAMPLES = 3
RULES = {"causal": True, "alibi": "h", "bias": Plane("1hqk"), "mask": Plane("b1qk")}
DENSE = dense(2, 9, 12, **RULES, lse_gradient=True)
PACKED = packed((4, 0, 5), (6, 2, 3), **RULES, margins=(1, 2), lse_gradient=True)
X = torch.randn(SAMPLES, 2, 6, 2, 16, generator=torch.Generator().manual_seed(0))


def both_passes(case):
    def sample(tensors):
        rest = dict(tensors)
        seeds = rest.pop("dout"), rest.pop("dlse")
        learned = {x: rest.pop(x) for x in ("q", "k", "v", "bias", "sinks") if x in rest}
        if case.summarized:
            rest["mask"] = foveate.summarize_mask(rest["mask"])
        (out, lse), pull_back = torch.func.vjp(
            lambda x: foveate.attention(**x, **rest, **case.rules(), return_lse=True), learned
        )
        return {"out": out, "lse": lse} | {f"d{x}": y for x, y in pull_back(seeds)[0].items()}

    return sample


def check_samples(cases, shared=(), device="cpu", wrap=lambda function: function):
    """The tensors in `shared` are the first sample's, and aren't mapped."""
    inputs = [case.but(seed=seed).inputs(device) for seed, case in enumerate(cases)]
    for index, own in enumerate(inputs):
        if "sinks" in own.rules:
            own.rules["sinks"] += index
        for name in shared:
            own.tensors()[name].copy_(inputs[0].tensors()[name])
    tensors = inputs[0].tensors()
    axes = {name: None if name in shared else 1 for name in tensors}
    for name in tensors.keys() - set(shared):
        tensors[name] = torch.stack([own.tensors()[name] for own in inputs], 1)
    results = wrap(torch.vmap(both_passes(cases[0]), (axes,)))(tensors)
    for index, (case, own) in enumerate(zip(cases, inputs, strict=True)):
        expect(case, own).assert_met_by({name: x[index] for name, x in results.items()})


OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
SHARING = {
    "nothing": (DENSE.but(summarized=True), ()),
    "rules": (DENSE, ("bias", "mask", "alibi_slopes")),
    "keys": (DENSE.but(bias=Plane("b1qk")), ("k", "v")),
    "forward": (DENSE, ("q", "k", "v", "bias", "mask", "alibi_slopes")),
    "sinks-mapped": (DENSE.but(sinks=True, bias=Plane("qk")), ("q", "mask")),
    "sinks": (DENSE.but(sinks=True, used_k=(3, 12)), ("sinks", "bias", "seqlens_k")),
    "offsets": (PACKED, (*OFFSETS, "k", "bias")),
    "offsets-and-sinks": (PACKED.but(sinks=True), (*OFFSETS, "sinks")),
}


@pytest.mark.parametrize("name", SHARING)
def test_per_sample_gradients_take_one_call_a_pass(name, monkeypatch):
    case, shared = SHARING[name]
    runs = record_runs(monkeypatch)
    check_samples([case] * SAMPLES, shared)
    assert len(runs) == 2


@pytest.mark.parametrize("sinks", [False, True])
def test_each_sample_has_lengths_of_its_own(sinks, monkeypatch):
    runs = record_runs(monkeypatch)
    check_samples([DENSE.but(used_k=x, sinks=sinks) for x in ((12, 0), (5, 9))])
    other = PACKED.but(spans_q=(5, 3, 2), spans_k=(0, 6, 6), margins=(2, 0))
    check_samples([case.but(sinks=sinks) for case in (PACKED, other)])
    assert len(runs) == (8 if sinks else 4)


def test_per_sample_gradients_in_a_compiled_graph():
    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    check_samples([DENSE] * 2, ("k", "bias"), wrap=compiled)


def test_dropout_and_an_expanded_bias_in_a_compiled_graph():
    def loss(x):
        bias = x[0, :, 0, :6].expand(2, 2, 6, 6)
        return foveate.attention(x, x, x, bias=bias, dropout=0.3).square().sum()

    mapped, results = torch.vmap(torch.func.grad(loss), randomness="different"), []
    for function in (torch.compile(mapped, backend="aot_eager", fullgraph=True), mapped):
        torch.manual_seed(0)
        results.append(function(X))
    torch.testing.assert_close(*results)


def test_like_pytorch(device):
    def mapped(*tensors, **options):
        def sample(q, k, v):
            return foveate.scaled_dot_product_attention(q, k, v, **options)

        return torch.vmap(torch.vmap(sample, (0, None, 0)), (0, 0, None))(
            tensors[0], tensors[1][:, 0], tensors[2][0]
        )

    shapes = ((3, 2, 2, 4, 9), (3, 1, 2, 4, 12), (1, 2, 2, 4, 12))
    tensors = make_inputs(shapes, dtype=torch.bfloat16, device=device)
    assert_like_pytorch(mapped, tensors, is_causal=True)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 0, 3)], ids=["contiguous", "length-first"])
@pytest.mark.parametrize("index", [1, 2, 3], ids=["key", "value", "attn_mask"])
def test_the_stand_in_maps_one_input_beside_a_shared_query(index, order):
    def results(function, dtype):
        tensors = [x.to(dtype).permute(order) for x in X]
        tensors.append(X[0, 0, :2, 0, :2].to(dtype))

        def sample(x):
            return function(*tensors[:index], x, *tensors[index + 1 :])

        return torch.vmap(sample)(torch.stack([tensors[index], tensors[index].cos()]))

    got = results(foveate.scaled_dot_product_attention, torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, results(SDPA, torch.float64).float())


def test_batched_gradients(device, monkeypatch):
    case = dense(2, 9, 12, causal=True, lse_gradient=True)
    inputs = case.inputs(device)
    leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    results = foveate.attention(*leaves, causal=True, return_lse=True)
    factors = (1, -2, 4)
    seeds = [torch.stack([x * factor for factor in factors]) for x in (inputs.dout, inputs.dlse)]
    runs = record_runs(monkeypatch)
    gradients = torch.autograd.grad(results, leaves, seeds, is_grads_batched=True)
    assert len(runs) == 1
    for index, factor in enumerate(factors):
        named = zip(("dq", "dk", "dv"), gradients, strict=True)
        expect(case, inputs).assert_met_by({name: x[index] / factor for name, x in named})


def test_jacobians_with_dropout_and_weights():
    def function(qkv, sinks, bias):
        torch.manual_seed(0)
        out, weights = foveate.attention(
            *qkv, sinks=sinks, bias=bias, dropout=0.3, return_weights=True
        )
        stacked = flash_attn.flash_attn_qkvpacked_func(qkv.movedim(0, 2))
        return (out + stacked).sum((0, 1, 3)) + weights.square().sum((0, 2, 3))

    inputs = X, torch.tensor([0.5, -1.0]), X[0, 0, :, 0, :6].expand(2, 2, 6, 6)
    want = torch.autograd.functional.jacobian(function, inputs)
    torch.testing.assert_close(torch.func.jacrev(function, (0, 1, 2))(*inputs), want)
    got = torch.autograd.functional.jacobian(function, inputs, vectorize=True)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("sinks", [None, torch.zeros(2)], ids=["plain", "sinks"])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(randomness, sinks):
    eye = torch.eye(32)[None, :, None].expand(1, 32, 2, 32)

    def sample(v):
        """With values of the identity, both results are the weights."""
        out, pull_back = torch.func.vjp(
            lambda v: foveate.attention(0 * eye, eye, v, sinks=sinks, dropout=0.5), v
        )
        return out, pull_back(eye)[0].transpose(1, 3)

    values = eye.expand(SAMPLES, *eye.shape)
    forward, backward = torch.vmap(sample, randomness=randomness)(values)
    torch.testing.assert_close(backward, forward)
    alike = (forward[0] == forward[1:]).float().mean()
    assert alike == 1 if randomness == "same" else 0.4 < alike < 0.6
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(sample)(values)


def merged(x):
    parts = [foveate.attention(x, k, k, return_lse=True) for k in (X[0], -x)]
    return foveate.merge([parts[0][0], X[1]], [lse for _, lse in parts])[0]


def with_key_scores(x):
    return foveate.dynamic_mask_attention(X[0], x, x, x[..., 0].mT, keep=3)


@pytest.mark.parametrize("function", [merged, with_key_scores])
def test_the_other_functions(function):
    gradient = torch.func.grad_and_value(lambda x: function(x).square().sum())
    want = [torch.stack(x) for x in zip(*map(gradient, X), strict=True)]
    torch.testing.assert_close(list(torch.vmap(gradient)(X)), want)
    x = X[0].clone().requires_grad_()
    rows = [torch.autograd.grad(function(x), x, dout)[0] for dout in X]
    (batched,) = torch.autograd.grad(function(x), x, X, is_grads_batched=True)
    torch.testing.assert_close(batched, torch.stack(rows))


def test_fp8_scales():
    def sample(x, scale):
        return foveate.attention(x, x, x, q_scale=scale, k_scale=2.0, v_scale=scale[0])

    inputs = X.to(torch.float8_e4m3fn), X[:, :, 0, :, 0].abs()
    torch.testing.assert_close(torch.vmap(sample)(*inputs), torch.stack([*map(sample, *inputs)]))


def test_out_and_no_samples():
    def sample(x, out=None):
        return foveate.attention(x, X[0], x, out=out)

    out = torch.zeros_like(X)
    torch.vmap(sample)(X, out)
    torch.testing.assert_close(out, torch.stack([sample(x) for x in X]))
    assert torch.vmap(sample)(X[:0]).shape == X[:0].shape


def test_one_sample_s_fault_is_not_hidden_by_the_next():
    def sample(x, offsets):
        return foveate.attention(x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets)

    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is 8"):
        torch.vmap(sample)(X[:2, 0], torch.tensor([[0, 8], [3, 6]], dtype=torch.int32))
    with pytest.raises(ValueError, match=r"q has shape \(6, 2, 16\)|q has 3 dim"):
        torch.vmap(lambda x: foveate.attention(x, x, x))(X[:, 0])
    with pytest.raises(ValueError, match=r"k has shape \(1, 6, 2, 16\).* must be 2 to match q"):
        torch.vmap(lambda x: foveate.attention(x, x[:1], x[:1]))(X)


@pytest.mark.parametrize(
    ("name", "dtype"), [("alibi_slopes", torch.float32), ("q_scale", torch.float8_e4m3fn)]
)
def test_a_mapped_tensor_without_a_derivative_is_refused(name, dtype):
    mapped = torch.vmap(lambda x: foveate.attention(*[X[0].to(dtype)] * 3, **{name: x}))
    with pytest.raises(ValueError, match="requires a gradient, but"):
        mapped(torch.ones(SAMPLES, 2, requires_grad=True)).sum().backward()
