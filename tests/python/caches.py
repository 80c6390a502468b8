"""Problems with a KV cache as plain data, and the calls that they make."""

import dataclasses
import math

import torch

import foveate
from cases import Case

FP8 = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class CacheCase(Case):
    """`spans_k` are the sequences' keys after the append."""

    append: bool = False
    len_new: int | None = None  # in a dense batch; the default is as many as there are queries
    spare: int = 70  # slots beyond the longest sequence's
    page_size: int | None = None
    pages: int | None = None  # the default is two more than are needed
    freed: bool = False  # the pages before the first live key are gone
    rows: bool = False  # cache_rows picks from a larger cache or table
    leftpad: tuple[int, ...] | None = None
    heads_first: bool = False  # in the cache's memory
    rotary_dim: int = 0
    interleaved: bool = False
    rotary_fp32: bool = False
    fp8: str | None = None  # the scales' axes: "bg", "g", or "" for no scales
    fp8_q: bool = False  # the queries are FP8 too
    fnuz: bool = False  # its FP8 is AMD's form
    layout: str = "aligned"  # or "tight" rows, "shifted" by one element, or "columns-first"
    latent: bool = False  # the values are the keys' first columns
    rope_dim: int = 0  # the queries' last columns, which are given as q_rope

    def appended(self):
        if not self.append:
            return [0 for _ in self.spans_q]
        return [n if self.len_new is None else self.len_new for n in self.spans_q]

    def call(self, device="cpu"):
        """Random values, the same on every device, with NaN in every slot that holds no key."""
        inputs = self.inputs()
        generator = torch.Generator().manual_seed(self.seed + 1)
        pads = self.leftpad or [0 for _ in self.spans_k]
        used = [
            pad + n - new for pad, n, new in zip(pads, self.spans_k, self.appended(), strict=True)
        ]
        capacity = max((pad + n for pad, n in zip(pads, self.spans_k, strict=True)), default=0)
        capacity += self.spare

        tensors = {"q": inputs.q, "cache_seqlens": _int32(used), **inputs.rules}
        if self.packed:
            tensors["cu_seqlens_q"] = inputs.indices["cu_seqlens_q"]
        if self.leftpad:
            tensors["leftpad"] = _int32(pads)
        tensors |= self._new_keys(inputs.q, generator) | self._tables(capacity, generator)
        addresses, shape = self._addresses(pads, capacity, generator)
        sides = "k" if self.latent else "kv"
        storage = {side: self._blank(shape, getattr(inputs, side).size(-1)) for side in sides}

        call = Call(self, tensors | addresses, storage)
        for index, (entry, _, keys) in enumerate(self.sequences()):
            present, slots = call.slots(index, pads[index], used[index])
            for side in sides:
                old = self.batched(getattr(inputs, side))[entry, keys][: len(present)][present]
                call.cache(side)[slots] = old.float() / call.scale(side, index)
        narrow = torch.float8_e4m3fnuz if self.fnuz else FP8
        dtype = self.dtype if self.fp8 is None else narrow
        call.storage = {side: x.to(dtype) for side, x in storage.items()}
        if self.fp8_q:
            call.tensors["q"] = (inputs.q / call.query_scales()).to(narrow)
        return call.copy(device)

    def _new_keys(self, q, generator):
        if not self.append:
            return {}
        rows = q.shape[:-2] if self.len_new is None else (len(q), self.len_new)
        dims = {"k": self.dim} | ({} if self.latent else {"v": self.dim_v or self.dim})
        return {
            side: torch.randn(*rows, self.kv_heads, dim, generator=generator).to(self.dtype)
            for side, dim in dims.items()
        }

    def _tables(self, capacity, generator):
        tables = {}
        if self.rotary_dim:
            shape = (capacity + 8, self.rotary_dim // 2)
            angles = 2 * math.pi * torch.rand(shape, generator=generator)
            dtype = torch.float32 if self.rotary_fp32 else self.dtype
            tables |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
        if self.fp8:
            shape = (len(self.spans_q), self.kv_heads)[-len(self.fp8) :]
            for name in ("k_scale", "v_scale", *["q_scale"] * self.fp8_q):
                tables[name] = 0.02 + 0.05 * torch.rand(shape, generator=generator)
            if self.latent:
                tables["v_scale"] = tables["k_scale"]
        return tables

    def _addresses(self, pads, capacity, generator):
        """Returns the tensors that locate the keys, and the sizes of the cache's first two axes."""
        batch = len(self.spans_q)
        row_count = batch + 3 if self.rows else batch
        rows = torch.randperm(row_count, generator=generator)[:batch]
        addresses = {"cache_rows": rows.int()} if self.rows else {}
        if self.page_size is None:
            return addresses, (row_count, capacity)

        size = self.page_size
        needed = torch.zeros(row_count, -(-capacity // size), dtype=torch.bool)
        for index, (pad, length) in enumerate(zip(pads, self.spans_k, strict=True)):
            first = pad + self._first_live_key(index) if self.freed else 0
            needed[
                rows[index] if self.rows else index, first // size : -(-(pad + length) // size)
            ] = True
        page_count = self.pages or int(needed.sum()) + 2
        table = torch.full(needed.shape, -1, dtype=torch.int32)
        table[needed] = torch.randperm(page_count, generator=generator)[: needed.sum()].int()
        return addresses | {"page_table": table}, (page_count, size)

    def _first_live_key(self, index):
        position = self.spans_k[index] - self.spans_q[index]
        bounds = [0]
        if self.window:
            bounds.append(position - self.window[0])
        if self.chunk:
            bounds.append(position // self.chunk * self.chunk)
        return min(max(bounds), self.spans_k[index] - self.appended()[index])

    def _blank(self, shape, dim):
        """Has a guard entry at each end."""
        padding = {"aligned": -dim % 16, "shifted": 16 + -dim % 16}.get(self.layout, 0)
        entries, slots, pitch = shape[0] + 2, shape[1], dim + padding
        if self.layout == "columns-first":
            return torch.full((entries, self.kv_heads, dim, slots), math.nan).permute(0, 3, 1, 2)
        if self.heads_first:
            return torch.full((entries, self.kv_heads, slots, pitch), math.nan).transpose(1, 2)
        return torch.full((entries, slots, self.kv_heads, pitch), math.nan)


@dataclasses.dataclass
class Call:
    case: CacheCase
    tensors: dict[str, torch.Tensor]  # keyword arguments of foveate.attention_with_cache
    storage: dict[str, torch.Tensor]  # the memory in and around the caches

    def copy(self, device):
        tensors, storage = (
            {name: x.to(device, copy=True) for name, x in group.items()}
            for group in (self.tensors, self.storage)
        )
        return Call(self.case, self.case.laid_out(tensors), storage)

    def cache(self, side):
        dim = self.case.dim if side == "k" else self.case.dim_v or self.case.dim
        return self.inside(self.storage["k" if self.case.latent else side], dim)

    def inside(self, storage, dim):
        first = int(self.case.layout == "shifted")
        return storage[1:-1, ..., first : first + dim]

    def arguments(self):
        caches = {"k_cache": self.cache("k"), "v_cache": self.cache("v")}
        pairing = {"rotary_interleaved": True} if self.case.interleaved else {}
        return self.tensors | self._query_parts() | caches | self.case.rules() | pairing

    def _query_parts(self):
        """Their strides differ, and NaN lies around each."""
        if self.case.rope_dim == 0:
            return {}
        q, parts = self.tensors["q"], {}
        first, last = q.split([self.case.dim - self.case.rope_dim, self.case.rope_dim], -1)
        for name, part, margin in (("q", first, 16), ("q_rope", last, 32)):
            pitch = 2 * margin + part.size(-1) + -part.size(-1) % 16
            wide = torch.full((*q.shape[:-1], pitch), math.nan, device=q.device).to(q.dtype)
            parts[name] = wide[..., margin : margin + part.size(-1)].copy_(part)
        return parts

    def run(self, **changes):
        """Returns out and lse by name. Never waits for a GPU."""
        arguments = self.arguments() | changes
        if self.case.summarized:
            arguments["mask"] = foveate.summarize_mask(arguments["mask"])
        out, lse = foveate.attention_with_cache(**arguments, return_lse=True)
        return {"out": out, "lse": lse}

    def slots(self, index, begin, end):
        """Says which of a sequence's slots exist, and gives an index of those into a cache."""
        row = int(self.tensors["cache_rows"][index]) if self.case.rows else index
        slots = torch.arange(begin, end)
        entries = torch.full_like(slots, row)
        if self.case.page_size is not None:
            entries = self.tensors["page_table"][row, slots // self.case.page_size].long()
            slots = slots % self.case.page_size
        present = entries >= 0
        return present, (entries[present], slots[present])

    def scale(self, side, index):
        """Broadcasts against a sequence's (keys, kv_heads, dim)."""
        scales = self.tensors.get(f"{side}_scale", torch.ones(1))
        return scales.expand(len(self.case.spans_q), self.case.kv_heads)[index, :, None]

    def query_scales(self):
        """Broadcasts against q."""
        case = self.case
        scales = torch.ones(*self.tensors["q"].shape[:-1], 1)
        for index, (entry, queries, _) in enumerate(case.sequences()):
            each_head = self.scale("q", index).repeat_interleave(case.heads // case.kv_heads, 0)
            case.batched(scales)[entry, queries] = each_head
        return scales


def decode(lengths, len_q=1, causal=True, **fields):
    """A dense batch of queries."""
    lengths = tuple(lengths)
    return CacheCase((len_q,) * len(lengths), lengths, used_k=lengths, causal=causal, **fields)


def mixed(queries, lengths, causal=True, **fields):
    """A packed batch of queries."""
    return CacheCase(tuple(queries), tuple(lengths), packed=True, causal=causal, **fields)


def _int32(values):
    return torch.tensor(values, dtype=torch.int32)
