"""Forward mode through PyTorch: right where it is served, and never dropped in silence."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import foveate
from foveate import flash_attn
from foveate.flash_attn import flash_attn_interface
from harness import assert_same_bits

X = torch.randn(2, 6, 2, 16, generator=torch.Generator().manual_seed(0))
LSE = X[..., 0].mT


def plain(q, k, v, **options):
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(-3, -2) for x in (q, k, v)), **options
        )
    return out.transpose(-3, -2)


def with_sinks(sinks):
    """A sink is a key of zeros with a bias."""
    bias = torch.cat([sinks.view(2, 1, 1), sinks.new_zeros(2, 1, 6)], -1)
    k = torch.cat([torch.zeros_like(X[:, :1]), X], 1)
    return plain(X, k, k, attn_mask=bias)


# Each with its twin in PyTorch's math back end.
SERVED = {
    "q": (lambda x: foveate.attention(x, X, X), lambda x: plain(x, X, X)),
    "all": (
        lambda x: foveate.attention(x, x.sin(), x * x, causal=True),
        lambda x: plain(x, x.sin(), x * x, is_causal=True),
    ),
    "bias": (
        lambda x: foveate.attention(X, X, X, bias=x[0, :, 0, :6].expand(2, 2, 6, 6)),
        lambda x: plain(X, X, X, attn_mask=x[0, :, 0, :6]),
    ),
    "sinks": (
        lambda x: foveate.attention(X, X, X, sinks=x[0, 0, :, 0]),
        lambda x: with_sinks(x[0, 0, :, 0]),
    ),
    "sdpa": (
        lambda x: foveate.scaled_dot_product_attention(X, x, X),
        lambda x: plain(X.transpose(1, 2), x.transpose(1, 2), X.transpose(1, 2)).transpose(1, 2),
    ),
    "stacked": (
        lambda x: flash_attn.flash_attn_qkvpacked_func(torch.stack([X, X, x], 2)),
        lambda x: plain(X, X, x),
    ),
}
CALLS = {
    "weights": lambda x: foveate.attention(x, X, X, return_weights=True)[1],
    "out": lambda x: foveate.attention(x, X, X, out=torch.empty_like(X)),
    "alibi_slopes": lambda x: foveate.attention(X, X, X, alibi_slopes=x[0, 0, :, 0]),
    "read": lambda x: foveate.attention_with_cache(X, X, x, 6),
    "append": lambda x: foveate.attention_with_cache(X, X + 0, X + 0, 0, k=x, v=X),
    "outs": lambda x: foveate.merge([X, x], [LSE, LSE])[0],
    "lses": lambda x: foveate.merge([X, -X], [LSE, x[..., 0].mT])[0],
    "key_scores": lambda x: foveate.dynamic_mask_attention(X, X, X, x[..., 0].mT, keep=3),
    "dynamic_cache": lambda x: foveate.DynamicMaskCache(2, 2, 16, keep=3).attend(X, x, X, LSE),
    "kvcache": lambda x: flash_attn.flash_attn_with_kvcache(x, X, X),
}


def with_a_dual(function):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(X.clone(), X))))


def with_jvp(function):
    return torch.func.jvp(function, (X.clone(),), (X,))


def refused():
    return pytest.raises(NotImplementedError, match="forward mode")


def refused_as_second():
    return pytest.raises(NotImplementedError, match="no second derivative")


def with_jacfwd(function):
    return torch.func.jacfwd(lambda x: function(X * x.view(2, 1, 1, 1) + x[0]))(torch.ones(2))


def mapped(function):
    return torch.vmap(lambda x: torch.func.jvp(function, (x,), (X,)))(torch.stack([X, X.cos()]))


def trained(function):
    """As a flow model is: the primal output regresses on its own tangent."""
    x = X.clone().requires_grad_()
    out, moved = torch.func.jvp(function, (x,), (X,))
    return torch.autograd.grad((out - moved.detach()).square().sum(), x)


@pytest.mark.parametrize("differentiate", [with_a_dual, with_jvp, with_jacfwd, mapped, trained])
@pytest.mark.parametrize("name", SERVED)
def test_a_tangent_is_that_of_the_math_back_end(name, differentiate):
    torch.testing.assert_close(*map(differentiate, SERVED[name]), rtol=1e-4, atol=1e-4)


def test_a_tangent_of_a_map_over_slopes():
    slopes, distances = X[0, :3, :, 0], (torch.arange(6) - torch.arange(6)[:, None]).abs()

    def ours(x):
        return torch.vmap(lambda own: foveate.attention(x, X, X, alibi_slopes=own))(slopes)

    def theirs(x):
        return torch.stack(
            [plain(x, X, X, attn_mask=-y[:, None, None] * distances) for y in slopes]
        )

    torch.testing.assert_close(with_jvp(ours), with_jvp(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_compiled_function_must_detach_the_tangent_that_it_returns():
    weight = torch.ones(16, requires_grad=True)

    def gradient(function, detach):
        out, moved = function(detach)
        return torch.autograd.grad((out - moved.detach()).square().sum(), weight)

    def model(detach):
        out, moved = with_jvp(lambda x: SERVED["q"][0](x * weight))
        return out, moved.detach() if detach else moved

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradient(compiled, True), gradient(model, False))
    with pytest.raises(RuntimeError, match="detach those inside the function"):
        gradient(compiled, False)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_tangent_is_right(compiler):
    ours, theirs = SERVED["all"]
    compiled = torch.compile(lambda: with_jvp(ours), backend=compiler, fullgraph=True)
    torch.testing.assert_close(compiled(), with_jvp(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("differentiate", [with_a_dual, with_jvp])
def test_a_compiled_graph_drops_no_tangent(differentiate, compiler):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(lambda: differentiate(lambda x: function(x) + x), backend=compiler)()

    ours, theirs = SERVED["q"]
    torch.testing.assert_close(compiled(ours)[1], with_jvp(theirs)[1] + X, rtol=1e-4, atol=1e-4)
    with refused():
        compiled(CALLS["outs"])


def test_a_tangent_costs_five_products_beside_forward_s_two():
    with FlopCounterMode(display=False) as counter:
        with_jvp(SERVED["q"][0])
    assert counter.get_total_flops() == 7 * 2 * X.numel() * 6


def test_a_tangent_has_no_derivative_in_either_mode():
    def moved(x):
        return torch.func.jvp(SERVED["q"][0], (x,), (X,))[1]

    with refused_as_second():
        with_jvp(moved)
    with refused_as_second():
        moved(X.clone().requires_grad_()).sum().backward()


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["", "mode"])
@pytest.mark.parametrize("differentiate", [with_a_dual, with_jvp])
@pytest.mark.parametrize("name", CALLS)
def test_a_tangent_is_refused(name, differentiate, mode):
    with mode, refused():
        differentiate(CALLS[name])


@pytest.mark.parametrize("name", ["read", "append", "outs"])
def test_an_exported_op_refuses_a_tangent(name):
    class Model(torch.nn.Module):
        def forward(self, x):
            return CALLS[name](x)

    module = torch.export.export(Model(), (X.clone(),)).module()
    for differentiate in (with_a_dual, with_jvp):
        with refused():
            differentiate(module)


def test_an_exported_attention_has_a_tangent():
    ours, theirs = SERVED["all"]

    class Model(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    module = torch.export.export(Model(), (X.clone(),)).module()
    torch.testing.assert_close(with_jvp(module), with_jvp(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "refusal"), [(SERVED["q"][0], refused_as_second), (CALLS["outs"], refused)]
)
def test_a_tangent_of_the_output_s_gradient_is_refused(call, refusal):
    leaf = X.clone().requires_grad_()
    out = call(leaf)
    with refusal():
        with_a_dual(lambda dout: torch.autograd.grad(out, leaf, dout))


def test_a_backward_pass_outside_autograd_refuses_a_tangent():
    out, lse = foveate.attention(X, X, X, return_lse=True)
    rest = (None, None, None, 0.0, None, False, -1, -1, 0.0, None, False)
    with refused_as_second():
        with_a_dual(
            lambda x: flash_attn_interface._flash_attn_backward(x, X, X, X, out, lse, *rest)
        )


@pytest.mark.parametrize("name", CALLS)
def test_a_call_without_a_tangent_works_in_forward_mode(name):
    got = with_a_dual(lambda _: CALLS[name](X))[0]
    assert_same_bits({"out": got}, {"out": CALLS[name](X)}, "in forward mode")


def test_a_mapped_tangent_is_refused_by_name():
    mapped = torch.vmap(CALLS["out"])
    with pytest.raises(NotImplementedError, match="q has a forward mode tangent"):
        torch.func.jvp(mapped, (X[None],), (X[None],))
