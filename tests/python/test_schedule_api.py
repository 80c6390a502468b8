"""`foveate.schedule`, `schedule=` and the hint `max_seqlen_q`, as a caller meets them."""

import math
import random
import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import foveate
from cache_oracle import assert_right
from caches import decode, mixed
from foveate import _native, flash_attn
from foveate._call import _launch
from foveate._step_schedules import StepSchedules
from foveate._torch import _scheduled
from foveate.flash_attn import v3
from harness import assert_same_bits, record_runs
from planes import Plane

LAYER = {"dtype": torch.bfloat16, "heads": 4, "kv_heads": 2, "dim": 64}
PAGED = mixed((1, 20, 3), (90, 20, 35), page_size=16, **LAYER)
LONGER = PAGED.but(spans_q=(40, 1, 1), spans_k=(200, 7, 64), seed=5)
CASES = {
    "paged": PAGED,
    "appending": PAGED.but(append=True, rotary_dim=32),
    "window": PAGED.but(window=(17, 0), freed=True),
    "fp8": PAGED.but(fp8="g"),
    "latent": PAGED.but(kv_heads=1, dim=128, dim_v=64, latent=True),
    "fp8 queries": PAGED.but(fp8="g", fp8_q=True),
    "q_rope": PAGED.but(kv_heads=1, dim=128, dim_v=64, latent=True, rope_dim=64),
    "dense": decode((70, 9), rows=True, leftpad=(3, 0), **LAYER),
}


def bits_of(tensors):
    return {name: x.clone() for name, x in tensors.items()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_scheduled_call_is_right(backend, case):
    before = case.call()
    call = before.copy(backend)
    schedule = foveate.schedule(**call.arguments())
    assert isinstance(schedule, foveate.Schedule)
    assert_right(before, call, call.run(schedule=schedule))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_later_layer_is_right_without_the_first_ones_checks(device, case, with_out, monkeypatch):
    before = case.call()
    first, later = before.copy(device), before.copy(device)
    schedule = foveate.schedule(**first.arguments())
    like = foveate.attention_with_cache(**before.copy(device).arguments())
    outs = [{"out": torch.empty_like(like)} if with_out else {} for _ in range(2)]
    first.run(schedule=schedule, **outs[0])
    if _native.are_plain([like]):
        monkeypatch.setattr(_scheduled, "_attend_checked", None)
    written = list(outs[1].values())
    if case.append:
        written += [later.arguments()[name] for name in ("k_cache", "v_cache")]
    versions = [tensor._version for tensor in written]
    assert_right(before, later, later.run(schedule=schedule, **outs[1]))
    assert all(tensor._version > old for tensor, old in zip(written, versions, strict=True))


@pytest.mark.parametrize("shape", [(), (1,), (2,), (1, 2)])
def test_a_later_layer_reads_scales_of_any_rank(device, shape):
    arguments = CASES["fp8"].call(device).arguments()
    for name in ("k_scale", "v_scale"):
        arguments[name] = torch.arange(2.0, 2 + math.prod(shape), device=device).view(shape)
    arguments["schedule"] = foveate.schedule(**arguments)
    assert torch.equal(*(foveate.attention_with_cache(**arguments) for _ in range(2)))


def test_a_later_layer_is_refused_for_what_only_it_has(device):
    arguments = PAGED.call(device).arguments()
    q = arguments["q"]
    arguments |= {"schedule": foveate.schedule(**arguments), "out": torch.empty_like(q)}
    foveate.attention_with_cache(**arguments)
    both = q.new_zeros(2 * q.numel())
    shifted = {"q": both[: q.numel()].view_as(q), "out": both[64 : 64 + q.numel()].view_as(q)}
    faults = {
        "q requires a gradient": {"q": q.clone().requires_grad_()},
        "out shares its memory with q": shifted,
        "causal is False, but was True": {"causal": False},
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            foveate.attention_with_cache(**arguments | fault)
    foveate.schedule(**LONGER.call(device).arguments(), schedule=arguments["schedule"])
    with pytest.raises(ValueError, match="the shape of q is"):
        foveate.attention_with_cache(**arguments)


def test_scheduling_writes_nothing_and_needs_no_data(device):
    before = CASES["appending"].call()
    call, blank = before.copy(device), before.copy(device)
    for tensor in (*blank.storage.values(), *(blank.tensors[name] for name in "qkv")):
        tensor.fill_(torch.nan)
    out = torch.ones_like(call.tensors["q"])
    watched = {"out": out, **blank.storage}
    bits, version = bits_of(watched), out._version
    schedule = foveate.schedule(**blank.arguments(), out=out)
    assert_same_bits(watched, bits, "after scheduling")
    assert out._version == version
    assert_right(before, call, call.run(schedule=schedule))


def test_a_misaligned_query_and_output(device):
    before = PAGED.call()
    call = before.copy(device)
    q, out = (call.tensors["q"].new_ones(24, 4, 65)[..., 1:] for _ in range(2))
    q.copy_(call.tensors["q"])
    schedule = foveate.schedule(**call.arguments() | {"q": q, "out": out})
    assert (out == 1).all()
    assert_right(before, call, call.run(q=q, out=out, schedule=schedule))


def test_layers_that_differ_in_what_is_free_share_one(device):
    first = PAGED.but(softcap=30.0).call(device)
    schedule = foveate.schedule(**first.arguments())
    before = PAGED.but(softcap=7.0, scale=0.3, sinks=True, heads_first=True).call()
    assert torch.equal(before.tensors["page_table"], first.tensors["page_table"].cpu())
    call = before.copy(device)
    assert_right(before, call, call.run(schedule=schedule, out=torch.empty_like(call.tensors["q"])))


def test_the_number_of_pages_may_differ(device):
    before = PAGED.call()
    call = before.copy(device)
    arguments = call.arguments()
    larger = {name: arguments[name].repeat(2, 1, 1, 1) for name in ("k_cache", "v_cache")}
    assert_right(before, call, call.run(schedule=foveate.schedule(**arguments | larger)))


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (PAGED.but(window=(31, 0)), {}, "window is (31, 0), but was (-1, -1)"),
        (PAGED.but(causal=False), {}, "causal is False, but was True"),
        (PAGED.but(chunk=32), {}, "chunk is 32, but was 0"),
        (PAGED.but(softcap=30.0), {}, "softcap is given, but was None"),
        (PAGED, {"alibi_slopes": torch.ones(4)}, "alibi_slopes is given, but was None"),
        (PAGED, {"splits": 2}, "splits is 2, but was 0"),
        (PAGED, {"batch_invariant": True}, "batch_invariant is True, but was False"),
        (PAGED, {"max_seqlen_q": 20}, "max_seqlen_q is 20, but was None"),
        (PAGED, {"page_table": None}, "the page size is None, but was 16"),
        (PAGED.but(append=True), {}, "k is given, but was None"),
        (LONGER, {}, "the shape of q is (42, 4, 64), but was (24, 4, 64)"),
        (PAGED.but(heads=8), {}, "the shape of q is (24, 8, 64), but was (24, 4, 64)"),
        (PAGED.but(kv_heads=1), {}, "of k_cache is (1, 64), but was (2, 64)"),
        (PAGED.but(dim_v=32), {}, "of v_cache is (2, 32), but was (2, 64)"),
        (PAGED.but(dtype=torch.float16), {}, "the dtype of q is torch.float16, but was"),
        (PAGED.but(fp8="g"), {}, "the dtype of k_cache is torch.float8_e4m3fn, but was"),
        (PAGED.but(page_size=32), {}, "the page size is 32, but was 16"),
        (PAGED.but(spans_q=(4, 20), spans_k=(9, 20)), {}, "number of sequences is 2, but was 3"),
        (PAGED.but(spare=200), {}, "the shape of page_table is (3, 19), but was (3, 10)"),
        (PAGED.but(layout="columns-first"), {}, "layout of k_cache is unaligned, but was aligned"),
        (PAGED.but(layout="shifted"), {}, "the caches' start is unaligned, but was aligned"),
        (PAGED.but(latent=True), {}, "v_cache is a view of k_cache, but was apart"),
    ],
    ids=lambda x: x.partition(" is ")[0] if isinstance(x, str) else "",
)
def test_another_step_or_kind_of_layer_is_refused(device, case, options, message):
    schedule = foveate.schedule(**PAGED.call(device).arguments())
    call = case.call(device)
    bits = bits_of(call.storage)
    with pytest.raises(ValueError, match=re.escape(message)):
        call.run(schedule=schedule, **options)
    assert_same_bits(call.storage, bits, "after the refusal")


@pytest.mark.parametrize(
    "mode",
    [lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False), forward_ad.dual_level],
    ids=["default device", "dispatch mode", "forward mode"],
)
def test_under_a_mode_caches_that_start_elsewhere_are_refused(device, mode):
    first = PAGED.call(device).arguments()
    others = {
        "the caches' start is unaligned, but was aligned": PAGED.but(layout="shifted").call(device),
        "v_cache is a view of k_cache, but was apart": PAGED.but(latent=True).call(device),
    }
    with mode():
        schedule = foveate.schedule(**first)
        foveate.attention_with_cache(**first, schedule=schedule)
        for message, call in others.items():
            with pytest.raises(ValueError, match=message):
                call.run(schedule=schedule)


def expanded_slots(arguments):
    cache = arguments["k_cache"]
    return {"k_cache": cache[:, :1].expand_as(cache)}


def ones(name, *shape, dtype=torch.bool):
    return lambda arguments: {name: arguments["q"].new_ones(shape, dtype=dtype)}


@pytest.mark.parametrize(
    ("case", "first", "second", "message"),
    [
        (
            CASES["dense"],
            dict,
            lambda x: {name: x[name][:, :100] for name in ("k_cache", "v_cache")},
            "the (rows, capacity) of k_cache is (5, 100), but was (5, 143)",
        ),
        (PAGED, dict, expanded_slots, "the layout of k_cache is expanded, but was aligned"),
        (
            CASES["fp8"],
            dict,
            ones("v_scale", 3, 2, dtype=torch.float32),
            "an FP8 scale for each sequence is given, but was None",
        ),
        (
            PAGED,
            ones("tail_mask", 3, 20, 20),
            ones("tail_mask", 3, 24, 24),
            "the room in tail_mask is (24, 24), but was (20, 20)",
        ),
        (
            PAGED,
            ones("mask", 20, 90),
            ones("mask", 3, 1, 1, 90),
            "the room in mask is (1, 90), but was (20, 90)",
        ),
        (
            PAGED,
            ones("bias", 90, dtype=torch.float32),
            ones("bias", 96, dtype=torch.float32),
            "the room in bias is (1, 96), but was (1, 90)",
        ),
    ],
    ids=["capacity", "expanded", "scales", "tail_mask", "mask", "bias"],
)
def test_another_layout_is_refused(device, case, first, second, message):
    arguments = case.call(device).arguments()
    schedule = foveate.schedule(**arguments | first(arguments))
    with pytest.raises(ValueError, match=re.escape(message)):
        foveate.attention_with_cache(**arguments | second(arguments), schedule=schedule)


def misaligned(tensor):
    wide = tensor.new_empty(*tensor.shape[:-1], tensor.size(-1) + 1)
    return wide[..., 1:].copy_(tensor)


def a_layer_like(case, draw, device):
    """One with the same index data, and now and then something else."""
    others = {
        "spare": [300],
        "heads_first": [True],
        "layout": ["shifted", "tight", "columns-first"],
        "latent": [not case.latent],
        "scale": [0.3, -0.2],
        "sinks": [True],
        "softcap": [case.softcap and 7.0],
        "fp8": ["", "g", "bg"] if case.fp8 else [None],
        "mask": [case.mask and Plane("b11k")],
    }
    changes = {name: draw.choice(x) for name, x in others.items() if draw.random() < 0.12}
    before = case.but(**changes).call()
    call = before.copy(device)
    arguments = call.arguments()
    arguments["out"] = arguments["q"].new_empty(*arguments["q"].shape[:-1], case.dim_v or case.dim)
    for name in ("q", "q_rope", "out"):
        if name in arguments and draw.random() < 0.3:
            arguments[name] = misaligned(arguments[name])
    return before, call, arguments


KINDS = {
    "paged": PAGED,
    "sharing": decode([260] * 32, page_size=16, fp8="g", **LAYER),
    "unpaged": mixed((1, 300), (90, 300), softcap=30.0, **LAYER),
    "q_rope": PAGED.but(rope_dim=16),
    "mask": PAGED.but(mask=Plane("b1qk")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_shares_a_schedule_is_refused_or_right(device, kind):
    draw, accepted = random.Random(kind), 0
    for _ in range(16):
        (_, _, first), (before, call, second) = (
            a_layer_like(KINDS[kind], draw, device) for _ in "12"
        )
        with _launch.forced(poison=math.nan):  # the planner chooses, as for an unaligned cache
            schedule = foveate.schedule(**first)
            try:
                out, lse = foveate.attention_with_cache(
                    **second, return_lse=True, schedule=schedule
                )
            except ValueError as error:
                refusal = str(error)
                assert "when schedule was made" in refusal
                continue
        assert_right(before, call, {"out": out, "lse": lse})
        accepted += 1
    assert accepted >= 3


@pytest.mark.parametrize(
    "case",
    [LONGER, PAGED.but(spans_q=(2,), spans_k=(300,))],
    ids=["more tokens", "fewer sequences"],
)
def test_a_refill_keeps_the_memory(device, case):
    first = PAGED.call(device)
    schedule = foveate.schedule(**first.arguments())
    address = schedule._buffer.data_ptr()
    for before in (case.call(), PAGED.call()):
        call = before.copy(device)
        assert foveate.schedule(**call.arguments(), schedule=schedule) is schedule
        assert schedule._buffer.data_ptr() == address
        assert_right(before, call, call.run(schedule=schedule))


def test_a_refused_refill_leaves_the_schedule_as_it_was(device):
    before = PAGED.call()
    call = before.copy(device)
    schedule = foveate.schedule(**call.arguments())
    more = PAGED.but(spans_q=(1,) * 4, spans_k=(9,) * 4).call(device)
    with pytest.raises(ValueError, match="room for 3 sequences, but the step has 4"):
        foveate.schedule(**more.arguments(), schedule=schedule)
    with pytest.raises(ValueError, match="softcap is -1"):
        foveate.schedule(**LONGER.call(device).arguments(), softcap=-1.0, schedule=schedule)
    assert_right(before, call, call.run(schedule=schedule))


def test_a_refill_that_needs_more_bytes_is_refused(device):
    arguments = PAGED.call(device).arguments()
    schedule = foveate.schedule(**arguments)
    if schedule._buffer.numel() == 0:
        pytest.skip("this back end needs no schedule")
    schedule._buffer = schedule._buffer[:8]  # as if made for a much smaller layer
    with pytest.raises(ValueError, match=r"too small: it has \d bytes, but this call needs"):
        foveate.schedule(**arguments, schedule=schedule)


@pytest.mark.parametrize("function", [foveate.schedule, foveate.attention_with_cache])
def test_bad_arguments_beside_a_schedule(function):
    arguments = PAGED.call().arguments()
    schedule = foveate.schedule(**arguments)
    with pytest.raises(TypeError, match="schedule has type Tensor; expected what foveate"):
        function(**arguments, schedule=torch.zeros(8))
    with pytest.raises(ValueError, match="schedule is on cpu, but q is on meta"):
        function(**PAGED.call("meta").arguments(), schedule=schedule)
    with pytest.raises(TypeError, match="v_cache has type list"):
        function(**arguments | {"v_cache": []}, schedule=schedule)
    with pytest.raises(TypeError, match="page_table has type list"):
        function(**arguments | {"page_table": [[0]]}, schedule=schedule)
    with pytest.raises(TypeError, match=r"cache_seqlens .*; expected an int32 tensor"):
        function(**arguments | {"cache_seqlens": [90, 20, 35]}, schedule=schedule)
    with pytest.raises(TypeError, match="unexpected keyword argument 'windows'"):
        function(**arguments, windows=(3, 0), schedule=schedule)


def test_a_bad_shape_is_named_as_in_the_call():
    arguments = PAGED.call().arguments()
    with pytest.raises(ValueError, match=r"v_cache has shape \(\d+, 8, 2, 64\)"):
        foveate.schedule(**arguments | {"v_cache": arguments["v_cache"][:, :8]})


def test_the_cpu_refuses_bad_index_data_as_in_the_call():
    arguments = CASES["appending"].call().arguments()
    table = arguments["page_table"]
    table[2] = table[1]
    with pytest.raises(ValueError, match="page_table"):
        foveate.schedule(**arguments)
    table[1:] = table[0]
    arguments["cache_seqlens"].zero_()
    with pytest.raises(ValueError, match="each new token needs a slot of its own"):
        foveate.schedule(**arguments)


def test_on_the_cpu_a_stale_schedule_does_no_harm():
    schedule = foveate.schedule(**PAGED.but(spans_k=(5, 90, 3)).call().arguments())
    before = PAGED.call()
    call = before.copy("cpu")
    assert_right(before, call, call.run(schedule=schedule))


def test_an_empty_step_has_a_schedule(device):
    arguments = PAGED.but(spans_q=(), spans_k=()).call(device).arguments()
    out = foveate.attention_with_cache(**arguments, schedule=foveate.schedule(**arguments))
    assert out.shape == (0, 4, 64)


def test_warm_up_reaches_a_schedule_and_its_calls(monkeypatch):
    warms_up = []
    for name in ("fill_schedule", "run"):
        real = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *x, f=real: warms_up.append(x[7]) or f(*x))
    call = PAGED.call()
    foveate.warm_up(lambda: call.run(schedule=foveate.schedule(**call.arguments())))
    assert warms_up == [True, True]


def test_a_scheduled_call_is_recorded_as_the_plain_one(device, tmp_path, monkeypatch):
    call, lines = PAGED.call(device), []
    for name in ("plain", "scheduled"):
        (tmp_path / name).touch()
        monkeypatch.setenv("_FOVEATE_RECORDING", str(tmp_path / name))
        _native.clear_plans()
        call.run(schedule=foveate.schedule(**call.arguments()) if name == "scheduled" else None)
        lines.append((tmp_path / name).read_text())
    assert "paged" in lines[0]
    assert lines[0] == lines[1]


def given_a_schedule(arguments, schedule):
    return foveate.attention_with_cache(**arguments, return_lse=True, schedule=schedule)


def making_one(arguments, _):
    return given_a_schedule(arguments, foveate.schedule(**arguments))


def refilling_one(arguments, schedule):
    return given_a_schedule(arguments, foveate.schedule(**arguments, schedule=schedule))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_only)]
)
@pytest.mark.parametrize("function", [given_a_schedule, making_one, refilling_one])
def test_one_compiled_graph_serves_any_token_count(device, function, compiler):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=True)
    schedule = foveate.schedule(**PAGED.but(spans_q=(9, 9, 9)).call(device).arguments())
    for longest in (20, 25, 33, 50):
        before = PAGED.but(spans_q=(1, longest, 3), spans_k=(90, 50, 35), append=True).call()
        call = before.copy(device)
        arguments = call.arguments() | {"max_seqlen_q": longest}
        if function is given_a_schedule:
            foveate.schedule(**arguments, schedule=schedule)
        with torch._dynamo.config.patch(error_on_recompile=True):
            out, lse = compiled(arguments, schedule)
        assert_right(before, call, {"out": out, "lse": lse})


def test_a_compiled_call_refuses_another_kind_of_layer():
    torch.compiler.reset()
    arguments = PAGED.call().arguments()
    schedule = foveate.schedule(**arguments)
    compiled = torch.compile(given_a_schedule, backend="aot_eager")
    compiled(arguments, schedule)
    foveate.schedule(**arguments | {"window": (7, 0)}, schedule=schedule)
    with pytest.raises(ValueError, match=re.escape("window is (-1, -1), but was (7, 0)")):
        compiled(arguments, schedule)


@pytest.mark.parametrize("refill", ["captured", "between replays"])
def test_a_graph_replays_for_other_lengths(gpu, refill):
    if torch.device(gpu).type != "cuda":
        pytest.skip("needs CUDA graphs")
    before = PAGED.call()
    call = before.copy(gpu)
    arguments = call.arguments()
    lengths = arguments["cache_seqlens"]
    lengths.copy_(arguments["cu_seqlens_q"].diff())
    schedule = foveate.schedule(**arguments)
    call.run(schedule=schedule)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if refill == "captured":
            foveate.schedule(**arguments, schedule=schedule)
        results = call.run(schedule=schedule)
    lengths.copy_(before.tensors["cache_seqlens"])
    if refill == "between replays":
        foveate.schedule(**arguments, schedule=schedule)
    graph.replay()
    assert_right(before, call, results)


def test_the_first_layer_of_each_kind_makes_a_steps_schedule():
    options = PAGED.call().arguments()
    arguments = tuple(options.pop(name) for name in ("q", "k_cache", "v_cache", "cache_seqlens"))
    windowed, schedules = options | {"window": (7, 0)}, StepSchedules()
    made = [schedules.of_layer(i, arguments, x) for i, x in enumerate([options, windowed] * 2)]
    assert made[0] is made[2] is not made[1] is made[3]
    assert schedules.of_layer(4, arguments, options, group=1) not in made

    again = schedules.of_layer(0, arguments, options)  # as when a step is run again, to capture it
    assert again not in made
    assert schedules.of_layer(2, arguments, options) is again


@pytest.mark.parametrize("scheduled", [False, True], ids=["plain", "scheduled"])
@pytest.mark.parametrize("hint", [-3, 1, 20, 1 << 40, 1 << 70])
def test_any_hint_gives_the_right_result(device, hint, scheduled):
    before = PAGED.call()
    call = before.copy(device)
    schedule = foveate.schedule(**call.arguments(), max_seqlen_q=hint) if scheduled else None
    assert_right(before, call, call.run(max_seqlen_q=hint, schedule=schedule))


def test_an_integer_hint_reaches_the_library_and_a_tensor_is_never_read(monkeypatch):
    given = PAGED.call().arguments()
    q, k, v, lengths = (given[name] for name in ("q", "k_cache", "v_cache", "cache_seqlens"))
    offsets, table = given["cu_seqlens_q"], given["page_table"]
    packing = {"cu_seqlens_q": offsets, "page_table": table}
    key_offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    runs = record_runs(monkeypatch)
    for hint in (20, torch.empty((), dtype=torch.int32, device="meta")):
        foveate.attention_with_cache(**given, max_seqlen_q=hint)
        v3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, max_seqlen_q=hint, **packing)
        flash_attn.flash_attn_varlen_func(
            q, k, v, offsets, key_offsets, hint, 90, block_table=table
        )
    assert [run.options.max_seqlen_q for run in runs] == [20] * 3 + [0] * 3
