"""The mask hook. It gives models eager attention's mask, but builds it only if one reads it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from foveate.transformers import _formulas, _patterns
from foveate.transformers._patterns import Pattern

# Models, checkpointing and compilers ask these of any tensor. None depends on its values.
_PROPERTIES = """shape ndim dtype device layout names requires_grad grad grad_fn retains_grad
    is_leaf output_nr is_cpu is_cuda is_meta is_mkldnn is_nested is_quantized is_sparse
    is_sparse_csr _base _grad _version _backward_hooks"""
_METHODS = """size dim numel stride storage_offset element_size get_device untyped_storage has_names
    is_complex is_conj is_contiguous is_floating_point is_inference is_neg _is_view __len__"""
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split() if hasattr(Tensor, name)),
    *(getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)
_IDENTITIES = (Tensor.detach, Tensor.contiguous)


class LazyMask(Tensor):
    """An additive (batch, 1, len_q, len_k) mask that takes no memory until it is used as a tensor.

    Most models only hand it on to the attention hook, which reads `pattern`. A model that computes
    with it gets `built`, and as it may have changed that in place, so does the hook from then on.
    """

    pattern: Pattern
    build: Callable[[], Tensor]
    built: Tensor | None

    def whole(self) -> Tensor:
        if self.built is None:
            self.built = self.build().to(self.device)
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _IDENTITIES:
            return args[0]
        if func is Tensor.to and isinstance(args[0], LazyMask) and args[0].built is None:
            mask = args[0]
            target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
            if target.dtype == mask.dtype:
                return _lazy(mask.pattern, mask.build, mask.shape, mask.dtype, target.device)
        args, kwargs = tree_map_only(LazyMask, LazyMask.whole, (args, kwargs))
        return func(*args, **kwargs)


def _lazy(
    pattern: Pattern,
    build: Callable[[], Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
) -> LazyMask:
    mask = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.pattern, mask.build, mask.built = pattern, build, None
    return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> Tensor | None:
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache counts on in place.
    shape = (batch_size, q_length, kv_length)
    arguments: tuple[Any, ...] = (*shape, q_offset, kv_offset, mask_function, attention_mask)
    settings: dict[str, Any] = {
        "allow_is_causal_skip": False,
        "use_vmap": use_vmap,
        "device": device,
    }
    typed: dict[str, Any] = {**settings, "dtype": dtype}
    build = functools.partial(masking_utils.eager_mask, *arguments, **typed)
    if not torch.compiler.is_dynamo_compiling() and type(torch.empty(0)) is not Tensor:
        # Tracers that run on tensors of their own class, as non-strict export does, allow no other.
        return build(allow_is_bidirectional_skip=allow_is_bidirectional_skip)

    rules = None if use_vmap else _formulas.rules_of(mask_function)
    pattern = None
    if rules is not None:
        pattern = _patterns.pattern_of(rules, shape, q_offset, kv_offset, attention_mask, device)
    if pattern is None:
        pattern = Pattern(mask=masking_utils.sdpa_mask(*arguments, **settings), ruled=False)
    elif allow_is_bidirectional_skip and pattern.mask is None and pattern.window is None:
        return None
    return _lazy(pattern, build, (batch_size, 1, q_length, kv_length), dtype, device)
