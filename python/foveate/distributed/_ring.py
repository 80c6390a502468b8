"""Ring attention: queries stay, while keys and values visit every rank in turn."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from foveate._call import _launch, _options
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _schema
from foveate.distributed import _groups, _kernels, _ops
from foveate.distributed._kernels import Merger, Result
from foveate.distributed._links import Links

_TAIL = _schema.Tail(("sinks",))


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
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
    tail = _TAIL.flatten(_ops.operands_for(q, k, sinks), options)
    check = check and torch.compiler.is_compiling()
    out: Tensor = forward_op(q, k, v, group.group_name, check, *tail)[0]
    return out


class _Step(NamedTuple):
    """One rank's keys and values, and which of this rank's queries see which of them."""

    inputs: tuple[Tensor, Tensor, Tensor]
    rows: slice
    columns: slice
    operands: Operands
    options: Options


class _Ring:
    def __init__(
        self, inputs: Sequence[Tensor], name: str, check: bool, operands: Operands, options: Options
    ) -> None:
        self._q, self._k, self._v = inputs
        self._operands, self._options = operands, options
        group = _groups.named(name)
        if check:
            named = dict(zip("qkv", inputs, strict=True))
            _groups.agree(group, {**named, **self._operands, **self._options._asdict()})
        self._rank, self._ranks = group.rank(), group.size()
        self._links = Links(group, self._q.device)

    def forward(self) -> Result:
        half = self._q.size(1) // 2
        early, late = Merger(0), Merger(0)
        with contextlib.closing(self._steps()) as steps:
            for step in steps:
                part = _kernels.attend(step.inputs, step.operands, step.options)
                if self._ranks == 1:
                    return part
                if step.rows.start is None:
                    early.add(part.rows(slice(half)))
                    part = part.rows(slice(half, None))
                late.add(part)
        result = _kernels.allocate(self._q, self._v)
        early.finish(result.rows(slice(half)))
        late.finish(result.rows(slice(half, None)))
        return result

    def backward(self, result: Result, dout: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """The sums for dk and dv follow their keys one step behind, and end where they began."""
        dq, *sums = (x.new_zeros(x.shape, dtype=torch.float32) for x in (self._q, self._k, self._v))
        dsinks, arrival = None, None
        with contextlib.closing(self._steps()) as steps:
            for inputs, rows, columns, operands, options in steps:
                parts = [_launch.allocate(x, x.shape) for x in inputs]
                learned = _kernels.differentiate(
                    parts, inputs, result.rows(rows), dout[:, rows], operands, options
                )
                dsinks = dsinks if learned is None else learned
                dq[:, rows].add_(parts[0])
                sums = sums if arrival is None else arrival()
                for total, part in zip(sums, parts[1:], strict=True):
                    total[:, columns].add_(part)
                if self._ranks > 1:
                    arrival = self._pass_on(sums)
        sums = sums if arrival is None else arrival()
        return [x.to(self._q.dtype) for x in (dq, *sums)], dsinks

    def _steps(self) -> Generator[_Step, None, None]:
        """While the caller works on one step, the next one's keys arrive."""
        q, k, v, half = self._q, self._k, self._v, self._k.size(1) // 2
        everything, early, late = slice(None), slice(None, half), slice(half, None)
        unmasked = self._options._replace(causal=False)
        for step in range(self._ranks):
            arrival = self._pass_on((k, v)) if step + 1 < self._ranks else None
            try:
                if step == 0:  # Sinks count once.
                    yield _Step((q, k, v), everything, everything, self._operands, self._options)
                elif not self._options.causal:
                    yield _Step((q, k, v), everything, everything, {}, unmasked)
                elif step <= self._rank:  # A lower rank's pieces lie before and after this one's.
                    yield _Step((q, k[:, early], v[:, early]), everything, early, {}, unmasked)
                else:  # A higher rank's lie between them.
                    yield _Step((q[:, late], k, v), late, everything, {}, unmasked)
            finally:  # If the step was refused, it was on every rank, and the group stays usable.
                if arrival is not None:
                    k, v = arrival()

    def _pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Sends them to the next rank. The result waits for their like from the previous one."""
        before, after = ((self._rank + step) % self._ranks for step in (-1, 1))
        received = [x.new_empty(x.shape) for x in tensors]
        wait = self._links.start(
            [(after, x.contiguous()) for x in tensors], [(before, x) for x in received]
        )

        def arrival() -> list[Tensor]:
            wait()
            return received

        return arrival


def _count_pairs(arguments: dict[str, Any]) -> int:
    q, k, group = arguments["q"], arguments["k"], _groups.named(arguments["group"])
    pairs: int = q.size(0) * q.size(1) * k.size(1) * group.size()
    return pairs


forward_op, backward_op = _ops.register("_ring", _TAIL, _Ring, _count_pairs)
