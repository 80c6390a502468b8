"""Foveate behind PyTorch's own flash attention ops, once a user activates it.

These kernels run below autograd. Compilers assume the strides of PyTorch's meta kernels, so each
result is laid out like the input that it belongs to. At this level causality aligns bottom-right.
"""

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _layout, _operands, _options
from foveate._call._operands import Operands, given
from foveate._call._options import UNBOUNDED, Options
from foveate._torch import _cache, _dropout, _routing
from foveate.flash_attn import _shared

NAME = "foveate"


def register() -> None:
    """Makes `activate_flash_attention_impl(NAME)` possible, where PyTorch has it."""
    registry = torch.nn.attention
    if hasattr(registry, "register_flash_attention_impl"):
        registry.register_flash_attention_impl(NAME, register_fn=_Overrides)


class _Overrides:
    def __init__(self) -> None:
        library = torch.library.Library("aten", "IMPL")
        self._undo = contextlib.ExitStack()
        self._undo.callback(library._destroy)
        self._undo.enter_context(_varlen_preferring_flash())
        kernels = {
            "_flash_attention_forward": _forward,
            "_flash_attention_forward.quantized": _quantized_forward,
            "_flash_attention_forward_no_dropout_inplace": _forward_into,
            "_flash_attention_backward": _backward,
            "_scaled_dot_product_flash_attention": _sdpa_forward,
            "_scaled_dot_product_flash_attention.quantized": _quantized_sdpa_forward,
            "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in filter(_exists, kernels):
                for device in ("CUDA", "CPU"):
                    library.impl(name, kernels[name], device)

    def remove(self) -> None:
        self._undo.close()


def _exists(name: str) -> bool:
    op, _, overload = name.partition(".")
    return hasattr(getattr(torch.ops.aten, op, None), overload or "default")


@contextlib.contextmanager
def _varlen_preferring_flash() -> Iterator[None]:
    """`varlen_attn` would try cuDNN first. Turning cuDNN off would also slow SDPA with a mask."""
    varlen: Any = importlib.import_module("torch.nn.attention.varlen")
    ordered = hasattr(varlen, "_get_sdp_priority_order")  # from PyTorch 2.15 on
    name = "_get_sdp_priority_order" if ordered else "_should_use_cudnn"
    usual: Any = getattr(varlen, name, None)

    def order() -> Any:
        asked = varlen._is_sdp_priority_order_active()
        return usual() if asked else [varlen._FLASH_ATTENTION_BACKEND, *usual()]

    setattr(varlen, name, torch.compiler.assume_constant_result(order) if ordered else _never)
    try:
        yield
    finally:
        setattr(varlen, name, usual)


def _never(device_index: int) -> bool:
    return False


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    descales: Operands | None = None,
    out: Tensor | None = None,
    **rules: Any,
) -> tuple[Any, ...]:
    """`descales` and `out` come from the op's two other forms."""
    if return_debug_mask:
        _options.unsupported("return_debug_mask")
    operands = given(seqlens_k=seqused_k, alibi_slopes=alibi_slopes, page_table=block_table)
    if operands:
        _eager.refuse_derivatives(
            {"query": query, "key": key, "value": value},
            "PyTorch's backward op takes no seqused_k, alibi_slopes or block_table",
        )
    operands |= given(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k) | (descales or {})
    options = _make_options(dropout_p, is_causal, **rules)
    if out is None:
        out = _layout.empty_in_layout_of(query, value.size(-1), _launch.out_dtype(query))

    state = query.new_empty(2, dtype=torch.int64)
    if block_table is not None:
        operands["cache_seqlens"] = _shared.pop_paged_lengths(operands, options)
        options = _options.changed(options, max_seqlen_q=_options.query_hint(max_q))
        _, lse = _cache.attend(query, key, value, operands, options, True, out)
    else:
        if options.dropout:
            operands["dropout_state"] = state = _dropout.draw_state(query.device)
        operands = _operands.translated(operands, query, key)
        lse = _launch.forward((query, key, value), operands, options, True, None, out)[1]
    unused = query.new_empty((), dtype=torch.uint64)
    return out, lse, state.view(torch.uint64), unused, query.new_empty(0)


def _quantized_forward(*arguments: Any, **options: Any) -> tuple[Any, ...]:
    """Takes the arguments of `_forward`, then the three descales."""
    return _forward(*arguments[:-3], descales=_descales(*arguments[-3:]), **options)


def _forward_into(out: Tensor, query: Tensor, *arguments: Any, **options: Any) -> Any:
    """Takes `out`, then the arguments of `_forward`. Gives the LSE."""
    if out.data_ptr() == query.data_ptr():  # A kernel may read a query after it writes that row.
        query = query.clone()
    return _forward(query, *arguments, out=out, **options)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    _unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **rules: Any,
) -> tuple[Tensor, ...]:
    inputs = (query, key, value)
    operands = given(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k, dlse=grad_logsumexp)
    options = _make_options(dropout_p, is_causal, **rules)
    if options.dropout:
        operands["dropout_state"] = rng_state.view(torch.int64)
    gradients = tuple(torch.empty_like(x) for x in inputs)
    _routing.backward_into(gradients, inputs, out, logsumexp, grad_out, operands, options)
    return gradients


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    q, k, v = _transposed((query, key, value))
    lengths = (q.size(1), k.size(1))
    out, lse, *rest = _forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, **options
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _quantized_sdpa_forward(*arguments: Any, scale: float | None = None) -> tuple[Any, ...]:
    """Takes the arguments of `_sdpa_forward`, with the three descales after the inputs."""
    descales = _descales(*arguments[3:6])
    return _sdpa_forward(*arguments[:3], *arguments[6:], scale=scale, descales=descales)


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """Takes the arguments of `_backward`, of which the first five have their heads first."""
    return _transposed(_backward(*_transposed(arguments[:5]), *arguments[5:], scale=scale))


def _transposed(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


def _descales(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> Operands:
    return given(q_scale=q, k_scale=k, v_scale=v)


def _make_options(
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
) -> Options:
    window = [UNBOUNDED if x is None else x for x in (window_size_left, window_size_right)]
    return _shared.options(scale, is_causal, window, 0.0, dropout_p, num_splits=num_splits or 0)
