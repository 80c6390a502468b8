"""What each rank does in the tests of context parallelism.

    torchrun --nproc-per-node 4 parallel_ranks.py FILE    # a FILE that doesn't exist yet

Every check runs in a group of all ranks, and in groups of each smaller size that leave rank 0 out.
"""

import itertools
import sys

import torch
import torch.distributed as dist
from torch.autograd import profiler_legacy

import packed_ranks
from cases import dense, packed
from distributions import with_dominant_key
from foveate.distributed import _all_to_all, all_to_all_attention, ring_attention, shard, unshard
from harness import assert_relative_error, expect
from ranks import assert_raises, join, whole_results

MODES = (ring_attention, all_to_all_attention)
SIZES = {"heads": 12, "kv_heads": 2, "dim": 64}
CAUSAL = dense(2, 48, 48, causal=True, **SIZES)
SHARED_CASES = (
    CAUSAL,
    CAUSAL.but(kv_heads=12, dim_v=24, softcap=2.0, sinks=True, scale=0.2, dtype=torch.float16),
    dense(1, 24, 72, **SIZES | {"kv_heads": 3}),
    dense(1, 0, 0, causal=True, **SIZES),
)
ALL_TO_ALL_CASES = (
    CAUSAL.but(window=(9, 0), chunk=20, alibi="bh"),
    packed((30, 0, 11, 7), (30, 0, 11, 7), causal=True, **SIZES),
)


def run(mode, case, inputs, group):
    """Both passes over this rank's parts. Returns whole results."""
    whole = [case.batched(x) for x in (inputs.q, inputs.k, inputs.v, inputs.dout)]
    *leaves, dout = (shard(x, group=group).requires_grad_() for x in whole)
    options = {name: x for name, x in case.rules().items() if x is not None} | inputs.rules
    if case.packed:
        options["cu_seqlens"] = inputs.indices["cu_seqlens_q"]
    if case.sinks:
        options["sinks"] = options["sinks"].clone().requires_grad_()
    out = mode(*leaves, group=group, **options, deterministic=True)
    out.backward(dout)
    results = whole_results(out, leaves, options.get("sinks"), group=group)
    return {name: x[0] if case.packed else x for name, x in results.items()}


def check_results(group, device="cpu", cases=SHARED_CASES, more=ALL_TO_ALL_CASES):
    for case in (*cases, *more):
        inputs = case.inputs(device)
        expectation = expect(case, inputs)
        for mode in MODES if case in cases else [all_to_all_attention]:
            expectation.assert_met_by(run(mode, case, inputs, group))


def check_dominant_key(group):
    case = dense(1, 240, 240, causal=True)
    inputs = with_dominant_key(case, "cpu", 12)
    results = run(ring_attention, case, inputs, group)
    assert_relative_error(results, expect(case, inputs).exact, ("dq", "dk"), 0.02)


def check_traced_shapes(group):
    """The only thing that a compiler must know of the number of ranks."""
    for to_heads in (True, False):
        arguments = ([torch.zeros(1, 24, 12, 8)], to_heads, group.group_name, True)
        (real,), (fake,) = _all_to_all._exchange(*arguments), _all_to_all._fake_exchange(*arguments)
        assert (real.shape, real.stride()) == (fake.shape, fake.stride())


def check_errors(group):
    """Every rank raises, and the group works afterwards."""
    last = group.size() - 1
    odd = group.rank() == last
    x, longer = torch.zeros(1, 4, 12, 8), torch.zeros(1, 6, 12, 8)
    for mode in MODES:
        message = rf"k is .*\(1, 6, 12, 8\).* on rank {last} of the group, but .*\(1, 4, 12, 8\)"
        assert_raises(message, mode, x, longer if odd else x, x, group=group)
        assert_raises("v is None on rank", mode, x, x, None if odd else x, group=group)
        assert_raises("causal is True on rank", mode, x, x, x, causal=odd, group=group)
        assert_raises("with a gradient", mode, x.clone().requires_grad_(odd), x, x, group=group)
        assert_raises("with an even length", mode, x[:, :3], x, x, group=group)
        assert_raises("dim", mode, x, x[..., :4], x, group=group)
    assert_raises("function is", MODES[odd], x, x, x, group=group)
    assert_raises("expected a multiple of the", MODES[1], *[x[:, :, :1]] * 3, group=group)
    assert_raises("x is .* on rank", unshard, longer if odd else x, group=group)
    assert_raises("twice the number of ranks", shard, torch.zeros(1, 5), group=group)


def peak_bytes(mode, group):
    """A bound on what both passes hold at once, for sequences of a fixed whole length."""
    leaves = [torch.zeros(1, 384 // group.size(), 12, 64).requires_grad_() for _ in "qkv"]
    # The older profiler, as the newer takes seconds to import.
    torch.autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    mode(*leaves, group=group, causal=True).sum().backward()
    threads = torch.autograd._disable_profiler_legacy()
    changes = [event.cpu_memory_usage() for event in max(threads, key=len)]
    if mode is all_to_all_attention:  # gloo's own threads free some of its tensors, unseen.
        return sum(change for change in changes if change > 0)
    return max(itertools.accumulate(changes))


def main(file):
    mine, rank = join(file), dist.get_rank()
    peaks = {}
    for size, group in sorted(mine.items(), reverse=True):
        if size > 1:
            check_errors(group)
            check_traced_shapes(group)
            peaks[size] = [peak_bytes(mode, group) for mode in MODES]
            packed_ranks.check_errors(group)
            packed_ranks.check_compiled(group)
            packed_ranks.check_flops(group)
        check_results(group)
        packed_ranks.check_results(group)
        check_dominant_key(group)
        packed_ranks.check_dominant_key(group)
    if 4 in peaks and 2 in peaks:
        assert all(four < 0.7 * two for four, two in zip(peaks[4], peaks[2], strict=True)), peaks
    print(f"rank {rank} passed in groups of {sorted(mine)}, with peaks of {peaks}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
