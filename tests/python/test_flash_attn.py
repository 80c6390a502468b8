"""The FlashAttention functions: signatures, results, and the translation of options."""

import inspect
import math

import pytest
import torch

from cases import dense, packed
from foveate import _native, flash_attn
from harness import assert_all, assert_same_bits, expect

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {TAIL}",
}


def case_for(name, **fields):
    """Has rows without keys, except where queries and keys must be alike."""
    if "qkvpacked" in name:
        spans = (70, 0, 131)
        case = packed(spans, spans) if "varlen" in name else dense(2, 131, 131)
        return case.but(kv_heads=case.heads, **fields)
    case = packed((70, 0, 131), (140, 4, 90)) if "varlen" in name else dense(2, 131, 90)
    return case.but(**fields)


def arguments_for(name, inputs):
    """The function's leaf tensors, and what follows them."""
    tensors = [inputs.q, inputs.k, inputs.v]
    offsets = [*inputs.indices.values(), 131, 140] if inputs.indices else []
    if "qkvpacked" in name:
        tensors, offsets = [torch.stack(tensors, -3)], offsets[::2]
    elif "kvpacked" in name:
        tensors = [inputs.q, torch.stack(tensors[1:], -3)]
    return [x.detach().requires_grad_() for x in tensors], offsets


def call(name, **options):
    leaves, offsets = arguments_for(name, case_for(name).inputs())
    return getattr(flash_attn, name)(*leaves, *offsets, **options)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    plain = [str(p.replace(annotation=inspect.Parameter.empty)) for p in parameters]
    assert ", ".join(plain) == SIGNATURES[name]
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)


@pytest.mark.parametrize(("dim", "create_graph"), [(64, False), (59, False), (64, True)])
@pytest.mark.parametrize("name", SIGNATURES)
def test_results_and_gradients(device, name, dim, create_graph):
    case = case_for(name, dim=dim, scale=0.1, causal=True, window=(50, 9))
    inputs = case.inputs(device)
    leaves, offsets = arguments_for(name, inputs)
    tail = (0.0, 0.1, True, (50, 9), 0.0, None, False, True)
    out, lse, probabilities = getattr(flash_attn, name)(*leaves, *offsets, *tail)
    assert (probabilities.shape, probabilities.dtype) == ((0,), case.dtype)

    gradients = []
    for gradient in torch.autograd.grad(out, leaves, inputs.dout, create_graph=create_graph):
        assert gradient.is_contiguous()
        gradients += gradient.unbind(-3) if gradient.dim() > out.dim() else [gradient]
    expectation = expect(case, inputs)
    blind = expectation.exact["lse"].isneginf()
    assert blind.any() or "qkvpacked" in name
    assert_all(lse.isposinf() == blind, "an LSE of +inf in just the rows without keys")
    results = {"out": out, "lse": lse.masked_fill(blind, -math.inf)}
    expectation.assert_met_by(results | dict(zip(("dq", "dk", "dv"), gradients, strict=True)))


@pytest.mark.parametrize("name", SIGNATURES)
def test_options_that_mean_off(name):
    leaves, offsets = arguments_for(name, case_for(name).inputs())
    with torch.no_grad():
        want = {"out": getattr(flash_attn, name)(*leaves, *offsets)}
    expect(case_for(name), case_for(name).inputs()).assert_met_by(want)
    for options in ({"dropout_p": 1e-30}, {"window_size": [-2, -100]}, {"softcap": -1.0}):
        assert_same_bits({"out": call(name, **options)}, want, str(options))


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.1}, {"softcap": 30.0}, {"alibi_slopes": torch.ones(4)}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", SIGNATURES)
def test_an_unsupported_option_is_named(name, options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        call(name, **options)


def test_a_block_table_is_unsupported():
    with pytest.raises(NotImplementedError, match="block_table"):
        call("flash_attn_varlen_func", block_table=torch.zeros(3, 1, dtype=torch.int32))


def test_a_wrongly_stacked_tensor_is_named():
    x = torch.zeros(1, 5, 4, 2, 8)
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 5, 4, 2, 8\)"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(ValueError, match=r"\bkv has shape \(2, 8\)"):
        flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[0, 0, 0])
    with pytest.raises(TypeError, match=r"\bkv has type list"):
        flash_attn.flash_attn_kvpacked_func(x[:, :, 0], [x, x])


@pytest.mark.parametrize("name", [name for name in SIGNATURES if "packed" in name])
def test_a_stacked_gradient_is_written_in_place(device, name, monkeypatch):
    inputs = case_for(name).inputs(device)
    leaves, offsets = arguments_for(name, inputs)
    out = getattr(flash_attn, name)(*leaves, *offsets)
    written = {}
    native_run = _native.run
    monkeypatch.setattr(_native, "run", lambda *args: written.update(args[0]) or native_run(*args))
    *_, dk, dv = torch.autograd.grad(out, leaves, inputs.dout)[-1].unbind(-3)
    assert (written["dk"].data_ptr(), written["dv"].data_ptr()) == (dk.data_ptr(), dv.data_ptr())
