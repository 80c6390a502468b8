"""Runs a case through Foveate, and holds the results to the accuracy promise."""

import dataclasses
import math

import torch

import foveate
import oracle

# How many times plain PyTorch's error each result may have, beyond one unit of rounding.
ERROR_FACTORS = {"out": 2, "lse": 2, "dq": 3, "dk": 3, "dv": 3}


def run(case, inputs, **options):
    """Returns out, lse, dq, dk and dv by name. Never waits for a GPU."""
    leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    out, lse = foveate.attention(
        *leaves, **case.rules(), **inputs.indices, **options, return_lse=True
    )
    if inputs.dlse is None:
        dq, dk, dv = torch.autograd.grad(out, leaves, inputs.dout)
    else:
        dq, dk, dv = torch.autograd.grad((out, lse), leaves, (inputs.dout, inputs.dlse))
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv}


def check(case, device, inputs=None, **options):
    """Runs both passes, asserts that they are right, and returns their results."""
    inputs = inputs or case.inputs(device)
    results = run(case, inputs, **options)
    expect(case, inputs).assert_met_by(results)
    return results


def expect(case, inputs):
    exact = oracle.evaluate(case, inputs, torch.float64)
    plain = oracle.evaluate(case, inputs, case.dtype)
    return Expectation(case, inputs, exact, plain)


@dataclasses.dataclass
class Expectation:
    case: object
    inputs: object
    exact: dict[str, torch.Tensor]
    plain: dict[str, torch.Tensor]

    def assert_met_by(self, results):
        faults = [self._fault(name, got) for name, got in results.items()]
        faults = [fault for fault in faults if fault]
        assert not faults, "\n".join([f"wrong results for {self.case}", *faults])

    def _fault(self, name, got):
        exact = self.exact[name]
        dtype = torch.float32 if name == "lse" else self.case.dtype
        if (got.shape, got.dtype) != (exact.shape, dtype):
            return f"{name} is {got.dtype} {tuple(got.shape)}, not {dtype} {tuple(exact.shape)}"
        if got.numel() == 0:
            return None

        got = got.to(exact.device)
        errors = _errors(got, exact)
        # Rows that take no part in the attention must be exact, not merely close.
        errors = errors.masked_fill(self._idle_rows(name) & (errors > 0), math.inf)
        plain_errors = _errors(self.plain[name], exact)
        sizes = exact.abs().nan_to_num(posinf=0)
        error, plain_error, size = torch.stack(
            [errors.max(), plain_errors.max(), sizes.max()]
        ).tolist()
        if math.isinf(plain_error):
            return f"{name} has no tolerance, since plain PyTorch's is not finite"

        unit = self._unit(name, size, dtype)
        tolerance = ERROR_FACTORS[name] * plain_error + unit
        if error <= tolerance:
            return None
        wrong = errors > tolerance
        worst = _index(errors.argmax(), errors.shape)
        return (
            f"{name}{list(worst)} is {got[worst].item():.7g}, not {exact[worst].item():.7g}: "
            f"error {error:.3g} against a tolerance of {tolerance:.3g} "
            f"({ERROR_FACTORS[name]} x {plain_error:.3g} + {unit:.3g}); {_extent(wrong)}, "
            f"and {int(got.isnan().sum())} are NaN"
        )

    def _idle_rows(self, name):
        """Padding, queries that see no key, and keys that no query sees."""
        if name in ("dk", "dv"):
            unused_k, unused_v = ((self.exact[x] == 0).all(-1, keepdim=True) for x in ("dk", "dv"))
            return unused_k & unused_v
        blind = self.exact["lse"].isneginf()
        return blind if name == "lse" else blind.mT[..., None]

    def _unit(self, name, size, dtype):
        """One unit of rounding at the size of the largest exact value.

        When no query has two keys to choose from, dq and dk are sums that cancel to exactly 0,
        which has no unit. Sums are fp32, so the unit is then fp32's at the size of the terms.
        """
        if size > 0 or name not in ("dq", "dk"):
            return unit_of_rounding(size, dtype)
        if not self.exact["lse"].isfinite().any():
            return 0.0
        q, k, v, dout = (
            x.nan_to_num().abs().double()
            for x in (self.inputs.q, self.inputs.k, self.inputs.v, self.inputs.dout)
        )
        dot = (dout.square().sum(-1).max() * v.square().sum(-1).max()).sqrt().item()
        queries_per_key = max(self.case.spans_q) * self.case.heads // self.case.kv_heads
        factor = k.max().item() if name == "dq" else q.max().item() * math.sqrt(queries_per_key)
        return unit_of_rounding(abs(oracle.scale_of(self.case)) * dot * factor, torch.float32)


def unit_of_rounding(size, dtype):
    """The gap between neighbouring values of `dtype` at `size`."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(size, info.smallest_normal)))


def assert_same_bits(got, want, what):
    for name, tensor in got.items():
        bits = torch.int32 if tensor.element_size() == 4 else torch.int16
        assert tensor.shape == want[name].shape, f"{what}: {name} has another shape"
        differs = tensor.view(bits) != want[name].view(bits)
        assert not differs.any(), f"{what}: {name} has other bits; {_extent(differs)}"


def assert_all(condition, what):
    assert condition.all(), f"expected {what}, but {_extent(~condition)}"


def _errors(got, exact):
    """Equal infinities have error 0, and NaN has an infinite one."""
    got = got.double()
    return (got - exact).abs().masked_fill(got == exact, 0).nan_to_num(math.inf, posinf=math.inf)


def _index(flat, shape):
    return tuple(int(i) for i in torch.unravel_index(flat.cpu(), shape))


def _extent(wrong):
    """Says where a mask is set. The bounds on each axis often point to a tile or a head."""
    bounds = []
    for axis in range(wrong.dim()):
        hits = wrong.movedim(axis, 0).reshape(wrong.size(axis), -1).any(1).nonzero()
        bounds.append(f"{int(hits[0])}:{int(hits[-1]) + 1}")
    return f"{int(wrong.sum())} of {wrong.numel()} elements are off, within [{', '.join(bounds)}]"
