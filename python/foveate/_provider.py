"""Foveate behind PyTorch's own flash attention ops, once a user activates it.

These kernels run below autograd. Compilers assume the strides of PyTorch's meta kernels, so each
result is laid out like the input that it belongs to. At this level causality aligns bottom-right.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _eager, _launch, _operands, _options, _routing
from foveate._options import Options

NAME = "foveate"


def register() -> None:
    """Makes `activate_flash_attention_impl(NAME)` possible, where PyTorch has it."""
    registry = torch.nn.attention
    if hasattr(registry, "register_flash_attention_impl"):
        registry.register_flash_attention_impl(NAME, register_fn=_Overrides)


class _Overrides:
    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        kernels = {
            "_flash_attention_forward": _forward,
            "_flash_attention_backward": _backward,
            "_scaled_dot_product_flash_attention": _sdpa_forward,
            "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                for device in ("CUDA", "CPU"):
                    self._library.impl(name, kernel, device)

    def remove(self) -> None:
        self._library._destroy()


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **rules: Any,
) -> tuple[Any, ...]:
    if return_debug_mask:
        _options.unsupported("return_debug_mask")
    operands = _operands.given(seqlens_k=seqused_k, alibi_slopes=alibi_slopes)
    if operands:
        _eager.refuse_derivatives(
            {"query": query, "key": key, "value": value},
            "PyTorch's backward op takes no seqused_k or alibi_slopes",
        )
    operands |= _operands.given(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k)
    options = _make_options(dropout_p, is_causal, **rules)
    if options.dropout:
        operands["dropout_state"] = state = _operands.draw_dropout_state(query.device)
    else:
        state = query.new_empty(2, dtype=torch.int64)
    out, lse, _ = _launch.forward(
        (query, key, value),
        _operands.translated(operands, query, key),
        options,
        True,
        None,
        torch.empty_like(query) if value.shape[-1:] == query.shape[-1:] else None,
    )
    unused = query.new_empty((), dtype=torch.uint64)
    return out, lse, state.view(torch.uint64), unused, query.new_empty(0)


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
    **rules: Any,
) -> tuple[Tensor, ...]:
    inputs = (query, key, value)
    operands = _operands.given(cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k)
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
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = _transposed((query, key, value))
    lengths = (q.size(1), k.size(1))
    out, lse, *rest = _forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """Takes the arguments of `_backward`, of which the first five have their heads first."""
    return _transposed(_backward(*_transposed(arguments[:5]), *arguments[5:], scale=scale))


def _transposed(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


def _make_options(
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> Options:
    window = [None if x is None or x < 0 else x for x in (window_size_left, window_size_right)]
    return _options.make_options(scale, window, None, is_causal, False, dropout=dropout_p)
