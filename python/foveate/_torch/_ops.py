"""Both passes as registered PyTorch ops, for compilers, tensor subclasses and transforms.

An op can't return None, so a result that wasn't asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from foveate._call import _eager, _launch, _outputs
from foveate._call._operands import FP8, KEPT, LEARNED, SCALES, Operands
from foveate._call._options import Options
from foveate._torch import _schema, _weights

TAIL = _schema.Tail(
    (
        *("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "dropout_state"),
        *_schema.RULE_OPERANDS,
        *("key_scores", "key_mask"),
        *SCALES,
    )
)
_BACKWARD_TAIL = _schema.Tail(TAIL.names, added=KEPT)


def forward(
    inputs: Sequence[Tensor],
    operands: Operands,
    options: Options,
    weights_lengths: Sequence[int] | None,
    keeps: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Operands]:
    """`_launch.forward`, as an op. Last comes what it kept, if asked to or if backward may run."""
    # Under vmap, a tensor doesn't say whether it requires a gradient.
    hidden = _eager.is_transformed() and torch.is_grad_enabled() and inputs[0].dtype not in FP8
    keeps = keeps or hidden or _eager.needs_autograd([*inputs, *operands.values()])
    lengths = _two_lengths(weights_lengths)
    out, lse, weights, *kept, max_scores = forward_op(
        *inputs, *lengths, *TAIL.flatten(operands, options), keeps, options.max_scores
    )
    weights = None if weights_lengths is None else weights
    return out, lse, weights, max_scores if options.max_scores else None, named_kept(kept)


def forward_into(
    out: Tensor,
    inputs: Sequence[Tensor],
    operands: Operands,
    options: Options,
    weights_lengths: Sequence[int] | None,
) -> _launch.Results:
    """`_launch.forward_into`, as an op."""
    if _eager.is_transformed() or options.max_scores:
        result, lse, weights, max_scores, _ = forward(inputs, operands, options, weights_lengths)
        return _outputs.copy_into(out, result), lse, weights, max_scores
    lengths = _two_lengths(weights_lengths)
    lse, weights = into_op(out, *inputs, *lengths, *TAIL.flatten(operands, options))
    return out, lse, None if weights_lengths is None else weights, None


def backward(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    operands: Operands,
    options: Options,
    wanted: Sequence[bool],
    dweights: Tensor | None = None,
) -> list[Tensor | None]:
    """`_launch.backward`, as an op. Returns dq, dk and dv, then the learned operands' gradients."""
    tail = _BACKWARD_TAIL.flatten(operands, options)
    arguments = (*inputs, *results, dout, dlse, *wanted, *tail)
    dq, dk, dv, *learned = backward_op(*arguments)
    gradients = [dq, dk, dv, *(x if on else None for x, on in zip(learned, wanted, strict=True))]
    if dweights is None:
        return gradients

    # Made again rather than saved, as most callers only look at the weights.
    operands = {name: x for name, x in operands.items() if name not in KEPT}
    _, lse, weights, _, _ = forward(inputs, operands, options, dweights.shape[-2:])
    assert weights is not None
    more = _weights.gradients(inputs, weights, lse, dweights, operands, options)
    return [
        (x + more[name]).to(x.dtype) if x is not None and name in more else x
        for name, x in zip(("q", "k", "v", *LEARNED), gradients, strict=True)
    ]


def save(ctx: Any, tensors: Sequence[Tensor], operands: Operands, options: Options) -> None:
    """Saves q, k, v, the output and the LSE, and then the operands that `ctx.names` lists.

    Direct calls save the same, since a checkpoint's second run may take the other route.
    """
    ctx.options, ctx.names = options, sorted(operands)
    ctx.save_for_backward(*tensors, *map(operands.get, ctx.names))
    ctx.set_materialize_grads(False)


def refuse_second_derivative(_: Any, *gradients: Tensor | None) -> NoReturn:
    """A compiler takes it unasked, for any result that requires a gradient."""
    if not _eager.is_transformed() and any(x is not None and is_fake(x) for x in gradients):
        raise NotImplementedError(
            "Foveate has no second derivative of attention, which a compiled function needs if it "
            "returns what depends on a gradient or a tangent; detach those inside the function"
        )
    _schema.refuse_second_derivative()


def _two_lengths(weights_lengths: Sequence[int] | None) -> Sequence[int | None]:
    return (None, None) if weights_lengths is None else (*weights_lengths, 0, 0)[:2]


def named_kept(kept: Sequence[Tensor]) -> Operands:
    return {name: x for name, x in zip(KEPT, kept, strict=True) if x.dim() > 1}


def _flags(tail: Sequence[Any]) -> Sequence[bool]:
    """The forward op's last two arguments, which the dispatcher leaves out when they are False."""
    return (*tail[TAIL.options_end :], False, False)[:2]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, len_q: int | None, len_k: int, *tail: Any
) -> tuple[Tensor, ...]:
    lengths = None if len_q is None else (len_q, len_k)
    operands, options = TAIL.unflatten(tail)
    keeps, wants_max = _flags(tail)
    kept = _launch.allocate_kept(q, v) if keeps else {}
    options = options._replace(max_scores=wants_max)
    *results, max_scores = _launch.forward((q, k, v), operands | kept, options, True, lengths)
    return _or_empty(q, (*results, *map(kept.get, KEPT), max_scores))


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, len_q: int | None, len_k: int, *tail: Any
) -> tuple[Tensor, ...]:
    operands, _ = TAIL.unflatten(tail)
    _schema.check_one_device({"q": q, "k": k, "v": v, **operands})
    keeps, wants_max = _flags(tail)
    out = q.new_empty(_launch.out_shape(q, v), dtype=_launch.out_dtype(q))
    shape = [0] if len_q is None else _launch.weights_shape(q, operands, (len_q, len_k))
    kept = _launch.allocate_kept(q, v) if keeps else {}
    max_scores = _launch.allocate_lse(q) if wants_max else None
    results = (out, _launch.allocate_lse(q), q.new_empty(shape), *map(kept.get, KEPT), max_scores)
    return _or_empty(q, results)


def _into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, len_q: int | None, len_k: int, *tail: Any
) -> tuple[Tensor, ...]:
    lengths = None if len_q is None else (len_q, len_k)
    results = _launch.forward_into(out, (q, k, v), *TAIL.unflatten(tail), True, lengths)
    return _or_empty(q, results[1:3])


def _fake_into(out: Tensor, q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _schema.check_one_device({"q": q, "out": out})
    return _fake_forward(q, *rest)[1:3]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, out, lse, dout, dlse, *rest = arguments
    wanted, tail = rest[: len(LEARNED)], rest[len(LEARNED) :]
    gradients = [_launch.allocate(x, x.shape) for x in (q, k, v)]
    learned = _launch.backward(
        gradients, (q, k, v), (out, lse), dout, dlse, *_BACKWARD_TAIL.unflatten(tail), wanted
    )
    return _or_empty(q, (*gradients, *learned))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, _, _, *rest = arguments
    operands, _ = _BACKWARD_TAIL.unflatten(rest[len(LEARNED) :])
    learned = [operands[name] if want else None for name, want in zip(LEARNED, rest, strict=False)]
    return _or_empty(q, [None if x is None else x.new_empty(x.shape) for x in (q, k, v, *learned)])


def _or_empty(q: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(0) if result is None else result for result in results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, weights_len_q, _, *tail = inputs
    out, lse, weights, *kept, max_scores = output
    operands, options = TAIL.unflatten(tail)
    save(ctx, (q, k, v, out, lse), operands | named_kept(kept), options)
    ctx.mark_non_differentiable(*kept, max_scores, *([weights] if weights_len_q is None else []))


def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, dweights: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *saved = ctx.saved_tensors
    operands = dict(zip(ctx.names, saved, strict=True))
    needed = dict(zip(TAIL.names, ctx.needs_input_grad[5:], strict=False))
    # The call refuses these too, but a mapped tensor doesn't show that it requires a gradient.
    if q.dtype in FP8:
        raise ValueError("an input requires a gradient, but FP8 inputs have none; detach it")
    if needed["alibi_slopes"]:
        raise ValueError("alibi_slopes requires a gradient, but slopes get none; detach it")
    if dout is None:
        dout = torch.zeros_like(out)
    # A graph that was traced for inference may be trained after all.
    if "softmax_state" not in operands:
        with torch.no_grad():
            operands |= forward((q, k, v), operands, ctx.options, None, keeps=True)[-1]
    wanted = [needed[name] for name in LEARNED]
    dq, dk, dv, *rest = backward(
        (q, k, v), (out, lse), dout, dlse, operands, ctx.options, wanted, dweights
    )
    learned = dict(zip(LEARNED, rest, strict=True))
    tail = (*map(learned.get, TAIL.names), *(None for _ in ctx.options))
    return (dq, dk, dv, None, None, *tail, None)


_INPUTS = (
    f"Tensor q, Tensor k, Tensor v, SymInt? weights_len_q, SymInt? weights_len_k, {TAIL.schema()}"
)
_FORWARD = (
    f"({_INPUTS}, bool keeps=False, bool max_scores=False) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"bool want_dbias, bool want_dsinks, bool want_dkey_scores, {_BACKWARD_TAIL.schema()}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
forward_op = _schema.register("attention_forward", _FORWARD, _forward, _fake_forward)
backward_op = _schema.register("attention_backward", _BACKWARD, _backward, _fake_backward)
into_op = _schema.register(
    "_attention_into", f"(Tensor(a!) out, {_INPUTS}) -> (Tensor, Tensor)", _into, _fake_into
)
_schema.register_derivative(into_op)
_schema.register_derivative(forward_op, _differentiate, _save)
_schema.register_derivative(backward_op, refuse_second_derivative)

# Programs that `torch.export` saved with release 0.3.1 call the two passes by these names.
_schema.register_composite("_attention_forward", _FORWARD, forward_op)
_schema.register_composite("_attention_backward", _BACKWARD, backward_op)
