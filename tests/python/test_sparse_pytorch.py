"""Under each of PyTorch's tools, the sparse ops give the bits of a plain eager call."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import foveate
from foveate._torch import _sparse_ops, _top_keys_ops
from harness import assert_same_bits


def make_inputs(batch=2, length=9):
    generator = torch.Generator().manual_seed(0)
    shapes = ((batch, length, 4, 16), (batch, length, 1, 16))
    return [torch.randn(x, generator=generator).bfloat16().requires_grad_() for x in shapes]


def training(q, k):
    """The indexer's loss joins the output, so that one backward pass takes both gradients."""
    lists, scores = foveate.top_keys(q, k, q[..., 0], 3, block=2, return_scores=True)
    options = {"block": 2, "causal": True, "return_lse": True, "return_mass": True}
    out, lse, mass = foveate.sparse_attention(
        q, k, k[..., :8], lists, sinks=q[0, 0, :, 0], **options
    )
    return out + lse.mT[..., None] + (mass * scores.nan_to_num(neginf=0)).sum(-1, keepdim=True)


def latent_by_count(q, k):
    return foveate.sparse_attention(q, k, 8, foveate.top_keys(q, k, None, 4))


def decoding(q, k):
    q, k = q.detach()[:, :1], k.detach()
    cache, lengths = k.to(torch.bfloat16, copy=True), q.new_full((q.size(0),), 6, dtype=torch.int32)
    lists = foveate.top_keys(q, cache, q[..., 0], 4, cache_seqlens=lengths + 1)
    return foveate.attention_with_cache(
        q, cache, cache[..., :8], lengths, k=k[:, :1], indices=lists
    )


every_use = pytest.mark.parametrize("use", [training, latent_by_count, decoding])


def both_passes(function, inputs):
    out = function(*inputs)
    gradients = torch.autograd.grad(out, inputs, out.detach()) if out.requires_grad else ()
    return dict(zip(("out", "dq", "dk"), (out.detach(), *gradients), strict=False))


def assert_same(function, use, inputs):
    got, want = both_passes(function, inputs), both_passes(use, inputs)
    assert got.keys() == want.keys()
    assert_same_bits(got, want, use.__name__)


@every_use
def test_one_graph_serves_all_shapes(use):
    torch.compiler.reset()
    compiled = torch.compile(use, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(compiled, use, make_inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, use, make_inputs(5, 70))


@every_use
def test_export_with_dynamic_shapes(use):
    class Model(torch.nn.Module):
        def forward(self, q, k):
            return use(q, k)

    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Model(), (*make_inputs(),), dynamic_shapes=[axes] * 2)
    assert_same(program.module(), use, make_inputs(5, 70))


def test_the_ops_pass_opcheck():
    q, k = make_inputs()
    weights = torch.randn(2, 9, 4, requires_grad=True)
    indexer = (3, True, q, k, weights, *[None] * 9, 2, True, 1, 0, 1, False)
    torch.library.opcheck(_top_keys_ops.forward_op, indexer)
    lists = _top_keys_ops.forward_op(*indexer)[1]
    attention = (8, True, q, k, None, None, lists, *[None] * 4, 2, True, None, 0.0, False)
    torch.library.opcheck(_sparse_ops.forward_op, attention)


@every_use
def test_autocast(use):
    inputs = make_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = use(*(x.float() for x in inputs))
    assert_same_bits({"out": out.detach()}, both_passes(use, inputs), use.__name__)


def test_q_rope_under_autocast_takes_the_caches_dtype():
    q, k = (x.detach().half() for x in make_inputs())
    rest = (k, k[..., :8], 9)
    lists = foveate.top_keys(q, k, None, 4)
    with torch.autocast("cpu", torch.bfloat16):
        out = foveate.attention_with_cache(q[..., :8], *rest, q_rope=q[..., 8:], indices=lists)
    assert torch.equal(out, foveate.attention_with_cache(q, *rest, indices=lists))


def test_checkpointing():
    assert_same(lambda *x: checkpoint(training, *x, use_reentrant=False), training, make_inputs())


def test_a_view_of_the_keys_gets_its_own_gradient():
    q, k = (x.detach().float() for x in make_inputs())
    lists = foveate.top_keys(q, k, None, 4)
    k, v, whole = (x.detach().requires_grad_() for x in (k, k[..., :8], k))
    foveate.sparse_attention(q, k, v, lists).sum().backward()
    foveate.sparse_attention(q, whole, 8, lists).sum().backward()
    torch.testing.assert_close(k.grad + torch.nn.functional.pad(v.grad, (0, 8)), whole.grad)


def test_the_lists_and_the_mass_have_no_gradient():
    q, k = make_inputs()
    lists = foveate.top_keys(q, k, q[..., 0], 3)
    out, mass = foveate.sparse_attention(q, k, k, lists, return_mass=True)
    assert (out.requires_grad, mass.requires_grad, lists.requires_grad) == (True, False, False)


def test_a_second_derivative_is_refused():
    q, k = make_inputs()
    (dq,) = torch.autograd.grad(latent_by_count(q, k).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def test_forward_mode_passes_a_selection_and_is_refused_elsewhere():
    q, k = (x.detach() for x in make_inputs())
    lists = foveate.top_keys(q, k, None, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, q)
        assert torch.equal(foveate.top_keys(dual, k, None, 4), lists)
        with pytest.raises(NotImplementedError, match="q has a forward mode tangent"):
            foveate.top_keys(dual, k, None, 4, return_scores=True)
        with pytest.raises(NotImplementedError, match="q has a forward mode tangent"):
            foveate.sparse_attention(dual, k, 8, lists)
