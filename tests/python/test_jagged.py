"""Jagged nested tensors, against PyTorch's maths on each sequence and against packed batches."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveate
from cases import packed
from foveate import flash_attn
from foveate.flash_attn import v3
from harness import expect
from planes import Plane
from sdpa_contract import assert_like_pytorch, make_inputs

PLAIN = packed((4, 0, 5), (6, 2, 3), causal=True, lse_gradient=True)
HOLES = PLAIN.but(used_q=(3, 0, 5), used_k=(6, 1, 2), margins=(1, 2))
TOKENS = torch.randn(12, 2, 16, generator=torch.Generator().manual_seed(0))
OFFSETS = torch.tensor([0, 4, 5, 12])


def jagged(values, offsets=OFFSETS, lengths=None, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, **options)


def attend(q, k, v, **options):
    out, lse = foveate.attention(q, k, v, **options, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (q.size(0), q.size(2), q.size(1)))
    return {"out": out.values(), "lse": lse.values()}


def check(case, device="cpu", attention=attend):
    inputs = case.inputs(device)
    indices = {name: x.long() for name, x in inputs.indices.items()}
    rows = {x: (indices[f"cu_seqlens_{x}"], indices.get(f"seqlens_{x}")) for x in "qk"}
    leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    q, k, v = (jagged(x, *rows[side]) for x, side in zip(leaves, "qkk", strict=True))
    results = attention(q, k, v, **case.rules(), **inputs.rules)
    gradients = torch.autograd.grad([*results.values()], leaves, (inputs.dout, inputs.dlse))
    expect(case, inputs).assert_met_by(
        results | dict(zip(("dq", "dk", "dv"), gradients, strict=True))
    )


def test_both_passes_with_holes(device):
    check(HOLES, device)


def test_every_rule_without_reading_an_offset():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func not in (
                torch.ops.aten._local_scalar_dense.default,
                torch.ops.aten.equal.default,
            )
            return func(*args, **kwargs or {})

    def attention(*inputs, **options):
        with NoReads():
            return attend(*inputs, **options)

    check(PLAIN.but(alibi="bh", sinks=True, mask=Plane("b1qk")), attention=attention)


@pytest.mark.parametrize("case", [PLAIN, HOLES], ids=["plain", "holes"])
def test_compiled(case):
    torch.compiler.reset()
    check(case, attention=torch.compile(attend, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize(
    ("sides", "causal"), [("jjj", True), ("jcc", True), ("jdd", False), ("djc", False)]
)
def test_like_pytorch(sides, causal):
    """Each of q, k and v is jagged, jagged with a copy of the offsets, or dense."""

    def nested(x, side):
        offsets = rows if side == "j" else rows.clone()
        return (
            x if side == "d" else jagged(x.transpose(1, 2).flatten(0, 1), offsets).transpose(1, 2)
        )

    def function(*tensors, **options):
        out = foveate.scaled_dot_product_attention(*map(nested, tensors, sides), **options)
        return torch.stack(out.unbind())

    rows = torch.tensor([0, 9, 18])
    tensors = make_inputs(((2, 4, 9), (2, 2, 9), (2, 2, 9)))
    assert_like_pytorch(function, tensors, is_causal=causal, enable_gqa=True)


def test_the_stand_ins_and_out():
    offsets = OFFSETS.int()
    want, lse = foveate.attention(
        *[TOKENS] * 3, cu_seqlens_q=offsets, cu_seqlens_k=offsets, return_lse=True
    )
    x = jagged(TOKENS, max_seqlen=7)
    stacked = jagged(torch.stack([TOKENS] * 3, 1))
    results = flash_attn.flash_attn_qkvpacked_func(stacked, return_attn_probs=True)
    torch.testing.assert_close([x.values() for x in results[:2]], [want, lse])
    out = torch.empty_like(x)
    assert v3.flash_attn_func(x, x, x, out=out) is out
    torch.testing.assert_close(out.values(), want)
    assert foveate.attention(x, x, x)._maybe_max_seqlen == 7


def test_the_gradient_of_heads_that_are_stacked():
    tokens = torch.cat([TOKENS, -TOKENS, TOKENS + 1], 1).requires_grad_()
    out = v3.flash_attn_qkvpacked_func(jagged(tokens), num_heads_q=TOKENS.size(1)).values()
    offsets = OFFSETS.int()
    want = foveate.attention(*tokens.chunk(3, 1), cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    torch.testing.assert_close(*(torch.autograd.grad(x, tokens, TOKENS) for x in (out, want)))


def test_faults():
    x, other = jagged(TOKENS), jagged(TOKENS, torch.tensor([0, 4, 6, 12]))
    heads_first, sdpa = x.transpose(1, 2), foveate.scaled_dot_product_attention
    unequal = (heads_first, *[other.transpose(1, 2)] * 2)
    for error, message, function, inputs, options in (
        (ValueError, "k and v have different", foveate.attention, (x, x, other), {}),
        (ValueError, "q is jagged along another", foveate.attention, (heads_first, x, x), {}),
        (TypeError, "only one of k and v", foveate.attention, (x, x, TOKENS[None]), {}),
        (ValueError, "k has 1 sequences", foveate.attention, (x, *[TOKENS[None]] * 2), {}),
        (ValueError, "seqlens_k is given", foveate.attention, (x,) * 3, {"seqlens_k": OFFSETS}),
        (ValueError, "out doesn't have", foveate.attention, (x,) * 3, {"out": other}),
        (NotImplementedError, "or weights", foveate.attention, (x,) * 3, {"return_weights": True}),
        (ValueError, "is_causal is True, but", sdpa, unequal, {"is_causal": True}),
        (NotImplementedError, "attn_mask", sdpa, unequal, {"attn_mask": TOKENS}),
    ):
        with pytest.raises(error, match=message):
            function(*inputs, **options)
