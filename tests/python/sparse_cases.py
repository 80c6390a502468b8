"""Batches for sparse attention, with NaN wherever nothing may be read."""

import dataclasses
import itertools
import math

import torch

import foveate
import sparse_oracle


@dataclasses.dataclass(frozen=True)
class Lengths:
    """A dense batch, with padding if the lengths differ, or a packed one with spare rows."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    packed: bool = False

    def shape(self, side):
        lengths = getattr(self, side)
        return (sum(lengths) + 5,) if self.packed else (len(lengths), max(lengths, default=0))

    def places(self, side):
        """Each sequence's rows, as an index of the tensors' first axes."""
        lengths = getattr(self, side)
        if self.packed:
            return [(slice(*pair),) for pair in itertools.pairwise(self._offsets(lengths))]
        return [(entry, slice(length)) for entry, length in enumerate(lengths)]

    def each(self):
        return zip(self.places("q"), self.places("k"), strict=True)

    def arguments(self):
        sides = {"q": self.q, "k": self.k}
        if self.packed:
            lists = {f"cu_seqlens_{side}": self._offsets(x) for side, x in sides.items()}
        else:
            lists = {f"seqlens_{side}": x for side, x in sides.items() if len(set(x)) > 1}
        return {name: torch.tensor(x, dtype=torch.int32) for name, x in lists.items()}

    def fill(self, side, tail, make):
        """A tensor whose padding is NaN."""
        whole = torch.full((*self.shape(side), *tail), math.nan)
        for place in self.places(side):
            whole[place] = make(whole[place].shape)
        return whole

    @staticmethod
    def _offsets(lengths):
        return [*itertools.accumulate(lengths, initial=2)]


def on(device, named):
    """The emulator's device is the CPU by another name, to which PyTorch would copy."""
    kind = torch.device(device).type
    return {name: x.to(kind) if torch.is_tensor(x) else x for name, x in named.items()}


def random_lists(shape, entries, generator):
    """Entries in any order, with repeats and holes. A third of the valid ones never appear."""
    lists = torch.randint(-1, entries + 2, shape, generator=generator)
    lists = lists.where(lists % 3 != 1, lists + 1)
    wild = torch.tensor([-1, -7, -(2**31), 2**31 - 1, 2**30])
    holes = wild[torch.randint(len(wild), shape, generator=generator)]
    lists = lists.where(torch.rand(shape, generator=generator) > 0.1, holes)
    lists[1::5, :, shape[-1] // 3 :] = -1
    lists[3::7] = -1
    return lists


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: Lengths
    heads: int = 4
    kv_heads: int = 2
    lists: int = 2
    dim: int = 64
    dim_v: int = 64
    keep: int = 70
    dtype: torch.dtype = torch.float16
    values: str = "own"  # or the keys' first columns: as a "view", or given by their "count"
    block: int = 1
    causal: bool = False
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    mass: bool = False
    index_dtype: torch.dtype = torch.int32
    mean: float = 0.0  # of the values

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def rules(self):
        return {x: getattr(self, x) for x in ("block", "causal", "scale", "softcap")}

    def inputs(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        lengths = self.lengths

        def noise(side, *tail):
            return lengths.fill(side, tail, lambda shape: torch.randn(shape, generator=generator))

        q, k = noise("q", self.heads, self.dim), noise("k", self.kv_heads, self.dim)
        v = noise("k", self.kv_heads, self.dim_v) + self.mean
        indices = torch.zeros(*lengths.shape("q"), self.lists, self.keep, dtype=torch.int64)
        for (queries, keys), len_k in zip(lengths.each(), lengths.k, strict=True):
            entries = -(-len_k // self.block)
            indices[queries] = random_lists(indices[queries].shape, entries, generator)
            named = sparse_oracle.named_keys(indices[queries], self.block, len_k, self.causal)
            unread = ~named.any(2).any(1).any(0)
            k[keys][unread] = v[keys][unread] = math.nan
        if self.index_dtype == torch.int64:  # Their low halves would name key 0.
            indices = indices.where(indices != 2**30, 2**32).where(indices != -7, -(2**32))

        inputs = {"q": q, "k": k, "v": v, "dout": noise("q", self.heads, self.dim_v)}
        inputs = {name: x.to(self.dtype) for name, x in inputs.items()}
        if self.values != "own":
            del inputs["v"]
        if self.sinks:
            inputs["sinks"] = torch.randn(self.heads, generator=generator) + 2
        return inputs | {"indices": indices.to(self.index_dtype), "dlse": noise("q", self.heads).mT}


def _leaves(inputs, cast=lambda x: x):
    learned = [name for name in ("q", "k", "v", "sinks") if name in inputs]
    return {name: cast(inputs[name]).detach().requires_grad_() for name in learned}


def _with_gradients(results, leaves, dout, dlse):
    outputs = (results["out"], results["lse"])
    gradients = torch.autograd.grad(
        outputs, [*leaves.values()], (dout, dlse), materialize_grads=True
    )
    named = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()} | named


def run(case, inputs, device, attend=foveate.sparse_attention, **options):
    inputs = on(device, inputs)
    leaves = _leaves(inputs)
    k = leaves["k"]
    v = {"own": leaves.get("v"), "view": k[..., : case.dim_v], "count": case.dim_v}[case.values]
    options = on(device, case.lengths.arguments() | case.rules() | options)
    options |= {"sinks": leaves.get("sinks"), "return_lse": True, "return_mass": case.mass}
    results = attend(leaves["q"], k, v, inputs["indices"], **options)
    named = dict(zip(("out", "lse", "mass"), results, strict=False))
    return _with_gradients(named, leaves, inputs["dout"], inputs["dlse"])


def evaluate(case, inputs, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    leaves = _leaves(inputs, lambda x: x.nan_to_num().to(wide if x.dim() == 1 else dtype))
    q, k = leaves["q"], leaves["k"]
    v = leaves.get("v", k[..., : case.dim_v])
    out = torch.zeros(inputs["dout"].shape, dtype=dtype) + 0 * q.sum()
    lse = torch.full(q.shape[:-1], -math.inf, dtype=wide) + 0 * q.sum()
    mass = torch.zeros(inputs["indices"].shape, dtype=wide)
    for queries, keys in case.lengths.each():
        out[queries], of_heads, mass[queries] = sparse_oracle.attend(
            *(q[queries], k[keys], v[keys], inputs["indices"][queries]),
            **case.rules(),
            sinks=leaves.get("sinks"),
        )
        lse[queries] = of_heads.T
    results = {"out": out, "lse": lse.mT} | ({"mass": mass} if case.mass else {})
    seeds = inputs["dout"].nan_to_num().to(dtype), inputs["dlse"].nan_to_num().to(wide)
    return _with_gradients(results, leaves, *seeds)


def check(case, device, inputs=None, **options):
    """Runs both passes, asserts that they are right, and returns their results."""
    inputs = inputs or case.inputs()
    results = run(case, inputs, device, **options)
    expected = (evaluate(case, inputs, dtype) for dtype in (torch.float64, case.dtype))
    sparse_oracle.assert_accurate(results, *expected)
    return results
