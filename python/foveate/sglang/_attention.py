"""The back end's two calls of Foveate: over the paged cache, and over a prompt's own keys."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from foveate._attention import attention, attention_with_cache
from foveate._masks import MaskSummary, summarize_mask
from foveate._step_schedules import StepSchedules
from foveate._warm_up import warm_up
from foveate.sglang import _steps
from foveate.sglang._steps import Step


class Attention:
    """`rules` are options of `foveate.attention`, and always hold `causal` and `window`."""

    def __init__(self) -> None:
        self._masks: dict[int | None, MaskSummary] = {}  # by window, for one forward pass
        self._schedules = StepSchedules()  # likewise
        self._warm: set[Hashable] = set()

    def start_pass(self) -> None:
        """Call it inside a capture, so that the graph builds its own masks and schedules."""
        self._masks = {}
        self._schedules = StepSchedules()

    def over_cache(
        self,
        layer: Hashable,
        step: Step,
        q: Tensor,
        caches: tuple[Tensor, Tensor],
        table: Tensor,
        rules: dict[str, Any],
    ) -> Tensor:
        """Takes (tokens, heads, dim). Rows past the step's own pad the batch, and get 0."""
        out = q.new_empty(*q.shape[:2], caches[1].size(-1))
        if step.tree is not None and rules["window"] is None and step.tree.size(2) == step.width:
            rules = rules | {"tail_mask": step.tree, "causal": False}
        elif step.tree is not None:  # A tail is square, and a window would count its slots.
            mask = self._mask(step, table.size(1) * caches[0].size(1), rules["window"])
            rules = rules | {"mask": mask, "causal": False, "window": None}
        if step.offsets is not None:
            rules = rules | {"cu_seqlens_q": step.offsets, "max_seqlen_q": step.width, "out": out}
        else:  # Equal requests make a dense batch, which the decoding kernels need.
            shape = (step.lengths.size(0), step.width)
            tokens = shape[0] * shape[1]
            if tokens < q.size(0):
                out[tokens:] = 0
            q = q[:tokens].unflatten(0, shape)
            rules = rules | {"out": out[:tokens].unflatten(0, shape)}
            if "q_rope" in rules:
                rules["q_rope"] = rules["q_rope"][:tokens].unflatten(0, shape)
        variant = (layer, *rules)
        rules |= {"page_table": table}
        arguments = (q, *caches, step.lengths)
        if not torch.compiler.is_compiling():  # whose graph would have a size that depends on data
            group = table is step.table, "mask" in rules, "tail_mask" in rules
            rules["schedule"] = self._schedules.of_layer(layer, arguments, rules, group)
        self._call(variant, attention_with_cache, *arguments, **rules)
        return out

    def over_prompt(
        self, layer: Hashable, step: Step, q: Tensor, k: Tensor, v: Tensor, rules: dict[str, Any]
    ) -> Tensor:
        offsets = {"cu_seqlens_q": step.offsets, "cu_seqlens_k": step.offsets}
        out: Tensor = self._call(layer, attention, q, k, v, **offsets, **rules)
        return out

    def _mask(self, step: Step, capacity: int, window: tuple[int, int] | None) -> MaskSummary:
        left = None if window is None else window[0]
        if left not in self._masks:
            self._masks[left] = summarize_mask(_steps.mask_of(step, capacity, left))
        return self._masks[left]

    def _call(self, variant: Hashable, function: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """A layer's first call loads the kernels for all sizes, so no later request waits."""
        if torch.compiler.is_compiling() or variant in self._warm:
            return function(*args, **kw)
        self._warm.add(variant)
        return warm_up(function, *args, **kw)
