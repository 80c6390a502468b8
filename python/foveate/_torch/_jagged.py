"""Jagged nested tensors, which are a packed batch with its offsets attached."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _operands
from foveate._call._operands import Operands
from foveate._call._options import Options

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")
_RANKS = {"q": 4, "k": 4, "v": 4, "kv": 5, "qkv": 5}


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.jagged


def any_jagged(values: Iterable[object]) -> bool:
    return any(is_jagged(value) for value in values)


def split(stacked: Any, counts: Sequence[int]) -> list[Tensor]:
    """Along the heads. The backward pass of PyTorch's own `split` crashes on a jagged tensor."""
    if not is_jagged(stacked):
        return list(stacked.split(counts, 2))
    return [pack_like(stacked, part) for part in stacked.values().split(counts, 1)]


def attend(
    attend_packed: Callable[..., _launch.Results],
    sources: Operands,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Any,
) -> _launch.Results:
    for name in _LENGTHS:
        if name in operands:
            raise ValueError(f"{name} is given, but jagged tensors have their own; expected None")
    values, packing = unpack(sources)
    q: Any = next(iter(sources.values()))
    buffer = None if out is None else _tokens_of_out(out, q)
    arguments = (values, operands | packing, options, want_lse, None, buffer)
    result, lse, _, max_scores = attend_packed(*arguments)

    def by_sequence(rows: Any) -> Any:
        if rows is None:
            return None
        return (
            pack_like(q, rows, 2) if is_jagged(q) else rows.unflatten(1, q.shape[:2]).movedim(1, 0)
        )

    result = pack_like(q, result) if out is None else out
    return result, by_sequence(lse if want_lse else None), None, by_sequence(max_scores)


def unpack(sources: Operands) -> tuple[list[Tensor], Operands]:
    """The tokens of each source, and their offsets and lengths. Either side may be dense."""
    for name, tensor in sources.items():
        _check_source(name, tensor)
    tensors = list(sources.values())
    q, k, v = tensors[0], tensors[min(1, len(tensors) - 1)], tensors[-1]
    if is_jagged(k) != is_jagged(v):
        raise TypeError("only one of k and v is a jagged tensor; expected both or neither")
    for name, tensor in sources.items():
        if tensor.size(0) != q.size(0):
            raise ValueError(f"{name} has {tensor.size(0)} sequences; expected q's {q.size(0)}")

    offsets_q, lengths_q = _rows_of(q)
    offsets_k, lengths_k = (offsets_q, lengths_q) if is_alike(q, k) else _rows_of(k)
    if is_jagged(v) and not is_alike(k, v):
        offsets_v, lengths_v = _rows_of(v)
        fault = "k and v have different offsets or lengths; expected the same"
        lengths_k = agreed(
            lengths_of(offsets_k, lengths_k), lengths_of(offsets_v, lengths_v), fault
        )
        offsets_k = torch.cat([agreed(offsets_k[:-1], offsets_v[:-1], fault), offsets_k[-1:]])
    elif not is_jagged(v) and k.shape[:2] != v.shape[:2]:
        raise ValueError(f"v has shape {tuple(v.shape)}; expected it to start as {tuple(k.shape)}")
    packing = _operands.given(
        cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k, seqlens_q=lengths_q, seqlens_k=lengths_k
    )
    return [x.values() if is_jagged(x) else x.flatten(0, 1) for x in tensors], packing


def pack_like(q: Any, values: Tensor, jagged_axis: int = 1) -> Tensor:
    """With the very offsets of `q`, by which PyTorch knows that their shapes match."""
    if not is_jagged(q):
        return values.view(*q.shape[:2], *values.shape[1:])
    # Any that PyTorch has already saves it from waiting for the device later.
    known = {x: getattr(q, f"_maybe_{x}", None) for x in ("min_seqlen", "max_seqlen")}
    known = {name: length for name, length in known.items() if length is not None}
    return torch.nested.nested_tensor_from_jagged(
        values, q.offsets(), q.lengths(), jagged_dim=jagged_axis, **known
    )


def is_alike(first: Any, second: Any) -> bool:
    """Whether both are known to have the same rows, without a look at their offsets' values."""
    if not is_jagged(first) or not is_jagged(second):
        return False
    if first.lengths() is None or second.lengths() is None:
        return first.lengths() is second.lengths() and first.offsets() is second.offsets()
    same_end = bool(first.values().size(0) == second.values().size(0))
    return same_end and first.lengths() is second.lengths() and first.offsets() is second.offsets()


def lengths_of(offsets: Tensor, lengths: Tensor | None) -> Tensor:
    return offsets.diff() if lengths is None else lengths


def agreed(first: Tensor, second: Tensor, fault: str) -> Tensor:
    """The indices that both hold. Where reading them would wait, a difference is bad index data."""
    readable = first.is_cpu and _eager.is_direct([first, second])
    if first.shape != second.shape or (readable and not torch.equal(first, second)):
        raise ValueError(fault)
    return torch.where(first == second, first, -1)


def _check_source(name: str, tensor: Any) -> None:
    if not is_jagged(tensor):
        _operands.require_tensors({name: tensor})
    elif tensor._ragged_idx != 1:
        raise ValueError(f"{name} is jagged along another axis than its length; transpose it")
    if tensor.dim() != _RANKS[name]:
        raise ValueError(f"{name} has {tensor.dim()} dimensions; expected {_RANKS[name]}")


def _tokens_of_out(out: Any, q: Tensor) -> Tensor:
    if not (is_alike(out, q) and out._ragged_idx == 1):
        raise ValueError(
            "out doesn't have the offsets of q; with jagged inputs, expected a jagged q and a "
            "tensor like torch.empty_like(q)"
        )
    tokens: Tensor = out.values()
    return tokens


def _rows_of(tensor: Any) -> tuple[Tensor, Tensor | None]:
    if not is_jagged(tensor):
        starts = torch.arange(tensor.size(0) + 1, dtype=torch.int32, device=tensor.device)
        return starts * tensor.size(1), None
    if tensor.lengths() is None:
        return tensor.offsets().int(), None
    # Beside lengths, PyTorch gives the last offset no meaning.
    end = tensor.offsets().new_full((1,), tensor.values().size(0))
    return torch.cat([tensor.offsets()[:-1], end]).int(), tensor.lengths().int()
