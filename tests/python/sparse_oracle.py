"""Sparse attention and the indexer from their definitions, for one sequence, on the CPU.

It shares no code with Foveate. In float64 it gives the right answer, and in the inputs' dtype the
error that is allowed.
"""

import math

import torch

from harness import unit_of_rounding


def named_keys(indices, block, len_k, causal):
    """bool (len_q, lists, keep, len_k): whether an entry names a key that its query may see."""
    len_q = indices.size(0)
    named = indices[..., None] == torch.arange(len_k) // block
    if causal:
        positions = torch.arange(len_q) + len_k - len_q
        named &= (torch.arange(len_k) <= positions[:, None])[:, None, None]
    return named


def _for_each_head(x, heads):
    return x.repeat_interleave(heads // x.size(1), 1)


def attend(q, k, v, indices, *, block=1, causal=False, scale=None, softcap=None, sinks=None):
    """Returns the output, the LSE and the mass."""
    heads, lists = q.size(1), indices.size(1)
    wide = torch.promote_types(q.dtype, torch.float32)
    named = named_keys(indices, block, k.size(0), causal)
    counts = _for_each_head(named.sum(2), heads).to(wide)
    logits = torch.einsum("qhd,khd->qhk", q, _for_each_head(k, heads))
    logits = logits * (q.size(-1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.to(wide) + counts.log()
    last = torch.full((heads,), -math.inf) if sinks is None else sinks
    logits = torch.cat((logits, last.to(wide).expand(q.size(0), heads)[..., None]), -1)

    blind = logits.isneginf().all(-1)
    logits = logits.masked_fill(blind[..., None], 0)
    weights = logits.softmax(-1).masked_fill(blind[..., None], 0)[..., :-1].to(q.dtype)
    out = torch.einsum("qhk,khd->qhd", weights, _for_each_head(v, heads))
    each = (weights.detach() / counts.clamp_min(1)).unflatten(1, (lists, -1)).mean(2)
    mass = (named * each[:, :, None]).sum(-1)
    return out, logits.logsumexp(-1).masked_fill(blind, -math.inf).T, mass


def index_scores(q, k, weights, *, causal=True, ratio=1, block=1, tokens=None):
    """(len_q, lists, entries), with -inf for those that a query doesn't see."""
    len_q, len_k = q.size(0), k.size(0)
    scores = torch.einsum("qhd,khd->qhk", q, _for_each_head(k, q.size(1)))
    if weights is not None:
        scores = (scores.relu() * weights[..., None]).unflatten(1, (k.size(1), -1)).sum(2)
    if causal:
        if tokens is None:
            tokens = min(max(len_q, len_k * ratio), len_k * ratio + ratio - 1)
        seen = (torch.arange(len_q) + tokens - len_q + 1) // ratio
        scores = scores.masked_fill((torch.arange(len_k) >= seen[:, None])[:, None], -math.inf)
    scores = torch.nn.functional.pad(scores, (0, -len_k % block), value=-math.inf)
    return scores.unflatten(2, (scores.size(2) // block, block)).max(3).values


def best_entries(scores, keep, always=(0, 0)):
    """The lists for `index_scores`."""
    lists = torch.full((*scores.shape[:2], keep), -1, dtype=torch.int32)
    for rows, targets in zip(scores.tolist(), lists, strict=True):
        for row, target in zip(rows, targets, strict=True):
            seen = sum(score != -math.inf for score in row)
            free = range(always[0], seen - always[1])
            best = sorted(range(seen), key=lambda n: (n in free, -row[n], n))[:keep]
            target[: len(best)] = torch.tensor(sorted(best), dtype=torch.int32)
    return lists


def assert_accurate(results, exact, plain):
    """Twice plain PyTorch's error, thrice for gradients, and a unit of rounding.

    What takes no part must be exactly 0 or -inf.
    """
    assert results.keys() == exact.keys()
    faults = []
    for name, result in results.items():
        want = exact[name].double()
        assert result.shape == want.shape, f"{name} has shape {result.shape}, not {want.shape}"
        if want.numel() == 0:
            continue
        errors, plain_errors = (_errors(x.cpu().double(), want) for x in (result, plain[name]))
        idle = plain[name] == want
        idle &= want.isneginf() | ((want == 0) if name == "mass" else (want == 0).all(-1, True))
        error = errors.masked_fill(idle & (errors > 0), math.inf).max().item()
        unit = unit_of_rounding(want.abs().nan_to_num(posinf=0).max().item(), result.dtype)
        tolerance = (3 if name[0] == "d" else 2) * plain_errors.max().item() + unit
        if not error <= tolerance < math.inf:
            faults.append(f"{name} has error {error:.3g}, against a tolerance of {tolerance:.3g}")
    assert not faults, "\n".join(faults)


def _errors(got, want):
    return (got - want).abs().masked_fill(got == want, 0).nan_to_num(math.inf, posinf=math.inf)
