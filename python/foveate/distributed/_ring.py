"""Ring attention: queries stay, while keys and values visit every rank in turn."""

import contextlib
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from foveate import _launch, _merge, _operands, _options, _schema
from foveate._operands import Operands
from foveate._options import Options
from foveate.distributed import _groups

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_TAIL = _schema.Tail(("sinks",))
# Two transfers to the same neighbour are in flight at once.
_KEYS_TAG, _GRADIENTS_TAG = 0, 2


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "ProcessGroup | None" = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    check: bool = True,
) -> Tensor:
    """Attention of this rank's queries to the keys of all ranks, which are passed round a ring.

    Options that aren't listed here are those of `foveate.attention`.

    Args:
        q: (batch, length / ranks, heads, dim): what `shard` gives for this rank.
        k: (batch, length / ranks, kv_heads, dim), likewise.
        v: Like `k`, but its last dimension may differ.
        group: The ranks that share the sequences. The default is all.
        sinks: The same on every rank. Its gradient is the sum of the ranks' gradients.
        check: First makes sure that all ranks have the same shapes and options. With NCCL alone,
            that waits for the GPU.

    Returns:
        This rank's part of the output.
    """
    group = _groups.joined(group)
    q, k, v = _groups.agreed_inputs(
        group,
        check,
        {"q": q, "k": k, "v": v},
        function="ring_attention",
        causal=causal,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
    )
    if causal and q.size(1) != k.size(1):
        raise ValueError(f"k has length {k.size(1)}; a causal ring expects q's, {q.size(1)}")
    options = _options.make_options(scale, None, None, causal, deterministic, softcap)
    operands = _operands.given(sinks=sinks)
    _operands.require_tensors(operands)
    tail = _TAIL.flatten(_operands.translated(operands, q, k), options)
    check = check and torch.compiler.is_compiling()
    out: Tensor = forward_op(q, k, v, group.group_name, check, *tail)[0]
    return out


class _Transfer:
    """Tensors on their way to the next rank, while their like come from the previous one."""

    def __init__(self, group: "ProcessGroup", tensors: Sequence[Tensor], tag: int) -> None:
        before, after = (
            dist.get_global_rank(group, (group.rank() + step) % group.size()) for step in (-1, 1)
        )
        self._sent = [x.contiguous() for x in tensors]
        self._received = [torch.empty_like(x) for x in self._sent]
        moves = []
        for index, (sent, received) in enumerate(zip(self._sent, self._received, strict=True)):
            moves.append(dist.P2POp(dist.isend, sent, after, group, tag + index))
            moves.append(dist.P2POp(dist.irecv, received, before, group, tag + index))
        self._pending = dist.batch_isend_irecv(moves)

    def wait(self) -> list[Tensor]:
        while self._pending:
            self._pending.pop().wait()
        return self._received


class _Step(NamedTuple):
    """One rank's keys and values, and which of this rank's queries see which of them."""

    k: Tensor
    v: Tensor
    rows: slice
    columns: slice
    operands: Operands
    options: Options


def _steps(
    group: "ProcessGroup", k: Tensor, v: Tensor, operands: Operands, options: Options
) -> Generator[_Step, None, None]:
    """While the caller works on one step, the next one's keys arrive."""
    rank, ranks, half = group.rank(), group.size(), k.size(1) // 2
    everything, early, late = slice(None), slice(None, half), slice(half, None)
    unmasked = options._replace(causal=False)
    for step in range(ranks):
        transfer = _Transfer(group, (k, v), _KEYS_TAG) if step + 1 < ranks else None
        try:
            if step == 0:  # Sinks count once.
                yield _Step(k, v, everything, everything, operands, options)
            elif not options.causal:
                yield _Step(k, v, everything, everything, {}, unmasked)
            elif step <= rank:  # A lower rank's pieces lie before and after both of this one's.
                yield _Step(k[:, early], v[:, early], everything, early, {}, unmasked)
            else:  # A higher rank's lie between them.
                yield _Step(k, v, late, everything, {}, unmasked)
        finally:  # If the step was refused, it was on every rank, and the group stays usable.
            if transfer is not None:
                k, v = transfer.wait()


def _forward(
    q: Tensor, k: Tensor, v: Tensor, group_name: str, check: bool, *tail: Any
) -> tuple[Tensor, Tensor]:
    group = _groups.named(group_name)
    operands, options = _TAIL.unflatten(tail)
    if check:
        _groups.agree(group, {"q": q, "k": k, "v": v, **operands, **options._asdict()})
    with contextlib.closing(_steps(group, k, v, operands, options)) as steps:
        parts = ((step.rows, *_attend(q, step)) for step in steps)
        _, out, lse = next(parts)
        for rows, part, part_lse in parts:
            out = out.float()
            out[:, rows], lse[..., rows] = _merge.merge(
                (out[:, rows], part.float()), (lse[..., rows], part_lse)
            )
    return out.to(q.dtype), lse


def _attend(q: Tensor, step: _Step) -> tuple[Tensor, Tensor]:
    inputs = (q[:, step.rows], step.k, step.v)
    out, lse, _ = _launch.forward(inputs, step.operands, step.options, True, None)
    assert lse is not None
    return out, lse


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(_launch.lse_shape(q), dtype=torch.float32)
    return q.new_empty(_launch.out_shape(q, v)), lse


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The sums for dk and dv follow their keys one step behind, and so end where they began."""
    q, k, v, out, lse, dout, group_name, *tail = arguments
    group = _groups.named(group_name)
    dq, *sums = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    dsinks, transfer = q.new_empty(0), None
    with contextlib.closing(_steps(group, k, v, *_TAIL.unflatten(tail))) as steps:
        for step in steps:
            inputs = (q[:, step.rows], step.k, step.v)
            parts = [_launch.allocate(x, x.shape) for x in inputs]
            results = (out[:, step.rows], lse[..., step.rows].contiguous())
            wanted = [name in step.operands for name in _operands.LEARNED]
            learned = _launch.backward(
                parts,
                inputs,
                results,
                dout[:, step.rows],
                None,
                step.operands,
                step.options,
                wanted,
            )
            dsinks = next((x for x in learned if x is not None), dsinks)
            dq[:, step.rows].add_(parts[0])
            sums = sums if transfer is None else transfer.wait()
            for total, part in zip(sums, parts[1:], strict=True):
                total[:, step.columns].add_(part)
            if group.size() > 1:
                transfer = _Transfer(group, sums, _GRADIENTS_TAG)
    sums = sums if transfer is None else transfer.wait()
    return *(x.to(q.dtype) for x in (dq, *sums)), dsinks


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, _, _, sinks, *_ = arguments
    dsinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    return *(x.new_empty(x.shape) for x in (q, k, v)), dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.group_name, _, sinks, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, sinks)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, sinks = ctx.saved_tensors
    dq, dk, dv, dsinks = backward_op(*tensors, dout, ctx.group_name, sinks, *ctx.options)
    return dq, dk, dv, None, None, None if sinks is None else dsinks, *(None for _ in ctx.options)


forward_op = _schema.register(
    "_ring_forward",
    f"(Tensor q, Tensor k, Tensor v, str group, bool check, {_TAIL.schema()}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward_op = _schema.register(
    "_ring_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, str group, "
    f"{_TAIL.schema()}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save)
torch.library.register_autograd(backward_op, _schema.refuse_second_derivative)
