"""The translation of arguments that all three releases have in common."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from foveate._call import _launch, _operands, _options
from foveate._call._operands import Operands
from foveate._call._options import UNBOUNDED, Options
from foveate._torch import _cache

NO_WINDOW = (UNBOUNDED, UNBOUNDED)

Length = int | Tensor
Scale = float | Tensor
_Number = TypeVar("_Number", int, float)


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    *,
    attention_chunk: int = 0,
    num_splits: int = 0,
    rotary_interleaved: bool = False,
    max_seqlen_q: Length | None = None,
) -> Options:
    # The defaults go around the helpers, whose calls would show in a small problem's host time.
    return _options.make_options(
        softmax_scale,
        None if window_size is NO_WINDOW else window_bounds(window_size),
        None if attention_chunk == 0 else _unless_off(attention_chunk),
        causal,
        deterministic,
        None if softcap == 0 else _unless_off(softcap),
        0.0 if dropout_p == 0 else _options.dropout_rate("dropout_p", dropout_p),
        None if num_splits == 0 else _unless_off(num_splits),
        num_splits == 1,  # how callers ask for batch invariance
        rotary_interleaved,
        max_seqlen_q,
    )


def window_bounds(window_size: Any) -> tuple[int, int]:
    """Any negative bound is none. FlashAttention's binding also takes tensors for integers."""
    if isinstance(window_size, (tuple, list, Tensor)):
        window_size = [x.tolist() if isinstance(x, Tensor) else x for x in window_size]
    left, right = _options.window_bounds("window_size", window_size)
    return max(left, UNBOUNDED), max(right, UNBOUNDED)


def offsets(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Length, max_seqlen_k: Length
) -> Operands:
    _options.check_length_hints(max_seqlen_q, max_seqlen_k)
    return _operands.given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def head_counts(qkv: Tensor, num_heads_q: int | None) -> list[int]:
    """How many heads q, k and v have, when they follow one another on the third of four axes."""
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.size(2) - num_heads_q, 2)
        if num_heads_q > 0 and kv_heads > 0 and not odd:
            return [num_heads_q, kv_heads, kv_heads]
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; expected "
        "(batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv_heads, dim)"
    )


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Length | None,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As in FlashAttention, the inputs may require gradients, and the results have none."""
    if cache_seqlens is None:
        if "k_new" in operands:
            raise ValueError("cache_seqlens is None; expected the slots at which to append k and v")
        cache_seqlens = _capacity(k_cache, operands.get("page_table"))
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _cache.same_lengths(cache_seqlens, q, operands.get("cu_seqlens_q"))
    operands = {**operands, "cache_seqlens": cache_seqlens}
    with torch.set_grad_enabled(False):
        return _cache.attend(q, k_cache, v_cache, operands, options, want_lse, out)


def pop_paged_lengths(operands: Operands, options: Options) -> Tensor:
    """With pages, the key offsets say only how long each sequence is, and used lengths win."""
    if options.dropout > 0:
        raise ValueError(f"dropout_p is {options.dropout}; expected 0 with a block_table")
    offsets = operands.pop("cu_seqlens_k", None)
    if "seqlens_k" in operands:
        return operands.pop("seqlens_k")
    if not isinstance(offsets, Tensor):
        raise TypeError(f"cu_seqlens_k is {offsets!r}; expected a torch.Tensor")
    return offsets.diff()


def skip_left_padding(
    offsets: Tensor, used: Tensor | None, leftpad: Tensor
) -> tuple[Tensor, Tensor]:
    """Starts each sequence later, so that its padding becomes unused rows of the one before."""
    lengths = offsets.diff() if used is None else used
    return torch.cat([offsets[:-1] + leftpad, offsets[-1:]]), lengths - leftpad


def check_out(name: str, out: Tensor, q: Tensor, v: Tensor) -> None:
    """For a buffer that the output is copied to, which would else broadcast or convert it."""
    _operands.require_tensors({name: out, "q": q, "v": v})
    shape, dtype = tuple(_launch.out_shape(q, v)), _launch.out_dtype(q)
    if out.dtype != dtype:
        raise TypeError(f"{name} has dtype {out.dtype}; expected {dtype}")
    if (out.shape, out.device) != (shape, q.device):
        raise ValueError(
            f"{name} has shape {tuple(out.shape)} on {out.device}; expected {shape} on {q.device}"
        )


def without_backward(
    what: str, inputs: Sequence[Tensor], out: Tensor, lse: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Makes results that have no gradient raise in the backward pass, if the inputs want one."""
    inputs = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    if not inputs or not torch.is_grad_enabled():
        return out, lse
    tie: Any = _WithoutBackward.apply
    return tie(what, out, *inputs), None if lse is None else tie(what, lse, *inputs)


class _WithoutBackward(torch.autograd.Function):
    """Silence would train on a wrong gradient of 0."""

    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what = what
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(f"attention with {ctx.what} has no backward pass")


def _unless_off(value: _Number) -> _Number | None:
    """FlashAttention turns an option off by 0 or by any negative number; Foveate by None."""
    return None if isinstance(value, (int, float, Real)) and value <= 0 else value


def _capacity(k_cache: Tensor, page_table: Tensor | None) -> int:
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}; expected 4 dimensions")
    return k_cache.size(1) * (1 if page_table is None else page_table.size(-1))
