"""FlashAttention-3's passes: the private ones that frameworks call, and what the public ones share.

Callers find the parameters by name, so the names are FlashAttention's, with its spelling.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveate._call import _launch, _operands, _options
from foveate._call._operands import Operands, given
from foveate._call._options import Options
from foveate._torch import _routing
from foveate.flash_attn import _latent, _passes, _shared
from foveate.flash_attn._shared import Length, Scale


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Scale | None = None,
    k_descale: Scale | None = None,
    v_descale: Scale | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Any of the public functions' forward passes. With a cache, `seqused_k` has its lengths.

    Gives the output, the LSE, and two empty tensors in the place of the partial results.
    """
    _operands.require_tensors({"q": q, "k": k, "v": v})
    if out_ is not None:
        _shared.check_out("out_", out_, q, v)
    _options.check_length_hints(max_seqlen_q, max_seqlen_k)
    rules = softmax_scale, causal, (window_size_left, window_size_right), softcap
    options = _shared.options(*rules, attention_chunk=attention_chunk, num_splits=num_splits)
    if leftpad_k is not None and cu_seqlens_k is not None:
        cu_seqlens_k, seqused_k = _shared.skip_left_padding(cu_seqlens_k, seqused_k, leftpad_k)
        leftpad_k = None
    operands = given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=seqused_q)
    operands |= given(q_scale=q_descale, k_scale=k_descale, v_scale=v_descale)
    of_cache = new_keys(k_new, v_new, cu_seqlens_k_new)
    of_cache |= given(page_table=page_table, cache_rows=kv_batch_idx, leftpad=leftpad_k)
    of_cache |= given(rotary_cos=rotary_cos, rotary_sin=rotary_sin, total_seqlens=cp_tot_seqused_k)
    options = on_rank(options, cp_world_size, cp_rank)

    only_q_packed = cu_seqlens_q is not None and cu_seqlens_k is None
    sharded = options.key_stride != 1
    if of_cache or only_q_packed or sharded or q.dtype != k.dtype:  # The last is an FP8 cache.
        operands |= of_cache | given(rotary_positions=seqlens_rotary)
        hint = _options.query_hint(max_seqlen_q)
        options = _options.changed(
            options, rotary_interleaved=bool(rotary_interleaved), max_seqlen_q=hint
        )
        results = attend_to_cache((q, k, v), qv, seqused_k, operands, options, True)
        inputs = [q, k, v, *given(qv=qv).values(), *operands.values()]
        out, lse = _shared.without_backward("a cache", inputs, *results)
    else:
        sources = (q, k, v) if qv is None else _latent.join(q, k, v, qv)
        out, lse = attend(sources, operands | given(seqlens_k=seqused_k), options, True)
    assert lse is not None
    return out if out_ is None else out_.copy_(out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`, and gives `softmax_d`."""
    _options.check_length_hints(max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = _shared.options(softmax_scale, is_causal, window, softcap, 0.0, deterministic)
    operands = given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    operands |= given(seqlens_q=sequed_q, seqlens_k=sequed_k)
    saved = (q, k, v), out, softmax_lse, dout
    return _passes.backward((dq, dk, dv), *saved, operands, options, None)


def new_keys(k: Tensor | None, v: Tensor | None, offsets: Tensor | None) -> Operands:
    """FlashAttention reads the offsets only beside keys, and SGLang passes them without."""
    return given(k_new=k, v_new=v, cu_seqlens_new=None if k is None else offsets)


def on_rank(options: Options, world_size: int, rank: int) -> Options:
    """Under context parallelism, the ranks take a sequence's keys in turn."""
    if world_size == 1 and rank == 0:
        return options
    if not 0 <= _options.integer("cp_rank", rank) < _options.integer("cp_world_size", world_size):
        raise ValueError(f"cp_rank is {rank}; expected one of the cp_world_size, {world_size}")
    return _options.with_shard(options, world_size, rank)


def attend(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """FP8 inputs may require gradients, and only the backward pass raises."""
    q = sources[0]
    if out is not None or not isinstance(q, Tensor) or _launch.out_dtype(q) == q.dtype:
        return _routing.attend(sources, operands, options, want_lse, None, out)[:2]
    with torch.no_grad():
        out, lse, _, _ = _routing.attend(sources, operands, options, want_lse)
    return _shared.without_backward("FP8 inputs", [*sources, *operands.values()], out, lse)


def attend_to_cache(
    inputs: Sequence[Tensor],
    qv: Tensor | None,
    cache_seqlens: Length | None,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`inputs` are q and the two caches."""
    q, k_cache, v_cache = inputs
    if "rotary_cos" not in operands:
        operands = {name: x for name, x in operands.items() if name != "rotary_positions"}
        options = _options.changed(options, rotary_interleaved=False)
    if "cu_seqlens_q" in operands and "cu_seqlens_new" not in operands:
        operands = _with_packed_new_keys(operands)
    if qv is not None:
        q, k_cache, v_cache, operands = _latent.join_cache(q, k_cache, v_cache, qv, operands)
    return _shared.attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, operands, options, want_lse, out
    )


def _with_packed_new_keys(operands: Operands) -> Operands:
    """Foveate takes packed queries with packed new keys."""
    k = operands.get("k_new")
    if k is None or k.dim() != 4:
        return operands
    packed = {name: x.flatten(0, 1) for name, x in operands.items() if name in ("k_new", "v_new")}
    offsets = k.size(1) * torch.arange(len(k) + 1, dtype=torch.int32, device=k.device)
    return {**operands, **packed, "cu_seqlens_new": offsets}
