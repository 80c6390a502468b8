"""Foveate among PyTorch's machinery: autograd, autocast, ops, compilers, modes and transforms."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foveate
from cases import dense, packed
from foveate import flash_attn
from foveate._call._options import make_options
from foveate._torch import _ops
from harness import assert_same_bits, check, expect, record_runs

DENSE = dense(2, 9, 12, causal=True, window=(5, 0), scale=0.2)
PACKED = packed((4, 0, 5), (6, 2, 3), chunk=4, lse_gradient=True)


def leaves_of(inputs):
    return [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]


def gradients_of(out, leaves, dout):
    return dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, dout), strict=True))


def attend(q, k, v):
    return foveate.attention(q, k, v, **DENSE.rules(), deterministic=True)


@pytest.fixture
def inputs():
    return DENSE.inputs()


@pytest.fixture
def want(inputs):
    return check(DENSE, "cpu", inputs, deterministic=True)


@pytest.fixture
def native_runs(monkeypatch):
    return record_runs(monkeypatch)


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])
def test_the_ops_pass_opcheck(case):
    inputs = case.inputs()
    tail = _ops.TAIL.flatten(inputs.indices, make_options(**case.rules(), deterministic=True))
    torch.library.opcheck(_ops.forward_op, (*leaves_of(inputs), None, None, *tail, True))
    tensors = (inputs.q, inputs.k, inputs.v)
    out, lse, *_ = _ops.forward_op(*tensors, None, None, *tail)
    seeds = (inputs.dout, inputs.dlse)
    arguments = (*tensors, out, lse, *seeds, *[False] * 3, *tail)
    torch.library.opcheck(_ops.backward_op, arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_as_one_graph(dynamic):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    def compiled(q, k, v, rules, indices):
        return foveate.attention(q, k, v, **rules, **indices, max_seqlen_q=5, return_lse=True)

    torch.compiler.reset()
    for case in (DENSE.but(lse_gradient=True), PACKED):
        inputs = case.inputs()
        leaves = leaves_of(inputs)
        out, lse = compiled(*leaves, case.rules(), inputs.indices)
        gradients = gradients_of((out, lse), leaves, (inputs.dout, inputs.dlse))
        expect(case, inputs).assert_met_by({"out": out, "lse": lse, **gradients})


def test_compile_a_stacked_call_under_autocast():
    def model(qkv):
        with torch.autocast("cpu", torch.bfloat16):
            return flash_attn.flash_attn_qkvpacked_func(qkv, window_size=(3, -7))

    qkv = torch.randn(2, 9, 3, 2, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    outcomes = []
    for function in (torch.compile(model, backend="aot_eager", fullgraph=True), model):
        out = function(qkv)
        outcomes.append({"out": out, "dqkv": torch.autograd.grad(out.square().sum(), qkv)[0]})
    assert_same_bits(*outcomes, "compiled")


def test_export_records_the_op(inputs, want):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    tensors = (inputs.q, inputs.k, inputs.v)
    program = torch.export.export(Model(), tensors)
    assert _ops.forward_op in [node.target for node in program.graph.nodes]
    assert_same_bits({"out": program.module()(*tensors)}, want, "exported")


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_get_shapes(kind, native_runs):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        q, k, v = torch.empty(2, 9, 4, 32), torch.empty(2, 7, 2, 32), torch.empty(2, 7, 2, 16)
    out, lse = foveate.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape, native_runs) == ((2, 9, 4, 16), (2, 4, 9), [])


def test_a_dispatch_mode_sees_both_passes(inputs, want):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    leaves = leaves_of(inputs)
    outside = attend(*leaves)
    with Recorder():
        out = attend(inputs.q, inputs.k, inputs.v)
        gradients = gradients_of(outside, leaves, inputs.dout)
    assert [op for op in seen if op.namespace == "foveate"] == [_ops.forward_op, _ops.backward_op]
    assert_same_bits({"out": out, **gradients}, want, "under a mode")


def test_a_tensor_subclass_sees_the_op(inputs, want):
    out = attend(TwoTensor(inputs.q, inputs.q), inputs.k, TwoTensor(inputs.v, -inputs.v))
    assert_same_bits({"out": out.a}, want, "in the first half")
    assert torch.equal(out.b, -out.a)


def test_a_lazily_negated_tensor_keeps_its_sign(inputs, want):
    out = attend(inputs.q, inputs.k, torch._neg_view(-inputs.v))
    assert_same_bits({"out": out}, want, "with a negated view")


def test_func_transforms(inputs, want):
    def gradients(q, k, v, dout):
        out, pull_back = torch.func.vjp(attend, q[None], k[None], v[None])
        return [x[0] for x in (out, *pull_back(dout[None]))]

    results = torch.vmap(gradients)(inputs.q, inputs.k, inputs.v, inputs.dout)
    assert_same_bits(dict(zip(("out", "dq", "dk", "dv"), results, strict=True)), want, "under vmap")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(inputs, want, reentrant):
    q, k, v = leaves_of(inputs)
    checkpoint(attend, q, k, v, use_reentrant=reentrant).backward(inputs.dout)
    assert_same_bits({"dq": q.grad, "dk": k.grad, "dv": v.grad}, want, "checkpointed")


def test_one_input_needs_a_gradient(inputs, want):
    v = torch.nn.Parameter(inputs.v)
    attend(inputs.q, inputs.k, v).backward(inputs.dout)
    assert_same_bits({"dv": v.grad}, want, "for v alone")


def test_a_loss_on_the_lse_alone(device):
    inputs = PACKED.inputs(device)
    inputs.dout.zero_()
    leaves = leaves_of(inputs)
    _, lse = foveate.attention(*leaves, **PACKED.rules(), **inputs.indices, return_lse=True)
    expect(PACKED, inputs).assert_met_by(gradients_of(lse, leaves, inputs.dlse))


def test_a_second_derivative_raises(inputs, want):
    q, k, v = leaves_of(inputs)
    (dq,) = torch.autograd.grad(attend(q, k, v), q, inputs.dout, create_graph=True)
    assert_same_bits({"dq": dq}, want, "with create_graph")
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dq.sum() + q.sum()).backward()


def test_offsets_changed_before_backward_raise():
    inputs = PACKED.inputs()
    out = foveate.attention(*leaves_of(inputs), **inputs.indices)
    inputs.indices["cu_seqlens_k"][1] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(inputs.dout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_sdpa_does(device, dtype):
    case = DENSE.but(dtype=dtype)
    inputs = case.inputs(device)
    leaves = [x.requires_grad_() for x in (inputs.q.float(), inputs.k.float(), inputs.v.clone())]
    with torch.autocast(device, dtype):
        out = attend(*leaves)
    gradients = gradients_of(out, leaves, inputs.dout)
    assert [x.dtype for x in gradients.values()] == [torch.float32, torch.float32, dtype]
    gradients = {name: x.to(dtype) for name, x in gradients.items()}
    expect(case, inputs).assert_met_by({"out": out, **gradients})


def test_plain_inference_skips_the_dispatcher_and_the_lse(inputs, want, native_runs, monkeypatch):
    monkeypatch.setattr(_ops, "forward_op", None)
    leaves = leaves_of(inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits({"out": attend(*leaves)}, want, mode.__name__)
    assert ["lse" in run.tensors for run in native_runs] == [False, False]


def test_pytorch_settings_reach_the_library(inputs, native_runs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.use_deterministic_algorithms(True)
    try:
        foveate.attention(*leaves_of(inputs)).backward(inputs.dout)
    finally:
        torch.use_deterministic_algorithms(False)
    options, threads = native_runs[-1].options, native_runs[-1].threads
    assert (options.deterministic, threads) == (True, 3)
