"""FP8 inputs for a case, and the error that attention on them may have."""

import dataclasses
import math

import torch

import foveate
import harness
import oracle
from cases import Case, Inputs

FP8 = torch.float8_e4m3fn
# Scaled inputs are stored this many times too large, so that no scale can stand in for another.
_GAINS = {"q": 4, "k": 16, "v": 32}


@dataclasses.dataclass
class Call:
    case: Case
    inputs: Inputs  # on the CPU, with NaN in all padding
    scales: dict[str, torch.Tensor]

    def arguments(self, device):
        tensors = self.inputs.tensors() | self.scales
        return {name: x.to(device) for name, x in tensors.items()} | self.case.rules()

    def run(self, device, **changes):
        out, lse = foveate.attention(**self.arguments(device) | changes, return_lse=True)
        return {"out": out.cpu(), "lse": lse.cpu()}

    def values(self):
        """The inputs as the numbers that they stand for, in float64."""
        case, values = self.case, {}
        for name in "qkv":
            values[name] = getattr(self.inputs, name).double()
            scale = self.scales.get(f"{name}_scale", torch.ones(()))
            scale = scale.double().expand(len(case.spans_q), case.kv_heads)
            scale = scale.repeat_interleave(values[name].size(-2) // case.kv_heads, dim=1)
            for row, (entry, rows_q, rows_k) in zip(scale, case.sequences(), strict=True):
                case.batched(values[name])[entry, rows_q if name == "q" else rows_k] *= row[:, None]
        return dataclasses.replace(self.inputs, **values)


def call_of(case, **axes):
    """`axes` gives some of q, k and v a scale: for each sequence (b), KV head (g) or all (1)."""
    inputs = case.inputs()
    generator = torch.Generator().manual_seed(case.seed + 1)
    sizes = {"b": len(case.spans_q), "g": case.kv_heads, "1": 1}
    stored, scales = {}, {}
    for name, gain in _GAINS.items():
        stored[name] = (getattr(inputs, name) * (gain if name in axes else 1)).to(FP8)
        if name in axes:
            shape = [sizes[axis] for axis in axes[name]]
            scales[f"{name}_scale"] = (0.5 + torch.rand(shape, generator=generator)) / gain
    return Call(case, dataclasses.replace(inputs, **stored, dout=None), scales)


def check(call, device, **options):
    """The CPU keeps the promise of bfloat16 inputs, and a GPU that of rounded weights."""
    results = call.run(device, **options)
    if device == "cpu":
        harness.expect(call.case, call.values()).assert_met_by(results)
    assert_within_rounded_weights(call, results)
    return results


def assert_within_rounded_weights(call, results):
    case, values = call.case, call.values()
    exact = oracle.evaluate(case.but(weights=True), values, torch.float64)
    out, lse = results["out"], results["lse"]
    assert (out.dtype, out.shape) == (torch.bfloat16, exact["out"].shape)
    assert (lse.dtype, lse.shape) == (torch.float32, exact["lse"].shape)

    idle, blind = (exact["out"] == 0).all(-1), exact["lse"].isneginf()
    harness.assert_all(out[idle] == 0, "0 in rows without keys")
    harness.assert_all(lse.isneginf() == blind, "an LSE of -inf in just the rows without keys")
    # Tensor cores keep about 14 bits as they add FP8 products, which shows in the scores.
    lse_errors = (lse - exact["lse"]).masked_fill(blind, 0).abs()
    harness.assert_all(lse_errors <= _unit(exact["lse"].masked_fill(blind, 0)), "the LSE")

    errors = (out - exact["out"]).abs()
    plain, boosted = (
        (_with_rounded_weights(case, values, exact, boost) - exact["out"]).abs()
        for boost in (1, 256)
    )
    harness.assert_all(errors <= plain.max() + _unit(exact["out"]), "errors within the largest")
    # Small weights underflow e4m3, so on long rows only the boosted ones give a tight bound.
    units = torch.finfo(torch.bfloat16).eps * exact["out"].abs().log2().floor().exp2()
    assert _rms(errors) <= min(_rms(plain), _rms(boosted)) + _rms(units)


def _with_rounded_weights(case, values, exact, boost):
    out = torch.zeros_like(exact["out"])
    rounded = (exact["weights"] * boost).to(FP8).double() / boost
    for weights, (entry, rows_q, rows_k) in zip(rounded, case.sequences(), strict=True):
        v = case.batched(values.v)[entry, rows_k]
        v = v.repeat_interleave(case.heads // case.kv_heads, dim=1).transpose(0, 1)
        used = weights[:, : rows_q.stop - rows_q.start, : v.size(1)]
        case.batched(out)[entry, rows_q] = (used @ v).transpose(0, 1)
    return out


def _unit(exact):
    return harness.unit_of_rounding(exact.abs().max().item(), torch.bfloat16)


def _rms(x):
    return x.norm().item() / math.sqrt(x.numel())
