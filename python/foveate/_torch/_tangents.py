"""Forward mode: the tangent pass as an op, and the forward op's rule that calls it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveate._call import _eager, _launch, _operands
from foveate._call._operands import KEPT
from foveate._torch import _ops, _schema

_OPTIONAL = ("dbias", "dsinks")
_TAIL = _schema.Tail(_ops.TAIL.names, added=(*KEPT, *_OPTIONAL))
_FIRST = ("q", "k", "v", "out", "lse", "dq", "dk", "dv")


def _kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, options = _TAIL.unflatten(arguments[len(_FIRST) :])
    return _launch.tangent(dict(zip(_FIRST, arguments, strict=False)) | operands, options)


def _fake(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), _launch.allocate_lse(q)


def _with_tangents(
    forward: Callable[..., tuple[Tensor, ...]], arguments: Sequence[Any]
) -> tuple[Tensor, ...]:
    """`forward` runs the op on its primal values, and records it for reverse mode."""
    given = _schema.by_name(_ops.forward_op, arguments)
    tangents = {}
    for name, x in given.items():
        if not isinstance(x, Tensor):
            continue
        if f"d{name}" not in (*_FIRST, *_OPTIONAL):
            _eager.refuse_tangent(name, x, "only q, k, v, bias and sinks may")
        elif given["weights_len_q"] is not None:
            _eager.refuse_tangent(name, x, "the weights that are returned can't have one")
        elif given["key_scores"] is not None:
            _eager.refuse_tangent(name, x, "a dynamic mask has only reverse mode")
        given[name], tangent = forward_ad.unpack_dual(x, level=_eager.DUAL_LEVEL)
        if tangent is not None:
            tangents[f"d{name}"] = tangent.to(x.dtype)

    given["keeps"] = True
    out, lse, weights, residual, state, max_scores = forward(*given.values())
    q, k, v, _, _, *tail = given.values()
    operands, options = _ops.TAIL.unflatten(tail)
    operands |= _ops.named_kept((residual, state))
    if "dbias" in tangents:
        operands["dbias"] = _operands.broadcast_view(tangents["dbias"])
    if "dsinks" in tangents:
        operands["dsinks"] = tangents["dsinks"]
    inputs = {"dq": q, "dk": k, "dv": v}
    moved = [tangents[d] if d in tangents else torch.zeros_like(x) for d, x in inputs.items()]
    dout, dlse = tangent_op(q, k, v, out, lse, *moved, *_TAIL.flatten(operands, options))
    out = forward_ad.make_dual(out, dout, level=_eager.DUAL_LEVEL)
    lse = forward_ad.make_dual(lse, dlse, level=_eager.DUAL_LEVEL)
    return out, lse, weights, residual, state, max_scores


_SCHEMA = f"({''.join(f'Tensor {name}, ' for name in _FIRST)}{_TAIL.schema()}) -> (Tensor, Tensor)"
tangent_op = _schema.register("attention_tangent", _SCHEMA, _kernel, _fake)
_schema.register_derivative(tangent_op, _ops.refuse_second_derivative)
_schema.forward_mode_rules[_ops.forward_op] = _with_tangents
_schema.forward_mode_rules[tangent_op] = _schema.refuse_second_derivative
_schema.forward_mode_rules[_ops.backward_op] = _schema.refuse_second_derivative
