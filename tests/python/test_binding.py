"""The binding's quick answers about tensors, which rest on hand-declared DLPack types."""

import pytest
import torch

import foveate
from foveate import _native
from harness import assert_same_bits

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this PyTorch can't be asked so"
)


class Subclass(torch.Tensor):
    """The binding reads it by its attributes."""


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_plain_tensors_are_plain():
    x = torch.ones(3, 3)
    assert _native.are_plain([x, x.T, x[:0], x[0, 0], torch.nn.Parameter(x), x.bool()])
    others = [x.to("meta"), x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x, x])]
    others += [torch._neg_view(x), x.as_subclass(Subclass), 1.0, None]
    assert [_native.are_plain([x, other]) for other in others] == [False] * len(others)


def test_tensors_lie_apart_only_if_their_spans_do():
    memory = torch.zeros(6, 8, dtype=torch.int16)
    out = memory[2:4]
    assert _native.lie_apart(out, [memory[:2], memory[4:], memory[:2].T, torch.zeros(5)])
    last_byte = memory.view(torch.int8)[3, -1:]
    for other in (memory, memory[:3, 0], memory[3:], last_byte, memory[:2].as_subclass(Subclass)):
        assert not _native.lie_apart(out, [memory[:2], other])


@pytest.mark.parametrize("stored", [None, torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_both_ways_describe_a_tensor_alike(dtype, stored, monkeypatch):
    torch.manual_seed(0)
    q = torch.randn(3, 4, 2, 24).to(dtype)[1:, :, :, 8:].transpose(1, 2)
    k, v = torch.randn(2, 2, 9, 1, 16).to(stored or dtype)
    lengths, mask = torch.tensor([7, 0, 9, 0], dtype=torch.int32)[::2], torch.rand(2, 9) > 0.3

    def attend():
        return {"out": foveate.attention_with_cache(q, k, v, lengths, mask=mask[None, None])}

    viewed, run = attend(), _native.run
    monkeypatch.setattr(
        _native,
        "run",
        lambda tensors, *rest: run({x: tensors[x].as_subclass(Subclass) for x in tensors}, *rest),
    )
    assert viewed["out"].abs().sum() > 0
    assert_same_bits(viewed, attend(), "read by attributes")
