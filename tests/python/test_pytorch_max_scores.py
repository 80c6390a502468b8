"""`return_max_scores` on each of PyTorch's routes."""

import pytest
import torch

import foveate

Q, K = torch.randn(2, 3, 9, 2, 16, generator=torch.Generator().manual_seed(0))


def ours(q, k, **options):
    return foveate.attention(q, k, k, return_max_scores=True, **options)[1]


def plain(q, k):
    return torch.einsum("...qhd,...khd->...hqk", q, k).amax(-1) / 4


def test_they_come_after_the_lse_and_before_the_weights():
    out, lse, weights = foveate.attention(Q, K, K, return_lse=True, return_weights=True)
    got = foveate.attention(Q, K, K, return_lse=True, return_weights=True, return_max_scores=True)
    torch.testing.assert_close(got, (out, lse, plain(Q, K), weights))


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_they_have_no_gradient_and_leave_the_others_alone(compiler):
    def attend(q):
        return foveate.attention(q, K, K, return_max_scores=True)

    if compiler:
        attend = torch.compile(attend, backend=compiler, fullgraph=True)
    q = Q.clone().requires_grad_()
    out, max_scores = attend(q)
    assert not max_scores.requires_grad
    torch.testing.assert_close(max_scores, plain(Q, K))
    want = torch.autograd.grad(foveate.attention(q, K, K), q, Q)
    torch.testing.assert_close(torch.autograd.grad(out, q, Q), want)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_beside_a_given_output(compiler):
    out = torch.empty_like(Q)
    attend = torch.compile(ours, backend=compiler, fullgraph=True) if compiler else ours
    torch.testing.assert_close(attend(Q, K, out=out), plain(Q, K))
    torch.testing.assert_close(out, foveate.attention(Q, K, K))


def test_under_vmap():
    queries = torch.stack([Q, -Q])
    torch.testing.assert_close(torch.vmap(ours, (0, None))(queries, K), plain(queries, K))


def test_of_jagged_tensors():
    lengths = (9, 2, 5)
    q, k = ([x[:n] for x, n in zip(both, lengths, strict=True)] for both in (Q, K))
    got = ours(*(torch.nested.nested_tensor(x, layout=torch.jagged) for x in (q, k)))
    torch.testing.assert_close(got.values(), torch.cat(list(map(plain, q, k)), 1))
