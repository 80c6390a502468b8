"""Trains a small GPT on a text file through Foveate, beside a twin that uses PyTorch's SDPA.

The twins start from the same weights and see the same batches, so their losses should agree up to
rounding. They read bytes, so any text will do. The default is the language reference that ships
with Python for its help() function (Python Software Foundation License).
"""

import argparse
import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import foveate

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def foveate_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k, v and the result are (batch, length, heads, dim)."""
    out: Tensor = foveate.attention(q, k, v, causal=True)
    return out


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    head_dim: int
    context: int
    batch: int
    steps: int
    learning_rate: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


CONFIGS = {
    "cpu": Config(
        layers=2, heads=2, head_dim=64, context=512, batch=4, steps=300, learning_rate=3e-3
    ),
    # At this context, attention is over half of the arithmetic.
    "cuda": Config(
        layers=4, heads=4, head_dim=128, context=8192, batch=4, steps=120, learning_rate=1e-3
    ),
}
VOCABULARY = 256
REPORTS = 20


class Rotary(nn.Module):
    """Turns pairs of features by angles that grow with the position."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        frequencies = 10000 ** -torch.arange(0, 1, 2 / config.head_dim)
        angles = torch.outer(torch.arange(config.context), frequencies)[:, None]
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        cos, sin = self.cos.to(x.dtype), self.sin.to(x.dtype)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.rotary = Rotary(config)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.projection(attention(self.rotary(q), self.rotary(k), v).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, VOCABULARY))

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, attention)
        logits: Tensor = self.head(x)
        return logits


class Trainer:
    """Trains its own copy of a model, and keeps every step's loss and duration."""

    def __init__(self, model: GPT, attention: Attention) -> None:
        self.model = copy.deepcopy(model)
        self.attention = attention
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor, learning_rate: float) -> None:
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            logits = self.model(tokens[:, :-1], self.attention)
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # waits for the GPU
        self.seconds.append(time.perf_counter() - start)


def learning_rate(step: int, config: Config) -> float:
    """Rises over the first fifth of the run, then falls toward zero."""
    done = (step + 0.5) / config.steps
    return config.learning_rate * min(done / 0.2, (1 - done) / 0.8)


def train(text: bytes, config: Config, device: str) -> tuple[Trainer, Trainer]:
    """Trains both twins in turns, printing their losses. Gives Foveate's, then SDPA's."""
    torch.manual_seed(0)
    model = GPT(config).to(device)
    ours, twin = Trainer(model, foveate_attention), Trainer(model, sdpa_attention)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = tokens.unfold(0, config.context + 1, 1)

    print(f"\nMean loss since the line before\nstep  {'Foveate':<34}SDPA")
    reported = 0
    for step in range(config.steps):
        batch = windows[torch.randint(len(windows), (config.batch,))].long().to(device)
        for trainer in (ours, twin):
            trainer.step(batch, learning_rate(step, config))
        if step == 0 or (config.steps - 1 - step) % math.ceil(config.steps / REPORTS) == 0:
            left, right = bar(ours.losses[reported:]), bar(twin.losses[reported:])
            reported = step + 1
            print(f"{reported:4}  {left:<34}{right}", flush=True)
    return ours, twin


def bar(losses: Sequence[float]) -> str:
    loss = statistics.fmean(losses)
    return f"{loss:.4f} " + ("#" * round(4 * loss) if math.isfinite(loss) else "")


def print_summary(ours: Trainer, twin: Trainer, config: Config) -> None:
    print(f"\n{'':8}{'ms a step':>12}{'tokens/s':>12}")
    for name, trainer in (("Foveate", ours), ("SDPA", twin)):
        seconds = statistics.median(trainer.seconds)  # not swayed by the first step's compiling
        rate = config.batch * config.context / seconds
        print(f"{name:8}{seconds * 1e3:12.1f}{rate:12,.0f}")
    gaps = (torch.tensor(ours.losses) - torch.tensor(twin.losses)).abs()
    print(f"\nLargest gap between the curves: {gaps.max():.2g}, at step {gaps.argmax() + 1}")


def read_text(path: Path | None, context: int) -> bytes:
    try:
        text = path.read_bytes() if path else "\n".join(topics.topics.values()).encode()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not text:
        raise ValueError(f"{path} is empty")
    if len(text) <= context:
        raise ValueError(
            f"{path or 'the default text'} has {len(text)} bytes, and a context of {context} needs "
            f"{context + 1}; give a longer text or a smaller --context"
        )
    return text


def positive_integer(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {word!r}")
    return int(word)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="the file to train on")
    parser.add_argument("--device", choices=CONFIGS, help="default: cuda if there is a GPU")
    parser.add_argument("--steps", type=positive_integer, help="default: by device")
    parser.add_argument("--context", type=positive_integer, help="in bytes; default: by device")
    arguments = parser.parse_args(argv)

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU; see `foveate info`")
    config = CONFIGS[device]
    config = dataclasses.replace(
        config, steps=arguments.steps or config.steps, context=arguments.context or config.context
    )
    try:
        text = read_text(arguments.text, config.context)
    except ValueError as error:
        parser.error(str(error))

    hardware = f"{torch.cuda.get_device_name()} in bf16" if device == "cuda" else "the CPU in fp32"
    source = arguments.text or "Python's language reference"
    print(f"Training on {source} ({len(text):,} bytes), on {hardware}")
    print(
        f"{config.layers} layers, {config.heads} heads of {config.head_dim}, "
        f"batches of {config.batch} x {config.context} tokens"
    )
    print_summary(*train(text, config, device), config)


if __name__ == "__main__":
    main()
