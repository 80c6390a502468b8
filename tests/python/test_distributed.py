"""Context parallelism: several gloo ranks under torchrun, and one rank in this process."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._functorch import partitioners
from torch.utils.checkpoint import checkpoint

import foveate
import packed_ranks
import parallel_ranks
from foveate._call._options import make_options
from foveate._torch import _schema
from foveate.distributed import _all_to_all, _packed, _ring, attention, balance, shard
from harness import assert_same_bits
from parallel_ranks import CAUSAL, MODES
from ranks import launch, one_rank


def test_groups_of_up_to_four_ranks_match_one_process(tmp_path):
    assert "rank 3 passed in groups of [1, 2, 3, 4]" in launch(parallel_ranks.__file__, tmp_path)


@pytest.fixture
def group(device):
    with one_rank(device):
        yield dist.group.WORLD


def test_one_rank_in_the_default_group(device, group):
    parallel_ranks.check_results(None, device, [CAUSAL], [])
    packed_ranks.check_results(None, device, [packed_ranks.CAUSAL])


@pytest.mark.cpu_only
def test_the_ops_pass_opcheck(group):
    inputs = [torch.randn(1, 6, 2, 8, requires_grad=True) for _ in "qkv"]
    sinks = torch.randn(2, requires_grad=True)
    name, options = group.group_name, make_options(None, None, None, True, True)
    options = _schema.Tail(()).flatten({}, options)
    torch.library.opcheck(_all_to_all.exchange_op, (inputs, True, name, True))
    packed = [x[0].detach().requires_grad_() for x in inputs]
    table = balance([0, 2, 6], causal=True)._tensor
    for ops, tensors, layout in ((_ring, inputs, []), (_packed, packed, [table])):
        arguments = (*tensors, name, True, sinks, *layout, *options)
        torch.library.opcheck(ops.forward_op, arguments)
        result = [x.detach() for x in ops.forward_op(*arguments)]
        arguments = (*(x.detach() for x in tensors), name, result[0], *result)
        torch.library.opcheck(ops.backward_op, (*arguments, sinks.detach(), *layout, *options))


def compiled(mode):
    torch.compiler.reset()
    return torch.compile(mode, backend="aot_eager", fullgraph=True, dynamic=True)


def checkpointed_under_autocast(mode):
    def function(*tensors, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(mode, *(x.float() for x in tensors), use_reentrant=False, **options)

    return function


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrap", [compiled, checkpointed_under_autocast])
@pytest.mark.parametrize("mode", MODES)
def test_pytorch_s_tools_change_no_bit(group, mode, wrap):
    got, want = (parallel_ranks.run(x, CAUSAL, CAUSAL.inputs(), group) for x in (wrap(mode), mode))
    assert_same_bits(got, want, wrap.__name__)


@pytest.mark.cpu_only
def test_checkpointing_and_autocast_change_no_bit_of_a_packed_batch(group):
    def function(q, k, v, layout, **options):
        return checkpointed_under_autocast(partial(attention, layout=layout))(q, k, v, **options)

    case = packed_ranks.CAUSAL
    got, want = (packed_ranks.run(case, case.inputs(), group, x) for x in (function, attention))
    assert_same_bits(got, want, "checkpointed")


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", [*MODES, attention])
def test_torch_func_takes_a_gradient_and_is_refused_a_tangent(group, mode):
    x = torch.randn(1, 6, 2, 8, generator=torch.Generator().manual_seed(0))
    if mode is attention:
        x, mode = x[0], partial(attention, layout=balance([0, 2, 6], causal=True))

    def loss(x):
        return mode(x, x, x).square().sum()

    leaf = x.clone().requires_grad_()
    assert torch.equal(torch.func.grad(loss)(x), torch.autograd.grad(loss(leaf), leaf)[0])
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(loss, (x,), (x,))


@pytest.mark.cpu_only
def test_a_memory_budget_takes_the_ranks_attention_for_costly():
    costly = partitioners.get_default_op_list().compute_intensive_ops
    assert _ring.forward_op.overloadpacket in costly
    assert _packed.forward_op.overloadpacket in costly


@pytest.mark.cpu_only
def test_shard_and_unshard_take_a_layout_on_any_axis(group):
    layout = balance(torch.tensor([0, 2, 2, 9]), causal=True)
    x = torch.randn(3, 9, requires_grad=True)
    part = shard(x, -1, layout=layout)
    assert torch.equal(part, x[:, [*itertools.chain(*layout.held(0))]])
    assert torch.equal(foveate.distributed.unshard(part, 1, layout=layout), x)
    assert torch.equal(torch.autograd.grad(part, x, part)[0], x)
    with pytest.raises(ValueError, match="length 3 on axis 0; expected the layout's 9"):
        shard(x, layout=layout)
    with pytest.raises(ValueError, match="group is not the layout's"):
        shard(x, 1, layout=layout, group=dist.new_group([0]))
    with pytest.raises(TypeError, match="layout has type list"):
        shard(x, 1, layout=[0, 9])
    with pytest.raises(ValueError, match="rank is 1"):
        layout.needed(1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("offsets", "window", "error", "message"),
    [
        ([], None, ValueError, "expected 0"),
        ([3, 9], None, ValueError, r"starts with \[3\]"),
        ([0, 9, 4], None, ValueError, "falls from 9 to 4"),
        ([0, 10**9 + 1], None, ValueError, "at most"),
        (torch.tensor([0.0, 9.0]), None, TypeError, "expected an integer"),
        (torch.tensor([[0, 9]]), None, TypeError, "expected an integer"),
        (torch.tensor(9), None, TypeError, "a vector of integers"),
        ([0, 9], 4, TypeError, "expected a pair"),
        ([0, 9], (-2, 0), ValueError, "window is"),
    ],
)
def test_balance_names_a_bad_argument(group, offsets, window, error, message):
    with pytest.raises(error, match=message):
        balance(offsets, causal=True, window=window)


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", MODES)
def test_export(group, mode):
    class Model(torch.nn.Module):
        def forward(self, q):
            return mode(q, q, q, causal=True)

    q = torch.randn(1, 6, 2, 8)
    assert torch.equal(torch.export.export(Model(), (q,)).module()(q), Model()(q))


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", MODES)
def test_fp8_inputs_are_refused(group, mode):
    with pytest.raises(TypeError, match=r"q has dtype torch\.float8_e4m3fn"):
        mode(*[torch.zeros(1, 2, 1, 8).to(torch.float8_e4m3fn)] * 3, group=group)


@pytest.mark.parametrize("mode", MODES)
def test_no_process_group_is_named(mode):
    with pytest.raises(RuntimeError, match="init_process_group"):
        mode(*[torch.zeros(1, 2, 1, 8)] * 3)
    with pytest.raises(ValueError, match="a process group that holds this rank"):
        foveate.distributed.shard(torch.zeros(1, 2), group=dist.GroupMember.NON_GROUP_MEMBER)
