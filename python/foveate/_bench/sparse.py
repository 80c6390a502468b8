"""The GPU suite `sparse`: attention over lists of keys and its indexer, at DeepSeek-V3.2's dims."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import foveate
from foveate._bench import vllm_ops
from foveate._bench.clocks import Clock, gpu_clock
from foveate._bench.race import REFERENCE, Forwards, race, race_backward
from foveate._bench.results import OURS, Case, Timings

DIM, DIM_V = 576, 512
INDEX_DIM = 128
_SLICE = 32  # the queries whose keys the reference gathers at once
_CHECKED_LISTS = 16


@dataclass(frozen=True)
class Shape:
    queries: int
    keys: int
    heads: int
    keep: int = 2048

    def __str__(self) -> str:
        return f"q{self.queries} s{self.keys} h{self.heads} keep{self.keep}"


def sparse(device: torch.device) -> list[Case]:
    prompts = [Shape(4096, 32768, heads) for heads in (128, 64, 16)]
    return [
        *(forward_case(shape, device, gpu_clock) for shape in (*prompts, Shape(128, 131072, 128))),
        *(backward_case(shape, device, gpu_clock) for shape in prompts),
        top_keys_case(Shape(4096, 32768, 64), device, gpu_clock),
    ]


def forward_case(shape: Shape, device: torch.device, clock: Clock) -> Case:
    def measure() -> Timings:
        q, k, lists = _operands(shape, device)
        contenders = dict(_forwards(q, k, lists))
        if vllm_ops.available(vllm_ops.FLASHMLA, device):
            op = vllm_ops.op(vllm_ops.FLASHMLA, "sparse_prefill_fwd")
            call = partial(op, q=q[0], kv=k[0], indices=lists[0], sm_scale=DIM**-0.5, d_v=DIM_V)
            contenders = {"flashmla": lambda: call()[0], **contenders}
        return race(contenders, clock)

    return Case("sparse.fwd", str(shape), measure, "TFLOP/s", _teraflop(shape, DIM + DIM_V))


def backward_case(shape: Shape, device: torch.device, clock: Clock) -> Case:
    def measure() -> Timings:
        q, k, lists = _operands(shape, device)
        inputs = (q.requires_grad_(), k.requires_grad_())
        return race_backward(_forwards(q, k, lists), inputs, clock)

    return Case("sparse.bwd", str(shape), measure, "TFLOP/s", _teraflop(shape, 3 * DIM + 2 * DIM_V))


def top_keys_case(shape: Shape, device: torch.device, clock: Clock) -> Case:
    """Rounding may swap two keys of nearly equal score, so lists are compared by their scores."""

    def measure() -> Timings:
        q = _noise(device, shape.queries, shape.heads, INDEX_DIM)
        k = _noise(device, shape.keys, 1, INDEX_DIM)
        weights = _noise(device, shape.queries, shape.heads).float()
        select = partial(foveate.top_keys, q, k, weights, shape.keep)
        scores = last_scores(q, k, weights, _CHECKED_LISTS)
        contenders = {
            OURS: lambda: scores_of(select()[0, -_CHECKED_LISTS:, 0], scores),
            REFERENCE: lambda: scores.topk(shape.keep).values,
        }
        return race(contenders, lambda _: clock(select))

    pairs = shape.queries * (shape.keys - (shape.queries - 1) / 2)
    work = 2 * pairs * shape.heads * INDEX_DIM / 1e12
    return Case("sparse.top_keys", str(shape), measure, "TFLOP/s", work)


def plain_attention(q: Tensor, k: Tensor, lists: Tensor) -> Tensor:
    """In fp32, on q (queries, heads, DIM), k (keys, DIM) and lists (queries, keep)."""
    keys = k[lists].float()
    logits = (q.float() @ keys.mT * DIM**-0.5).masked_fill(lists[:, None] < 0, -torch.inf)
    return torch.softmax(logits, -1) @ keys[..., :DIM_V]


def last_scores(q: Tensor, k: Tensor, weights: Tensor, count: int) -> Tensor:
    """The indexer's causal scores, in fp32, for the last queries of a batch of one."""
    products = q[0, -count:].float() @ k[0, :, 0].float().T
    scores = (weights[0, -count:, None] @ products.relu())[:, 0]
    later = torch.ones_like(scores, dtype=torch.bool).triu(scores.size(1) - len(scores) + 1)
    return scores.masked_fill(later, -torch.inf)


def scores_of(lists: Tensor, scores: Tensor) -> Tensor:
    """From the highest down, as `topk` gives them. The lists must have no -1."""
    return scores.gather(-1, lists.long()).sort(descending=True).values


def _noise(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(1, *shape, dtype=torch.bfloat16, device=device)


def _operands(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    lists = torch.rand(1, shape.queries, 1, shape.keys, device=device).topk(shape.keep).indices
    q, k = _noise(device, shape.queries, shape.heads, DIM), _noise(device, shape.keys, 1, DIM)
    return q, k, lists.int()


def _forwards(q: Tensor, k: Tensor, lists: Tensor) -> Forwards:
    def reference() -> Tensor:
        keys = k[0, :, 0].float()  # so that its gradient is summed in fp32
        slices = zip(q[0].split(_SLICE), lists[0, :, 0].split(_SLICE), strict=True)
        outs = [checkpoint(plain_attention, x, keys, y, use_reentrant=False) for x, y in slices]
        return torch.cat(outs)[None].to(q.dtype)

    return {OURS: partial(foveate.sparse_attention, q, k, DIM_V, lists), REFERENCE: reference}


def _teraflop(shape: Shape, columns: int) -> float:
    return 2 * shape.queries * shape.heads * shape.keep * columns / 1e12
