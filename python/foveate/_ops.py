"""Both passes as registered PyTorch ops, for compilers, tensor subclasses and transforms."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveate import _launch
from foveate._options import Indices, Options

# Both ops end with the fields of Indices, then those of Options.
_SHARED_ARGUMENTS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_q, Tensor? seqlens_k, "
    "float? scale, SymInt window_left, SymInt window_right, SymInt chunk, "
    "bool causal, bool deterministic"
)
_FORWARD = "foveate::_attention_forward"
_BACKWARD = "foveate::_attention_backward"

torch.library.define(
    _FORWARD,
    f"(Tensor q, Tensor k, Tensor v, {_SHARED_ARGUMENTS}) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.define(
    _BACKWARD,
    "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"{_SHARED_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward_op = torch.ops.foveate._attention_forward.default
backward_op = torch.ops.foveate._attention_backward.default


def _unpack(shared: Sequence[Any]) -> tuple[Indices, Options]:
    count = len(Indices._fields)
    return Indices(*shared[:count]), Options(*shared[count:])


def _forward(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
    lse = _launch.allocate_lse(q)
    return _launch.forward(q, k, v, lse, *_unpack(shared)), lse


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    *shared: Any,
) -> tuple[Tensor, ...]:
    gradients = tuple(_launch.allocate(x, x.shape) for x in (q, k, v))
    _launch.backward((q, k, v), out, lse, dout, dlse, gradients, *_unpack(shared))
    return gradients


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
    # The dispatcher comes here if any one tensor is on the meta device.
    names = ("k", "v", *Indices._fields)
    for name, tensor in zip(names, (k, v, *_unpack(shared)[0]), strict=True):
        if tensor is not None and tensor.device != q.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but q is on {q.device}; "
                "expected all tensors on one device"
            )
    out = q.new_empty(_launch.out_shape(q, v))
    return out, q.new_empty(_launch.lse_shape(q), dtype=torch.float32)


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


class _Forward(torch.autograd.Function):
    """The forward op's derivative, in the form that `torch.func` needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return forward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, *shared = inputs
        indices, ctx.options = _unpack(shared)
        ctx.save_for_backward(q, k, v, *output, *indices)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *indices = ctx.saved_tensors
        if dout is None:
            dout = torch.zeros_like(out)
        shared = (*indices, *ctx.options)
        gradients = differentiable_backward(q, k, v, out, lse, dout, dlse, *shared)
        return (*gradients, *(None for _ in shared))


class _Backward(torch.autograd.Function):
    """The backward op. Differentiating it raises, where silence would give a wrong zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return backward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("Foveate has no second derivative of attention")


# The ops, wrapped so that torch.func can differentiate them too.
differentiable_forward: Callable[..., tuple[Tensor, Tensor]] = _Forward.apply
differentiable_backward: Callable[..., tuple[Tensor, ...]] = _Backward.apply

for _name, _kernel, _fake, _derivative in (
    (_FORWARD, _forward, _fake_forward, _Forward),
    (_BACKWARD, _backward, _fake_backward, _Backward),
):
    torch.library.impl(_name, "CompositeExplicitAutograd", _kernel)
    torch.library.register_fake(_name, _fake)
    torch.library.register_autograd(
        _name, _derivative.backward, setup_context=_derivative.setup_context
    )
