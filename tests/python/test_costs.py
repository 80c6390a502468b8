"""What PyTorch is told of attention's cost: FLOPs, selective checkpointing and memory budgets."""

import functools
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint, flop_counter

import foveate
from cases import packed
from foveate import flash_attn
from harness import assert_same_bits, record_runs
from sdpa_contract import PLAIN, SDPA, assert_like_pytorch, make_inputs


def flops_of(function, *arguments, **options):
    with flop_counter.FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


def test_flops_are_counted_as_for_sdpa():
    q, k, v = make_inputs(((2, 4, 12), (2, 2, 9), (2, 2, 9)))
    inputs = (q.requires_grad_(), k, v[..., :32])
    options = {"is_causal": True, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        want = flops_of(SDPA, *inputs, **options)
    assert flops_of(foveate.scaled_dot_product_attention, *inputs, **options) == want

    out = foveate.scaled_dot_product_attention(*inputs, **options)
    shapes = out.shape, q.shape, (2, 4, 9, 64), (2, 4, 9, 32)
    assert flops_of(out.sum().backward) == flop_counter.sdpa_backward_flop_count(*shapes)


def test_flops_follow_the_lengths():
    inputs, a_pair = packed((4, 0, 5), (6, 2, 3), used_k=(5, 2, 3)).inputs(), 2 * 4 * 128
    tensors = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.indices}
    out = torch.empty_like(inputs.q)
    assert flops_of(foveate.attention, **tensors, out=out) == (4 * 5 + 5 * 3) * a_pair
    without_data = {name: x.to("meta") for name, x in tensors.items()}
    assert flops_of(foveate.attention, **without_data) == 3 * (9 // 3) * (11 // 3) * a_pair

    q, cache = torch.zeros(2, 1, 4, 64), torch.zeros(2, 2, 16, 4, 64)
    lengths = torch.tensor([3, 9], dtype=torch.int32)
    assert flops_of(foveate.attention_with_cache, q, *cache, lengths) == 12 * a_pair
    assert flops_of(foveate.attention_with_cache, q, *cache, lengths, k=q, v=q) == 14 * a_pair


def test_importing_loads_nothing_slow_and_the_counter_still_learns():
    program = """if True:
        import sys, foveate, torch
        slow = {"torch._dynamo", "torch.distributed.tensor", "torch.utils.flop_counter", "triton"}
        assert not slow & sys.modules.keys()
        from torch.utils import flop_counter
        assert torch.ops.foveate.attention_forward in flop_counter.flop_registry
        assert type(flop_counter.__loader__) is type(torch.__loader__)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing(saved, compiled, monkeypatch):
    ops = [torch.ops.foveate.attention_forward.default] if saved else []
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, ops)

    def layer(q, k, v):
        return foveate.scaled_dot_product_attention(-q, -k, v)

    def function(*tensors):
        return checkpoint.checkpoint(layer, *tensors, use_reentrant=False, context_fn=contexts)

    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    runs = record_runs(monkeypatch)
    assert_like_pytorch(function, make_inputs(PLAIN))
    assert len(runs) == (2 if saved else 3)


def test_a_selective_checkpoint_keeps_weights_under_dropout():
    ops = [torch.ops.foveate.attention_forward.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, ops)
    x = torch.randn(1, 6, 2, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def loss(x):
        torch.manual_seed(0)
        return foveate.attention(x, x, x, dropout=0.5, return_weights=True)[1].square().sum()

    kept = checkpoint.checkpoint(loss, x, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(kept, x), torch.autograd.grad(loss(x), x))


@pytest.mark.parametrize("counted", ["forward", "backward"])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_checkpoint_with_only_one_pass_counted(stacked, counted):
    """A mode sends its pass through the op, while the other goes straight to the library."""

    def layer(qkv, sinks):
        if stacked:
            return flash_attn.flash_attn_qkvpacked_func(qkv, 0.25, alibi_slopes=sinks.detach())
        return foveate.attention(*qkv.unbind(2), sinks=sinks, bias=qkv[0, :, 0, 0, :6])

    def during(name):
        return flop_counter.FlopCounterMode(display=False) if name == counted else nullcontext()

    def gradient(function):
        torch.manual_seed(0)
        qkv = torch.randn(2, 6, 3, 2, 16, dtype=torch.bfloat16, requires_grad=True)
        with during("forward"):
            loss = function(qkv, torch.ones(2)).square().sum()
        with during("backward"):
            return {"dqkv": torch.autograd.grad(loss, qkv)[0]}

    checkpointed = functools.partial(checkpoint.checkpoint, layer, use_reentrant=False)
    assert_same_bits(gradient(checkpointed), gradient(layer), "checkpointed")


@pytest.mark.parametrize(("budget", "reruns"), [(0.6, False), (0.01, True)])
def test_a_memory_budget_reruns_attention_last(budget, reruns):
    def layer(x, weight):
        q, k, v = (x @ weight).unflatten(-1, (3, 2, 16)).unbind(2)
        return foveate.attention(q, k, v).square()

    def compiler(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return make_boxed_func(graph)

    graphs = []
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    leaves = [torch.ones(shape, requires_grad=True) for shape in ((1, 256, 32), (32, 96))]
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.compile(layer, backend=backend, fullgraph=True)(*leaves).sum().backward()
    assert (torch.ops.foveate.attention_forward.default in graphs[1]) == reruns
