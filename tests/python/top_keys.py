"""Dynamic masks by brute force, and a check that hands them to the oracle as a mask and a bias."""

import dataclasses
import math

import torch

import foveate
import harness


def _plateau(ramp, noise, keep):
    return (ramp / 2).masked_fill(torch.arange(ramp.size(-1)) < keep - 1, 1.5)


# Each makes scores from a rising ramp in [0, 1), normal noise of the same shape, and `keep`.
PATTERNS = {
    "random": lambda ramp, noise, keep: noise,
    "equal": lambda ramp, noise, keep: torch.ones_like(ramp),
    "tied": lambda ramp, noise, keep: noise.round() / 2,  # with zeros of both signs
    "rising": lambda ramp, noise, keep: ramp,
    "falling": lambda ramp, noise, keep: -ramp,
    "drifting": lambda ramp, noise, keep: 2 * ramp + noise / 4,
    "plateau": _plateau,
    "close": lambda ramp, noise, keep: 1 + noise * 1e-5,  # equal in 16 bits
    "infinite": lambda ramp, noise, keep: noise.masked_fill(noise < 0.5, -math.inf),
}


def make_scores(pattern, shape, keep, seed=0):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    ramp = torch.arange(shape[-1]).div(max(shape[-1], 1)).expand(shape)
    return PATTERNS[pattern](ramp, noise, keep).contiguous()


def kept(scores, len_q, keep, causal, present=None):
    """For one sequence's scores (kv_heads, len_k), gives a mask (kv_heads, len_q, len_k)."""
    len_k = scores.size(-1)
    keys = torch.arange(len_k, device=scores.device)
    positions = torch.arange(len_k - len_q, len_k, device=scores.device)
    visible = keys <= (positions if causal else torch.full_like(positions, len_k))[:, None]
    if present is not None:
        visible &= present
    # A stable sort puts the later of equal keys last, so its reverse is the order of preference.
    order = scores.argsort(dim=-1, stable=True).flip(-1)
    in_order = visible[:, order].transpose(0, 1)
    chosen = in_order & (in_order.cumsum(-1, dtype=torch.int32) <= min(keep, len_k))
    return torch.zeros_like(chosen).scatter_(-1, order[:, None].expand_as(chosen), chosen)


@dataclasses.dataclass
class Selection:
    """A case, with the arguments that make it one of dynamic mask attention."""

    case: object
    keep: int
    pattern: str = "random"
    masked: bool = False  # with a key_mask

    def inputs(self, device):
        """The case's inputs. Their rules are the mask and the bias that the oracle needs."""
        case = self.case
        inputs = case.inputs()
        shape = (len(case.spans_k), case.kv_heads, max(case.spans_k, default=0))
        scores = make_scores(self.pattern, shape, self.keep, case.seed)
        present = torch.rand(shape[::2], generator=torch.Generator().manual_seed(case.seed)) < 0.7
        mask = torch.zeros(*shape[:2], max(case.spans_q, default=0), shape[2], dtype=torch.bool)
        key_scores = torch.full(inputs.k.shape[:-1], math.nan).mT
        for index, (entry, rows_q, rows_k) in enumerate(case.sequences()):
            len_q, len_k = rows_q.stop - rows_q.start, rows_k.stop - rows_k.start
            own, shown = scores[index, :, :len_k], present[index, :len_k] if self.masked else None
            case.batched(key_scores)[entry, :, rows_k] = own
            mask[index, :, :len_q, :len_k] = kept(own, len_q, self.keep, case.causal, shown)
        inputs.rules = {"mask": mask, "bias": scores[:, :, None]}
        inputs.indices |= {"key_scores": key_scores} | (
            {"key_mask": present} if self.masked else {}
        )
        return inputs.to(device)

    def run(self, inputs, attend=foveate.dynamic_mask_attention, **options):
        """Returns out, lse and the gradients, with that of the scores as the bias's."""
        case = self.case
        tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.indices}
        leaves = {x: tensors[x].detach().requires_grad_() for x in ("q", "k", "v", "key_scores")}
        rules = {"causal": case.causal, "scale": case.scale, "softcap": case.softcap}
        out, lse = attend(**tensors | leaves, keep=self.keep, return_lse=True, **rules, **options)
        outputs, seeds = ((out, lse), (inputs.dout, inputs.dlse))
        used = 1 if inputs.dlse is None else 2
        dq, dk, dv, dscores = torch.autograd.grad(outputs[:used], [*leaves.values()], seeds[:used])

        dbias = torch.zeros_like(inputs.rules["bias"])
        for index, (entry, _, rows_k) in enumerate(case.sequences()):
            own = case.batched(dscores)[entry, :, rows_k]
            dbias[index, :, 0, : own.size(-1)] = own
        assert dbias.count_nonzero() == dscores.count_nonzero(), "padding has a score gradient"
        results = {"out": out.detach(), "lse": lse.detach()}
        return results | {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias}

    def check(self, device, **options):
        inputs = self.inputs(device)
        results = self.run(inputs, **options)
        harness.expect(self.case, inputs).assert_met_by(results)
        return results


def assert_selects_exactly(scores, len_q, keep, causal, device):
    """Shows each row's set of keys, where a tolerance might let one wrong key in many pass.

    With queries of 0 and scores too small to matter, a row is the mean of its kept values. Those
    are signs, and cancel so far that 16 bits hold their sum exactly.
    """
    kv_heads, len_k = scores.shape
    signs = torch.randint(2, (len_k, kv_heads, 64), generator=torch.Generator().manual_seed(0))
    v = (2 * signs - 1).to(device, torch.float16)[None]
    q = v.new_zeros(1, len_q, kv_heads, 64)
    scores = scores.to(device) * 2.0**-40
    out = foveate.dynamic_mask_attention(q, v, v, scores[None], keep=keep, causal=causal)
    mask = (kept(scores, len_q, keep, causal) & (scores > -math.inf)[:, None]).float()
    sums = (out[0].transpose(0, 1) * mask.sum(-1, keepdim=True)).round()
    harness.assert_all(sums == mask @ v[0].transpose(0, 1).float(), "the sums of the kept values")
