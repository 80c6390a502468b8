"""Bad lengths, rows, padding and pages of a cache: an error or NaN, and no stray write."""

import pytest
import torch

from cache_oracle import assert_appended, assert_right, check_call, expect_of
from caches import decode, mixed
from foveate import _launch
from harness import GPU_BACKEND, assert_all
from planes import Plane

pytestmark = pytest.mark.sanitizer

INT32_MAX = 2**31 - 1
SHARED = {"append": True, "rows": True, "leftpad": (0, 20, 3), "spare": 0}
# Sequence 1 is the one to spoil. It is the longest, and its append fills the cache's 320 slots.
CASES = {
    "decode": decode((70, 300, 131), len_q=2, **SHARED),
    "paged": decode((70, 300, 131), len_q=2, page_size=16, rotary_dim=32, splits=3, **SHARED),
    "mixed": mixed((1, 140, 5), (70, 300, 131), page_size=16, **SHARED),
}


def put(name, value):
    def spoil(call):
        call.tensors[name][1] = value

    return spoil


def put_page(column, value):
    def spoil(call):
        page = len(call.cache("k")) if value == "count" else value
        call.tensors["page_table"][call.tensors["cache_rows"][1], column] = page

    return spoil


def one_more(call):
    call.tensors["cache_seqlens"][1] += 1


def shorten_rotary(call):
    for name in ("rotary_cos", "rotary_sin"):
        call.tensors[name] = call.tensors[name][:319]


def shorten_bias(call):
    call.tensors["bias"] = call.tensors["bias"][..., :299]


ANY_CACHE = {
    "past-capacity": (one_more, r"cache_seqlens\[1\] .* capacity"),
    **{
        f"{name}={value}": (put(name, value), rf"{name}\[1\] is {value}")
        for name, values in {
            "cache_seqlens": (-1, 320, INT32_MAX, -INT32_MAX - 1),
            "cache_rows": (-1, 6, INT32_MAX),
            "leftpad": (-1, 319, INT32_MAX, -INT32_MAX - 1),
        }.items()
        for value in values
    },
}
PAGED = {
    f"page[{column}]={value}": (put_page(column, value), rf"page_table\[\d, {column}\] is")
    for column, value in ((1, -1), (9, "count"), (19, -1), (19, "count"), (5, INT32_MAX))
}
FAULTS = [
    *(
        pytest.param(case, *fault, id=f"{name}-{label}")
        for name, case in CASES.items()
        for label, fault in (ANY_CACHE | (PAGED if case.page_size else {})).items()
    ),
    pytest.param(CASES["paged"], shorten_rotary, "rows of rotary_cos", id="short-rotary"),
    pytest.param(
        CASES["decode"].but(bias=Plane("bgqk")), shorten_bias, "bias has room", id="short-bias"
    ),
]
BAD_OFFSETS = [(2, 0), (0, -1), (3, 147), (1, INT32_MAX)]


def spoiled(case, spoil, device):
    call = case.call()
    spoil(call)
    return call.copy(device)


def with_bad_offset(position, value, device):
    call = CASES["mixed"].call(device)
    call.tensors["cu_seqlens_q"][position] = value
    return call


def run_over_finite_poison(call):
    """With NaN for poison, a result that was never written would pass for one marked NaN."""
    with _launch.forced(backend=GPU_BACKEND, poison=7.0):
        return call.run()


@pytest.mark.parametrize(("case", "spoil", "message"), FAULTS)
def test_an_error_names_the_fault_and_writes_nothing(checking, case, spoil, message):
    call = spoiled(case, spoil, checking)
    out = torch.full_like(call.tensors["q"], 7)
    with pytest.raises(ValueError, match=message):
        call.run(out=out)
    assert_all(out == 7, "an untouched out")
    assert_appended(case.call(), call, skipped=(0, 1, 2))


@pytest.mark.parametrize(("position", "value"), BAD_OFFSETS)
def test_an_error_names_the_offset_and_appends_nothing(checking, position, value):
    call = with_bad_offset(position, value, checking)
    with pytest.raises(ValueError, match=rf"cu_seqlens_q\[{position}\] is {value}"):
        call.run()
    assert_appended(call.case.call(), call, skipped=(0, 1, 2))


@pytest.mark.parametrize("name", CASES)
def test_a_good_cache_passes_the_check(checking, name):
    check_call(CASES[name].but(window=(40, 0), freed=True), checking)


@pytest.mark.parametrize(("case", "spoil", "message"), FAULTS)
def test_the_sequence_at_fault_appends_nothing_and_gives_nan(gpu, case, spoil, message):
    before, good, call = case.call(), case.call(gpu), spoiled(case, spoil, gpu)
    want, results = good.run(), run_over_finite_poison(call)
    assert_appended(before, call, skipped=(1,))

    entry, queries, _ = list(case.sequences())[1]
    for name, place in (("out", (entry, queries)), ("lse", (entry, slice(None), queries))):
        assert_all(case.batched(results[name])[place].isnan(), f"NaN in the sequence's {name}")
        case.batched(results[name])[place] = case.batched(want[name])[place]
    expect_of(before, good).assert_met_by(results)  # With that mended, the whole must be right.


@pytest.mark.parametrize(("position", "value"), BAD_OFFSETS)
def test_bad_offsets_append_nothing_and_make_everything_nan(gpu, position, value):
    call = with_bad_offset(position, value, gpu)
    for name, result in run_over_finite_poison(call).items():
        assert_all(result.isnan(), f"NaN in all of {name}")
    assert_appended(call.case.call(), call, skipped=(0, 1, 2))


def test_pages_that_no_sequence_uses_may_be_any_number(device):
    before = CASES["paged"].but(window=(40, 0), freed=True, spare=100).call()
    call = before.copy(device)
    table = call.tensors["page_table"]
    assert_right(before, call, call.run(page_table=table.masked_fill(table < 0, INT32_MAX)))
