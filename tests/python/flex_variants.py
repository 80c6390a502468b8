"""Kinds of attention that people write for FlexAttention, as variants for `flex_oracle.Case`."""

import math

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, and_masks, or_masks


def is_causal(b, h, i, j):
    return i >= j


def causal(case, t):
    return None, is_causal


def dilated_window(case, t):
    def mask(b, h, i, j):
        distance = torch.abs(i - j)
        return (distance <= 70) & (distance % 3 == 0)

    return None, mask


def prefix_and_documents(case, t):
    """Each sequence has its own prefix, and its own packed documents."""
    prefixes = t.integers(case.len_k // 2, case.batch)
    documents = (t.integers(60, case.batch, max(case.len_q, case.len_k)) == 0).cumsum(1)
    inside = or_masks(is_causal, lambda b, h, i, j: j < prefixes[b])
    return None, and_masks(inside, lambda b, h, i, j: documents[b, i] == documents[b, j])


def neighbourhood(case, t):
    """A square about each pixel, which stays whole at the image's edges."""
    width = 20
    height = max(case.len_q, case.len_k) // width

    def mask(b, h, i, j):
        centre_x, centre_y = (i % width).clamp(2, width - 3), (i // width).clamp(2, height - 3)
        return ((centre_x - j % width).abs() <= 2) & ((centre_y - j // width).abs() <= 2)

    return None, mask


def morton_tiles(case, t):
    def odd_bits(x):
        x = (x >> 1) & 0x55
        x = (x | x >> 1) & 0x33
        return (x ^ x >> 2) & 0x0F

    return None, lambda b, h, i, j: ~((odd_bits(i) - odd_bits(j)).abs() > 1 << h)


def image_spans(case, t):
    """Tokens of one image see each other. The spans lie along a short axis, which is reduced."""
    starts = t.fixed(torch.tensor([[10, 90, 150], [0, 130, 170]]))
    ends = starts + 25

    def mask(b, h, i, j):
        first, last = starts[b % 2], ends[b % 2]
        return (j <= i) | ((first <= i) & (i < last) & (first <= j) & (j < last)).any()

    return None, mask


def blind_rows(case, t):
    """Whole tiles of queries see nothing, and no query of head 0 sees the first keys."""
    return None, lambda b, h, i, j: (i >= 140) & ((h > 0) | (j >= 130))


def listed_blocks(case, t):
    """Narrow lists in no order, with rubbish past their counts, and no mask_mod."""
    size = case.block_size
    rows, columns = -(-case.len_q // size), -(-case.len_k // size)
    indices = t.normal(1, case.heads, rows, columns).argsort(-1)[..., :3].int()
    counts = t.integers(4, 1, case.heads, rows).int()
    indices = t.fixed(indices).where(torch.arange(3, device=t.device) < counts[..., None], 1 << 20)
    lengths = (case.len_q, case.len_k)
    return None, BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=size, seq_lengths=lengths, compute_q_blocks=False
    )


def lists_against_the_mask(case, t):
    """Full blocks ignore the mask_mod, and unlisted ones are hidden whatever it says."""
    rows, columns = (
        -(-n // size) for n, size in zip((case.len_q, case.len_k), case.block_size, strict=True)
    )
    order = t.fixed(t.normal(case.batch, 1, rows, columns).argsort(-1).int())
    counts = t.fixed(torch.full((case.batch, 1, rows), columns // 3, dtype=torch.int32))
    return None, BlockMask.from_kv_blocks(
        *(counts, order, counts, order.flip(-1), case.block_size),
        mask_mod=lambda b, h, i, j: (i + j) % 3 != 0,
        seq_lengths=(case.len_q, case.len_k),
        compute_q_blocks=False,
    )


def alibi(case, t):
    def score_mod(score, b, h, i, j):
        return score + torch.exp2(-((h + 1) * 8.0 / case.heads)) * (j - i)

    return score_mod, is_causal


def softcap(case, t):
    return lambda score, b, h, i, j: 3 * torch.tanh(score / 3), None


def relative_table(case, t):
    table = t.learned("table", t.normal(case.heads, 33))
    return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-16, 16) + 16], None


def log_buckets(case, t):
    """T5's buckets, in a table that is bfloat16 and indexed from its end."""
    table = t.learned("table", t.normal(12, case.heads, dtype=torch.bfloat16))

    def score_mod(score, b, h, i, j):
        distance = i - j
        far = 4 + (torch.log(distance / 4.1) / math.log(1.9)).long()
        score += table[-1 - torch.where(distance < 4, distance, far), h]
        return score

    return score_mod, is_causal


def decay(case, t):
    """One tensor, read both by query and by key."""
    gates = -t.normal(case.batch, case.heads, max(case.len_q, case.len_k)).abs().mul(0.05).cumsum(2)
    gates = t.learned("gates", gates)
    return lambda score, b, h, i, j: score + gates[b, h, i] - gates[b, h, j], is_causal


def graph_distances(case, t):
    distances = t.integers(6, case.batch, case.len_q, case.len_k).to(torch.int8)
    spatial = t.learned("spatial", t.normal(case.heads, 6))
    return lambda score, b, h, i, j: score + spatial[h, distances[b, i, j].int()], None


def pair_bias(case, t):
    bias = t.learned("bias", t.normal(1, case.heads, case.len_k, case.len_q))
    return lambda score, b, h, i, j: score + bias.mT[0, h, i, j], None


def temperature(case, t):
    """A learned 0-d tensor, part of whose function runs in PyTorch."""
    logarithm = t.learned("logarithm", torch.tensor(0.3))
    return lambda score, b, h, i, j: score * logarithm.exp() / (1 + h), is_causal


def gated(case, t):
    alpha = t.learned("alpha", t.normal(case.heads, case.len_q))
    delta = t.learned("delta", t.normal(case.heads, case.len_k))

    def score_mod(score, b, h, i, j):
        return functional.gelu(score) + functional.logsigmoid(alpha[h, i] * delta[h, j])

    return score_mod, None


def singular_where_hidden(case, t):
    """The score, its derivative and the gain's are infinite or NaN wherever the mask hides them."""
    gain = t.learned("gain", t.normal(case.heads))

    def score_mod(score, b, h, i, j):
        return score / torch.sqrt(i - j) + gain[h] * torch.log(i - j)

    return score_mod, lambda b, h, i, j: i > j


def masks_by_score(case, t):
    def score_mod(score, b, h, i, j):
        return torch.where((i // 50 == j // 50) & (i % 7 != 0), score, -math.inf)

    return score_mod, None


def positions_in_space(case, t):
    points = t.fixed(t.normal(max(case.len_q, case.len_k), 3))

    def score_mod(score, b, h, i, j):
        apart = points[i] - points[j]
        return score - torch.dot(apart, apart).sqrt()

    return score_mod, None
