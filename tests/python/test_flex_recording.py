"""What the recorder makes of a function, and what it refuses."""

import decimal
import math
import re

import numpy as np
import pytest
import torch
from torch.nn import functional

from foveate import flex
from foveate.flex import _record, _recording
from manual import ROOT

LENGTH = 12
TABLE = torch.arange(2 * 3 * LENGTH * LENGTH).float().sin().reshape(2, 3, LENGTH, LENGTH)
ROW = torch.tensor([3, -1, 7])
BYTES = (torch.arange(LENGTH) * 37).to(torch.uint8)
TWO = torch.tensor(2.0)


def logits_of(score_mod):
    """Each score is 0.5 - key / 4, and a row with one key has its logit for an LSE."""
    q = torch.ones(2, 3, LENGTH, 1)
    k = (0.5 - torch.arange(LENGTH) / 4).expand(2, 3, LENGTH)[..., None]
    columns = [
        flex.flex_attention(
            *(q, k, k, lambda *x, only=j: torch.where(x[4] == only, score_mod(*x), -math.inf)),
            return_lse=True,
        )[1]
        for j in range(LENGTH)
    ]
    return torch.stack(columns, -1)


def with_alias(score, b, h, i, j):
    same = score
    same *= 2
    same.add_(1)
    return score


def with_unpacking(score, b, h, i, j):
    first, second = TABLE[b, h, i, 3:5]
    return first - second * score


FUNCTIONS = {
    "chained": lambda s, b, h, i, j: TABLE[b][h][i][j],
    "mixed": lambda s, b, h, i, j: TABLE[1, h][-2, j] + TABLE[..., j][b, :, i][h],
    "from the end": lambda s, b, h, i, j: TABLE[b, -1 - h, i - LENGTH, -j],
    "other dtypes": lambda s, b, h, i, j: ROW.short()[h] + TABLE.double()[b, h, i, j],
    "reductions": lambda s, b, h, i, j: (i > ROW).sum() + (ROW - j).amax() + (j > ROW).all(),
    "dot": lambda s, b, h, i, j: TABLE[b, h, i] @ TABLE[b, h, j],
    "stack": lambda s, b, h, i, j: torch.stack([i, j, h]).max(),
    "one element": lambda s, b, h, i, j: (s * torch.tensor([1.5])).sum(),
    "rounding": lambda s, b, h, i, j: s.floor() + 3 * s.ceil() + 9 * s.trunc() + s.sign(),
    "float division": lambda s, b, h, i, j: s // 0.75 + s % -0.75 + 5 // (i + 1) + 7 % (j + 1),
    "casts": lambda s, b, h, i, j: (s * 3).int() + s.bool() + i.to(s.dtype) / 8 + j.type_as(s),
    "powers": lambda s, b, h, i, j: (s - 1) ** 3.0 + 2**h + 0.5**s + i**0.5 + (s + 3) ** -1,
    "shifts": lambda s, b, h, i, j: ((i - 6) >> (j * 4)) + ((1 << j) >> 9),
    "methods": lambda s, b, h, i, j: s.where(i > j, 2.0).masked_fill(i == 3, 7).clamp_min(-1),
    "new tensors": lambda s, b, h, i, j: s.new_ones(()) + torch.full_like(i, 3) + b.new_zeros([]),
    "activations": lambda s, b, h, i, j: functional.gelu(s) + torch.rsqrt(s + 3) + s.abs().log1p(),
    "keywords": lambda s, b, h, i, j: torch.add(s, i, alpha=2) - torch.clamp(input=j, max=4),
    "numpy numbers": lambda s, b, h, i, j: s * np.float32(0.5) + i // np.int64(3),
    "unpacking": with_unpacking,
    "aliases": with_alias,
    "a tensor's where": lambda s, b, h, i, j: TWO.where(i > j, s) + TWO.where(i > 3, other=s),
    "Python's types": lambda s, b, h, i, j: (s * 3).to(int) + s.to(bool) + (i > j).to(float) * 2,
    "a dtype's donors": lambda s, b, h, i, j: (s * 3).type_as(other=i) + (s * 5).to(ROW, True),
    "whole float powers": lambda s, b, h, i, j: ((i + j) ** 2.0).floor() + (i**3.0 <= i * i * i),
    "whole exponents": lambda s, b, h, i, j: (
        (3.0**i).long() % 7 + (10.0 ** (j % 8)).long() % 11 + ((-1.5) ** j * 2048).long() % 5
    ),
    "small logarithms": lambda s, b, h, i, j: (s * 1e-7).log1p() * 1e7 + (i * 1e7).log1p(),
    "tails": lambda s, b, h, i, j: (
        functional.softplus(s * 9).log() + 1e5 * functional.logsigmoid(i + 11.0)
    ),
    "softplus": lambda s, b, h, i, j: torch.nn.Softplus()(s) + functional.softplus(s + i, 2.0, 3.0),
    "an endless period": lambda s, b, h, i, j: i % math.inf,
    "bools count in 64 bits": lambda s, b, h, i, j: (
        ((i > j) << 40 >> 39)
        + torch.where(i > 3, 1 << 30, 0) * 8 // (1 << 31)
        + ((i > ROW).sum() << 35 >> 32)
    ),
    "bytes wrap": lambda s, b, h, i, j: (
        (BYTES[i] - BYTES[j]).long() + ~BYTES[i] + (BYTES[j] << 3 >> 6)
    ),
    "nibbles keep their sign": lambda s, b, h, i, j: (BYTES.view(torch.int8)[i] << 4 >> 4) + j,
    "narrow casts": lambda s, b, h, i, j: (
        (i * 9000).short() // 99 + (j * 50).to(BYTES[i]) + BYTES.short()[i] * 300
    ),
    "a stack promotes": lambda s, b, h, i, j: sum(torch.stack([i > j, i > 3, h], -1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_means_what_it_does_in_pytorch(name):
    axes = torch.meshgrid(*map(torch.arange, TABLE.shape), indexing="ij")
    places = [x.flatten() for x in axes]
    expected = torch.vmap(FUNCTIONS[name])(0.5 - places[3] / 4, *places).reshape(TABLE.shape)
    torch.testing.assert_close(logits_of(FUNCTIONS[name]), expected.float())


def test_numpys_bools_and_arrays_are_numbers():
    found = logits_of(lambda s, b, h, i, j: ~((i > j) & np.True_) + i * np.array(0.5))
    assert torch.equal(found, logits_of(lambda s, b, h, i, j: (i <= j) + i * 0.5))


def test_nan_in_a_bound_shows():
    assert logits_of(lambda s, b, h, i, j: s.clamp(max=TWO * math.nan)).isnan().all()


def test_bytes_are_read_where_they_lie():
    record = _record.Record(torch.device("cpu"))
    _recording.record_mask(record, lambda b, h, i, j: BYTES[j])
    assert record.tensors[0].data_ptr() == BYTES.data_ptr()


def test_dividing_an_integer_by_zero_gives_zero():
    assert not logits_of(lambda s, b, h, i, j: (i // (j - j) + i % 0).float()).any()


def text_of(score_mod):
    record = _record.Record(torch.device("cpu"))
    _recording.record_score(record, score_mod, None)
    return record.text()


def test_numbers_sizes_and_strides_leave_no_trace():
    def of(width, shift, factor, table):
        return text_of(lambda s, b, h, i, j: s * factor + table[h, (i + shift) // width])

    assert of(3, 3, 0.5, torch.ones(2, 5)) == of(1, -8, math.inf, torch.ones(70, 3).T)


def test_a_changed_attribute_is_seen():
    class Layer:
        shift = 1.0

        def score_mod(self, score, b, h, i, j):
            return self.shift

    layer = Layer()
    assert (logits_of(layer.score_mod) == 1).all()
    layer.shift = torch.tensor(2)
    assert (logits_of(layer.score_mod) == 2).all()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def chain(score, operation, count):
    for _ in range(count):
        score = operation(score)
    return score


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: torch.sin(s), "the operation sin can't"),
        (lambda s, b, h, i, j: s.cumsum(0), "the operation cumsum can't"),
        (lambda s, b, h, i, j: s.item(), "the operation item can't"),
        (lambda s, b, h, i, j: s.grad, "the attribute grad can't"),
        (lambda s, b, h, i, j: s if i > j else 0, "`if`"),
        (lambda s, b, h, i, j: s + (0 < i < j), "chained comparison"),
        (lambda s, b, h, i, j: s + [1, 2, 3][h], "as for a list"),
        (lambda s, b, h, i, j: math.exp(s), "the math module"),
        (lambda s, b, h, i, j: s + TABLE[b, h], r"shape \(12, 12\)"),
        (lambda s, b, h, i, j: s + TABLE[b, h, i, :j].sum(), "a slice whose ends"),
        (lambda s, b, h, i, j: s + ROW[s], "an index of dtype torch.float32"),
        (lambda s, b, h, i, j: s + TABLE[None][0, b, h, i, j], "a tensor with 5 axes"),
        (lambda s, b, h, i, j: s + i**j, "pow of two integers"),
        (lambda s, b, h, i, j: s.to(torch.complex64), "a cast to torch.complex64"),
        (lambda s, b, h, i, j: s.type(torch.LongTensor), "a cast to .*LongTensor"),
        (lambda s, b, h, i, j: s.type("torch.LongTensor"), "a cast to torch.LongTensor"),
        (lambda s, b, h, i, j: torch.exp(s, out=s), "exp can't be recorded with"),
        (lambda s, b, h, i, j: i * decimal.Decimal("0.5"), "has type Decimal"),
        (lambda s, b, h, i, j: i.masked_fill(i > j, -math.inf), "must fit in torch.int32"),
        (lambda s, b, h, i, j: functional.gelu(s, approximate="fast"), "approximate='fast'"),
        (lambda s, b, h, i, j: (TABLE[b, h, :3, :1] * ROW).sum(), r"shape \(3, 1\)"),
        (lambda s, b, h, i, j: s + ROW.to_sparse()[h], "layout torch.sparse_coo"),
        (lambda s, b, h, i, j: Reversal.apply(s), "custom autograd.Function"),
        (lambda s, b, h, i, j: torch.no_grad()(torch.clone)(s), "turns gradients off"),
        (lambda s, b, h, i, j: torch.zeros(()).add_(s), "changing a captured tensor"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), "custom autograd.Function"),
        (lambda s, b, h, i, j: chain(s, torch.tanh, 300), "more than 256 operations"),
        (lambda s, b, h, i, j: chain(s, lambda x: x + torch.ones(()), 11), "more than 10 captured"),
    ],
)
def test_what_cannot_be_recorded_is_named(score_mod, message):
    with pytest.raises(flex.RecordingError, match=message):
        logits_of(score_mod)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: None, TypeError, "the result of score_mod is None"),
        (lambda s, b, h, i, j: s + ROW, ValueError, "the result of score_mod has 3 elements"),
        (lambda s, b, h, i, j: s + TABLE[2, h, i, j], IndexError, "index 2 is outside"),
        (lambda s, b, h, i, j: s + TABLE[np.int64(2), h, i, j], IndexError, "index 2 is outside"),
        (lambda s, b, h, i, j: s + ROW[i, j], IndexError, "too many"),
        (lambda s, b, h, i, j: s + ROW[:0][i], ValueError, "must have elements"),
        (lambda s, b, h, i, j: s + ROW.to("meta")[i], ValueError, "but query is on cpu"),
        (lambda s, b, h, i, j: chain(i, lambda x: x // 3, 38), NotImplementedError, "112 numbers"),
        ("alibi", TypeError, "score_mod is 'alibi'"),
    ],
)
def test_a_wrong_function_is_explained(score_mod, error, message):
    with pytest.raises(error, match=message):
        flex.flex_attention(TABLE, TABLE, TABLE, score_mod)


def test_the_recorders_limits_are_the_librarys():
    header = (ROOT / "include/foveate/foveate.h").read_text()
    limits = {name: int(value) for name, value in re.findall(r"FOVEATE_MAX_(\w+) = (\d+)", header)}
    stated = [limits[name] for name in ("GRAPH_NODES", "GRAPH_TENSORS", "RANK")]
    assert stated == [_record.MOST_NODES, _record.MOST_TENSORS, _record.MOST_AXES]
