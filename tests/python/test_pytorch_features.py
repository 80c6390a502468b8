"""Caches and the score rules among PyTorch's machinery: ops, compilers, autocast and transforms."""

import pytest
import torch

import foveate
from cache_oracle import assert_right
from caches import decode, mixed
from cases import EVERYTHING, dense, packed
from foveate._call import _operands
from foveate._call._options import make_options
from foveate._torch import _cache, _mask_ops, _ops, _routing
from harness import assert_same_bits, check, expect, fixed_dropout_state
from planes import Plane

RULED = dense(2, 9, 12, **EVERYTHING)
CACHES = {
    "read": decode((9, 20), sinks=True, mask=Plane("k")),
    "append": mixed((3, 1), (9, 20), page_size=4, append=True, rotary_dim=8),
    "latent": decode((9, 20), dim_v=32, latent=True, append=True),
}


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_the_ops_pass_opcheck_with_every_rule():
    inputs = RULED.inputs()
    summary = _mask_ops.summarize_op(inputs.rules["mask"])
    operands = inputs.rules | {"mask_summary": summary, "dropout_state": inputs.dropout_state}
    tail = _ops.TAIL.flatten(operands, make_options(**RULED.rules(), deterministic=True))
    tensors = (inputs.q, inputs.k, inputs.v)
    out, lse, _, *kept, _ = _ops.forward_op(*tensors, None, None, *tail, True)
    seeds = (inputs.dout, inputs.dlse)
    arguments = (*tensors, out, lse, *seeds, True, True, False, *tail, *kept)
    torch.library.opcheck(_ops.backward_op, arguments)
    for tensor in (*tensors, operands["bias"], operands["sinks"]):
        tensor.requires_grad_()
    torch.library.opcheck(_ops.forward_op, (*tensors, 9, 12, *tail, True))
    torch.library.opcheck(_mask_ops.summarize_op, (inputs.rules["mask"],))


@pytest.mark.parametrize("append", [False, True])
def test_the_cache_s_ops_pass_opcheck(append):
    call = decode((9, 20), append=append).call()
    q = call.tensors.pop("q")
    operands = {{"k": "k_new", "v": "v_new"}.get(name, name): x for name, x in call.tensors.items()}
    tail = _cache.TAIL.flatten(operands, make_options(None, None, None, True, False))
    caches = [call.cache(side).nan_to_num() for side in "kv"]  # To opcheck, NaN always differs.
    op = _cache.append_op if append else _cache.read_op
    torch.library.opcheck(op, (q, *caches, torch.zeros_like(q), *tail))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_with_every_rule(dynamic):
    def layer(q, k, v, bias, sinks, mask, alibi_slopes, options):
        rules = {"bias": bias.expand(2, -1, -1, -1), "sinks": sinks, "alibi_slopes": alibi_slopes}
        summary = foveate.summarize_mask(mask)
        return foveate.attention(
            q, k, v, **rules, mask=summary, **options, return_lse=True, return_weights=True
        )

    function = compiled(layer, dynamic=dynamic)
    for case in (RULED.but(dropout=0.0), packed((4, 5), (6, 2), **EVERYTHING | {"dropout": 0.0})):
        inputs = case.inputs()
        tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.rules}
        leaves = {x: tensors[x].requires_grad_() for x in ("q", "k", "v", "bias", "sinks")}
        hints = {"max_seqlen_q": max(case.spans_q), "max_seqlen_k": max(case.spans_k)}
        out, lse, weights = function(**tensors, options=case.rules() | inputs.indices | hints)
        gradients = torch.autograd.grad((out, lse), [*leaves.values()], (inputs.dout, inputs.dlse))
        results = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        expect(case, inputs).assert_met_by(results | {"out": out, "lse": lse, "weights": weights})


@pytest.mark.parametrize("name", CACHES)
def test_compile_with_a_cache(name):
    def step(storage, tensors, out):
        k_cache = storage["k"][1:-1]
        v_cache = storage["v"][1:-1] if "v" in storage else k_cache[..., :32]
        return foveate.attention_with_cache(
            k_cache=k_cache, v_cache=v_cache, **tensors, return_lse=True, out=out
        )

    before = CACHES[name].call()
    call = before.copy("cpu")
    out = torch.zeros_like(call.tensors["q"][..., : call.cache("v").size(-1)])
    _, lse = compiled(step)(call.storage, call.tensors, out)
    assert_right(before, call, {"out": out, "lse": lse})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compile_a_latent_cache_that_is_a_layer_of_a_larger_one(mode):
    def step(cache, tensors):
        return foveate.attention_with_cache(
            k_cache=cache, v_cache=cache[..., :32], **tensors, return_lse=True
        )

    before = CACHES["latent"].call()
    call = before.copy("cpu")
    cache = call.cache("k")
    assert cache.storage_offset() > 0
    with mode():
        out, lse = compiled(step)(cache, call.tensors)
    assert_right(before, call, {"out": out, "lse": lse})


def test_a_cache_without_data_gets_shapes():
    call = CACHES["append"].call("meta")
    results = call.run()
    assert (results["out"].shape, results["lse"].shape) == ((4, 4, 64), (4, 4))


def test_autograd_notices_an_append():
    call = CACHES["append"].call()
    factor = torch.ones(1, requires_grad=True)
    product = factor * call.cache("v")
    call.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_takes_parameters_outside_grad_mode(mode):
    before = CACHES["read"].but(append=True, summarized=True).call()
    sinks = torch.nn.Parameter(before.tensors["sinks"].clone())
    with mode():
        call = before.copy("cpu")
        results = call.run(sinks=sinks)
    assert_right(before, call, results)


def test_autocast_casts_to_the_cache_s_dtype():
    before = CACHES["append"].but(dtype=torch.float16).call()
    call = before.copy("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        results = call.run(**{name: call.tensors[name].float() for name in "qkv"})
    assert_right(before, call, results)


@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_only_a_learned_rule_needs_a_gradient(name):
    case = dense(2, 9, 12, bias=Plane("hqk"), sinks=True)
    inputs = case.inputs()
    want = check(case, "cpu", inputs)

    def attend(tensor):
        return foveate.attention(inputs.q, inputs.k, inputs.v, **inputs.rules | {name: tensor})

    leaf = torch.nn.Parameter(inputs.rules[name])
    attend(leaf).backward(inputs.dout)
    (transformed,) = torch.func.vjp(attend, inputs.rules[name])[1](inputs.dout)
    for gradient in (leaf.grad, transformed):
        assert_same_bits({f"d{name}": gradient}, want, "alone")


def test_the_compatibility_layers_entry_points(device):
    case = dense(2, 70, 140, causal=True, dropout=0.25, alibi="h", weights=True)
    inputs = case.inputs(device)
    tensors = (inputs.q, inputs.k, inputs.v)
    operands = _operands.given(**inputs.rules, dropout_state=inputs.dropout_state, sinks=None)
    options = make_options(**case.rules(), deterministic=False)
    with fixed_dropout_state(torch.zeros(0)):  # which would raise, were it drawn
        out, lse, signed, _ = _routing.attend(tensors, operands, options, True, (70, 140))
    gradients = [torch.empty_like(x.mT.contiguous()).mT for x in tensors]
    _routing.backward_into(gradients, tensors, out, lse, inputs.dout, operands, options)

    expectation = expect(case, inputs)
    expectation.assert_met_by({"out": out} | dict(zip(("dq", "dk", "dv"), gradients, strict=True)))
    assert torch.equal(signed > 0, expectation.exact["weights"] > 0)
    expect(case.but(dropout=0.0), inputs).assert_met_by({"weights": signed.abs()})
