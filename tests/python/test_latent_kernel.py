"""Hopper's kernel for latent caches of dims 576 and 512."""

import itertools
import math

import pytest
import torch

import foveate
from cache_oracle import assert_right
from caches import decode, mixed
from foveate._call import _launch
from harness import GPU_BACKEND, assert_all, assert_same_bits, quick_if

pytestmark = pytest.mark.skipif(GPU_BACKEND != "hopper", reason="the kernel is Hopper's")

PAIRED = "(latent, paired,"


def latent(case):
    return case.but(dim=576, dim_v=512, kv_heads=1, latent=True)


def run(call, kernel="(latent,", schedule="auto"):
    with _launch.forced(backend="hopper", schedule=schedule, poison=math.nan) as plans:
        results = call.run()
    assert kernel in plans[-1]
    return results


def check(case, device, **options):
    before = case.call()
    call = before.copy(device)
    assert_right(before, call, run(call, **options))


CASES = {
    "16-heads": decode((333, 7, 0, 64), heads=16, page_size=64),
    "128-heads": decode((200, 129), heads=128, page_size=64, append=True),
    "two-tokens": decode((130, 65), len_q=2, heads=64, page_size=16, append=True),
    "more-tokens-than-keys": decode((2, 70), len_q=5, heads=16, page_size=64),
    "odd-heads": decode((150, 64), len_q=3, heads=40, page_size=48, causal=False),
    "large-pages": decode((600, 9), heads=16, page_size=256, rows=True, sinks=True),
    "unpaged": decode((300, 41), heads=16, leftpad=(5, 70), append=True),
    "split": decode((700, 9, 0), len_q=2, heads=48, page_size=64, splits=3, sinks=True),
    "balanced": decode((1100,), heads=16, page_size=64),
    "mixed": mixed((20, 0, 1, 2), (200, 30, 131, 2), heads=16, page_size=32, append=True),
    "window": decode((500, 90), len_q=9, heads=16, page_size=16, window=(100, 0), freed=True),
    "float16": decode((333, 7), heads=64, page_size=64, dtype=torch.float16),
    "rules": decode((200, 70), len_q=2, heads=16, page_size=64, softcap=2.0, alibi="bh"),
    "negative-scale": decode((200, 70), heads=16, page_size=64, scale=-0.05),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=quick_if(name in {"128-heads", "split", "window"}))
        for name in CASES
    ],
)
def test_latent_kernel(gpu, name):
    check(latent(CASES[name]), gpu)


PAIRED_CASES = {
    "small-pages": decode((330, 0, 65), heads=128, page_size=16, sinks=True),
    "two-tiles": decode((260, 2), len_q=2, heads=128, page_size=64, append=True),
    "short-second-half": decode((150, 64), len_q=5, heads=16, page_size=48),
    "split": decode((500, 9), len_q=3, heads=40, page_size=64, splits=3, sinks=True),
    "empty-second-half": mixed((24, 1), (200, 131), heads=32, page_size=32, append=True),
    "window": decode((500, 90), len_q=8, heads=16, page_size=16, window=(100, 0), freed=True),
    "unpaged": decode((300, 41), heads=128, leftpad=(5, 70), dtype=torch.float16),
    "rules": decode((200, 70), len_q=2, heads=64, page_size=64, softcap=2.0, alibi="bh"),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=quick_if(name == "split")) for name in PAIRED_CASES]
)
def test_latent_kernel_in_pairs(gpu, name):
    check(latent(PAIRED_CASES[name]), gpu, kernel=PAIRED)


@pytest.mark.parametrize(
    "case",
    [
        decode((70,), heads=64, page_size=64),
        decode((70,), len_q=3, heads=64, page_size=64),
        mixed((8, 1, 1, 1), (70, 9, 9, 9), heads=16, page_size=64),
    ],
    ids=["64-rows", "192-rows", "mostly-decoding"],
)
def test_latent_ctas_stay_single_where_many_would_idle(gpu, case):
    check(latent(case), gpu, kernel="(latent, 64x64")


def test_latent_kernel_with_two_kv_heads(gpu):
    check(latent(decode((200, 70), heads=32, page_size=64)).but(kv_heads=2), gpu)


@pytest.mark.parametrize("schedule", ["single_tile", "static_persistent", "dynamic_persistent"])
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_kernel_on_many_short_items(gpu, schedule, heads):
    lengths = [37 * i % 200 for i in range(20)]
    check(latent(decode(lengths, heads=heads, page_size=64)), gpu, schedule=schedule)


@pytest.mark.parametrize("changes", [{"page_size": 24}, {"leftpad": (3, 0)}, {"fp8": "g"}], ids=str)
def test_other_latent_caches_take_the_forward_kernel(gpu, changes):
    case = latent(decode((100, 70), heads=16, page_size=64)).but(**changes)
    check(case, gpu, kernel="(cp.async,")


@pytest.mark.parametrize("page", [-1, 1000])
@pytest.mark.parametrize(("heads", "splits"), [(16, 1), (16, 3), (128, 1), (128, 3)])
def test_a_missing_latent_page_spoils_only_its_sequence(gpu, page, heads, splits):
    before = latent(decode((70, 200, 131), heads=heads, page_size=64, splits=splits)).call()
    want = run(before.copy(gpu))
    call = before.copy(gpu)
    call.tensors["page_table"][1, 1] = page
    for name, got in run(call).items():
        assert_all(got[1].isnan(), f"NaN in the faulty sequence's {name}")
        assert_same_bits({name: got[::2]}, {name: want[name][::2]}, "beside a faulty sequence")


@pytest.mark.parametrize("heads", [16, 128])
def test_a_stale_latent_length_spoils_every_part_of_its_sequence(gpu, heads):
    call = latent(decode((70, 200, 131), heads=heads, page_size=64)).call(gpu)
    with _launch.forced(backend="hopper", poison=math.nan):
        schedule = foveate.schedule(**call.arguments(), splits=3)
        want = call.run(schedule=schedule, splits=3)
        call.tensors["cache_seqlens"][1] -= 1
        stale = call.run(schedule=schedule, splits=3)
    for name, got in stale.items():
        assert_all(got[1].isnan(), f"NaN in the stale sequence's {name}")
        assert_same_bits({name: got[::2]}, {name: want[name][::2]}, "beside a stale sequence")


def attend(q, cache, length, kernel="(latent,"):
    with _launch.forced(backend="hopper", poison=math.nan) as plans:
        out, lse = foveate.attention_with_cache(
            q, cache, cache[..., :512], length, causal=True, return_lse=True, batch_invariant=True
        )
    assert kernel in plans[-1]
    return out, lse


def test_a_latent_token_has_the_same_bits_in_any_step(gpu):
    generator = torch.Generator().manual_seed(0)
    q = (4 * torch.randn(1, 140, 3, 576, generator=generator)).to(gpu, torch.bfloat16)
    cache = torch.randn(1, 140, 1, 576, generator=generator).to(gpu, torch.bfloat16)

    def in_steps(*cuts):
        outs, lses = zip(
            *(attend(q[:, start:stop], cache, stop) for start, stop in itertools.pairwise(cuts)),
            strict=True,
        )
        return {"out": torch.cat(outs, 1), "lse": torch.cat(lses, 2)}

    assert_same_bits(in_steps(0, 1, 2, 63, 64, 65, 129, 139, 140), in_steps(0, 140), "in pieces")


def test_a_latent_token_has_the_same_bits_in_a_pair(gpu):
    generator = torch.Generator().manual_seed(0)
    q = (4 * torch.randn(1, 2, 64, 576, generator=generator)).to(gpu, torch.bfloat16)
    cache = torch.randn(1, 321, 1, 576, generator=generator).to(gpu, torch.bfloat16)
    out, lse = attend(q, cache, 321, PAIRED)
    for token in range(2):
        alone = attend(q[:, token : token + 1], cache, 320 + token, "(latent, 64x64")
        assert_same_bits(
            {"out": out[:, token], "lse": lse[..., token]},
            {"out": alone[0][:, 0], "lse": alone[1][..., 0]},
            "in a pair",
        )


def test_a_long_latent_row_is_summed_in_runs(gpu):
    """The values share a mean, and the last run raises every row's top."""
    length = 2 * 8192 + 100
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, 1, 16, 576, generator=generator)
    cache = 0.1 * torch.randn(1, length, 1, 576, generator=generator)
    cache[..., :512] += 1.9
    q[..., 512], cache[:, 5, :, 512] = 8, 6
    q, cache = q.half(), cache.half()
    out, _ = attend(q.to(gpu), cache.to(gpu), length)
    keys = cache[0, :, 0].double()
    exact = (q[0, 0].double() @ keys.T / math.sqrt(576)).softmax(-1) @ keys[:, :512]
    error = out[0, 0].cpu().double() - exact
    unit = torch.finfo(torch.float16).eps  # between 1 and 2
    assert error.abs().max() <= unit
    assert error.mean().abs() <= unit / 5
