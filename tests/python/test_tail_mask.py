"""A mask over a sequence's last keys, against the same mask laid over all of them."""

import pytest
import torch

import foveate
from cache_oracle import assert_appended, expect_of
from caches import decode, mixed
from harness import assert_all
from planes import Plane

PAGED = {"append": True, "page_size": 16}
CASES = {
    "decode": decode((70, 300, 131), len_q=4, heads=4, kv_heads=2, **PAGED),
    "across-blocks": decode((150, 260), len_q=40, leftpad=(3, 20), softcap=20.0, splits=2),
    "fewer-keys-than-queries": decode((3, 90), len_q=6, causal=False),
    "mixed": mixed((1, 140, 0, 5), (70, 300, 9, 131), **PAGED),
    "fp8-window": decode((70, 300), len_q=8, fp8="g", window=(100, 0), **PAGED),
    "latent": decode(
        (70, 200), len_q=5, heads=16, kv_heads=1, dim=576, dim_v=512, latent=True, **PAGED
    ),
}


def with_tail_mask(case):
    """Returns a call that has a random tail mask, and one that has it as a whole mask."""
    longest = max(case.spans_q)
    generator = torch.Generator().manual_seed(0)
    tail = torch.rand(len(case.spans_q), longest, longest, generator=generator) < 0.5
    call, whole = case.call(), case.but(mask=Plane("b1qk")).call()
    whole.tensors |= call.tensors
    whole.storage = call.storage
    mask = whole.tensors["mask"].fill_(True)
    for index, (queries, keys) in enumerate(zip(case.spans_q, case.spans_k, strict=True)):
        shown = min(queries, keys)
        mask[index, 0, :queries, keys - shown : keys] = tail[
            index, :queries, queries - shown : queries
        ]
    call.tensors["tail_mask"] = tail
    return call, whole


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.quick] * (x == "decode")) for x in CASES]
)
def test_it_hides_only_among_the_last_keys(backend, name):
    before, whole = with_tail_mask(CASES[name])
    call = before.copy(backend)
    results = call.run()
    assert_appended(before, call)
    expect_of(whole, call).assert_met_by(results)


def chain(device, tail_mask, **packing):
    """Two sequences of five keys, whose values count up from 0. Every score is 0."""
    q = torch.zeros(*((6,) if packing else (2, 3)), 1, 64, dtype=torch.float16, device=device)
    values = torch.arange(5).to(q).view(1, 5, 1, 1).repeat(2, 1, 1, 64)
    return foveate.attention_with_cache(q, values, values, 5, tail_mask=tail_mask, **packing)


@pytest.mark.parametrize("compiled", [False, True])
def test_siblings_do_not_see_each_other(compiled):
    tree = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]], dtype=torch.bool)
    call = torch.compile(chain, backend="aot_eager", fullgraph=True) if compiled else chain
    assert call("cpu", tree)[:, :, 0, 0].tolist() == [[1.0, 1.5, 1.75]] * 2


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 3, 5), "len_q must be 3 to match q"),
        ((2, 1, 3), "len_q must be 3 to match q"),
        ((3, 3, 3), "batch must be 2 to match q, or 1"),
        ((2, 1, 3, 3), r"it must have 3: \(batch, len_q, len_q\)"),
    ],
)
def test_another_shape_is_refused(shape, message):
    with pytest.raises(ValueError, match=f"tail_mask has .*{message}"):
        chain("cpu", torch.ones(shape, dtype=torch.bool))


def too_long_for(size, device):
    offsets = torch.tensor([0, 1, 6], dtype=torch.int32, device=device)
    mask = torch.ones(2, size, size, dtype=torch.bool, device=device)
    return chain(device, mask, cu_seqlens_q=offsets)


@pytest.mark.parametrize("size", [1, 4])
def test_an_error_names_a_packed_sequence_that_is_too_long(checking, size):
    with pytest.raises(
        ValueError, match=f"1 has 5 queries, but tail_mask has room for only {size}"
    ):
        too_long_for(size, checking)


def test_a_packed_sequence_that_is_too_long_gives_nan(gpu):
    out = too_long_for(4, gpu)
    assert_all(out[:1] == 2, "the mean of the values in the first sequence")
    assert_all(out[1:].isnan(), "NaN in the second")
