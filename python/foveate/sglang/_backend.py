"""The classes that SGLang calls. Its own pools write the cache, and Foveate reads it in place."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view, paged_view
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MLATokenToKVPool
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from foveate.sglang import _support
from foveate.sglang._attention import Attention
from foveate.sglang._batches import Drafting, Reader, Shape
from foveate.sglang._steps import Step


class Backend(AttentionBackend):  # type: ignore[misc]
    def __init__(self, runner: Any, drafting: Drafting | None = None) -> None:
        super().__init__()
        self._reader = Reader(runner, drafting)
        _support.check_runner(runner, self._reader.verifies_trees)
        # SGLang's models and workers read these five.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.kv_index_translator = runner.kv_index_translator
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.max_context_len = runner.model_config.context_len
        self.forward_metadata: Step | None = None
        self._page_size = runner.page_size
        self._invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        self._attention = Attention()
        self._buffers: list[Tensor] = []  # All graphs share them, as one runs at a time.
        self._captured: dict[tuple[int, Shape], Step] = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        idle = forward_batch.forward_mode.is_idle()
        self.forward_metadata = None if idle else self._reader.read(forward_batch)
        self._attention.start_pass()

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if not self._buffers or self._buffers[0].size(0) < max_bs:
            self._buffers = self._reader.buffers(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Before a capture, and before each replay, whose batch is padded to the graph's size."""
        count, shape = key = forward_batch.batch_size, self._reader.shape_of(forward_batch)
        if in_capture and key not in self._captured:
            self._captured[key] = self._reader.blank(count, shape, self._buffers)
        self.forward_metadata = self._captured[key]
        if in_capture:
            self.forward_metadata.lengths.zero_()
        else:
            self.forward_metadata.refill(self._reader.read(forward_batch))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._attention.start_pass()

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A chain's step doesn't depend on its drafts, and trees are declined where this runs."""

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> Tensor:
        _support.check_layer(layer, extras)
        step = self.forward_metadata
        assert step is not None
        k = None if k is None else _joined(k, k_rope, layer.tp_k_head_num)
        rules = _rules_of(layer) | {"sinks": sinks, "batch_invariant": self._invariant}
        pool = self.token_to_kv_pool
        latent = isinstance(pool, MLATokenToKVPool)

        if latent and (layer.tp_k_head_num, layer.head_dim) != (1, pool.kv_cache_dim):
            # The model has cached the latents itself, and expanded them to keys and values.
            whole = step.fresh and not forward_batch.mha_return_lse
            if k is None or v is None or save_kv_cache or not whole:
                _support.decline("expanded latent attention over cached tokens")
            q = _joined(q, q_rope, layer.tp_q_head_num)
            return self._attention.over_prompt(layer.layer_id, step, q, k, v, rules).flatten(1)

        scales = {}
        if pool.dtype in _support.FP8 and not latent:  # A latent pool stores them unscaled.
            scales = {"k_scale": layer.k_scale, "v_scale": layer.v_scale}
        if k is not None and save_kv_cache:
            writes = KVWriteLoc.for_layer(forward_batch, layer, swa_loc=step.window_writes)
            pool.set_kv_buffer(layer, writes, k, v, **scales)
        table = step.table
        if step.window_table is not None and pool.layers_mapping[layer.layer_id][1]:
            table = step.window_table
        caches = self._caches_of(layer, latent)
        q = _by_head(q, layer.tp_q_head_num)
        if q_rope is not None and q_rope.size(-1) > 0:
            rules["q_rope"] = _by_head(q_rope, layer.tp_q_head_num)
        out = self._attention.over_cache(layer.layer_id, step, q, caches, table, rules | scales)
        return out.flatten(1)

    forward_decode = forward_extend

    def _caches_of(self, layer: Any, latent: bool) -> tuple[Tensor, Tensor]:
        pool, page_size = self.token_to_kv_pool, self._page_size
        if latent:
            keys = paged_view(pool.get_key_buffer(layer.layer_id), page_size)
            return keys, keys[..., : layer.v_head_dim]
        keys, values = pool.get_kv_buffer(layer.layer_id)
        return (
            paged_kv_view(keys, page_size, layer.tp_k_head_num, layer.head_dim),
            paged_kv_view(values, page_size, layer.tp_v_head_num, layer.v_head_dim),
        )


class DraftBackend:
    """A back end for each decoding step of a draft model. The last step's tokens aren't run."""

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        self.attn_backends = [
            Backend(runner, Drafting(step, steps, branches)) for step in range(steps - 1)
        ]
        self.attn_backend_list = self.attn_backends
        self.kv_index_translator = runner.kv_index_translator
        self.forward_metadata = None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows if rows.dim() == 3 else rows.flatten(1).unflatten(1, (heads, -1))


def _joined(rows: Tensor, rotated: Tensor | None, heads: int) -> Tensor:
    """(tokens, heads, dim), with the rotated columns last if they came apart."""
    rows = _by_head(rows, heads)
    return rows if rotated is None else torch.cat((rows, _by_head(rotated, heads)), -1)


def _rules_of(layer: Any) -> dict[str, Any]:
    causal = layer.attn_type == AttentionType.DECODER
    reach = layer.sliding_window_size  # It leaves out the token itself, as Foveate's does.
    window = None if reach is None or reach < 0 else (reach, 0 if causal else reach)
    return {"causal": causal, "window": window, "scale": layer.scaling, "softcap": layer.logit_cap}
