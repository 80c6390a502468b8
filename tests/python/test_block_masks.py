"""`create_block_mask` settles most blocks by bounds, and must agree with each of their scores."""

import random

import pytest
import torch

from flex_graphs import TABLE, Expression
from foveate import flex

LEN_Q, LEN_K = 75, 110
BLOCK_SIZES = (4, (3, 5), (1, 16), 200)
HIDDEN, PARTIAL, FULL = range(3)


def tables_for(device, generator):
    def rising(high, *shape):
        return torch.randint(high, shape, generator=generator).sort().values

    made = {
        "owners": rising(9, 2, LEN_K) << 35,
        "times": rising(30, LEN_K) / 4 - 3,
        "blocks": torch.rand(30, 30, generator=generator),
        "wholes": rising(50, TABLE) - 10,
        "truths": rising(2, TABLE).bool(),
    }
    return {name: x.to(device) for name, x in made.items()}


def many_parts(t, n, b, h, i, j):
    """More than are measured."""
    spans = [(i + k * n) // 7 == (j - k) // 9 for k in range(12)]
    return torch.stack(spans).any()


# Each takes the tables and a number from 1 to 40.
MASKS = {
    "window": lambda t, n, b, h, i, j: (j <= i + h) & (i - j < n),
    "either_way": lambda t, n, b, h, i, j: ((j - i).abs() > n) ^ ~(-(i + j) < -2 * n),
    "documents": lambda t, n, b, h, i, j: (t["owners"][b, i] == t["owners"][b, j]) | (j < n),
    "others": lambda t, n, b, h, i, j: t["owners"][h, i] != t["owners"][b, j],
    "wide_difference": lambda t, n, b, h, i, j: t["owners"][b, i] - t["owners"][b, j] > n << 32,
    "floats": lambda t, n, b, h, i, j: t["times"][i] - t["times"][j] < n / 20,
    "chosen_floats": lambda t, n, b, h, i, j: torch.where(i < j, t["times"][i], -1.0) < n / 20 - 1,
    "blocks": lambda t, n, b, h, i, j: (t["blocks"][i // 4, j // 4] < n / 40) & (j <= 2 * i),
    "quotient": lambda t, n, b, h, i, j: (i - j) // n == -1,
    "remainder": lambda t, n, b, h, i, j: (i - j) % (n + 9) < 12,
    "negative_divisor": lambda t, n, b, h, i, j: (i - j) // -n < (i + j) % (i // 20 + 30),
    "product": lambda t, n, b, h, i, j: (i - n) * (j - 50) > 200 - 10 * n,
    "extremes": lambda t, n, b, h, i, j: torch.minimum(i, j) + n > torch.maximum(i, 100 - j),
    "choice": lambda t, n, b, h, i, j: torch.where(i < j, i + n, j - i) > 20,
    "casts": lambda t, n, b, h, i, j: ((i - j).long().clamp(min=n) - n).bool().int() + (i < j) > 0,
    "wrapped_sum": lambda t, n, b, h, i, j: i + j + (2**31 - 3 * n) > 0,
    "wrapped_product": lambda t, n, b, h, i, j: (i - j) * (n << 24) >= 0,
    "wrapped_cast": lambda t, n, b, h, i, j: ((i - j).long() * (n << 24)).int() < 0,
    "lowest_int": lambda t, n, b, h, i, j: ((i - j - n).clamp(min=0) + -(2**31)).abs() < 0,
    "one_side": lambda t, n, b, h, i, j: j // n % 2 == b,
    "neither_side": lambda t, n, b, h, i, j: b + n % 2 > h,
    "many_parts": many_parts,
}


def states_by_score(mask_mod, sizes, device):
    shape = (2, 2, LEN_Q, LEN_K)
    places = torch.meshgrid(
        [torch.arange(n, dtype=torch.int32, device=device) for n in shape], indexing="ij"
    )
    kept = torch.vmap(mask_mod)(*[x.flatten() for x in places]).reshape(shape)
    kept = torch.nn.functional.pad(kept, (0, -LEN_K % sizes[1], 0, -LEN_Q % sizes[0]))
    blocks = kept.unflatten(3, (-1, sizes[1])).unflatten(2, (-1, sizes[0])).transpose(3, 4)
    return blocks.flatten(4).any(4).int() + blocks.flatten(4).all(4).int()


def states_in(mask):
    def listed(counts, indices):
        valid = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
        return torch.zeros_like(indices).scatter(-1, indices.long(), valid.int())

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    return PARTIAL * partial + FULL * listed(mask.full_kv_num_blocks, mask.full_kv_indices)


def check(mask_mod, block_size, device):
    mask = flex.create_block_mask(mask_mod, 2, 2, LEN_Q, LEN_K, device, block_size)
    expected = states_by_score(mask_mod, mask.BLOCK_SIZE, device)
    torch.testing.assert_close(states_in(mask), expected)
    return set(expected.unique().tolist())


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_under_several_numbers(device, name):
    met = set()
    for seed, block_size in enumerate(BLOCK_SIZES):
        tables = tables_for(device, torch.Generator().manual_seed(seed))
        number = random.Random(f"{name}{seed}").randint(1, 40)
        met |= check(lambda *at, t=tables, n=number: MASKS[name](t, n, *at), block_size, device)
    assert met == {HIDDEN, PARTIAL, FULL}


@pytest.mark.cpu_only
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_masks(device, first):
    for seed in range(first, first + 50):
        tables = tables_for(device, torch.Generator().manual_seed(seed))
        check(lambda *at, s=seed, t=tables: Expression(s, t, at).truth(), 3 + seed % 2, device)


def test_a_million_tokens_need_no_look_at_each_score(device):
    length, size = 1 << 20, 4096
    owners = torch.arange(length, device=device) // (3 * size)

    def documents(b, h, i, j):
        return (j <= i) & (owners[i] == owners[j])

    mask = flex.create_block_mask(documents, None, None, length, length, device, size)
    rows = torch.arange(length // size, device=device)
    assert (mask.kv_num_blocks == 1).all()
    assert torch.equal(mask.kv_indices[0, 0, :, 0].long(), rows)
    assert torch.equal(mask.full_kv_num_blocks[0, 0].long(), rows % 3)
