"""Attention over lists of a KV cache's keys: the dense call's append, then a sparse pass."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _layout, _operands, _options, _outputs, _sparse
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _cache, _schema

_PLACING = ("cache_seqlens", "cu_seqlens_q", "page_table", "cache_rows", "leftpad")
_SCALES = ("k_scale", "v_scale")
_READ = (*_PLACING, *_SCALES, "sinks")
_NEW = ("k_new", "v_new")


def attend(
    inputs: Sequence[Tensor],
    indices: Tensor | None,
    block: int,
    operands: Operands,
    options: Options,
    schedule: object,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Takes what `attention_with_cache` made of its arguments, and returns the output and LSE."""
    if indices is None:
        raise ValueError(f"block is {block!r}; expected 1 without indices")
    q, k_cache, v_cache = inputs
    operands = _operands.with_scale_tensors(operands, q)
    _refuse_dense_options(operands, options, schedule)
    named = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "indices": indices}
    named.update({_launch.CACHE_ARGUMENTS.get(name, name): x for name, x in operands.items()})
    named.update(_operands.given(out=out))
    _operands.require_tensors(named)
    _eager.refuse_derivatives(named, "attention with a cache has no derivative")
    direct = _eager.is_direct(named.values())

    if torch._C._is_any_autocast_enabled():
        q, operands = _cache._autocast(q, k_cache, operands)
    if "q_rope" in operands:
        q = _joined(q, operands["q_rope"])
    operands = _operands.translated(operands, q, k_cache)
    scaled_rows = _has_scaled_rows(q, k_cache, v_cache, operands, direct)
    shape = _launch.out_shape(q, v_cache)
    if out is None:
        out = _launch.allocate(q, shape) if direct else q.new_empty(shape)
    elif out.shape[-1:] != v_cache.shape[-1:]:  # The library may not see v_cache.
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {tuple(shape)}")

    def arguments() -> Any:
        return (
            *(q, k_cache, None if scaled_rows else v_cache, out, indices),
            *map(operands.get, _READ),
            *(
                _options.at_least_one("block", block),
                options.causal,
                options.scale,
                options.softcap,
            ),
            options.splits or (1 if options.batch_invariant else 0),
        )

    if "k_new" in operands or "v_new" in operands:
        if direct:
            _read(*arguments(), only_checks=True)
        operands = {**operands, "cache_seqlens": _append(q, k_cache, v_cache, operands, options)}
    if not direct:
        return out, read_op(*arguments())
    lse = _read(*arguments())
    _outputs.mark_changed(out)
    return out, lse


def _refuse_dense_options(operands: Operands, options: Options, schedule: object) -> None:
    others = [name for name in operands if name not in (*_READ, *_NEW, "q_rope")]
    windowed = (
        options.window_left != _options.UNBOUNDED or options.window_right != _options.UNBOUNDED
    )
    flags = {
        "window": windowed,
        "chunk": options.chunk != 0,
        "schedule": schedule is not None,
        "key_stride": options.key_stride != 1,
        "key_offset": options.key_offset != 0,
    }
    for name in (*others, *(name for name, given in flags.items() if given)):
        raise ValueError(f"{name} is given, but it can't be used with indices")


def _joined(q: Tensor, q_rope: Tensor) -> Tensor:
    if q_rope.dtype != q.dtype:
        raise TypeError(f"q_rope has dtype {q_rope.dtype}; expected {q.dtype} to match q")
    if q_rope.shape[:-1] != q.shape[:-1]:
        raise ValueError(
            f"q_rope has shape {tuple(q_rope.shape)}; expected q's {tuple(q.shape)} "
            "but for the last size"
        )
    if torch._C._is_any_autocast_enabled():
        with torch.autocast("cpu", enabled=False):  # Its `cat` refuses the other 16-bit type.
            return torch.cat((q, q_rope), -1)
    return torch.cat((q, q_rope), -1)


def _has_scaled_rows(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, operands: Operands, direct: bool
) -> bool:
    """Only such a row has more bytes than a query has columns."""
    if (
        k_cache.element_size() != 1
        or min(q.dim(), k_cache.dim()) == 0
        or k_cache.size(-1) <= q.size(-1)
    ):
        return False
    if direct and not _layout.is_first_columns(v_cache, k_cache):
        raise ValueError(
            f"k_cache has scaled rows of {k_cache.size(-1)} bytes, but v_cache is not a view of "
            "their first columns; expected k_cache[..., :dim_v]"
        )
    if "k_new" in operands or "v_new" in operands:
        raise NotImplementedError("k is given, but Foveate can't append to a cache of scaled rows")
    return True


def _append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, operands: Operands, options: Options
) -> Tensor:
    """By a dense call without queries. Returns the slots that are in use afterwards."""
    needed = {x: operands[x] for x in (*_PLACING, *_SCALES, *_NEW) if x in operands}
    offsets = operands.get("cu_seqlens_q")
    if offsets is not None:
        needed |= {"cu_seqlens_q": torch.zeros_like(offsets), "cu_seqlens_new": offsets}
    _cache.attend(q.narrow(-3, 0, 0), k_cache, v_cache, needed, options, False)
    used = operands["cache_seqlens"]
    added = operands["k_new"].size(1) if offsets is None else offsets.diff()
    # A skipped sequence stays skipped, and a faulty one faulty.
    return torch.where(used < operands.get("leftpad", 0), used, used + added)


def _read(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    out: Tensor,
    indices: Tensor,
    *rest: Any,
    only_checks: bool = False,
) -> Tensor:
    """Without `v_cache`, the rows are scaled."""
    _outputs.check_apart(
        out, _operands.given(q=q, k_cache=k_cache, v_cache=v_cache, indices=indices)
    )
    if v_cache is None and k_cache.dtype == torch.uint8:
        k_cache = k_cache.view(torch.float8_e4m3fn)
    lse = _launch.allocate_lse(q)
    tensors = _operands.given(q=q, k=k_cache, v=v_cache, out=out, lse=lse, indices=indices)
    tensors |= _operands.given(**dict(zip(_READ, rest, strict=False)))
    block, causal, scale, softcap, splits = rest[len(_READ) :]
    options = _sparse.AttentionOptions(
        block, causal, scale, softcap, False, splits, v_cache is None
    )
    try:
        _sparse.attend(tensors, options, only_checks)
    except (ValueError, TypeError, NotImplementedError) as error:
        error.args = (re.sub(r"\b[kv]\b", r"\g<0>_cache", str(error)),)
        raise
    return lse


def _fake(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None, out: Tensor, indices: Tensor, *rest: Any
) -> Tensor:
    named = _operands.given(q=q, k_cache=k_cache, v_cache=v_cache, out=out, indices=indices)
    _schema.check_one_device(named | _operands.given(**dict(zip(_READ, rest, strict=False))))
    return _launch.allocate_lse(q)


read_op = _schema.register(
    "_read_cache_sparsely",
    "(Tensor q, Tensor k_cache, Tensor? v_cache, Tensor(a!) out, Tensor indices, "
    + "".join(f"Tensor? {name}, " for name in _READ)
    + "SymInt block, bool causal, float? scale, float softcap, SymInt splits) -> Tensor",
    _read,
    _fake,
)
_schema.register_derivative(read_op)
