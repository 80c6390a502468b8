"""What each rank does in the tests of packed batches. parallel_ranks.py runs these checks."""

import contextlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import foveate
from cases import packed
from distributions import with_dominant_key
from foveate.distributed import _schedule, attention, balance, ring_attention, shard, unshard
from foveate.distributed._calls import Sizes
from harness import assert_relative_error, assert_same_bits, expect
from ranks import assert_raises, whole_results

# With these, tens of tokens make every kind of call.
SMALL = Sizes(rows=10**6, least_keys=12, keys_a_merge=0, keys_a_row=1, least_halo=3)
LENGTHS = (130, 0, 11, 1, 47, 0, 20)
CAUSAL = packed(LENGTHS, LENGTHS, causal=True)
CASES = (
    CAUSAL,
    CAUSAL.but(kv_heads=1, dim_v=24, softcap=2.0, sinks=True, scale=0.2, dtype=torch.float16),
    CAUSAL.but(window=(9, 0), sinks=True),
    CAUSAL.but(causal=False, dtype=torch.float32),
    CAUSAL.but(causal=False, window=(20, 6)),
    packed([211], [211], causal=True),
    packed([1], [1], causal=True, sinks=True),  # Some ranks hold nothing.
    packed([0, 0], [0, 0], causal=True),
)


@contextlib.contextmanager
def using(sizes):
    _schedule.schedule_for.cache_clear()
    with mock.patch.object(_schedule, "SIZES", sizes):
        yield
    _schedule.schedule_for.cache_clear()


def run(case, inputs, group, function=attention):
    """Both passes over this rank's part. Returns whole results."""
    offsets = inputs.indices["cu_seqlens_q"]
    layout = balance(offsets, causal=case.causal, window=case.window, group=group)
    whole = (inputs.q, inputs.k, inputs.v, inputs.dout)
    *leaves, dout = (shard(x, layout=layout).requires_grad_() for x in whole)
    rules = {name: x.clone().requires_grad_() for name, x in inputs.rules.items()}
    options = {"scale": case.scale, "softcap": case.softcap, "deterministic": True}
    out = function(*leaves, layout, **rules, **options)
    out.backward(dout)
    return whole_results(out, leaves, rules.get("sinks"), group=group, layout=layout)


def check_results(group, device="cpu", cases=CASES):
    for case in cases:
        inputs = case.inputs(device)
        expectation = expect(case, inputs)
        for sizes in (SMALL, Sizes()):
            with using(sizes):
                expectation.assert_met_by(run(case, inputs, group))


def check_dominant_key(group):
    case = packed([256], [256], causal=True)
    inputs = with_dominant_key(case, "cpu", 12)
    for sizes in (SMALL, Sizes()):
        with using(sizes):
            results = run(case, inputs, group)
        assert_relative_error(results, expect(case, inputs).exact, ("dq", "dk"), 0.02)


def check_compiled(group):
    """The second batch makes the graph dynamic, and it then serves any other."""
    torch.compiler.reset()
    function = torch.compile(attention, backend="aot_eager", fullgraph=True)
    batches = [(40, 9, 30), (5, 11, 7, 0, 13, 60, 8, 21), (150, 3), (17, 17, 4, 50, 2)]
    for index, lengths in enumerate(batches):
        case = packed(lengths, lengths, causal=True, sinks=True, softcap=2.0)
        with (
            using(SMALL),
            torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"),
        ):
            got, want = (run(case, case.inputs(), group, x) for x in (function, attention))
        assert_same_bits(got, want, "compiled")


def check_flops(group):
    """The ranks' counts add up to that of one process."""

    def flops(function, *inputs, **options):
        with FlopCounterMode(display=False) as counter:
            function(*inputs, **options).sum().backward()
        return torch.tensor(counter.get_total_flops())

    x, offsets = torch.zeros(48, 2, 8, requires_grad=True), torch.tensor([0, 41, 41, 48]).int()
    layout = balance(offsets, causal=True, group=group)
    mine = [
        flops(attention, *[shard(x, layout=layout)] * 3, layout),
        flops(ring_attention, *[shard(x[None], group=group)] * 3, group=group),
    ]
    whole = [
        flops(foveate.attention, x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets),
        flops(foveate.attention, *[x[None]] * 3),
    ]
    dist.all_reduce(total := torch.stack(mine), group=group)
    assert torch.equal(total, torch.stack(whole))


def check_errors(group):
    """Every rank raises, and the group works afterwards."""
    last = group.size() - 1
    odd = group.rank() == last
    make = partial(balance, causal=True, group=group)
    assert_raises(f"cu_seqlens is .* on rank {last}", make, [0, 20 + odd, 49])
    assert_raises("cu_seqlens falls from 50 to 49", make, [0, 50 if odd else 20, 49])
    assert_raises("cu_seqlens is None", make, None if odd else [0, 49])
    assert_raises("causal is True on rank", make, [0, 49], causal=odd)
    assert_raises(r"window is \(3, 0\) on rank", make, [0, 49], window=(2 + odd, 0))

    with using(SMALL):
        layout, other = make([0, 97]), make([0, 60, 97])
        x = shard(torch.zeros(97, 2, 8), layout=layout)
        mine = other if odd else layout
        assert_raises("layout is Layout.* on rank", attention, x, x, x, mine)
        assert_raises("window=", attention, x, x, x, layout.with_window((5, 0) if odd else None))
        assert_raises("k has shape .* the layout gives", attention, x, x[odd:], x, layout)
        assert_raises(r"k is .*its tokens, 1, 8.* on rank", attention, x, x[:, odd:], x, layout)
        assert_raises("q has shape .* the layout gives", attention, x[None], x, x, layout)
        assert_raises("v is None on rank", attention, x, x, None if odd else x, layout)
        assert_raises("with a gradient", attention, x.clone().requires_grad_(odd), x, x, layout)
        assert_raises("softcap is 1 on rank", attention, x, x, x, layout, softcap=int(odd))
        assert_raises("tokens that the layout gives", attention, x[:5], x, x, layout)
        assert_raises("dim", attention, x, x[..., :4], x, layout)  # by the kernel, mid-transfer
        assert_raises("layout is Layout.* on rank", unshard, x, layout=mine)
        assert_raises("x has shape .* the layout gives", unshard, x[odd:], layout=layout)
        assert_raises("x is .* on rank", unshard, x[:, odd:], layout=layout)
        assert_raises("tokens that the layout gives", unshard, x[:5], layout=layout)

        torch.compiler.reset()
        compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
        assert_raises("layout is '#.* on rank", compiled, x, x, x, mine)
