"""Attention from its definition, in plain PyTorch. It shares no code with Foveate.

In float64 it gives the right answer. In the inputs' dtype it gives the error that is allowed.
"""

import math

import torch
from torch.autograd import forward_ad

import dropout

# Dense batch entries are taken together while their scores have at most this many elements.
_BLOCK_ELEMENTS = 1 << 24


def evaluate(case, inputs, dtype):
    """Returns out, lse, and the gradients and weights that the case has, computed in `dtype`."""
    q, k, v = (case.batched(x) for x in (inputs.q, inputs.k, inputs.v))
    results = _blank_results(case, inputs, dtype)

    for sequences, entries, rows_q, rows_k in _blocks(case):
        queries, keys = (entries, rows_q), (entries, rows_k)
        statistics = (entries, slice(None), rows_q)
        len_q, len_k = rows_q.stop - rows_q.start, rows_k.stop - rows_k.start
        if len_q == 0 or (len_k == 0 and "sinks" not in inputs.rules):
            continue
        positions = torch.arange(len_q, device=q.device) + len_k - len_q
        dout = None if inputs.dout is None else case.batched(inputs.dout)[queries]
        dlse = None if inputs.dlse is None else case.batched(inputs.dlse)[statistics]
        shape = (len(sequences), q.size(2), len_q, len_k)
        rules = _rules_for(case, inputs, sequences, shape)
        tangents = _spread_all(inputs.tangents, sequences, shape)
        for name in inputs.tangents.keys() & {"q", "k", "v"}:
            tangents[name] = case.batched(inputs.tangents[name])[queries if name == "q" else keys]
        block = evaluate_rows(
            case, positions, q[queries], k[keys], v[keys], dout, dlse, dtype, tangents, **rules
        )

        places = {"out": queries, "lse": statistics, "dq": queries, "dk": keys, "dv": keys}
        places |= {"max_scores": statistics, "tout": queries, "tlse": statistics}
        for name in places.keys() & results.keys():
            case.batched(results[name])[places[name]] = block[name]
        if "weights" in results:
            results["weights"][sequences, :, :len_q, :len_k] = block["weights"]
        if "dsinks" in results:
            results["dsinks"] += block["dsinks"].double().sum((0, 2, 3))
        if "dbias" in results:
            total = results["dbias"]
            sources = torch.arange(total.numel(), device=q.device).view(total.shape)
            sources = _spread(sources, sequences, shape).flatten()
            total.view(-1).index_add_(0, sources, block["dbias"].double().flatten())
    return {name: x.to(dtype) for name, x in results.items()}


def evaluate_rows(case, positions, q, k, v, dout, dlse, dtype, tangents=None, **rules):
    """Like `evaluate`, for dense queries that stand at `positions` among the keys.

    `rules` are tensors with four axes, and their gradients are not summed over any.
    """
    leaves = {"q": q, "k": k, "v": v} | {x: rules[x] for x in ("bias", "sinks") if x in rules}
    # A bias's lowest finite value means nothing in another dtype.
    if "bias" in rules:
        shown = rules["bias"] > torch.finfo(rules["bias"].dtype).min
        rules["mask"] = rules.get("mask", True) & shown
        leaves["bias"] = rules["bias"].masked_fill(~shown, 0)
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in leaves.items()}
    if not tangents:
        results = _attend(case, positions, leaves, rules)
    else:
        with forward_ad.dual_level():
            moved = leaves.keys() & tangents.keys()
            duals = {x: forward_ad.make_dual(leaves[x] * 1, tangents[x].to(dtype)) for x in moved}
            results = _attend(case, positions, leaves | duals, rules)
            for name in ("out", "lse"):
                results[name], results[f"t{name}"] = forward_ad.unpack_dual(results[name])

    if dout is not None:
        out, lse = results["out"], results["lse"]
        outputs, seeds = ((out,), (dout,)) if dlse is None else ((out, lse), (dout, dlse))
        gradients = torch.autograd.grad(outputs, [*leaves.values()], [x.to(dtype) for x in seeds])
        results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def _attend(case, positions, leaves, rules):
    dtype = leaves["q"].dtype
    q, k, v = (leaves[name].transpose(1, 2) for name in "qkv")
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))

    scores = _product(q, k.mT) * scale_of(case)
    if case.softcap:
        scores = case.softcap * (scores / case.softcap).tanh()
    if "alibi_slopes" in rules:
        distances = (positions[:, None] - torch.arange(k.size(2), device=q.device)).abs()
        scores = scores - (rules["alibi_slopes"].double() * distances).to(dtype)
    if "bias" in leaves:
        scores = scores + leaves["bias"]
    visible = _visible(case, positions, k.size(2)) & rules.get("mask", True)
    weights, lse = _softmax(scores, visible, leaves.get("sinks"))
    if "kept" in rules:
        weights = weights * rules["kept"] / (1 - dropout.realised(case.dropout))
    out = _product(weights, v).transpose(1, 2)

    results = {"out": out, "lse": lse} | ({"weights": weights} if case.weights else {})
    if case.max_scores:
        shown = torch.nn.functional.pad(
            scores.masked_fill(~visible, -math.inf), (1, 0), value=-math.inf
        )
        results["max_scores"] = shown.amax(-1)
    return results


def _softmax(scores, visible, sinks):
    """Returns the weights and the LSE."""
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([sinks, scores], dim=-1)
        return scores.softmax(-1)[..., 1:], scores.logsumexp(-1)
    # A row that sees no key gets finite scores, so that it can't put NaN in the gradients.
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(blind, 0), lse


def _blank_results(case, inputs, dtype):
    q = inputs.q
    shapes = {"out": (*q.shape[:-1], inputs.v.size(-1)), "lse": q[..., 0].mT.shape}
    if case.weights:
        longest = (max(spans, default=0) for spans in (case.spans_q, case.spans_k))
        shapes["weights"] = (len(case.spans_q), case.heads, *longest)
    if case.max_scores:
        shapes["max_scores"] = shapes["lse"]
    if inputs.tangents:
        shapes |= {"tout": shapes["out"], "tlse": shapes["lse"]}
    sums = {}
    if inputs.dout is not None:
        shapes |= {"dq": q.shape, "dk": inputs.k.shape, "dv": inputs.v.shape}
        for name in inputs.rules.keys() & {"bias", "sinks"}:
            sums[f"d{name}"] = q.new_zeros(inputs.rules[name].shape, dtype=torch.float64)
    results = {name: q.new_zeros(shape, dtype=dtype) for name, shape in shapes.items()}
    for name in results.keys() & {"lse", "max_scores"}:
        results[name].fill_(-math.inf)
    return results | sums


def _rules_for(case, inputs, sequences, shape):
    """The rule tensors of these sequences, whose scores have this shape."""
    rules = _spread_all(inputs.rules, sequences, shape)
    if case.dropout:
        state = inputs.dropout_state.tolist()
        kept = dropout.kept(case.dropout, state, sequences, *shape[1:])
        rules["kept"] = torch.from_numpy(kept).to(inputs.q.device)
    return rules


def _spread_all(tensors, sequences, shape):
    spread = {}
    for name, tensor in tensors.items():
        if name in ("mask", "bias"):
            spread[name] = _spread(tensor, sequences, shape)
        elif name not in ("q", "k", "v"):  # one for each head
            spread[name] = _spread(tensor[..., None, None], sequences, (*shape[:3], 1))
    return spread


def _spread(tensor, sequences, shape):
    """Broadcasts a mask or bias, also from the KV heads."""
    tensor = tensor[(None,) * (4 - tensor.dim())]
    if tensor.size(0) > 1:
        tensor = tensor[sequences.start : sequences.stop]
    tensor = tensor[:, :, : shape[2], : shape[3]]
    return tensor.repeat_interleave(shape[1] // tensor.size(1), dim=1).expand(shape)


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
    """Yields the numbers of some sequences, their batch entries, and the rows that they use."""
    sequences = list(case.sequences())
    step = 1
    if sequences and not case.packed and case.used_q is None and case.used_k is None:
        scores = case.heads * case.spans_q[0] * case.spans_k[0]
        step = max(1, _BLOCK_ELEMENTS // max(1, scores))
    for first in range(0, len(sequences), step):
        entry, rows_q, rows_k = sequences[first]
        yield (
            range(len(sequences))[first : first + step],
            slice(entry, entry + step),
            rows_q,
            rows_k,
        )
