"""Trains a small model with dynamic mask attention, and draws the keys that it learns to keep.

Each token gives a name a value. A few of them are facts and the rest are rumours, and a sequence
ends by asking for each name's true value. A query keeps only 16 keys, so a sliding window has
forgotten most of the facts by then. Scores that are learned from the values can hold on to them.
"""

import argparse
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import foveate

LENGTH, KEEP = 192, 16
NAMES, VALUES = 6, 8
RUMOUR, FACT, QUESTION = KINDS = range(3)
HEADS, DIM = 2, 32
BATCH = 32

PAPER, KEPT_RUMOUR, KEPT_FACT = (255, 255, 255), (150, 170, 200), (215, 60, 40)
PIXELS_A_TOKEN = 3


def make_batch(size: int, length: int = LENGTH) -> tuple[Tensor, Tensor]:
    """Gives tokens (size, length, 3) of kind, name and value, and the answers (size, NAMES)."""
    kinds = torch.full((size, length), RUMOUR)
    names, values = torch.randint(NAMES, kinds.shape), torch.randint(VALUES, kinds.shape)
    every_name = torch.arange(NAMES).expand(size, -1)
    facts = torch.rand(size, length - NAMES).argsort()[:, :NAMES]
    kinds.scatter_(1, facts, FACT)
    names.scatter_(1, facts, every_name)
    kinds[:, -NAMES:], names[:, -NAMES:] = QUESTION, every_name
    return torch.stack([kinds, names, values], -1), values.gather(1, facts)


class Model(nn.Module):
    """One layer of attention, whose query heads share a KV head."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(KINDS) + NAMES + VALUES, (HEADS + 2) * DIM)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.key_scores = foveate.KeyScores(kv_heads=1, dim_v=DIM)
        self.head = nn.Linear(HEADS * DIM, VALUES)

    def project(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = self.embedding(tokens + torch.tensor([0, len(KINDS), len(KINDS) + NAMES])).sum(-2)
        q, k, v = x.unflatten(-1, (-1, DIM)).split([HEADS, 1, 1], dim=2)
        return q, k, v, self.key_scores(v)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v, scores = self.project(tokens)
        out = foveate.dynamic_mask_attention(q[:, -NAMES:], k, v, scores, keep=KEEP)
        logits: Tensor = self.head(out.flatten(2))
        return logits


def train(steps: int, learn_scores: bool) -> Model:
    """Without learning, all scores stay equal, and the newest keys win: a sliding window."""
    torch.manual_seed(0)
    model = Model()
    model.key_scores.requires_grad_(learn_scores)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        # Only a kept key gets a gradient, so training sequences are short enough to keep facts.
        tokens, answers = make_batch(BATCH, length=2 * KEEP)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), answers.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def accuracy(model: Model) -> float:
    tokens, answers = make_batch(256)
    return float((model(tokens).argmax(-1) == answers).float().mean())


@torch.no_grad()
def draw(model: Model, tokens: Tensor) -> Tensor:
    """Decodes one sequence. Gives RGB pixels, with a row for each query and a column a key."""
    cache = foveate.DynamicMaskCache(batch=1, kv_heads=1, dim=DIM, keep=KEEP)
    colours = torch.tensor([KEPT_RUMOUR, KEPT_FACT])[(tokens[:, 0] == FACT).long()]
    pixels = torch.tensor(PAPER).repeat(LENGTH, LENGTH, 1)
    for row, token in zip(pixels, tokens, strict=True):
        cache.attend(*model.project(token[None, None]))
        kept = cache.positions[cache.positions >= 0]
        row[kept] = colours[kept]
    return pixels.repeat_interleave(PIXELS_A_TOKEN, 0).repeat_interleave(PIXELS_A_TOKEN, 1)


def as_png(pixels: Tensor) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits for each of R, G, B
    rows = b"".join(bytes([0, *row]) for row in pixels.flatten(1).tolist())  # 0: not filtered
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=Path("kept_keys.png"))
    parser.add_argument("--steps", type=int, default=150, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; expected at least 1")
    if arguments.picture.exists():
        parser.error(f"{arguments.picture} exists; remove it, or name another file")

    print(f"{NAMES} facts among {LENGTH} tokens; each query keeps {KEEP} keys")
    models = {"sliding window": False, "learned scores": True}
    trained = {name: train(arguments.steps, learns) for name, learns in models.items()}
    for name, model in trained.items():
        print(f"{name}: {accuracy(model):.0%} of the answers are right")

    tokens, _ = make_batch(1)
    pixels = torch.cat([draw(model, tokens[0]) for model in trained.values()], dim=1)
    try:
        arguments.picture.write_bytes(as_png(pixels))
    except OSError as error:
        parser.error(f"cannot write {arguments.picture}: {error.strerror}")
    print(f"{arguments.picture} shows the keys that each keeps, with the facts in red")


if __name__ == "__main__":
    main()
