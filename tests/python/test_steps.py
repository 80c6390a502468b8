"""An engine's steps: mixed requests, shared prefixes, wrong hints and stale schedules."""

import math
import random

import pytest
import torch

import foveate
from cache_oracle import assert_right, check_call, expect_of
from caches import decode, mixed
from foveate._call import _launch
from harness import GPU_BACKEND, assert_same_bits, multiprocessors_of, quick_if
from test_tail_mask import with_tail_mask

LAYER = {"dtype": torch.bfloat16, "heads": 8, "kv_heads": 2, "dim": 64, "page_size": 16}
MIXED = mixed((1, 70, 2, 0, 5, 1, 200), (700, 900, 31, 9, 300, 1, 200), **LAYER)
SHARING = mixed((1, 1, 2, 1, 40, 1, 1), (700, 420, 650, 300, 800, 520, 610), **LAYER)
MANY = decode([300 + 11 * i for i in range(36)], **LAYER)


def sharing(case, *groups):
    """A group is a request, and how many of its first keys each of some others has."""
    call = case.call()
    table = call.tensors["page_table"]
    for first, others in groups:
        for other, keys in others.items():
            table[other, : keys // case.page_size] = table[first, : keys // case.page_size]
    return call


def run_scheduled(call, **options):
    return call.run(schedule=foveate.schedule(**call.arguments(), **options), **options)


def rows_of(case, results, index):
    entry, queries, _ = list(case.sequences())[index]
    return case.batched(results["out"])[entry, queries].cpu()


def assert_right_or_nan(before, call, results):
    """Returns the requests that are NaN throughout. All others must be right."""
    case = before.case
    spoiled = [
        i for i, n in enumerate(case.spans_q) if n and rows_of(case, results, i).isnan().all()
    ]
    mended, fresh = {name: x.clone() for name, x in results.items()}, call.run()
    for name, x in mended.items():
        x[x.isnan()] = fresh[name][x.isnan()]
    expect_of(before, call).assert_met_by(mended)
    for index in set(range(len(case.spans_q))) - set(spoiled):
        assert not rows_of(case, results, index).isnan().any()
    return spoiled


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"page_size": 48, "margins": (2, 3), "append": True},
        {"page_size": 256, "dim": 128, "sinks": True},
        {"page_size": 1},
        {"page_size": None, "rows": True, "leftpad": (3, 0, 17, 0, 1, 0, 5)},
        {"window": (100, 0), "freed": True},
        {"dim": 256, "heads": 4},
        {"dim": 192, "dim_v": 128, "softcap": 20.0},
        {"heads": 7, "kv_heads": 1, "dtype": torch.float16},
        {"fp8": "bg", "dim": 128},
        {"fp8": "g", "fp8_q": True, "dim": 128},
        {"fp8": "g", "fp8_q": True, "dim": 96, "page_size": 4},
    ],
    ids=str,
)
def test_a_mixed_step(backend, changes, scheduled):
    before = MIXED.but(**changes).call()
    call = before.copy(backend)
    assert_right(before, call, run_scheduled(call) if scheduled else call.run())


@pytest.mark.parametrize("hint", [pytest.param(1, marks=pytest.mark.quick), 3, 20, 200, 10**6])
def test_a_wrong_hint_costs_only_time(backend, hint):
    check_call(MIXED.but(margins=(1, 9)), backend, max_seqlen_q=hint)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(mixed((4, 3, 0, 4), (700, 33, 5, 290), **LAYER), marks=pytest.mark.quick),
        mixed((4, 4, 1), (1500, 4, 97), **LAYER | {"dim": 128, "sinks": True}),
        mixed((4, 19, 2), (300, 450, 97), window=(70, 0), freed=True, **LAYER),
        decode((900, 65, 31), len_q=3, append=True, **LAYER | {"dim": 128}),
    ],
    ids=["dim-64", "dim-128", "wrong-hint", "dense"],
)
def test_steps_that_verify_drafts(backend, case):
    check_call(case.but(heads=14), backend, max_seqlen_q=4)


@pytest.mark.parametrize("seed", [pytest.param(i, marks=quick_if(i == 0)) for i in range(12)])
def test_random_steps(backend, seed):
    draw = random.Random(seed)
    new = draw.choice((1, 1, 2, 4))
    queries = [new] * draw.randint(1, 20) + [
        draw.randint(0, 300) for _ in range(draw.randint(0, 2))
    ]
    draw.shuffle(queries)
    lengths = [n + draw.choice((0, draw.randint(1, 400), draw.randint(300, 1500))) for n in queries]
    case = mixed(queries, lengths, seed=seed, **LAYER | {"heads": draw.choice((2, 8, 14))})
    others = {
        i: draw.randint(0, min(lengths[0], lengths[i]))
        for i in range(1, len(queries))
        if draw.random() < 0.6
    }
    before = sharing(case, (0, others))
    call = before.copy(backend)
    assert_right(before, call, run_scheduled(call, max_seqlen_q=max(queries)))


SHARED = {
    "one-group": (SHARING, [(0, {1: 400, 2: 400, 4: 400, 5: 400})]),
    "two-groups": (SHARING, [(0, {2: 640, 3: 272}), (5, {1: 416, 6: 512})]),
    "fp8": (SHARING.but(fp8="g", dim=128), [(0, {1: 400, 2: 400})]),
    "softcap": (SHARING.but(softcap=10.0, sinks=True, causal=False), [(0, {1: 400, 2: 400})]),
    "small-pages": (SHARING.but(page_size=1), [(0, {1: 401, 2: 333})]),
    "drafts": (MANY.but(spans_q=(4,) * 36, heads=14), [(3, dict.fromkeys(range(4, 30), 304))]),
    "several-tiles": (MANY, [(0, dict.fromkeys(range(1, 36), 288))]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=quick_if(x == "two-groups")) for x in SHARED]
)
def test_shared_prefixes(backend, name):
    case, groups = SHARED[name]
    before = sharing(case, *groups)
    call = before.copy(backend)
    assert_right(before, call, run_scheduled(call))


@pytest.mark.parametrize("changes", [{"alibi": "h"}, {"window": (500, 0)}, {"fp8": "bg"}], ids=str)
def test_shared_pages_under_rules_that_tell_requests_apart(backend, changes):
    before = sharing(SHARING.but(**changes), (0, {1: 400, 2: 400}))
    call = before.copy(backend)
    assert_right(before, call, run_scheduled(call))


@pytest.mark.quick
@pytest.mark.skipif(GPU_BACKEND != "hopper", reason="the others need no schedule")
def test_a_shared_prefix_is_read_once_and_audited(gpu):
    own = SHARING.call().tensors["page_table"]
    before = sharing(SHARING, (0, {1: 400, 2: 400}))
    call = before.copy(gpu)
    with _launch.forced(backend="hopper"):
        schedule = foveate.schedule(**call.arguments())
        for table in (before.tensors["page_table"], call.tensors["page_table"]):
            table[2, 3] = own[2, 3]
        assert assert_right_or_nan(before, call, call.run(schedule=schedule)) == [2]


@pytest.mark.parametrize(
    ("changes", "may_be_nan"),
    [
        pytest.param({"spans_k": (701, 900, 31, 9, 300, 1, 200)}, {0}, marks=pytest.mark.quick),
        ({"spans_k": (700, 830, 31, 9, 300, 1, 200)}, {1}),
        ({"spans_q": (1, 69, 3, 0, 5, 1, 200)}, {1, 2}),
        ({"spans_q": (70, 1, 2, 0, 5, 1, 200)}, {0, 1}),
    ],
    ids=["a-longer-decode", "a-shorter-prefill", "a-moved-token", "swapped-kinds"],
)
def test_a_stale_schedule_gives_nan_or_the_right_result(backend, changes, may_be_nan):
    case = MIXED.but(**changes)
    before = case.but(spare=1000 - max(case.spans_k)).call()
    call = before.copy(backend)
    schedule = foveate.schedule(**MIXED.but(spare=100).call(backend).arguments())
    assert set(assert_right_or_nan(before, call, call.run(schedule=schedule))) <= may_be_nan


@pytest.mark.skipif(GPU_BACKEND != "hopper", reason="the others need no schedule")
def test_checking_names_a_stale_sequence(gpu, monkeypatch):
    monkeypatch.setenv("FOVEATE_CHECK", "1")
    call = MIXED.call(gpu)
    schedule = foveate.schedule(**call.arguments())
    call.run(schedule=schedule)
    call.tensors["cache_seqlens"][4] -= 1
    with pytest.raises(ValueError, match=r"stale.*sequence 4"):
        call.run(schedule=schedule)


@pytest.mark.parametrize("splits", [None, 1, 3])
@pytest.mark.parametrize("fill", [0, 0x7F, 0x80, 0xFF, "random"])
def test_a_schedule_of_garbage_is_safe(gpu, fill, splits):
    before = MIXED.but(splits=splits).call()
    call = before.copy(gpu)
    schedule = foveate.schedule(**call.arguments())
    memory, generator = schedule._buffer.view(torch.uint8), torch.Generator().manual_seed(0)
    noise = torch.randint(256, memory.shape, generator=generator)
    memory.copy_(noise) if fill == "random" else memory.fill_(fill)
    assert_right_or_nan(before, call, call.run(schedule=schedule))


@pytest.mark.parametrize("options", [{}, {"max_seqlen_q": 1}, {"splits": 3}], ids=str)
@pytest.mark.parametrize(("request_", "column"), [(0, 40), (1, 0), (1, 56), (6, 12)])
def test_a_page_that_goes_missing_after_scheduling(gpu, options, request_, column):
    before = MIXED.call()
    call = before.copy(gpu)
    schedule = foveate.schedule(**call.arguments(), **options)
    good = call.run(schedule=schedule, **options)
    call.tensors["page_table"][request_, column] = 10**6
    results = {"out": call.run(schedule=schedule, **options)["out"].cpu()}
    for index in range(len(MIXED.spans_q)):
        got, want = ({"out": rows_of(MIXED, x, index)} for x in (results, good))
        if index == request_:
            assert got["out"].isnan().all()
            got["out"].copy_(want["out"])
        elif GPU_BACKEND == "hopper":  # The others cut their splits anew, without that request.
            assert_same_bits(got, want, f"of request {index}")
    expect_of(before, before).assert_met_by(results)


@pytest.mark.parametrize("hint", [1, 200])
@pytest.mark.parametrize("when", ["before", "after"])
def test_offsets_that_fall_spoil_a_scheduled_step(gpu, hint, when):
    call = MIXED.call(gpu)
    schedule = foveate.schedule(**call.arguments(), max_seqlen_q=hint)
    call.tensors["cu_seqlens_q"][3] = 2
    if when == "before":
        foveate.schedule(**call.arguments(), max_seqlen_q=hint, schedule=schedule)
    assert call.run(schedule=schedule, max_seqlen_q=hint)["out"].isnan().all()


@pytest.mark.parametrize("options", [{}, {"max_seqlen_q": 1}, {"splits": 3}], ids=str)
def test_offsets_that_fall_spoil_a_step_in_a_dirty_workspace(gpu, options):
    call = MIXED.call(gpu)
    call.tensors["cu_seqlens_q"][3] = 2
    assert call.run(**options)["out"].isnan().all()


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_without_queries_still_appends(backend, scheduled):
    before = decode((40, 300), len_q=0, append=True, len_new=3, **LAYER).call()
    call = before.copy(backend)
    assert_right(before, call, run_scheduled(call) if scheduled else call.run())


@pytest.mark.parametrize("fields", [{}, {"softcap": 10.0}], ids=str)
def test_a_shared_prefix_under_a_tail_mask(backend, fields):
    case = mixed((2, 4, 3, 40, 1), (700, 404, 650, 300, 800), **LAYER, **fields)
    before, whole = with_tail_mask(case)
    table = before.tensors["page_table"]
    table[[1, 2, 4], :25] = table[0, :25].clone()
    call = before.copy(backend)
    expect_of(whole, call).assert_met_by(run_scheduled(call))


@pytest.mark.skipif(GPU_BACKEND != "hopper", reason="the others never cut a last wave")
@pytest.mark.parametrize("causal", [pytest.param(False, marks=pytest.mark.quick), True])
def test_only_a_last_wave_is_cut(gpu, causal):
    """Two waves of tiles and one more, which alone differs from a call without splits."""
    heads, tile = 32, 128
    tokens = (2 * multiprocessors_of(gpu) + 1) * tile // heads
    case = mixed((tokens,), (tokens + 1500,), causal, **LAYER | {"heads": heads, "kv_heads": 1})
    hint = {"max_seqlen_q": tile // heads}  # which rules out a taller tile
    cut = check_call(case, gpu, **hint)
    whole = case.call(gpu).run(splits=1, **hint)
    assert 0 < (cut["lse"] != whole["lse"]).sum() <= tile
    for policy in ("single_tile", "static_persistent", "dynamic_persistent"):
        with _launch.forced(backend="hopper", schedule=policy, poison=math.nan):
            assert_same_bits(case.call(gpu).run(**hint), cut, policy)


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_s_bits_do_not_depend_on_the_capacity(gpu, page_size, scheduled):
    case = mixed((1, 150, 1), (500, 480, 90), **LAYER | {"kv_heads": 1, "page_size": page_size})
    calls = (case.but(spare=spare).call(gpu) for spare in (0, 40_000))
    assert_same_bits(*(run_scheduled(x) if scheduled else x.run() for x in calls), "with more room")


@pytest.mark.parametrize(
    "changes", [{}, {"fp8": "g", "dim": 128}, {"page_size": 4, "window": (200, 0)}], ids=str
)
def test_with_batch_invariant_neither_a_schedule_nor_a_hint_changes_a_bit(backend, changes):
    call = sharing(SHARING.but(**changes), (0, {1: 400, 2: 400})).copy(backend)
    want = call.run(batch_invariant=True)
    for hint in (None, 1, 40, 5000):
        options = {"batch_invariant": True, "max_seqlen_q": hint}
        assert_same_bits(call.run(**options), want, f"with the hint {hint}")
        assert_same_bits(run_scheduled(call, **options), want, f"scheduled with the hint {hint}")
