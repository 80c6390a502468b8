"""What a call must do to a KV cache, and the plain attention problem that it then poses.

It works on the CPU, on copies of the call from before and after it ran.
"""

import math

import torch

from cases import Inputs
from harness import assert_all, assert_same_bits, expect


def check_call(case, device, **changes):
    """Runs the case, asserts that the cache and the results are right, and returns the results."""
    before = case.call()
    call = before.copy(device)
    results = call.run(**changes)
    assert_right(before, call, results)
    return results


def assert_right(before, call, results):
    assert_appended(before, call)
    expect_of(before, call).assert_met_by(results)


def assert_appended(before, call, skipped=()):
    """The new keys are in their slots, but for the `skipped` sequences'. Nothing else changed."""
    after = call.copy("cpu")
    for side, storage in after.storage.items():
        got = after.cache(side).double()
        written = torch.zeros(storage.shape, dtype=torch.bool)
        for index, count in enumerate(before.case.appended()):
            if count == 0 or index in skipped:
                continue
            start = int(before.tensors["cache_seqlens"][index])
            _, slots = before.slots(index, start, start + count)
            after.inside(written, got.size(-1))[slots] = True
            want, slack = _stored(before, side, index, storage.dtype)
            assert_all((got[slots] - want).abs() <= slack, f"sequence {index}'s new {side}")

        rest = [
            x.view(torch.uint8 if x.itemsize == 1 else x.dtype)
            for x in (storage, before.storage[side])
        ]
        got, want = ({f"{side}_cache": x.masked_fill(written, 0)} for x in rest)
        assert_same_bits(got, want, "outside the appended slots, with one guard entry before")


def expect_of(before, call):
    """Takes the keys as the call stored them, so `assert_appended` must vouch for those."""
    case, after = before.case, call.copy("cpu")
    after.tensors = before.tensors
    inputs = case.inputs()
    q = before.tensors["q"].double() * before.query_scales()
    k, v = inputs.k.double(), inputs.v.double()
    caches = {side: after.cache(side).double() for side in "kv"}
    for index, (entry, queries, keys) in enumerate(case.sequences()):
        pad = case.leftpad[index] if case.leftpad else 0
        present, slots = after.slots(index, pad, pad + case.spans_k[index])
        for side, tensor in (("k", k), ("v", v)):
            values = caches[side][slots] * after.scale(side, index)
            case.batched(tensor)[entry, keys][present] = values
        step = 1 if case.causal or case.window or case.chunk else 0
        rows = case.batched(q)[entry, queries]
        rows.copy_(_rotated(before, rows, index, step))
    rules = {name: before.tensors[name] for name in inputs.rules}
    return expect(case, Inputs(q, k, v, None, None, {}, rules))


def _stored(before, side, index, dtype):
    """A sequence's new keys or values as a cache should hold them, and the error allowed."""
    case = before.case
    entry, queries, _ = list(case.sequences())[index]
    new = before.tensors[side][queries if case.packed else entry].double()
    rotates = side == "k" and case.rotary_dim > 0
    if not rotates and dtype.itemsize > 1:
        return new, 0

    info, scale = torch.finfo(dtype), before.scale(side, index)
    want = ((_rotated(before, new, index, 1) if rotates else new) / scale).clamp(info.min, info.max)
    # One rounding to nearest, after a few in fp32 at the size of the terms.
    unit = info.eps * want.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
    terms = (new.abs().amax(-1, keepdim=True) if rotates else new.abs()) / scale
    return want, unit / 2 + 4 * torch.finfo(torch.float32).eps * terms.clamp(
        max=math.sqrt(2) * info.max
    )


def _rotated(before, rows, index, step):
    """Rotates (length, heads, dim), whose rows stand `step` apart from `cache_seqlens` on."""
    case = before.case
    if case.rotary_dim == 0:
        return rows
    first = before.tensors.get("rotary_positions", before.tensors["cache_seqlens"])[index]
    positions = first + step * torch.arange(len(rows))
    cos, sin = (before.tensors[f"rotary_{x}"][positions, None].double() for x in ("cos", "sin"))
    columns = torch.arange(case.rotary_dim)
    real, imaginary = columns.view(-1, 2).T if case.interleaved else columns.view(2, -1)
    turned = torch.complex(rows[..., real], rows[..., imaginary]) * torch.complex(cos, sin)
    rows = rows.clone()
    rows[..., real], rows[..., imaginary] = turned.real, turned.imag
    return rows
