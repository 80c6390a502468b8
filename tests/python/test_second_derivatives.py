"""No function and no route gives a second derivative of 0 in silence."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveate
from foveate import flash_attn, flash_dma
from foveate.flash_attn import v3

X = torch.randn(2, 6, 2, 16, generator=torch.Generator().manual_seed(0))
LSE = X[..., 0].mT


class OwnPasses(torch.autograd.Function):
    """As ring attention builds on FlashAttention's private functions."""

    @staticmethod
    def forward(ctx, q):
        out, lse, *_ = v3._flash_attn_forward(q, X, X)
        ctx.save_for_backward(q, out, lse)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, out, lse = ctx.saved_tensors
        dq = torch.empty_like(q)
        v3._flash_attn_backward(dout, q, X, X, out, lse, dq=dq)
        return dq


def plain(x):
    return foveate.attention(x, X, X)


TRANSFORMABLE = {
    "q": plain,
    "bias": lambda x: foveate.attention(X, X, X, bias=x[0, :, 0, :6]),
    "sinks": lambda x: foveate.attention(X, X, X, sinks=x[0, 0, :, 0]),
    "lse": lambda x: foveate.attention(x, X, X, return_lse=True)[1],
    "weights": lambda x: foveate.attention(x, X, X, return_weights=True)[1],
    "merge": lambda x: foveate.merge([X, -X], [LSE, x[..., 0].mT])[0],
    "key_scores": lambda x: foveate.dynamic_mask_attention(X, X, X, x[..., 0].mT, keep=3),
    "sdpa": lambda x: foveate.scaled_dot_product_attention(X, x, X),
    "stacked": lambda x: flash_attn.flash_attn_qkvpacked_func(torch.stack([X, X, x], 2)),
    "flash_dma": lambda x: flash_dma.flash_dmattn_func(x, X, X),
    "vmap": lambda x: torch.vmap(plain)(x[None]),
}
CALLS = TRANSFORMABLE | {
    "checkpoint": lambda x: checkpoint(plain, x, use_reentrant=False),
    "own_passes": OwnPasses.apply,
}


def refused():
    return pytest.raises(NotImplementedError, match="no second derivative")


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_penalty_raises(name):
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(CALLS[name](x).sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(CALLS[name](x).sum(), x)[0])
    with refused():
        torch.autograd.grad(gradient.square().sum() + x.sum(), x)


@pytest.mark.parametrize("name", TRANSFORMABLE)
def test_nested_transforms_raise(name):
    gradient = torch.func.grad(lambda x: TRANSFORMABLE[name](x).sum())
    with refused():
        torch.func.grad(lambda x: gradient(x).square().sum())(X)
    with refused():
        gradient(X.clone().requires_grad_()).square().sum().backward()
    with pytest.raises(NotImplementedError, match=r"forward mode|no second derivative"):
        torch.func.jvp(gradient, (X,), (X,))


def test_a_derivative_by_the_output_s_gradient_raises():
    with refused():
        torch.autograd.functional.jvp(plain, X, X)


def test_a_jagged_gradient_raises():
    x = torch.nested.nested_tensor_from_jagged(X.flatten(0, 1), torch.tensor([0, 5, 12]))
    loss = plain(x.requires_grad_()).values().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with refused():
        gradient.values().sum().backward()


def test_batched_gradients_raise():
    x = X.clone().requires_grad_()
    (rows,) = torch.autograd.grad(plain(x), x, X[None], create_graph=True, is_grads_batched=True)
    with refused():
        rows.sum().backward()
