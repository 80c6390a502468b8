"""Trains a small model with sparse attention, and the indexer that chooses its keys.

Each token gives a name a value, and a sequence ends by asking for some names' values. A query keeps
only a few keys, so it answers rightly only if the indexer finds the one token with its name. The
selection has no gradient. As in DeepSeek-V3.2, the indexer learns instead to predict where the
attention's weight goes: first while the lists hold every key, and then among the few that it keeps.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import foveate

NAMES, VALUES, QUESTIONS, KEEP = 64, 8, 8, 4
WIDTH, HEADS, DIM, DIM_V = 64, 2, 48, 16  # The values are the keys' first columns.
INDEX_HEADS, INDEX_DIM = 2, 32
BATCH = 32


def make_batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives tokens (size, length, 2) of name and value, and the answers (size, QUESTIONS)."""
    names = torch.rand(size, NAMES, device=device).argsort()
    values = torch.randint(VALUES, names.shape, device=device)
    asked = torch.randint(NAMES, (size, QUESTIONS), device=device)
    facts = torch.stack([names, values], -1)
    questions = torch.stack([names.gather(1, asked), torch.full_like(asked, VALUES)], -1)
    return torch.cat([facts, questions], 1), values.gather(1, asked)


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.queries = nn.Linear(WIDTH, INDEX_HEADS * INDEX_DIM)
        self.keys = nn.Linear(WIDTH, INDEX_DIM)
        self.weights = nn.Linear(WIDTH, INDEX_HEADS)
        nn.init.zeros_(self.weights.weight)
        nn.init.constant_(self.weights.bias, INDEX_DIM**-0.5)

    def forward(self, asking: Tensor, x: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        q, k = self.queries(asking).unflatten(-1, (INDEX_HEADS, -1)), self.keys(x)[:, :, None]
        lists, scores = foveate.top_keys(q, k, self.weights(asking), keep, return_scores=True)
        return lists, scores


class Model(nn.Module):
    """One layer of latent attention."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(NAMES + VALUES + 1, WIDTH)
        self.queries = nn.Linear(WIDTH, HEADS * DIM)
        self.latents = nn.Linear(WIDTH, DIM)
        self.indexer = Indexer()
        self.head = nn.Linear(HEADS * DIM_V, VALUES)

    def forward(self, tokens: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        """Returns the questions' logits, and the indexer's loss."""
        x = self.embedding(tokens[..., 0]) + self.embedding(NAMES + tokens[..., 1])
        asking = x[:, -QUESTIONS:]
        # The two losses train their own parameters alone.
        lists, scores = self.indexer(asking.detach(), x.detach(), keep)
        q, k = self.queries(asking).unflatten(-1, (HEADS, -1)), self.latents(x)[:, :, None]
        out, mass = foveate.sparse_attention(q, k, DIM_V, lists, return_mass=True)
        predicted = scores.log_softmax(-1).masked_fill(lists < 0, 0)
        divergence = (torch.xlogy(mass, mass) - mass * predicted).sum(-1).mean()
        return self.head(out.flatten(2)), divergence


def train(model: Model, steps: int, keep: int, device: torch.device) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        tokens, answers = make_batch(BATCH, device)
        logits, divergence = model(tokens, keep)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten())
        (loss + divergence).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def accuracy(model: Model, device: torch.device) -> float:
    tokens, answers = make_batch(256, device)
    return float((model(tokens, KEEP)[0].argmax(-1) == answers).float().mean())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=200, help="of each stage; default: %(default)s"
    )
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; expected at least 1")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Model().to(device)
    length = NAMES + QUESTIONS
    train(model, arguments.steps, length, device)
    train(model, arguments.steps, KEEP, device)
    print(f"each question keeps {KEEP} of {length} keys")
    print(f"trained indexer: {accuracy(model, device):.0%} of the answers are right")
    model.indexer = Indexer().to(device)
    print(f"untrained indexer: {accuracy(model, device):.0%} of the answers are right")


if __name__ == "__main__":
    main()
