"""Runs a case through Foveate, and holds the results to the accuracy promise."""

import contextlib
import dataclasses
import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import foveate
import oracle
from foveate import _native
from foveate._torch import _dropout

# The family of kernels that the suite tests on a GPU.
GPU_BACKEND = "portable" if os.environ.get("FOVEATE_PORTABLE") == "1" else "hopper"
# How many times plain PyTorch's error each result may have, beyond one unit of rounding.
ERROR_FACTORS = {
    "out": 2,
    "lse": 2,
    "weights": 2,
    "dq": 3,
    "dk": 3,
    "dv": 3,
    "dbias": 3,
    "dsinks": 3,
    "max_scores": 2,
    "tout": 3,
    "tlse": 3,
}


def run(case, inputs, **options):
    """Returns out, lse, and the gradients and weights that the case has. Never waits for a GPU."""
    tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.rules}
    learned = ("q", "k", "v") if case.frozen else ("q", "k", "v", "bias", "sinks")
    leaves = {name: tensors[name].detach().requires_grad_() for name in learned if name in tensors}
    if case.summarized:
        tensors["mask"] = foveate.summarize_mask(tensors["mask"])
    if case.weights:
        options |= {"max_seqlen_q": max(case.spans_q), "max_seqlen_k": max(case.spans_k)}
    arguments = tensors | leaves | case.rules() | inputs.indices | options
    arguments |= {"return_weights": case.weights, "return_max_scores": case.max_scores}
    level = forward_ad.dual_level() if inputs.tangents else contextlib.nullcontext()
    with fixed_dropout_state(inputs.dropout_state), level:
        for name, tangent in inputs.tangents.items():
            arguments[name] = forward_ad.make_dual(arguments[name].clone(), tangent)
        out, lse, *more = foveate.attention(**arguments, return_lse=True)
        extras = dict(
            zip([x for x in ("max_scores", "weights") if getattr(case, x)], more, strict=True)
        )
        if inputs.tangents:
            out, extras["tout"] = forward_ad.unpack_dual(out)
            lse, extras["tlse"] = forward_ad.unpack_dual(lse)

    outputs, seeds = (out,), (inputs.dout,)
    if inputs.dlse is not None:
        outputs, seeds = (out, lse), (inputs.dout, inputs.dlse)
    gradients = torch.autograd.grad(outputs, [*leaves.values()], seeds)
    results = {"out": out.detach(), "lse": lse.detach()}
    results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return results | extras


@contextlib.contextmanager
def skipping_other_chips_tests():
    """With the portable kernels forced: those that force Hopper's, or use bf16 on sm_75."""
    try:
        yield
    except NotImplementedError as error:
        if str(error).endswith(("hopper: FOVEATE_PORTABLE is set", "use float16 or float32")):
            pytest.skip(str(error))
        raise


def quick_if(chosen):
    """The marks of one of a test's parameters."""
    return [pytest.mark.quick] if chosen else []


def record_runs(monkeypatch):
    """Gives a list that gains the tensors, options and threads of each call of the library."""
    runs, native_run = [], _native.run

    def recording(tensors, options, gpu, stream, threads, *rest):
        runs.append(SimpleNamespace(tensors=tensors, options=options, threads=threads))
        return native_run(tensors, options, gpu, stream, threads, *rest)

    monkeypatch.setattr(_native, "run", recording)
    return runs


def multiprocessors_of(device):
    """A GPU that isn't a CUDA device is the emulator."""
    cuda = torch.device(device).type == "cuda"
    emulated = int(os.environ.get("FOVEATE_EMULATOR_MULTIPROCESSORS", "3"))
    return torch.cuda.get_device_properties(0).multi_processor_count if cuda else emulated


def fixed_dropout_state(state):
    """Stands in for PyTorch's generators, which differ between devices."""
    if state is None:
        return contextlib.nullcontext()
    return mock.patch.object(_dropout, "draw_state", return_value=state)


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
        dtype = torch.float32 if name in ("lse", "max_scores", "tlse") else self.case.dtype
        stored = self.inputs.rules[name[1:]].dtype if name in ("dbias", "dsinks") else dtype
        if (got.shape, got.dtype) != (exact.shape, stored):
            return f"{name} is {got.dtype} {tuple(got.shape)}, not {stored} {tuple(exact.shape)}"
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
        """Padding, queries that see no key, keys that no query sees, and hidden weights."""
        if name in ("dk", "dv"):
            unused_k, unused_v = ((self.exact[x] == 0).all(-1, keepdim=True) for x in ("dk", "dv"))
            return unused_k & unused_v
        if name in ("out", "dq"):  # With a sink, such a query's LSE is finite.
            blind, idle = ((self.exact[x] == 0).all(-1, keepdim=True) for x in ("out", name))
            return blind & idle
        if name == "weights":
            return self.exact[name] == 0
        return self.exact[name].isneginf()

    def _unit(self, name, size, dtype):
        """One unit of rounding at the size of the largest exact value.

        When no query has two keys to choose from, dq and dk are sums that cancel to exactly 0,
        which has no unit. Sums are fp32, so the unit is then fp32's at the size of the terms.
        """
        if size > 0 or name not in ("dq", "dk"):
            return unit_of_rounding(size, dtype)
        if not self.exact["lse"].isfinite().any() or self.inputs.k.numel() == 0:
            return 0.0
        q, k, v, dout = (
            x.nan_to_num().abs().double()
            for x in (self.inputs.q, self.inputs.k, self.inputs.v, self.inputs.dout)
        )
        dot = (dout.square().sum(-1).max() * v.square().sum(-1).max()).sqrt().item()
        queries_per_key = max(self.case.spans_q) * self.case.heads // self.case.kv_heads
        factor = k.max().item() if name == "dq" else q.max().item() * math.sqrt(queries_per_key)
        return unit_of_rounding(abs(oracle.scale_of(self.case)) * dot * factor, torch.float32)


def assert_relative_error(results, exact, names, most):
    """In the L2 norm."""
    for name in names:
        error = (results[name].to(exact[name]) - exact[name]).norm() / exact[name].norm()
        assert error <= most, f"{name} is off by {error:.3%}, and may be by {most:.3%}"


def unit_of_rounding(size, dtype):
    """The gap between neighbouring values of `dtype` at `size`."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(size, info.smallest_normal)))


def assert_same_bits(got, want, what):
    for name, tensor in got.items():
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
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
