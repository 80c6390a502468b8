"""Masks and biases as plain data, and seeded tensors for them."""

import dataclasses
import math

import torch

BLOCK = 256  # no smaller than any kernel's tile, so that blocks give empty and full tiles


@dataclasses.dataclass(frozen=True)
class Plane:
    axes: str = "bhqk"  # batch, heads, queries, keys; "g" is the KV heads, and "1" broadcasts
    hides: str = "scattered"  # or "nothing", "blocks", "documents"
    layout: str = "contiguous"  # or "padded" to aligned rows, "shifted" by one, "transposed"
    fp32: bool = False  # of a bias; else it has the queries' dtype

    def __str__(self):
        details = [getattr(self, name) for name in ("axes", "hides", "layout")]
        return "-".join([*details, "fp32"] if self.fp32 else details)

    def mask(self, case, generator):
        shape = self._shape(case)
        return _PATTERNS[self.hides](shape, generator).reshape(shape[4 - len(self.axes) :])

    def bias(self, case, generator):
        """Hides keys in both ways, and has NaN past the lengths where no sequence shares it."""
        dtype = torch.float32 if self.fp32 else case.dtype
        shape = self._shape(case)
        bias = torch.randn(shape, generator=generator).to(dtype)
        hidden = ~_PATTERNS[self.hides](shape, generator)
        bias[hidden] = -math.inf
        bias[hidden & (torch.rand(shape, generator=generator) < 0.5)] = torch.finfo(dtype).min
        if "b" in self.axes:
            for index, (_, queries, keys) in enumerate(case.sequences()):
                if "q" in self.axes:
                    bias[index, :, queries.stop - queries.start :] = math.nan
                if "k" in self.axes:
                    bias[index, :, :, keys.stop - keys.start :] = math.nan
        return bias.reshape(shape[4 - len(self.axes) :])

    def laid_out(self, tensor):
        if self.layout == "contiguous":
            return tensor
        if self.layout == "transposed":
            return tensor.mT.contiguous().mT
        *outer, width = tensor.shape
        shift = {"padded": 0, "shifted": 1}[self.layout]
        filler = math.nan if tensor.is_floating_point() else True
        wider = tensor.new_full((*outer, width // 16 * 16 + 32), filler)
        return wider[..., shift : shift + width].copy_(tensor)

    def _shape(self, case):
        sizes = {
            "b": len(case.spans_q),
            "h": case.heads,
            "g": case.kv_heads,
            "q": max(case.spans_q, default=0),
            "k": max(case.spans_k, default=0),
            "1": 1,
        }
        return [sizes[axis] for axis in self.axes.rjust(4, "1")]


def _nothing(shape, _):
    return torch.ones(shape, dtype=torch.bool)


def _scattered(shape, generator):
    """Also hides whole rows and columns, and the start of a row, which leaves it no maximum."""
    keep = torch.rand(shape, generator=generator) < 0.7
    keep[:1, :1, :1, :1] = True
    keep[:, :, 2::67] = False
    keep[:, :, :, 3::61] = False
    keep[:, :, 5::31, : shape[3] * 3 // 4] = False
    return keep


def _blocks(shape, generator):
    """Empty, full and scattered blocks in turn, so that each kind comes first and last in a row."""
    batch, heads, queries, keys = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    kind = (batch + heads + queries // BLOCK + keys // BLOCK) % 3
    return (kind == 1) | ((kind == 2) & (torch.rand(shape, generator=generator) < 0.5))


def _documents(shape, generator):
    """Squares along the diagonal, whose edges fall anywhere."""
    starts = torch.rand(*shape[:2], max(shape[2:]), generator=generator) < 1 / 150
    document = starts.cumsum(-1)
    return document[..., -shape[2] :, None] == document[..., None, -shape[3] :]


_PATTERNS = {
    "nothing": _nothing,
    "scattered": _scattered,
    "blocks": _blocks,
    "documents": _documents,
}
