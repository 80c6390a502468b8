"""FlashAttention-3's `qv`, which adds qv . v to each score q . k.

That is plain attention of the queries (qv, q) to the keys (v, k), whose first columns are the
values. The default scale is the same too.
"""

import torch
from torch import Tensor

from foveate._call._operands import FP8, Operands


def join(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and v for plain attention."""
    if q.dtype in FP8:
        raise NotImplementedError("qv is not supported with FP8 queries, except on a cache")
    _check_qv(q, v, qv)
    return torch.cat([qv, q], dim=-1), torch.cat([v, k], dim=-1), v


def join_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, qv: Tensor, operands: Operands
) -> tuple[Tensor, Tensor, Tensor, Operands]:
    """Gives q, both caches and the operands for plain attention. No cache or query is copied."""
    _check_qv(q, v_cache, qv)
    cache = _spanning_view(v_cache, k_cache)
    if cache is None:
        raise NotImplementedError(
            "qv needs v_cache and k_cache to be the first and the last columns of one tensor, as "
            "in cache[..., :512] and cache[..., 512:]; joining any others would copy the caches"
        )
    if "rotary_cos" in operands:
        raise NotImplementedError("qv is not supported with rotary_cos; rotate q and k beforehand")
    if not _is_one_scale(operands.get("k_scale"), operands.get("v_scale")):
        raise NotImplementedError(
            "qv needs k_descale and v_descale to be the same tensor, like views of one, or equal "
            "numbers"
        )
    if ("k_new" in operands) != ("v_new" in operands):
        raise ValueError("only one of k and v is given; expected both or neither")

    operands = dict(operands)
    if "k_new" in operands:
        operands["k_new"] = _joined(operands.pop("v_new"), operands["k_new"])
    if q.size(-1) > 0:
        operands["q_rope"] = q
    return qv, cache, cache[..., : v_cache.size(-1)], operands


def _check_qv(q: Tensor, v: Tensor, qv: Tensor) -> None:
    shape = (*q.shape[:-1], v.size(-1))
    if qv.shape != shape:
        raise ValueError(f"qv has shape {tuple(qv.shape)}; expected {shape}")
    if qv.dtype != q.dtype:
        raise TypeError(f"qv has dtype {qv.dtype}; expected that of q, {q.dtype}")


def _is_one_scale(first: Tensor | float | None, second: Tensor | float | None) -> bool:
    """Two tensors' values aren't compared, as that would wait for a GPU."""
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return (1 if first is None else first) == (1 if second is None else second)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first is second or _elements_of(first) == _elements_of(second)


def _elements_of(scale: Tensor) -> tuple[object, ...]:
    """Equal for views that broadcast the same memory in the same way."""
    axes = range(-scale.dim(), 0)
    varying = [(x, scale.size(x), scale.stride(x)) for x in axes if scale.size(x) != 1]
    return scale.data_ptr(), scale.device, scale.dtype, [x for x in varying if x[-1] != 0]


def _joined(first: Tensor, last: Tensor) -> Tensor:
    view = _spanning_view(first, last)
    return torch.cat([first, last], dim=-1) if view is None else view


def _spanning_view(first: Tensor, last: Tensor) -> Tensor | None:
    """Both as one view, if the columns of `last` follow those of `first` in memory."""
    if first.dtype != last.dtype or first.shape[:-1] != last.shape[:-1]:
        return None
    steps = zip(first.shape[:-1], first.stride(), last.stride(), strict=False)
    adjacent = (
        first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
        and first.storage_offset() + first.size(-1) == last.storage_offset()
        and first.stride(-1) == last.stride(-1) == 1
        and all(size <= 1 or step == other for size, step, other in steps)
    )
    shape = (*first.shape[:-1], first.size(-1) + last.size(-1))
    return first.as_strided(shape, first.stride()) if adjacent else None
