"""FlexAttention computed densely by PyTorch, and the accuracy promise against it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import BlockMask

import dropout
from foveate import flex
from harness import ERROR_FACTORS, fixed_dropout_state, unit_of_rounding

DROPOUT_STATE = (0x1234_5678_9ABC, 77)


@dataclasses.dataclass(frozen=True)
class Case:
    """`variant(case, tensors)` gives a score_mod and a mask, which is a mask_mod or a BlockMask."""

    variant: Callable
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    len_q: int = 200
    len_k: int = 200
    dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    block_size: int | tuple[int, int] = 128
    dropout: float = 0.0
    gradients: bool = True

    def __str__(self):
        return getattr(self.variant, "__name__", str(self.variant))


class Tensors:
    """Gives a variant the same tensors each time it is built, for the library or the oracle."""

    def __init__(self, device, dtype=None):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(5)
        self.leaves = {}

    def fixed(self, tensor):
        wide = self.dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, wide or tensor.dtype)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(dtype)

    def integers(self, end, *shape):
        return self.fixed(torch.randint(end, shape, generator=self.generator))

    def learned(self, name, tensor):
        self.leaves[f"d{name}"] = self.fixed(tensor).requires_grad_()
        return self.leaves[f"d{name}"]


def inputs_of(case, device):
    """q, k, v, and the gradients of the output and the LSE."""
    tensors = Tensors(device)
    tensors.generator.manual_seed(6)
    sides = [(case.heads, case.len_q), *[(case.kv_heads, case.len_k)] * 2, (case.heads, case.len_q)]
    matrices = [tensors.normal(case.batch, *side, case.dim, dtype=case.dtype) for side in sides]
    return [x.to(device) for x in (*matrices, tensors.normal(case.batch, *sides[0]))]


def run(case, device, attend=flex.flex_attention, **options):
    """Returns out, lse and the gradients."""
    tensors = Tensors(device)
    score_mod, mask = case.variant(case, tensors)
    if mask is not None and not isinstance(mask, BlockMask):
        shape = (case.batch, case.heads, case.len_q, case.len_k)
        mask = flex.create_block_mask(mask, *shape, device, case.block_size)
    *inputs, dout, dlse = inputs_of(case, device)
    inputs = [x.requires_grad_(case.gradients) for x in inputs]
    state = torch.tensor(DROPOUT_STATE, device=device) if case.dropout else None
    options |= {"enable_gqa": True, "return_lse": True, "dropout": case.dropout}
    with fixed_dropout_state(state):
        out, lse = attend(*inputs, score_mod, mask, **options)
    return _with_gradients(case, out, lse, inputs, tensors.leaves, (dout, dlse))


def check(case, device, **options):
    results = run(case, device, **options)
    exact, plain = _expected(case, device)
    faults = [_fault(case, name, got, exact, plain) for name, got in results.items()]
    assert not any(faults), "\n".join([f"wrong results for {case!r}", *filter(None, faults)])
    return results


def dense_mask(mask_mod, shape, device):
    places = [x.flatten() for x in _places(shape, device)]
    with _default_dtype(torch.float64):
        return torch.vmap(mask_mod)(*places).bool().reshape(shape)


@functools.lru_cache(maxsize=2)
def _expected(case, device):
    return _evaluate(case, device, torch.float64), _evaluate(case, device, case.dtype)


def _evaluate(case, device, dtype):
    """In the inputs' dtype this is plain PyTorch, which applies the functions in fp32."""
    wide = torch.promote_types(dtype, torch.float32)
    tensors = Tensors(device, wide)
    score_mod, mask = case.variant(case, tensors)
    *inputs, dout, dlse = inputs_of(case, device)
    inputs = [x.to(dtype).requires_grad_(case.gradients) for x in inputs]
    q, k, v = (x.repeat_interleave(case.heads // x.size(1), 1) for x in inputs)
    scores = _product(q, k.mT).to(wide) / math.sqrt(case.dim)

    # The function meets only the visible scores, so what it gives elsewhere can't matter.
    places = _visible(mask, scores.shape, device).nonzero(as_tuple=True)
    shown = scores[places]
    if score_mod is not None:
        with _default_dtype(wide):
            shown = torch.vmap(score_mod)(shown, *places).to(wide) + 0 * shown
    logits = torch.full_like(scores, -math.inf).index_put(places, shown)
    blind = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0).to(dtype)
    if case.dropout:
        shape = (range(case.batch), case.heads, case.len_q, case.len_k)
        kept = torch.from_numpy(dropout.kept(case.dropout, DROPOUT_STATE, *shape)).to(device)
        weights = weights * kept / (1 - dropout.realised(case.dropout))
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    leaves = tensors.leaves | {"dlogits": shown}
    return _with_gradients(case, _product(weights, v), lse, inputs, leaves, (dout, dlse))


def _with_gradients(case, out, lse, inputs, leaves, seeds):
    results = {"out": out.detach(), "lse": lse.detach()}
    if not case.gradients:
        return results
    leaves = dict(zip(("dq", "dk", "dv"), inputs, strict=True)) | leaves
    seeds = [seed.to(x.dtype) for seed, x in zip(seeds, (out, lse), strict=True)]
    gradients = torch.autograd.grad((out, lse), [*leaves.values()], seeds, materialize_grads=True)
    return results | dict(zip(leaves, gradients, strict=True))


def _visible(mask, shape, device):
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    if not isinstance(mask, BlockMask):
        return dense_mask(mask, shape, device)
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, mask.BLOCK_SIZE, shape)
    visible = partial & dense_mask(mask.mask_mod, shape, device)
    if mask.full_kv_indices is None:
        return visible
    return visible | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, mask.BLOCK_SIZE, shape)


def _listed(counts, indices, block_size, shape):
    rows, columns = (
        torch.arange(length, device=counts.device) // size
        for length, size in zip(shape[2:], block_size, strict=True)
    )
    counted = torch.arange(indices.size(-1), device=counts.device) < counts[..., None]
    named = ((indices[..., None] == columns) & counted[..., None]).any(-2)
    return named[:, :, rows].expand(shape)


def _places(shape, device):
    return torch.meshgrid(*(torch.arange(size, device=device) for size in shape), indexing="ij")


def _product(a, b):
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


@contextlib.contextmanager
def _default_dtype(dtype):
    """That of a quotient of integers."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _fault(case, name, got, exact, plain):
    want = exact[name]
    if got.shape != want.shape:
        return f"{name} has shape {tuple(got.shape)}, not {tuple(want.shape)}"
    if got.numel() == 0:
        return None

    def error_of(tensor):
        errors = (tensor.double() - want).abs().masked_fill(tensor == want, 0)
        return errors.nan_to_num(math.inf, posinf=math.inf).max().item()

    size = want.abs().nan_to_num(posinf=0).max().item()
    if name not in ERROR_FACTORS:
        # A tensor's gradient is a sum that may cancel, of terms that are each rounded.
        size = max(size, exact["dlogits"].norm().item() / math.sqrt(got.numel()))
    dtype = got.dtype if name == "lse" or case.dtype == torch.float32 else case.dtype
    unit = unit_of_rounding(size, dtype)
    tolerance = ERROR_FACTORS.get(name, ERROR_FACTORS["dbias"]) * error_of(plain[name]) + unit
    if error_of(got) <= tolerance < math.inf:
        return None
    return f"{name} is off by {error_of(got):.3g}, against a tolerance of {tolerance:.3g}"
