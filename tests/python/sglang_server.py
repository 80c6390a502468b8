"""Plays SGLang's scheduler and graph runner, around its real pools, layers and batches.

It keeps each request's keys and values for itself too, and computes in float64 what layers owe.
"""

import dataclasses
import itertools
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig

HEADS, KV_HEADS, DIM, RANK, ROPE = 4, 2, 16, 24, 8
SLOTS, CONTEXT, REQUESTS = 512, 64, 6


def make_pool(kind, page_size, dtype):
    """With two layers. A hybrid pool's second is the one with a window."""
    sizes = {"size": SLOTS, "page_size": page_size, "dtype": dtype, "device": "cpu"}
    sizes["enable_memory_saver"] = False
    if kind == "latent":
        return MLATokenToKVPool(kv_lora_rank=RANK, qk_rope_head_dim=ROPE, layer_num=2, **sizes)
    sizes |= {"head_num": KV_HEADS, "head_dim": DIM, "enable_alt_stream": False}
    if kind == "dense":
        return MHATokenToKVPool(layer_num=2, **sizes)
    layers = {"full_attention_layer_ids": [0], "swa_attention_layer_ids": [1]}
    pool = SWAKVPool(size_swa=SLOTS, **layers, **sizes)
    pages = torch.cat((torch.zeros(1), 1 + torch.randperm(SLOTS // page_size))).long()
    pool.full_to_swa_index_mapping = (
        pages[:, None] * page_size + torch.arange(page_size)
    ).flatten()
    return pool


def make_runner(kind="dense", page_size=1, dtype=torch.float32):
    config = {
        "is_encoder_decoder": False,
        "is_local_attention_model": False,
        "dtype": torch.float32,
    }
    config |= dict.fromkeys(("hf_config", "hf_text_config"), LlamaConfig())
    return SimpleNamespace(
        model_config=SimpleNamespace(context_len=CONTEXT, is_multimodal=False, **config),
        req_to_token_pool=ReqToTokenPool(REQUESTS, CONTEXT, "cpu", False),
        token_to_kv_pool=make_pool(kind, page_size, dtype),
        kv_index_translator=SimpleNamespace(is_translating=False),
        spec_algorithm=SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm),
        page_size=page_size,
        kv_cache_dtype=dtype,
        kv_cache_dtype_str=str(dtype),
        draft_attention_backend=None,
    )


@dataclasses.dataclass
class Token:
    slot: int
    before: list  # the tokens that it follows
    rows: dict = dataclasses.field(default_factory=dict)  # its key and value, by layer


class Server:
    def __init__(self, layers, kind="dense", page_size=1, dtype=torch.float32):
        torch.manual_seed(0)
        self.runner = make_runner(kind, page_size, dtype)
        self.backend = ATTENTION_BACKENDS["foveate"](self.runner)
        self.layers, self.latent, self.dtype = layers, kind == "latent", dtype
        self.sinks = None
        self.history = {row: [] for row in range(1, REQUESTS + 1)}
        self.table = self.runner.req_to_token_pool.req_to_token
        pages = 1 + torch.randperm(SLOTS // page_size)[: REQUESTS * CONTEXT // page_size]
        self.table[1:] = (pages[:, None] * page_size + torch.arange(page_size)).view(-1, CONTEXT)
        for layer in layers:  # A read of a slot that nobody wrote shows. Page 0 is for padding.
            for buffer in self.runner.token_to_kv_pool.get_kv_buffer(layer.layer_id):
                buffer[page_size:] = torch.tensor(torch.nan).to(dtype)

    def append(self, row, count):
        for _ in range(count):
            history = self.history[row]
            history.append(Token(int(self.table[row, len(history)]), list(history)))
        return self.history[row][-count:]

    def batch(self, mode, rows, tokens, lengths, **fields):
        lengths = torch.tensor(lengths)
        slots = torch.tensor([x.slot for x in tokens])
        return ForwardBatch(
            forward_mode=mode,
            batch_size=len(rows),
            input_ids=torch.zeros_like(slots),
            req_pool_indices=torch.tensor(rows),
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=slots,
            **fields,
        )

    def extend(self, mode, counts):
        """`counts` is each row's new tokens. Returns the batch, and its tokens."""
        prefixes = [len(self.history[row]) for row in counts]
        tokens = [x for row, count in counts.items() for x in self.append(row, count)]
        lengths, new = [len(self.history[row]) for row in counts], list(counts.values())
        fields = {"extend_seq_lens": torch.tensor(new), "extend_seq_lens_cpu": new}
        fields["extend_prefix_lens_cpu"] = prefixes
        return self.batch(mode, list(counts), tokens, lengths, **fields), tokens

    def inputs(self, layer, count):
        q = torch.randn(count, layer.tp_q_head_num * layer.head_dim)
        k = torch.randn(count, layer.tp_k_head_num, layer.head_dim)
        v = k[..., :RANK] if self.latent else torch.randn_like(k)
        return q, k, v

    def call(self, backend, layer, batch, q, k, v):
        """The pool divides by an FP8 cache's scales in place."""
        options = {} if self.sinks is None else {"sinks": self.sinks}
        with forward_context(ForwardContext(attn_backend=backend)):
            return layer(q, k.clone(), v.clone(), batch, **options)

    def check(self, batch, tokens, backend=None):
        backend = backend or self.backend
        for layer in self.layers:
            inputs = self.inputs(layer, len(tokens))
            self.compare(layer, tokens, inputs, self.call(backend, layer, batch, *inputs))

    def run(self, batch, tokens):
        self.backend.init_forward_metadata(batch)
        self.check(batch, tokens)

    def compare(self, layer, tokens, inputs, got):
        q, k, v = inputs
        for token, key, value in zip(tokens, k, v, strict=False):
            token.rows[layer.layer_id] = (
                self._stored(key, layer.k_scale),
                self._stored(value, layer.v_scale),
            )
        want = [
            self._attention(layer, x, query, tokens) for x, query in zip(tokens, q, strict=False)
        ]
        torch.testing.assert_close(got[: len(tokens)], torch.stack(want).float())
        assert got.isfinite().all()

    def _stored(self, row, scale):
        scale = 1 if scale is None else scale
        return (row / scale).to(self.dtype).double() * scale

    def _attention(self, layer, token, query, tokens):
        seen = [*token.before, token]
        if layer.sliding_window_size >= 0:
            seen = seen[-1 - layer.sliding_window_size :]
        if layer.attn_type.value == "encoder_only":  # The batch is one whole request.
            seen = tokens
        keys, values = (
            torch.stack(x).repeat_interleave(layer.tp_q_head_num // layer.tp_k_head_num, 1)
            for x in zip(*(x.rows[layer.layer_id] for x in seen), strict=True)
        )
        scores = (keys * query.view(layer.tp_q_head_num, -1)).sum(-1) * layer.scaling
        if layer.logit_cap:
            scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
        logits = scores if self.sinks is None else torch.cat((scores, self.sinks[None]))
        return (logits.softmax(0)[: len(seen), :, None] * values).sum(0).flatten()


class Graph:
    """A trace stands in for a CUDA graph: it keeps the tensors that it saw, and runs no Python."""

    def __init__(self, server, backend, blank, width, prepare=None):
        self.server, self.blank, self.count = server, blank, blank.batch_size * width
        self.prepare = prepare or backend
        self.prepare.init_forward_metadata_out_graph(blank, in_capture=True)
        self.writes = torch.zeros(self.count, dtype=torch.long)
        captured = dataclasses.replace(blank, out_cache_loc=self.writes)

        def forward(inputs):
            self.prepare.init_forward_metadata_in_graph(blank)
            pairs = zip(server.layers, inputs, strict=True)
            return [server.call(backend, layer, captured, *x) for layer, x in pairs]

        forward(self._inputs())  # SGLang warms up before it captures.
        self.replay = make_fx(forward)(self._inputs())

    def _inputs(self):
        return [self.server.inputs(x, self.count) for x in self.server.layers]

    def check(self, batch, tokens, pads_writes=False):
        """Pads as SGLang does, with row 0 and the back end's length. The rest stays as it is."""
        extra = self.blank.batch_size - batch.batch_size
        fill = self.server.backend.get_cuda_graph_seq_len_fill_value()
        pad = torch.nn.functional.pad
        lengths, writes = pad(batch.seq_lens, (0, extra), value=fill), batch.out_cache_loc
        padded = dataclasses.replace(
            batch,
            batch_size=self.blank.batch_size,
            req_pool_indices=pad(batch.req_pool_indices, (0, extra)),
            seq_lens=lengths,
            seq_lens_cpu=None if batch.seq_lens_cpu is None else lengths,
            out_cache_loc=pad(writes, (0, pads_writes * extra * len(writes) // batch.batch_size)),
        )
        self.prepare.init_forward_metadata_out_graph(padded)
        slots = itertools.chain((x.slot for x in tokens), itertools.repeat(0))
        self.writes.copy_(torch.tensor(list(itertools.islice(slots, self.count))))
        # The scheduler may change its table as soon as the back end has read it.
        table, inputs = self.server.table.clone(), self._inputs()
        self.server.table.zero_()
        results = self.replay(inputs)
        self.server.table.copy_(table)
        for layer, given, got in zip(self.server.layers, inputs, results, strict=True):
            self.server.compare(layer, tokens, given, got)
