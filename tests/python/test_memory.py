"""Nothing that broadcasts is expanded in memory, and no cache is copied."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import foveate
from caches import decode
from cases import dense
from planes import Plane


def largest_allocation(call, device):
    """In bytes, by the call and by whatever PyTorch does for it."""
    call()  # Libraries may allocate on their first use.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    field = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    return max(getattr(event, field) for event in profiler.events())


def test_the_measure_sees_an_expansion(device):
    small = torch.ones(1024, device=device)
    assert largest_allocation(lambda: small.expand(64, -1).contiguous(), device) == 64 * 4096


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("axes", ["11qk", "b11k", "1hq1"])
def test_broadcast_planes_stay_small(device, axes, expanded):
    case = dense(8, 1024, 1024, heads=8, causal=True, mask=Plane(axes), bias=Plane(axes))
    full = (8, 8, 1024, 1024)
    inputs = case.inputs(device)
    leaves = [x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v, inputs.rules["bias"])]

    def both_passes():
        rules = {name: x.expand(full) if expanded else x for name, x in inputs.rules.items()}
        out = foveate.attention(*leaves[:3], **rules, causal=True)
        torch.autograd.grad(out, leaves, inputs.dout)

    # Half a byte for each score. The gradients and an fp32 copy of each take less.
    assert largest_allocation(both_passes, device) < torch.Size(full).numel() // 2


@pytest.mark.parametrize(
    "changes",
    [{"heads_first": True}, {"dim": 59}, {"dim": 128, "fp8": "g"}, {"latent": True, "dim_v": 48}],
    ids=str,
)
def test_a_cache_is_never_copied(device, changes):
    call = decode((70, 9), append=True, splits=1, spare=20000, **changes).call(device)
    assert largest_allocation(call.run, device) < call.cache("v").nbytes // 4
