"""Attention from its definition, in plain PyTorch. It shares no code with Foveate.

In float64 it gives the right answer. In the inputs' dtype it gives the error that is allowed.
"""

import math

import torch

# Dense batch entries are taken together while their scores have at most this many elements.
_BLOCK_ELEMENTS = 1 << 24


def evaluate(case, inputs, dtype):
    """Returns out, lse, dq, dk and dv by name, computed in `dtype`."""
    q, k, v, dout = (case.batched(x) for x in (inputs.q, inputs.k, inputs.v, inputs.dout))
    shapes = {"out": dout.shape, "dq": q.shape, "dk": k.shape, "dv": v.shape}
    results = {name: q.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    results["lse"] = q.new_full((q.size(0), q.size(2), q.size(1)), -math.inf, dtype=dtype)

    for entries, rows_q, rows_k in _blocks(case):
        queries, keys = (entries, rows_q), (entries, rows_k)
        statistics = (entries, slice(None), rows_q)
        len_q, len_k = rows_q.stop - rows_q.start, rows_k.stop - rows_k.start
        if len_q == 0 or len_k == 0:
            continue
        positions = torch.arange(len_q, device=q.device) + len_k - len_q
        dlse = None if inputs.dlse is None else case.batched(inputs.dlse)[statistics]
        block = evaluate_rows(
            case, positions, q[queries], k[keys], v[keys], dout[queries], dlse, dtype
        )
        places = {"out": queries, "lse": statistics, "dq": queries, "dk": keys, "dv": keys}
        for name, place in places.items():
            results[name][place] = block[name]
    return {name: x[0] if case.packed else x for name, x in results.items()}


def evaluate_rows(case, positions, q, k, v, dout, dlse, dtype):
    """Like `evaluate`, for dense queries that stand at `positions` among the keys."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
    q, k, v = (x.transpose(1, 2) for x in leaves)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    visible = _visible(case, positions, k.size(2))
    blind = ~visible.any(-1, keepdim=True)

    scores = _product(q, k.mT) * scale_of(case)
    # A row that sees no key gets finite scores, so that it can't put NaN in the gradients.
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind, 0)
    out = _product(scores.softmax(-1).masked_fill(blind, 0), v).transpose(1, 2)
    lse = scores.logsumexp(-1).masked_fill(blind[:, 0], -math.inf)

    if dlse is None:
        dq, dk, dv = torch.autograd.grad(out, leaves, dout.to(dtype))
    else:
        dq, dk, dv = torch.autograd.grad((out, lse), leaves, (dout.to(dtype), dlse.to(dtype)))
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv}


def scale_of(case):
    return case.dim**-0.5 if case.scale is None else case.scale


def _product(a, b):
    """PyTorch's 16-bit product at its best: summed in fp32 and rounded once.

    Its own kernels do no better, and on most CPUs take ten times as long.
    """
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def _visible(case, positions, len_k):
    query = positions[:, None]
    key = torch.arange(len_k, device=positions.device)
    visible = torch.ones(len(positions), len_k, dtype=torch.bool, device=positions.device)
    left, right = case.window or (None, None)
    if case.causal:
        visible &= key <= query
    if left not in (None, -1):
        visible &= query - key <= left
    if right not in (None, -1):
        visible &= key - query <= right
    if case.chunk is not None:
        visible &= key // case.chunk == query // case.chunk
    return visible


def _blocks(case):
    sequences = list(case.sequences())
    step = 1
    if sequences and not case.packed and case.used_q is None and case.used_k is None:
        scores = case.heads * case.spans_q[0] * case.spans_k[0]
        step = max(1, _BLOCK_ELEMENTS // max(1, scores))
    for entry, rows_q, rows_k in sequences[::step]:
        yield slice(entry, entry + step), rows_q, rows_k
