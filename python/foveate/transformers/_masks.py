"""The mask hook. It gives models eager attention's mask, but builds it only if one reads it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from foveate.transformers import _blocks, _calls, _formulas, _layers, _patterns
from foveate.transformers._documents import Documents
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
    early_readers: list[torch.nn.Module]  # the layers that took `pattern`

    def is_unbuilt_for(self, layer: torch.nn.Module) -> bool:
        """A layer that a checkpoint runs again in backward must go the way that it first went."""
        if torch.compiler.is_compiling():
            return self.built is None
        if self.built is not None:
            return torch._C._current_graph_task_id() != -1 and layer in self.early_readers
        if torch.is_grad_enabled():
            self.early_readers.append(layer)
        return True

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
    mask.pattern, mask.build, mask.built, mask.early_readers = pattern, build, None, []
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
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    allow_is_bidirectional_skip: bool = False,
    **_: object,
) -> Tensor | None:
    """SDPA's is often None, which leaves causality to a flag that layers may lack or have wrong.

    Ours is None only for attention code of a model's own, where eager attention's would be too,
    and in continuous batching, whose offsets say who sees whom.
    """
    if _calls.current_step() is not None:
        return None
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache counts on in place.
    shape = (batch_size, q_length, kv_length)
    visible = functools.partial(
        masking_utils.sdpa_mask,
        *(*shape, q_offset, kv_offset, mask_function, attention_mask),
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    # Tracers that run on tensors of their own class, as non-strict export does, allow no other.
    plain = not torch.compiler.is_dynamo_compiling() and type(torch.empty(0)) is not Tensor
    rules = None if use_vmap or plain else _formulas.rules_of(mask_function)
    place = _patterns.Place(*shape, q_offset, kv_offset, device)
    call = _calls.current()
    pattern = _patterns.pattern_of(rules, place, attention_mask, call)
    skippable = allow_is_bidirectional_skip and pattern.ruled and pattern.hides_nothing()
    if skippable and call is not None and _layers.any_attends_by_itself(call.classes):
        return None
    eager = not plain and not torch.compiler.is_compiling()
    if not pattern.ruled and eager and pattern.documents is None and pattern.lengths is None:
        pattern.blocks = _blocks.block_mask_of(mask_function, place, attention_mask)
        pattern.build = visible
    if not pattern.ruled and pattern.blocks is None:
        pattern.mask = _within(visible(), pattern.documents)
    build = functools.partial(_additive, visible, pattern.documents, dtype)
    if plain:
        return build()
    return _lazy(pattern, build, (batch_size, 1, q_length, kv_length), dtype, device)


def _within(visible: Tensor, documents: Documents | None) -> Tensor:
    if documents is None:
        return visible
    batch, _, len_q, len_k = visible.shape
    return visible & torch.nn.functional.pad(documents.mask(batch, len_q), (0, len_k - len_q))


def _additive(
    visible: Callable[[], Tensor], documents: Documents | None, dtype: torch.dtype
) -> Tensor:
    kept = _within(visible(), documents)
    return torch.where(kept, kept.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
