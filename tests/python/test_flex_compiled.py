"""`flex_attention` under PyTorch's compilers and transforms, and in CUDA graphs."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

import flex_variants as variants
from flex_oracle import Case, check, inputs_of, run
from foveate import flex
from foveate._call import _options
from foveate.flex import _attention, _ops
from harness import assert_same_bits
from test_flex_recording import StraightThrough

SIZES = {"len_q": 40, "len_k": 40, "dim": 16, "dtype": torch.float32, "block_size": 16}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function=flex.flex_attention, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    "variant",
    [
        variants.prefix_and_documents,
        variants.morton_tiles,
        variants.image_spans,
        variants.listed_blocks,
        variants.alibi,
        variants.log_buckets,
        variants.temperature,
        variants.gated,
        variants.masks_by_score,
        variants.positions_in_space,
    ],
)
def test_a_compiled_call_has_the_eager_ones_bits(variant):
    case = Case(variant, **SIZES)
    results = run(case, "cpu", compiled(), deterministic=True)
    assert_same_bits(results, run(case, "cpu", deterministic=True), "compiled")


def test_inductor():
    check(Case(variants.decay, **SIZES), "cpu", attend=compiled(backend="inductor"))


def test_a_mask_made_inside_the_graph_for_changing_sizes():
    def attend(q, width, slopes):
        length = q.size(2)
        mask = flex.create_block_mask(
            lambda b, h, i, j: ~(j > i) & (i - j < width), None, None, length, length, q.device, 16
        )
        return flex.flex_attention(
            q, q, q, lambda s, b, h, i, j: s + slopes[h] * (j // width), mask
        )

    graphs = []
    traced = compiled(attend, lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for length, width in ((40, 5), (70, 9), (55, 30)):
        arguments = (torch.randn(2, 3, length, 8), width, torch.randn(3))
        assert torch.equal(traced(*arguments), attend(*arguments))
    assert len(graphs) == 1


@torch._dynamo.config.patch(error_on_recompile=True)
def test_changing_floats_and_lengths_in_a_score_compile_once():
    def attend(q, cap):
        return flex.flex_attention(
            q, q, q, lambda s, b, h, i, j: cap * torch.tanh(s / cap) + j / q.size(2) * np.sqrt(4)
        )

    traced = compiled(attend, dynamic=True)
    for length, cap in ((40, 1.5), (70, 0.3), (55, 30.0)):
        q = torch.randn(2, 3, length, 8, generator=torch.manual_seed(length))
        assert torch.equal(traced(q, cap), attend(q, cap))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_serves_any_length_that_a_function_reads(strict):
    class Layer(torch.nn.Module):
        def forward(self, q):
            n = q.size(2)
            return flex.flex_attention(q, q, q, lambda s, b, h, i, j: s + (j - i) % n / n + (n & j))

    short, long = (torch.randn(1, 2, n, 8, generator=torch.manual_seed(n)) for n in (9, 30))
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Layer(), (short,), dynamic_shapes=shapes, strict=strict)
    assert torch.equal(program.module()(long), Layer()(long))


def test_a_view_that_the_recorder_cannot_see_is_refused():
    q = torch.ones(1, 1, 4, 8)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="an attribute such as T"):
        compiled()(q, q, q, lambda s, b, h, i, j: s.T)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("place", [0, 3])
def test_a_change_in_place_through_a_cast_is_not_lost(is_compiled, place):
    def changing(reads_both):
        def score_mod(*arguments):
            original = arguments[place]
            cast = original.to(original.dtype)
            cast += 2
            return cast * (original if reads_both else arguments[4])

        return score_mod

    q = torch.randn(1, 1, 4, 8)
    attend = compiled() if is_compiled else flex.flex_attention
    expected = flex.flex_attention(q, q, q, lambda *x: (x[place] + 2) * x[4])
    assert torch.equal(attend(q, q, q, changing(False)), expected)
    with pytest.raises(Exception, match="whose cast was changed in place"):
        attend(q, q, q, changing(True))


def test_a_function_may_break_the_graph():
    def score_mod(score, b, h, i, j):
        torch._dynamo.graph_break()
        return score

    q = torch.ones(1, 1, 4, 4)
    traced = torch.compile(flex.flex_attention, backend="eager")
    assert (traced(q, q, q, score_mod, return_aux=AuxRequest(max_scores=True))[1][1] == 2).all()


def test_a_custom_derivative_is_not_lost_when_compiled():
    q = torch.ones(1, 1, 4, 8, requires_grad=True)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        compiled()(q, q, q, lambda s, b, h, i, j: StraightThrough.apply(s))


def test_the_largest_scores_when_compiled():
    q = torch.randn(1, 2, 20, 8, requires_grad=True)
    arguments = (q, q, q, lambda s, b, h, i, j: s - j)
    options = {"return_aux": AuxRequest(lse=True, max_scores=True)}
    expected = flex.flex_attention(*arguments, **options)
    torch.testing.assert_close(compiled()(*arguments, **options), expected, rtol=0, atol=0)


def test_forward_mode_is_refused():
    q = torch.randn(1, 2, 20, 8)
    with pytest.raises(NotImplementedError, match="only reverse mode"):
        torch.func.jvp(lambda x: flex.flex_attention(x, q, q, lambda s, *_: 2 * s), (q,), (q,))


def test_export_and_func_grad():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(9))

        def forward(self, q):
            return flex.flex_attention(q, q, q, lambda s, b, h, i, j: s + self.table[(i - j) % 9])

    layer, q = Layer(), torch.randn(1, 2, 20, 8)
    assert torch.equal(torch.export.export(layer, (q,)).module()(q), layer(q))
    found = torch.func.grad(lambda x: torch.func.functional_call(layer, x, q).square().sum())
    layer(q).square().sum().backward()
    torch.testing.assert_close(found({"table": layer.table.detach()})["table"], layer.table.grad)


def test_the_op_passes_pytorchs_checks():
    q, k, v = (x.requires_grad_() for x in inputs_of(Case(None, **SIZES), "cpu")[:3])
    table = torch.randn(4, requires_grad=True)
    mask = flex.create_block_mask(variants.is_causal, None, None, 40, 40, "cpu", 16)
    graph = _attention.graph_of(q, k, lambda s, b, h, i, j: s * table[h] + 0.5 * j, mask)
    tail = _ops._TAIL.flatten({}, _options.make_options(None, None, None, False, True))
    torch.library.opcheck(_ops.forward_op, (q, k, v, True, *graph, *tail))


def test_a_cuda_graph_reads_the_tensors_and_lists_of_each_replay(gpu, graph):
    case = Case(variants.decay, dim=128)
    q, k, v, dout, _ = inputs_of(case, gpu)
    gates = torch.zeros(case.batch, case.heads, case.len_q, device=gpu, requires_grad=True)
    mask = flex.create_block_mask(variants.is_causal, None, None, case.len_q, case.len_k, gpu)

    def step():
        out = flex.flex_attention(
            *(q, k, v, lambda s, b, h, i, j: s + gates[b, h, i] - gates[b, h, j], mask),
            enable_gqa=True,
            deterministic=True,
        )
        return {"out": out.detach(), "dgates": torch.autograd.grad(out, gates, dout)[0]}

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    with torch.no_grad():
        gates.normal_()
    mask.full_kv_num_blocks.zero_()
    graph.replay()
    assert_same_bits(replayed, step(), "a replay")
