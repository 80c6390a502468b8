"""What FlashAttention's functions are meant to compute, in plain PyTorch, a sequence at a time."""

import inspect
import math

import torch

from harness import unit_of_rounding

HEADS, KV_HEADS, DIM = 4, 2, 64


def normal(device, *shape, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator).to(dtype).to(device)


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
    return ", ".join(str(p.replace(annotation=inspect.Parameter.empty)) for p in parameters)


def attend(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    attention_chunk=0,
    qv=None,
    survivors=None,
):
    """Takes (length, heads, dim). Gives the output, the LSE (-inf without keys) and the scores.

    `survivors` multiplies the weights, as dropout does.
    """
    q = q.transpose(0, 1)
    k, v = (x.transpose(0, 1).repeat_interleave(len(q) // x.size(1), dim=0) for x in (k, v))
    scores, dim = _product(q, k.mT), q.size(-1)
    if qv is not None:
        scores, dim = scores + _product(qv.transpose(0, 1), v.mT), dim + v.size(-1)
    scores = scores * (dim**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)

    len_q, len_k = scores.shape[1:]
    key = torch.arange(len_k, device=q.device)
    position = torch.arange(len_q, device=q.device)[:, None] + len_k - len_q
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[:, None, None] * (position - key).abs()).to(scores.dtype)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((position - key > left) & (left >= 0)) | ((key - position > right) & (right >= 0))
    if attention_chunk:
        hidden |= key // attention_chunk != position // attention_chunk
    scores = scores.masked_fill(hidden, -math.inf)

    blind = hidden.all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if survivors is not None:
        weights = weights * survivors.to(weights.dtype)
    return _product(weights, v).transpose(0, 1), scores.detach().logsumexp(-1), scores.detach()


def rotate(x, cos, sin, positions, interleaved):
    """Takes (..., heads, dim) and a position for each row, and multiplies complex numbers."""
    half = cos.size(-1)
    first = torch.arange(half, device=x.device) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    turns = torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    turned = torch.complex(x[..., first].double(), x[..., second].double()) * turns
    out = x.clone()
    out[..., first], out[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return out


def assert_accurate(results, evaluate, dtype=torch.bfloat16):
    """Holds named results to the accuracy promise. `evaluate(dtype)` gives PyTorch's own."""
    exact, plain = evaluate(torch.float64), evaluate(dtype)
    for name, got in results.items():
        want = exact[name]
        assert got.shape == want.shape, name
        finite = want.isfinite()
        assert torch.equal(got[~finite].double(), want[~finite]), f"{name}: other infinities"
        error, allowed = ((x - want)[finite].abs().max().item() for x in (got, plain[name]))
        factor = 3 if name.startswith("d") else 2
        unit = unit_of_rounding(want[finite].abs().max().item(), got.dtype)
        assert error <= factor * allowed + unit, f"{name}: {error} against PyTorch's {allowed}"


def with_positive_infinity(lse):
    return lse.masked_fill(lse.isneginf(), math.inf)


def _product(a, b):
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)
