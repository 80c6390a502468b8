"""Attention problems as plain data, and seeded inputs for them."""

import dataclasses
import itertools
import math
import mmap
import os

import torch

from planes import Plane

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# sm_75 has no bf16, and would skip most cases.
USUAL_DTYPE = DTYPES[os.environ.get("FOVEATE_TARGET") == "compute_75"]
# Fields of a case that turn on every feature.
EVERYTHING = {
    "softcap": 2.0,
    "alibi": "bh",
    "sinks": True,
    "mask": Plane("b1qk"),
    "bias": Plane("1hqk"),
    "dropout": 0.3,
    "weights": True,
    "lse_gradient": True,
    "splits": 2,
}


@dataclasses.dataclass
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor | None  # None: there is no backward pass
    dlse: torch.Tensor | None
    indices: dict[str, torch.Tensor]  # keyword arguments of foveate.attention
    rules: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # likewise
    dropout_state: torch.Tensor | None = None
    tangents: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # by input

    def tensors(self):
        named = {"q": self.q, "k": self.k, "v": self.v, "dout": self.dout, "dlse": self.dlse}
        return {name: x for name, x in named.items() if x is not None} | self.indices | self.rules

    def to(self, device):
        def moved(value):
            if isinstance(value, dict):
                return {name: x.to(device) for name, x in value.items()}
            return None if value is None else value.to(device)

        return Inputs(*(moved(value) for value in vars(self).values()))


@dataclasses.dataclass(frozen=True)
class Case:
    """A new feature adds a field here, an entry to `rules`, and its meaning to the oracle."""

    spans_q: tuple[int, ...]  # the rows that each sequence owns
    spans_k: tuple[int, ...]
    packed: bool = False
    used_q: tuple[int, ...] | None = None
    used_k: tuple[int, ...] | None = None
    margins: tuple[int, int] = (0, 0)  # packed rows before the first offset and after the last
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    dim_v: int | None = None
    dtype: torch.dtype = USUAL_DTYPE
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # the slopes' axes: "h" or "bh"
    sinks: bool = False
    mask: Plane | None = None
    summarized: bool = False  # the mask's summary is built beforehand
    bias: Plane | None = None
    frozen: bool = False  # the bias and the sinks need no gradient
    dropout: float = 0.0
    splits: int | None = None
    weights: bool = False
    lse_gradient: bool = False
    max_scores: bool = False
    tangents: bool = False  # forward mode too, along q, k, v and any bias and sinks
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def rules(self):
        """Keyword arguments of foveate.attention."""
        rules = {name: getattr(self, name) for name in ("causal", "window", "chunk", "scale")}
        extras = {name: getattr(self, name) for name in ("softcap", "dropout", "splits")}
        return rules | {name: value for name, value in extras.items() if value}

    def __str__(self):
        changed = [
            f"{field.name}={_brief(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return ",".join(changed)

    def sequences(self):
        """Yields each sequence's batch entry, and the rows of queries and of keys that it uses."""
        sides = (
            self._used_rows(self.spans_q, self.used_q),
            self._used_rows(self.spans_k, self.used_k),
        )
        for index, (rows_q, rows_k) in enumerate(zip(*sides, strict=True)):
            yield 0 if self.packed else index, rows_q, rows_k

    def batched(self, tensor):
        """A view that has a batch axis even when the case is packed."""
        return tensor[None] if self.packed else tensor

    def inputs(self, device="cpu"):
        """Random values, the same on every device, with NaN in all padding."""
        generator = torch.Generator().manual_seed(self.seed)

        def random(padding, heads, dim, dtype=self.dtype):
            values = torch.randn(*padding.shape, heads, dim, generator=generator).to(dtype)
            values[padding] = math.nan
            return values

        padding_q = self._padding(self.spans_q, self.used_q)
        padding_k = self._padding(self.spans_k, self.used_k)
        dim_v = self.dim_v or self.dim
        q = random(padding_q, self.heads, self.dim)
        k = random(padding_k, self.kv_heads, self.dim)
        v = random(padding_k, self.kv_heads, dim_v)
        dout = random(padding_q, self.heads, dim_v)
        dlse = None
        if self.lse_gradient:
            dlse = random(padding_q, self.heads, 1, torch.float32)[..., 0].mT.contiguous()
        inputs = Inputs(q, k, v, dout, dlse, self.indices(), self._rule_tensors(generator))
        if self.dropout:
            inputs.dropout_state = torch.randint(
                -(1 << 63), (1 << 63) - 1, (2,), generator=generator
            )
        if self.tangents:
            for name, x in inputs.tensors().items():
                if name in ("q", "k", "v", "bias", "sinks"):
                    drawn = torch.randn(x.shape, generator=generator).to(x.dtype)
                    inputs.tangents[name] = drawn.masked_fill(x.isnan(), math.nan)
        inputs = inputs.to(device)
        inputs.rules = self.laid_out(inputs.rules)
        return inputs

    def laid_out(self, tensors):
        """Gives the mask and the bias their layouts, which a move between devices loses."""
        planes = {name: getattr(self, name) for name in ("mask", "bias") if name in tensors}
        return tensors | {name: plane.laid_out(tensors[name]) for name, plane in planes.items()}

    def indices(self):
        vectors = {"seqlens_q": self.used_q, "seqlens_k": self.used_k}
        if self.packed:
            vectors["cu_seqlens_q"] = self._offsets(self.spans_q)
            vectors["cu_seqlens_k"] = self._offsets(self.spans_k)
        return {
            name: torch.tensor(values, dtype=torch.int32)
            for name, values in vectors.items()
            if values is not None
        }

    def _rule_tensors(self, generator):
        tensors = {}
        if self.alibi:
            shape = (len(self.spans_q), self.heads)[-len(self.alibi) :]
            tensors["alibi_slopes"] = 0.1 * torch.rand(shape, generator=generator)
        if self.sinks:  # from no share of a row's weight to most of it
            tensors["sinks"] = torch.linspace(6, -2, self.heads)
        if self.mask:
            tensors["mask"] = self.mask.mask(self, generator)
        if self.bias:
            tensors["bias"] = self.bias.bias(self, generator)
        return tensors

    def _offsets(self, spans):
        return list(itertools.accumulate(spans, initial=self.margins[0]))

    def _used_rows(self, spans, used):
        starts = self._offsets(spans)[:-1] if self.packed else [0] * len(spans)
        return [slice(start, start + n) for start, n in zip(starts, used or spans, strict=True)]

    def _padding(self, spans, used):
        if not self.packed:
            lengths = torch.tensor(used or spans, dtype=torch.int64)
            return torch.arange(max(spans, default=0)) >= lengths[:, None]
        padding = torch.ones(sum(spans) + sum(self.margins), dtype=torch.bool)
        for rows in self._used_rows(spans, used):
            padding[rows] = False
        return padding


def dense(batch, len_q, len_k, **fields):
    return Case((len_q,) * batch, (len_k,) * batch, **fields)


def packed(spans_q, spans_k, **fields):
    return Case(tuple(spans_q), tuple(spans_k), packed=True, **fields)


def random_case(rng, dtypes):
    """Draws everything freely but dims and dtype, each pair of which a GPU must compile."""

    def length():
        near_tile_edge = rng.choice((64, 128, 192, 256)) + rng.randint(-1, 1)
        return rng.choice((rng.randint(0, 3), rng.randint(4, 300), near_tile_edge))

    def used(spans):
        return rng.choice((None, tuple(rng.choice((n, rng.randint(0, n))) for n in spans)))

    def bound():
        return rng.choice((None, -1, rng.randint(0, 8), rng.randint(0, 300)))

    batch = rng.randint(2, 4)
    if rng.random() < 0.5:
        case = dense(batch, length(), length())
    else:
        spans = [[length() for _ in range(batch)] for _ in "qk"]
        case = packed(*spans, margins=(rng.choice((0, 5)), rng.choice((0, 1, 140))))
    heads, kv_heads = rng.choice(((3, 3), (4, 2), (6, 2), (5, 1)))
    return case.but(
        used_q=used(case.spans_q),
        used_k=used(case.spans_k),
        heads=heads,
        kv_heads=kv_heads,
        dim=rng.choice((64, 64, 128, 256, 59)),
        dtype=rng.choice(dtypes),
        causal=rng.random() < 0.5,
        window=rng.choice((None, (bound(), bound()))),
        chunk=rng.choice((None, None, rng.randint(2, 200))),
        scale=rng.choice((None, None, rng.uniform(0.02, 0.2))),
        lse_gradient=rng.random() < 0.3,
        seed=rng.randrange(1 << 30),
    )


def untouched(elements, device):
    """A bf16 buffer that, on the CPU, takes memory only where it is written."""
    if device != "cpu":
        return torch.empty(elements, dtype=torch.bfloat16, device=device)
    no_reserve = 0x4000  # MAP_NORESERVE, which mmap names only from Python 3.13
    pages = mmap.mmap(-1, 2 * elements, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.bfloat16)


def _brief(value):
    if isinstance(value, tuple) and len(value) > 2 and len(set(value)) == 1:
        return f"{len(value)}x{value[0]}"
    if isinstance(value, tuple) and len(value) > 8:
        return f"({value[0]},{value[1]},and-{len(value) - 2}-more)"
    return str(value).replace(" ", "").removeprefix("torch.")
