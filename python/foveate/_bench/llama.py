"""The GPU suite `llama`: a whole training step of a Llama in transformers, in bf16."""

import contextlib
import importlib.util
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveate
from foveate._bench.clocks import Clock, step_clock
from foveate._bench.race import race
from foveate._bench.results import OURS, Case, Timings

# Two of Llama 3 8B's 32 layers, and as large a share of its vocabulary.
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 8192,
}
_LENGTH = 8192
_PEERS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_NO_LABEL = -100


def llama(device: torch.device) -> list[Case]:
    if importlib.util.find_spec("transformers") is None:
        return []
    return cases(_SIZES, _LENGTH, _PEERS, device, step_clock)


def cases(
    sizes: Mapping[str, int],
    length: int,
    peers: Mapping[str, SDPBackend],
    device: torch.device,
    clock: Clock,
) -> list[Case]:
    def measure(used: Sequence[int], left: bool) -> Timings:
        model = _make_model(sizes, length, device)
        # A rate of 0 does all the work, but leaves every contender the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        batch = _make_batch(used, length, left, sizes["vocab_size"], device)
        steps = {name: partial(_step, model, optimizer, batch, x) for name, x in peers.items()}
        return race(steps | {OURS: partial(_step, model, optimizer, batch, None)}, clock)

    half = (3 * length // 4, length // 4)
    rows = {"full": ((length,), False), "right-padded": (half, False), "left-padded": (half, True)}
    return [
        Case("llama.step", f"b{len(used)} s{length} {name}", partial(measure, used, left), "ms")
        for name, (used, left) in rows.items()
    ]


def _make_model(sizes: Mapping[str, int], length: int, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    foveate.transformers.register()
    config = AutoConfig.for_model("llama", **sizes, max_position_embeddings=length)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()  # type: ignore[no-untyped-call]


def _make_batch(
    used: Sequence[int], length: int, left: bool, vocabulary: int, device: torch.device
) -> dict[str, Tensor]:
    tokens = torch.randint(vocabulary, (len(used), length), device=device)
    real = torch.arange(length, device=device) < torch.tensor(used, device=device)[:, None]
    real = real.flip(1) if left else real
    labels = tokens.masked_fill(~(real & real.roll(1, 1)), _NO_LABEL)  # No padding predicts.
    return {"input_ids": tokens, "attention_mask": real, "labels": labels}


def _step(
    model: Any,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    backend: SDPBackend | None,
) -> Tensor:
    """Returns a gradient that has passed through every layer's attention."""
    model.config._attn_implementation = "foveate" if backend is None else "sdpa"
    optimizer.zero_grad()
    with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
        model(**batch, use_cache=False).loss.backward()
    optimizer.step()
    gradient: Tensor = model.model.layers[0].self_attn.v_proj.weight.grad
    return gradient
