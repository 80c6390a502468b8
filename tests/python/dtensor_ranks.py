"""What each rank does for test_dtensor.py. Its argument is a folder to meet in."""

import contextlib
import datetime
import math
import multiprocessing
import sys

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import foveate
from cases import dense, packed
from foveate import flash_attn
from foveate.flash_attn import v2_5, v3
from harness import assert_same_bits, expect
from planes import Plane
from ranks import assert_raises
from sdpa_contract import assert_like_pytorch, make_inputs

BATCH, HEADS, WHOLE = Shard(0), Shard(2), Replicate()
RULED = {"causal": True, "alibi": "bh", "sinks": True, "lse_gradient": True, "used_k": (12, 7, 0)}


def spread(tensor, mesh, *placements):
    """Every rank has the whole tensor already."""
    placements = [*placements, *[WHOLE] * mesh.ndim][: mesh.ndim]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


@contextlib.contextmanager
def no_communication():
    with CommDebugMode() as mode:
        yield
    assert mode.get_total_counts() == 0, mode.get_comm_counts()


def check(mesh, case, of_q, watch=no_communication, attention=foveate.attention, **placed):
    """`placed` has the placements of the tensors that differ from q, or that are DTensors."""
    inputs = case.inputs()
    learned = [name for name in ("bias", "sinks") if name in inputs.rules]
    placed = dict.fromkeys("qkv", of_q) | dict.fromkeys(learned, ()) | placed
    tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.rules, **inputs.indices}
    tensors |= {name: spread(tensors[name], mesh, *x) for name, x in placed.items()}
    leaves = {name: tensors[name].requires_grad_() for name in ("q", "k", "v", *learned)}
    if case.summarized:
        tensors["mask"] = foveate.summarize_mask(tensors["mask"])
    with watch():
        *results, max_scores = attention(
            **tensors, **case.rules(), return_lse=True, return_max_scores=True
        )
    pairs = [
        (x, seed)
        for x, seed in zip(results, (inputs.dout, inputs.dlse), strict=True)
        if seed is not None
    ]
    seeds = [spread(seed, mesh, *x.placements) for x, seed in pairs]
    with watch():
        gradients = torch.autograd.grad([x for x, _ in pairs], [*leaves.values()], seeds)
    named = zip(("out", "lse", *(f"d{x}" for x in leaves)), (*results, *gradients), strict=True)
    whole = {name: x.full_tensor().detach() for name, x in (*named, ("max_scores", max_scores))}
    expect(case.but(max_scores=True), inputs).assert_met_by(whole)


def every_rule(mesh):
    case = dense(3, 9, 12, **RULED, mask=Plane("b1qk"), summarized=True, bias=Plane("1hqk"))
    check(mesh, case, [BATCH])
    check(mesh, case, [BATCH], watch=contextlib.nullcontext, alibi_slopes=[BATCH])
    check(mesh, case, [HEADS], bias=[Shard(1)], sinks=[Shard(0)], mask=[WHOLE])
    check(mesh, case.but(bias=Plane("bhqk"), alibi="h"), [BATCH], bias=[BATCH], seqlens_k=[BATCH])
    check(mesh, dense(1, 9, 12, sinks=True, bias=Plane("qk")), [BATCH])  # One rank has no work.
    case = packed((4, 0, 5), (6, 2, 3), **RULED | {"used_k": None}, bias=Plane("hqk"))
    check(mesh, case, [Shard(1)], bias=[Shard(0)])


def groups_that_span_ranks(mesh):
    for heads, kv_heads in ((4, 1), (6, 3), (4, 2)):
        case = dense(2, 9, 12, heads=heads, kv_heads=kv_heads, bias=Plane("qk"))
        case = case.but(mask=Plane("1gqk"), summarized=True)
        check(mesh, case, [HEADS], k=[WHOLE], v=[WHOLE])


def other_placements_are_redistributed(mesh):
    case = dense(2, 9, 12, heads=6, kv_heads=3, bias=Plane("1hqk"))
    check(mesh, case, [HEADS], watch=contextlib.nullcontext, v=[BATCH], bias=[Shard(3)])


def two_dimensions(mesh):
    case = dense(3, 9, 12, **RULED, bias=Plane("bhqk"))
    check(mesh, case, [BATCH, HEADS], bias=[WHOLE, Shard(1)])
    check(mesh, case, [BATCH, BATCH], bias=[BATCH, WHOLE])
    check(mesh, case, [HEADS, HEADS], k=[HEADS, WHOLE], v=[HEADS, WHOLE])
    check(mesh, case, [WHOLE, HEADS], sinks=[WHOLE, Shard(0)])
    check(mesh, case, [HEADS, HEADS], watch=contextlib.nullcontext, bias=[WHOLE, Shard(1)])


def compiled(mesh):
    def without_communication(graph, _):
        assert "c10d" not in graph.code
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=without_communication)
    attention = torch.compile(foveate.attention, backend=backend, fullgraph=True, dynamic=False)
    case = dense(3, 9, 12, **RULED, kv_heads=1)
    options = {"watch": contextlib.nullcontext, "attention": attention}
    check(mesh, case, [HEADS], k=[WHOLE], v=[WHOLE], **options)
    check(mesh, case, [BATCH], **options)


def like_pytorch(mesh):
    def sdpa(placement):
        def function(*tensors, **options):
            placements = [placement] * 3 + [WHOLE]
            whole = [DTensor.from_local(x, mesh) for x in tensors]
            parts = [x.redistribute(mesh, [p]) for x, p in zip(whole, placements, strict=False)]
            with no_communication():
                out = foveate.scaled_dot_product_attention(*parts, **options)
                leaves = [x for x in parts if x.requires_grad]
                torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
            assert out.placements == (placement,)
            return out.full_tensor()

        return function

    shapes = ((2, 4, 9), (2, 4, 12), (2, 4, 12))
    for placement in (BATCH, Shard(1)):
        assert_like_pytorch(sdpa(placement), make_inputs(shapes), is_causal=True)
        assert_like_pytorch(sdpa(placement), make_inputs(shapes, ((4, 9, 12), "bias")))

    x = torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    want = foveate.scaled_dot_product_attention(x, x, x, x)
    for of_query, of_others in ((BATCH, BATCH), (WHOLE, Shard(1))):
        inputs = spread(x, mesh, of_query), *[spread(x, mesh, of_others)] * 3
        with no_communication():
            out = foveate.scaled_dot_product_attention(*inputs)
        torch.testing.assert_close(out.full_tensor(), want)


def stand_ins(mesh):
    qkv = torch.randn(2, 9, 3, 4, 16, generator=torch.Generator().manual_seed(0))
    options = {"alibi_slopes": torch.arange(4.0), "return_attn_probs": True}
    want = flash_attn.flash_attn_qkvpacked_func(qkv, **options)
    parts = spread(qkv, mesh, Shard(3))
    q, k, v, out = (spread(x, mesh, HEADS) for x in (*qkv.unbind(2), torch.zeros_like(want[0])))
    with no_communication():
        got = flash_attn.flash_attn_qkvpacked_func(parts, **options)
        v3.flash_attn_func(q, k, v, out=out)
    torch.testing.assert_close([x.full_tensor() for x in got[:2]], list(want[:2]))
    torch.testing.assert_close(out.full_tensor(), foveate.attention(*qkv.unbind(2)))

    tokens, offsets = qkv[0, :, 0], torch.tensor([0, 2, 9], dtype=torch.int32)
    whole, part = (
        v2_5.flash_attn_varlen_func(x, x, x, offsets, offsets, 7, 7, return_attn_probs=True)[1]
        for x in (tokens, spread(tokens, mesh, Shard(1)))
    )
    torch.testing.assert_close(part.full_tensor(), whole)


def dropout(mesh):
    """With values of the identity, the output is the weights."""
    eye = torch.eye(32)[None, :, None].expand(2, 32, 2, 32)
    for placement in (BATCH, HEADS, WHOLE):
        torch.manual_seed(0)
        q, v = spread(0 * eye, mesh, placement), spread(eye, mesh, placement).requires_grad_()
        with no_communication():
            out, weights = foveate.attention(q, q, v, dropout=0.5, return_weights=True)
            (dv,) = torch.autograd.grad(out, v, v.detach())
        kept = out.detach().to_local()
        everyone = [torch.empty_like(kept) for _ in range(mesh.size())]
        dist.all_gather(everyone, kept)
        if placement == WHOLE:
            assert_same_bits({"out": everyone[0]}, {"out": everyone[1]}, "on replicas")
        else:
            assert 0.4 < (everyone[0] == everyone[1]).float().mean() < 0.6
        torch.testing.assert_close(dv.to_local().transpose(1, 3), kept)
        torch.testing.assert_close(weights.to_local().transpose(1, 2), kept)


def faults(mesh):
    x = torch.zeros(2, 8, 4, 16)
    q, long = spread(x, mesh, HEADS), spread(x, mesh, Shard(1))
    odd, tokens = spread(x[:, :, :3], mesh, HEADS), spread(x[0], mesh, BATCH)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 8]).int())
    for message, inputs, options in (
        ("k has an unsupported placement", (q, long, q), {}),
        ("q has an unsupported placement", (tokens,) * 3, offsets),
        ("k is a plain tensor", (q, x, q), {}),
        ("multiple of the 2 ranks", (odd,) * 3, {}),
        ("alibi_slopes has shape", (q,) * 3, {"alibi_slopes": torch.ones(2)}),
        ("sinks is a plain tensor that", (q,) * 3, {"sinks": torch.ones(4, requires_grad=True)}),
        ("out has other placements", (q,) * 3, {"out": long}),
    ):
        assert_raises(message, foveate.attention, *inputs, **options)
    loss = foveate.attention(q.requires_grad_(), q, q).sum()
    assert_raises("no second derivative", torch.autograd.grad, loss, q, create_graph=True)


ON_A_LINE = (
    every_rule,
    groups_that_span_ranks,
    other_placements_are_redistributed,
    like_pytorch,
    stand_ins,
    dropout,
    faults,
    compiled,
)


def run_rank(rank, file, shape):
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{file}", patience, math.prod(shape), rank)
    mesh = init_device_mesh("cpu", shape)
    for part in ON_A_LINE if len(shape) == 1 else (two_dimensions,):
        part(mesh)
        if rank == 0:
            print(part.__name__, flush=True)
    dist.destroy_process_group()


def run_mesh(file, shape):
    fork = multiprocessing.get_context("fork")  # so that the ranks share the imports' time
    ranks = [fork.Process(target=run_rank, args=(x, file, shape)) for x in range(math.prod(shape))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert not any(process.exitcode for process in ranks)


if __name__ == "__main__":
    run_mesh(f"{sys.argv[1]}/line", (2,))
    run_mesh(f"{sys.argv[1]}/square", (2, 2))
