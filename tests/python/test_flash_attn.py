"""FlashAttention's training functions and private passes, in each release's form.

A GPU compiles kernels for each set of rules, so the tests that run on one share very few sets.
"""

import dataclasses
import itertools
import math

import pytest
import torch

import flash_contract as contract
from flash_contract import DIM, HEADS, KV_HEADS, assert_accurate, integers, normal
from foveate import flash_attn
from foveate.flash_attn import flash_attn_interface as current
from foveate.flash_attn import v3
from foveate.flash_attn.v2_5 import flash_attn_interface as old
from harness import record_runs

TRAINING = [name for name in flash_attn.__all__ if "kvcache" not in name]
RELEASES = pytest.mark.parametrize("api", [current, old], ids=["2.8.3", "2.5.7"])
PACKING = pytest.mark.parametrize("varlen", [False, True], ids=["dense", "varlen"])
LOCAL = {"softmax_scale": 0.1, "causal": True, "window_size": (50, 9)}
RATE = 0.25  # exact at dropout's resolution


@dataclasses.dataclass
class Batch:
    """Has rows without keys under a causal mask, unless queries and keys must be alike."""

    device: str
    varlen: bool
    alike: bool = False
    dim: int = DIM

    def __post_init__(self):
        self.lengths_q = (70, 0, 131) if self.varlen else (131, 131)
        self.lengths_k = (140, 4, 90) if self.varlen else (90, 90)
        self.lengths_k = self.lengths_q if self.alike else self.lengths_k
        kv_heads = HEADS if self.alike else KV_HEADS
        self.q, self.dout = (self._random(self.lengths_q, HEADS, seed) for seed in (1, 2))
        self.k, self.v = (self._random(self.lengths_k, kv_heads, seed) for seed in (3, 4))
        self.slopes = 0.02 * torch.arange(len(self.lengths_q) * HEADS).view(-1, HEADS)
        self.slopes = self.slopes.to(self.device)
        self.offsets = []
        if self.varlen:
            sides = self.lengths_q, self.lengths_k
            starts = (integers(self.device, [0, *itertools.accumulate(x)]) for x in sides)
            self.offsets = [*starts, *map(max, sides)]

    def _random(self, lengths, heads, seed):
        rows = (sum(lengths),) if self.varlen else (len(lengths), lengths[0])
        return normal(self.device, *rows, heads, self.dim, seed=seed)

    def arguments(self, name):
        """A function's leaf tensors, and what follows them."""
        tensors, offsets = [self.q, self.k, self.v], self.offsets
        if "qkvpacked" in name:
            tensors, offsets = [torch.stack(tensors, -3)], offsets[::2]
        elif "kvpacked" in name:
            tensors = [self.q, torch.stack(tensors[1:], -3)]
        return [x.detach().requires_grad_() for x in tensors], offsets

    def gradients(self, out, leaves, **options):
        parts = []
        for gradient in torch.autograd.grad(out, leaves, self.dout, **options):
            assert gradient.is_contiguous()
            parts += gradient.unbind(-3) if gradient.dim() > out.dim() else [gradient]
        return dict(zip(("dq", "dk", "dv"), parts, strict=True))

    def contract(self, api, s_dmask=None, alibi_slopes=None, **rules):
        """Evaluates the batch in a dtype, dropping what `s_dmask` says was dropped."""

        def evaluate(dtype):
            leaves = [x.detach().to(dtype).requires_grad_() for x in (self.q, self.k, self.v)]
            sides = zip(leaves, (self.lengths_q, self.lengths_k, self.lengths_k), strict=True)
            parts = [x.flatten(0, -3).split(lengths) for x, lengths in sides]
            results = []
            for index, (q, k, v) in enumerate(zip(*parts, strict=True)):
                own = {"alibi_slopes": None if alibi_slopes is None else alibi_slopes[index]}
                if s_dmask is not None:
                    kept = ~s_dmask[index, :, : len(q), : len(k)].signbit()
                    own["survivors"] = kept.double() / (1 - RATE)
                results.append(contract.attend(q, k, v, **rules, **own))
            outs, lses, scores = zip(*results, strict=True)
            out = torch.cat(outs).view(self.dout.shape)
            gradients = torch.autograd.grad(out, leaves, self.dout.to(dtype))
            sums = (out.detach() * self.dout).flatten(0, -3).sum(-1).split(self.lengths_q)
            return {
                "out": out.detach(),
                "lse": self._statistics(api, lses, math.inf),
                "softmax_d": self._statistics(api, [x.mT for x in sums], 0),
                "s_dmask": self._unnormalised(scores),
                **dict(zip(("dq", "dk", "dv"), gradients, strict=True)),
            }

        return evaluate

    def _statistics(self, api, rows, fill):
        rows = rows if api is v3 else [contract.with_positive_infinity(x) for x in rows]
        if self.varlen and api is not old:
            return torch.cat(rows, dim=1)
        return torch.nn.utils.rnn.pad_sequence([x.mT for x in rows], True, fill).mT

    def _unnormalised(self, scores):
        sizes = (128 * math.ceil(max(x) / 128) for x in (self.lengths_q, self.lengths_k))
        planes = scores[0].new_zeros(len(scores), HEADS, *sizes)
        for plane, x in zip(planes, scores, strict=True):
            if x.numel():
                plane[:, : x.size(1), : x.size(2)] = (x - x.amax(-1, True)).exp().nan_to_num()
        return planes


def batch_for(name, device="cpu", **fields):
    return Batch(device, "varlen" in name, "qkvpacked" in name, **fields)


def all_rules(api, batch):
    """In the order of the release's parameters."""
    return LOCAL | ({"softcap": 3.0} if api is current else {}) | {"alibi_slopes": batch.slopes}


def private_passes(api, varlen):
    prefix = "_flash_attn_varlen_" if varlen else "_flash_attn_"
    return getattr(api, prefix + "forward"), getattr(api, prefix + "backward")


@pytest.mark.parametrize(("dim", "create_graph"), [(DIM, False), (59, False), (DIM, True)])
@pytest.mark.parametrize("name", TRAINING)
def test_results_and_gradients(device, name, dim, create_graph):
    batch = batch_for(name, device, dim=dim)
    leaves, offsets = batch.arguments(name)
    out, lse, s_dmask = getattr(current, name)(*leaves, *offsets, **LOCAL, return_attn_probs=True)
    assert (s_dmask.shape, s_dmask.dtype, lse.dtype) == ((0,), out.dtype, torch.float32)
    assert lse.isposinf().any() or batch.alike
    gradients = batch.gradients(out, leaves, create_graph=create_graph)
    assert_accurate({"out": out, "lse": lse} | gradients, batch.contract(current, **LOCAL))


def check_every_option(api, name, device):
    batch = batch_for(name, device)
    leaves, offsets = batch.arguments(name)
    rules = all_rules(api, batch)
    torch.manual_seed(0)
    out, lse, s_dmask = getattr(api, name)(*leaves, *offsets, RATE, *rules.values(), True, True)
    results = {"out": out, "lse": lse, "s_dmask": s_dmask.abs()} | batch.gradients(out, leaves)
    assert_accurate(results, batch.contract(api, s_dmask, **rules))
    assert s_dmask.dtype == out.dtype
    assert (s_dmask < 0).sum().item() / s_dmask.count_nonzero().item() == pytest.approx(RATE, 0.05)


@pytest.mark.parametrize("name", TRAINING)
def test_every_option_by_position(device, name):
    check_every_option(current, name, device)


@pytest.mark.parametrize("name", TRAINING)
def test_every_option_by_position_in_2_5(name):
    check_every_option(old, name, "cpu")


@RELEASES
def test_the_block_size_keeps_a_callers_normalisation_right(api):
    assert api._get_block_size_n("cuda", DIM, True, False) > torch.iinfo(torch.int32).max


@RELEASES
@pytest.mark.parametrize("name", TRAINING)
def test_options_that_mean_off(api, name):
    batch = batch_for(name)
    leaves, offsets = batch.arguments(name)
    function = getattr(api, name)
    want = function(*leaves, *offsets)
    assert_accurate({"out": want}, batch.contract(api))
    choices = [{"dropout_p": 1e-30}, {"window_size": [-2, -100]}]
    for options in choices + ([{"softcap": -1.0}] if api is current else []):
        out, _, s_dmask = function(*leaves, *offsets, **options, return_attn_probs=True)
        assert torch.equal(out, want), options
        assert s_dmask.numel() == 0


@pytest.mark.parametrize("api", [current, old, v3], ids=["2.8.3", "2.5.7", "3"])
def test_window_bounds_may_be_tensors(api):
    inputs = batch_for("flash_attn_func").arguments("flash_attn_func")[0]
    want, bounds = api.flash_attn_func(*inputs, window_size=(50, 9)), torch.tensor([50, 9])
    for window_size in (bounds, tuple(bounds), [bounds[0], 9]):
        assert torch.equal(api.flash_attn_func(*inputs, window_size=window_size), want)


@pytest.mark.parametrize(
    "options",
    [{"window_size": 5}, {"window_size": torch.ones(2)}, {"softcap": "30"}, {"dropout_p": None}],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        flash_attn.flash_attn_func(*torch.zeros(3, 1, 2, 1, 8), **options)


def check_private_passes(api, varlen, device):
    batch = Batch(device, varlen)
    forward, backward = private_passes(api, varlen)
    rules = all_rules(api, batch)
    by_position = [RATE, *rules.values()]
    if api is current:
        by_position[3:4] = LOCAL["window_size"]
    inputs = [x.requires_grad_() for x in (batch.q, batch.k, batch.v)]
    no_table = [None] if varlen and api is old else []

    out, *padded, lse, s_dmask, state = forward(
        *inputs, *batch.offsets, *by_position, True, *no_table
    )
    assert [id(x) for x in padded] == [id(x) for x in ([*inputs, out] if api is old else [])]
    assert (state.shape, state.dtype, out.requires_grad) == ((2,), torch.int64, False)

    # Views of one buffer, as the packed functions of FlashAttention's callers pass them.
    dkv = torch.stack([batch.k, batch.v], -3).detach().fill_(math.nan)
    buffers = {"dq": torch.full_like(out, math.nan), "dk": dkv.select(-3, 0)}
    buffers["dv"] = dkv.select(-3, 1)
    softmax_d = backward(
        batch.dout, *inputs, out, lse, *buffers.values(), *batch.offsets, *by_position, True, state
    )
    if api is old:
        *returned, softmax_d = softmax_d
        assert [id(x) for x in returned] == [id(x) for x in buffers.values()]
    results = {"out": out, "lse": lse, "softmax_d": softmax_d, "s_dmask": s_dmask.abs()}
    assert_accurate(results | buffers, batch.contract(api, s_dmask, **rules))


@PACKING
def test_private_passes(device, varlen):
    check_private_passes(current, varlen, device)


@PACKING
def test_private_passes_in_2_5(varlen):
    check_private_passes(old, varlen, "cpu")


def test_a_ring_of_backward_passes_adds_up(device):
    """Each gets one block of keys, with the output and LSE of all the blocks."""
    batch = Batch(device, varlen=False)
    rules = (0.0, 0.1, False, -1, -1, 0.0, None)
    out, lse, *_ = current._wrapped_flash_attn_forward(batch.q, batch.k, batch.v, *rules, False)
    dq, dk, dv = [], torch.empty_like(batch.k), torch.empty_like(batch.v)
    for keys in (slice(0, 40), slice(40, None)):
        dq.append(torch.empty_like(batch.q))
        k, v, *buffers = (x[:, keys] for x in (batch.k, batch.v, dk, dv))
        current._wrapped_flash_attn_backward(
            batch.dout, batch.q, k, v, out, lse, dq[-1], *buffers, *rules, False
        )
    results = {"dq": dq[0] + dq[1], "dk": dk, "dv": dv}
    assert_accurate(results, batch.contract(current, softmax_scale=0.1))


def test_backward_takes_either_infinity_and_needs_dropouts_state():
    batch = Batch("cpu", varlen=False)
    inputs, rules = (batch.q, batch.k, batch.v), (None, True, -1, -1, 0.0, None, False)
    out, lse, *_ = current._flash_attn_forward(*inputs, 0.0, *rules)
    for signed in (lse, lse.masked_fill(lse.isposinf(), -math.inf)):
        dq = torch.empty_like(batch.q)
        current._flash_attn_backward(batch.dout, *inputs, out, signed, dq, None, None, 0.0, *rules)
        assert_accurate({"dq": dq}, batch.contract(current, causal=True))
    with pytest.raises(ValueError, match="rng_state is None"):
        current._flash_attn_backward(batch.dout, *inputs, out, lse, dq, None, None, RATE, *rules)


def test_private_passes_compile_into_one_graph():
    batch = Batch("cpu", varlen=False)

    def both_passes(q, k, v, dout):
        rules = (0.0, 0.1, True, 50, 9, 0.0, None, False)
        out, lse, *_ = current._wrapped_flash_attn_forward(q, k, v, *rules)
        buffers = {"dq": torch.empty_like(q), "dk": torch.empty_like(k), "dv": torch.empty_like(v)}
        current._wrapped_flash_attn_backward(dout, q, k, v, out, lse, *buffers.values(), *rules)
        return {"out": out, "lse": lse} | buffers

    compiled = torch.compile(both_passes, backend="aot_eager", fullgraph=True)
    assert_accurate(
        compiled(batch.q, batch.k, batch.v, batch.dout), batch.contract(current, **LOCAL)
    )


@pytest.mark.parametrize("used", [None, (100, 4, 33)])
@pytest.mark.parametrize(
    "api", [current, pytest.param(v3, marks=pytest.mark.cpu_only)], ids=["2.8.3", "3"]
)
def test_left_padding_and_used_keys_of_a_packed_batch(device, api, used):
    batch, pads = Batch(device, varlen=True), (7, 4, 30)
    lengths = {"leftpad_k": integers(device, pads), "seqused_k": used and integers(device, used)}
    inputs = batch.q, batch.k, batch.v
    if api is v3:
        out, *_ = v3._flash_attn_forward(
            *inputs, *[None] * 4, *batch.offsets[:2], causal=True, **lengths
        )
    else:
        out, *_ = api._flash_attn_varlen_forward(*inputs, *batch.offsets, 0, None, True, **lengths)

    ends = used or batch.lengths_k
    for name in "kv":
        sequences = zip(getattr(batch, name).split(batch.lengths_k), pads, ends, strict=True)
        setattr(batch, name, torch.cat([x[pad:end] for x, pad, end in sequences]))
    batch.lengths_k = [end - pad for pad, end in zip(pads, ends, strict=True)]

    def evaluate(dtype):
        sides = ((batch.q, batch.lengths_q), (batch.k, batch.lengths_k), (batch.v, batch.lengths_k))
        sequences = zip(*(x.to(dtype).split(n) for x, n in sides), strict=True)
        return {"out": torch.cat([contract.attend(*x, causal=True)[0] for x in sequences])}

    assert_accurate({"out": out}, evaluate)


def test_a_wrongly_stacked_tensor_is_named():
    x = torch.zeros(1, 5, 4, 2, 8)
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 5, 4, 2, 8\)"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(ValueError, match=r"\bkv has shape \(2, 8\)"):
        flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[0, 0, 0])
    with pytest.raises(TypeError, match=r"\bkv has type list"):
        flash_attn.flash_attn_kvpacked_func(x[:, :, 0], [x, x])
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 5, 4, 8\) and num_heads_q is 1"):
        v3.flash_attn_qkvpacked_func(x[:, :, :, 0], num_heads_q=1)


@pytest.mark.parametrize("name", [name for name in TRAINING if "packed" in name])
def test_a_stacked_gradient_is_written_in_place(device, name, monkeypatch):
    batch = batch_for(name, device)
    leaves, offsets = batch.arguments(name)
    out = getattr(flash_attn, name)(*leaves, *offsets)
    runs = record_runs(monkeypatch)
    gradients = batch.gradients(out, leaves)
    written = runs[-1].tensors
    assert all(written[name].data_ptr() == x.data_ptr() for name, x in gradients.items())


@pytest.mark.parametrize(
    "name", ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_qkvpacked_func"]
)
def test_release_3_with_every_rule(name):
    batch = batch_for(name)
    leaves, offsets = batch.arguments(name)
    rules = LOCAL | {"attention_chunk": 48, "softcap": 3.0}
    function = getattr(v3, name)
    out, lse = function(*leaves, *offsets, **rules, sm_margin=8, return_attn_probs=True)
    results = {"out": out, "lse": lse} | batch.gradients(out, leaves)
    assert_accurate(results, batch.contract(v3, **rules))
    assert torch.equal(function(*leaves, *offsets, **rules), out)


def test_release_3_splits_grouped_heads(device):
    q, k, v = (normal(device, 2, 70, n, DIM, seed=i) for i, n in enumerate((HEADS, 2, 2)))
    out = v3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=HEADS)
    assert torch.equal(out, v3.flash_attn_func(q, k, v, causal=True))


def test_release_3_reads_only_the_used_rows(device):
    batch = Batch(device, varlen=True)
    used = integers(device, [60, 0, 0]), integers(device, [100, 0, 0])
    out = v3.flash_attn_varlen_func(batch.q, batch.k, batch.v, *batch.offsets, *used, causal=True)
    inputs = batch.q[:60], batch.k[:100], batch.v[:100]
    assert_accurate(
        {"out": out[:60]},
        lambda dtype: {"out": contract.attend(*(x.to(dtype) for x in inputs), causal=True)[0]},
    )
    assert not out[60:].any()


def test_release_3_adds_qv_to_the_scores():
    shapes = ((20, HEADS, 16), (50, 1, 16), (50, 1, 48), (20, HEADS, 48))
    q, k, v, qv = (normal("cpu", 1, *shape, seed=seed) for seed, shape in enumerate(shapes))

    def evaluate(dtype):
        *inputs, extra = (x[0].to(dtype) for x in (q, k, v, qv))
        return {"out": contract.attend(*inputs, qv=extra)[0]}

    offsets = integers("cpu", [0, 20]), integers("cpu", [0, 50]), 20, 50
    assert_accurate({"out": v3.flash_attn_func(q, k, v, qv=qv)[0]}, evaluate)
    packed = v3.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, qv=qv[0])
    assert_accurate({"out": packed}, evaluate)
    with pytest.raises(ValueError, match=r"qv has shape \(1, 20, 4, 16\); expected"):
        v3.flash_attn_func(q, k, v, qv=q)


def test_release_3_refuses_descales_that_have_no_use():
    x = torch.zeros(1, 3, 2, 16)
    with pytest.raises(ValueError, match="k_scale is given, but it needs FP8 inputs"):
        v3.flash_attn_func(x, x, x, k_descale=torch.ones(1, 2))
    with pytest.raises(ValueError, match="q_scale is given, but it needs FP8 inputs"):
        v3.flash_attn_with_kvcache(x, x, x, q_descale=torch.ones(1, 2))


@PACKING
def test_release_3_private_passes(varlen):
    batch, rules = Batch("cpu", varlen), (0.1, True, 50, 9)
    inputs, offsets = (batch.q, batch.k, batch.v), batch.offsets or [None] * 4
    buffers = {f"d{name}": torch.full_like(getattr(batch, name), math.nan) for name in "qkv"}
    given = torch.full_like(batch.q, math.nan)
    packing = *offsets[:2], None, None, None, *offsets[2:]
    out, lse, *partials = v3._flash_attn_forward(
        *inputs, None, None, None, given, *packing, *[None] * 9, *rules, 0, 3.0
    )
    assert out is given
    assert [x.numel() for x in partials] == [0, 0]
    packing = *offsets[:2], None, None, *offsets[2:]
    softmax_d = v3._flash_attn_backward(
        batch.dout, *inputs, out, lse, *packing, *buffers.values(), *rules, 3.0
    )
    results = {"out": out, "lse": lse, "softmax_d": softmax_d} | buffers
    assert_accurate(results, batch.contract(v3, **LOCAL, softcap=3.0))


def test_release_3_private_passes_take_used_lengths():
    batch = Batch("cpu", varlen=True)
    used = integers("cpu", [60, 0, 100]), integers("cpu", [100, 0, 7])
    leaves, offsets = batch.arguments("flash_attn_varlen_func")
    want = v3.flash_attn_varlen_func(*leaves, *offsets, *used)
    gradients = batch.gradients(want, leaves)
    out, lse, *_ = v3._flash_attn_forward(*leaves, *[None] * 4, *offsets[:2], None, *used)
    assert torch.equal(out, want)
    torch.testing.assert_close(batch.gradients(out, leaves), gradients)
    buffers = {name: torch.full_like(x, math.nan) for name, x in gradients.items()}
    v3._flash_attn_backward(batch.dout, *leaves, out, lse, *offsets[:2], *used, **buffers)
    for name, got in buffers.items():  # The private pass has only the rounded output.
        assert (got - gradients[name]).norm() <= 2**-7 * gradients[name].norm()


@pytest.mark.parametrize(
    "name", ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_qkvpacked_func"]
)
@pytest.mark.parametrize("learned", ["inputs", "descale"])
def test_release_3_refuses_only_the_backward_pass_of_fp8(name, learned):
    batch = batch_for(name)
    leaves, offsets = batch.arguments(name)
    inputs = [x.detach().to(torch.float8_e4m3fn) for x in leaves]
    descale = torch.full((len(batch.lengths_q), batch.k.size(-2)), 0.5)
    options = {"v_descale": descale, "return_attn_probs": True}
    want = getattr(v3, name)(*inputs, *offsets, **options)
    for x in inputs if learned == "inputs" else [descale]:
        x.requires_grad_()
    results = getattr(v3, name)(*inputs, *offsets, **options)
    torch.testing.assert_close(results, want, rtol=0, atol=0)
    for result in results:
        with pytest.raises(NotImplementedError, match="FP8 inputs has no backward"):
            result.sum().backward()


@pytest.mark.parametrize("num_splits", [1, 3])
def test_the_private_varlen_forward_takes_splits(num_splits, monkeypatch):
    runs = record_runs(monkeypatch)
    batch = Batch("cpu", varlen=True)
    out, lse, *_ = current._flash_attn_varlen_forward(
        batch.q, batch.k, batch.v, *batch.offsets, 0.0, None, True, num_splits=num_splits
    )
    assert_accurate({"out": out, "lse": lse}, batch.contract(current, causal=True))
    assert [(x.options.splits, x.options.batch_invariant) for x in runs] == [
        (num_splits, num_splits == 1)
    ]


def test_release_3_combines_partial_results(device):
    outs = normal(device, 3, 2, 5, HEADS, DIM, dtype=torch.float32)
    lses = normal(device, 3, 2, HEADS, 5, seed=1, dtype=torch.float32).mT
    lses[1:, 0] = -math.inf
    want = (outs.double() * lses.double().softmax(0)[..., None]).sum(0).float()

    out, lse = v3.flash_attn_combine(outs, lses)
    torch.testing.assert_close(out, want)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    narrow = v3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)[0]
    buffer = torch.empty_like(narrow)
    assert v3.flash_attn_combine(outs, lses, buffer)[0] is buffer
    assert torch.equal(narrow, out.bfloat16())
    assert torch.equal(buffer, narrow)
    with pytest.raises(ValueError, match="lse_partial"):
        v3.flash_attn_combine(outs, lses.mT)
