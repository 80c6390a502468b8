"""Seeded random functions, as variants for `flex_oracle.Case`.

Only integers are compared and rounded, and floats stay small and smooth, so that rounding can't
move a result far from float64's.
"""

import dataclasses
import random

import torch
from torch.nn import functional

TABLE = 11  # the size of each table's last axis

WHOLES = (
    lambda e: e.whole() + e.whole(),
    lambda e: e.whole() - e.whole(),
    lambda e: e.whole() % 23 * e.number(-9, 9),
    lambda e: e.whole() // e.number(1, 40),
    lambda e: e.whole() % e.number(1, 40),
    lambda e: e.whole() // e.number(-9, -1),
    lambda e: e.whole() % (e.whole().abs() + 1),
    lambda e: torch.div(e.whole(), -1 - e.whole().abs(), rounding_mode="trunc"),
    lambda e: -e.whole(),
    lambda e: ~e.whole(),
    lambda e: e.whole() ^ e.whole(),
    lambda e: e.whole() & e.number(0, 255) | e.number(0, 7),
    lambda e: e.whole() >> (e.whole() & 3),
    lambda e: (e.whole() & 63) << e.number(0, 3),
    lambda e: torch.minimum(e.whole(), e.whole()),
    lambda e: torch.max(e.whole(), e.whole()),
    lambda e: e.whole().clamp(e.number(-50, 0), e.number(0, 90)),
    lambda e: torch.where(e.truth(), e.whole(), e.whole()),
    lambda e: e.truth().int() + e.whole().long(),
    lambda e: (e.whole().long() * 2654435761 + (1 << 40)) % 97,
    lambda e: (e.whole() / 4).floor().int(),
    lambda e: e.tables["wholes"][e.index()],
)
TRUTHS = (
    lambda e: e.whole() < e.whole(),
    lambda e: e.whole() >= e.whole(),
    lambda e: e.whole() % 3 != e.whole() % 3,
    lambda e: e.truth() & ~e.truth(),
    lambda e: e.truth() | e.truth(),
    lambda e: e.truth() ^ e.truth(),
    lambda e: torch.logical_or(e.whole() % 2, e.truth()),
    lambda e: e.tables["truths"][e.index()],
)
REALS = (
    lambda e: e.real() + e.real(),
    lambda e: e.real() - e.real() * 0.5,
    lambda e: e.real() * e.real().tanh(),
    lambda e: e.real() / (1.5 + e.real().sigmoid()),
    lambda e: 1 - torch.exp(-e.real().square()),
    lambda e: torch.exp2(e.real().tanh()),
    lambda e: torch.log(1 + e.real() ** 2),
    lambda e: torch.log2(2 + e.real().erf()),
    lambda e: torch.sqrt(1 + e.real() ** 2),
    lambda e: (1 + e.real().sigmoid()) ** e.real().tanh(),
    lambda e: functional.gelu(e.real(), approximate="tanh"),
    lambda e: functional.silu(e.real()) + functional.softplus(e.real()),
    lambda e: torch.where(e.truth(), e.real(), e.real()),
    lambda e: e.real() + (e.whole() % 16).float() / 8,
    lambda e: e.real() * torch.maximum(e.entry(), e.entry().abs() - 1).clamp(max=1),
    lambda e: e.real() + functional.relu(e.entry()),
    lambda e: e.real() + e.entry(),
)


class Expression:
    """Draws operations as it applies them, and the same ones whatever it applies them to."""

    def __init__(self, seed, tables, places, score=None):
        self.random, self.tables, self.places, self.score = (
            random.Random(seed),
            tables,
            places,
            score,
        )
        self.depth, self.entries = 0, 0

    def number(self, low, high):
        return self.random.randint(low, high)

    def index(self):
        return self.whole() % (2 * TABLE) - TABLE

    def entry(self):
        self.entries += 1
        name = "learned" if self.entries <= 2 else "reals"
        return self.tables[name][self.places[1], self.index()]

    def whole(self):
        return self._grown(WHOLES, lambda: self.places[self.random.choice((0, 1, 2, 2, 3, 3, 3))])

    def truth(self):
        return self._grown(TRUTHS, lambda: self.places[2] % 5 >= self.places[3] % 4)

    def real(self):
        return self._grown(REALS, lambda: self.score)

    def _grown(self, operations, leaf):
        if self.depth == 3 or self.random.random() < 0.15 * self.depth:
            return leaf()
        self.depth += 1
        result = self.random.choice(operations)(self)
        self.depth -= 1
        return result


@dataclasses.dataclass(frozen=True)
class RandomGraph:
    seed: int

    def __call__(self, case, t):
        tables = {
            "wholes": t.integers(50, TABLE) - 10,
            "truths": t.integers(2, TABLE).bool(),
            "reals": t.fixed(t.normal(case.heads, TABLE, dtype=torch.float16)),
            "learned": t.learned("table", t.normal(case.heads, TABLE)),
        }

        def score_mod(score, *places):
            return Expression(self.seed, tables, places, score).real()

        def mask_mod(*places):
            near = (places[2] - places[3]).abs() < 3
            return Expression(-1 - self.seed, tables, places).truth() | near

        return score_mod, mask_mod
