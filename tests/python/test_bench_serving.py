"""The suites of engines' calls at small sizes, and their peers' calls on stand-ins."""

import sys
import types
from dataclasses import replace

import pytest
import torch

import foveate
from foveate._bench import clocks, peers, serving, steps, vllm_ops
from foveate._bench.race import only_peers
from foveate._bench.results import OURS, run_case
from foveate._bench.steps import Request, Step, Tensors, decoding
from foveate._bench.training import Heads
from foveate.flash_attn import v3

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)

MIXED = Step("small", [Request(1, 70), Request(3, 9), Request(40, 100)], Heads(4, 2, 64), 16)
STEPS = {
    "mixed": MIXED,
    "fp8": replace(MIXED, fp8=True),
    "window": replace(MIXED, window=8),
    "sinks": replace(MIXED, sinks=True),
    "invariant": replace(MIXED, invariant=True),
    "shared": replace(MIXED, requests=[Request(1, 33), Request(2, 70)], shared_pages=2),
    "latent": Step("small", [Request(2, 70), Request(2, 9)], Heads(16, 1, 576), 64, latent_dim=512),
}

# The ops as vLLM 0.33.0 declares them.
FA3_FORWARD = """fwd(Tensor! q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? q_v,
    Tensor!? out, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new,
    Tensor? seqused_q, Tensor? seqused_k, int? max_seqlen_q, int? max_seqlen_k, Tensor? page_table,
    Tensor? kv_batch_idx, Tensor? leftpad_k, Tensor? rotary_cos, Tensor? rotary_sin,
    Tensor? seqlens_rotary, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale,
    float softmax_scale, bool is_causal, int window_size_left, int window_size_right, float softcap,
    bool is_rotary_interleaved, Tensor? scheduler_metadata, int num_splits, bool? pack_gqa,
    int sm_margin, Tensor? s_aux, int cp_world_size, int cp_rank,
    Tensor? cp_tot_seqused_k) -> Tensor[]"""
FA3_SCHEDULE = """get_scheduler_metadata(int batch_size, int max_seqlen_q, int max_seqlen_k,
    int num_heads, int num_heads_k, int headdim, int headdim_v, ScalarType qkv_dtype,
    Tensor seqused_k, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new,
    Tensor? seqused_q, Tensor? leftpad_k, int? page_size, int max_seqlen_k_new, bool is_causal,
    int window_size_left, int window_size_right, bool has_softcap, int num_splits, bool? pack_gqa,
    int sm_margin) -> Tensor"""
FLASHMLA_DECODE = """dense_decode_fwd(Tensor q, Tensor kcache, int head_size_v, Tensor seqlens_k,
    Tensor block_table, float softmax_scale, bool is_causal, Tensor(a)? tile_scheduler_metadata,
    Tensor(b)? num_splits, Tensor(c!)? out_) -> (Tensor(c!), Tensor, Tensor(a)?, Tensor(b)?)"""


def unit_clock(call):
    call()
    return [1.0]


def measured(step, device=CPU, clock=unit_clock):
    (case,) = serving.serving_cases("suite", [step], device, clock)
    return run_case(case)


@pytest.mark.parametrize("name", STEPS)
def test_small_steps_agree_with_their_reference(device, name):
    device, clock = (CPU, unit_clock) if device == "cpu" else (CUDA, clocks.gpu_clock)
    row = measured(STEPS[name], device, clock)
    assert row.timings.notes == {}
    assert row.figures[OURS] > 0


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("mixed", {"causal": False}),
        ("fp8", {"v_scale": None}),
        ("window", {"window": (8, 0)}),
        ("sinks", {"sinks": None}),
    ],
)
def test_a_wrong_result_fails_the_row(name, mistake, monkeypatch):
    attend, schedule = foveate.attention_with_cache, foveate.schedule
    monkeypatch.setattr(foveate, "attention_with_cache", lambda *x, **y: attend(*x, **y | mistake))
    monkeypatch.setattr(foveate, "schedule", lambda *x, **y: schedule(*x, **y | mistake))
    torch.manual_seed(0)
    assert measured(STEPS[name]).timings.notes == {OURS: "the result differs from the reference's"}


def test_a_long_prompt_does_not_hide_a_wrong_decoded_token(monkeypatch):
    attend = foveate.attention_with_cache

    def skips_the_first(*operands, **options):
        return attend(*operands, **options).index_fill(0, torch.tensor(0), 0)

    step = replace(MIXED, requests=[Request(1, 500), Request(200, 200)])
    assert not measured(step).failed
    monkeypatch.setattr(foveate, "attention_with_cache", skips_the_first)
    assert measured(step).failed


def test_the_reference_is_the_same_in_slices(monkeypatch):
    tensors = Tensors(replace(MIXED, window=20, sinks=True), CPU)
    whole = tensors.reference()
    monkeypatch.setattr(steps, "_REFERENCE_SCORES", 7 * 4 * 100)
    torch.testing.assert_close(tensors.reference(), whole)


def test_requests_have_only_the_shared_pages_in_common():
    tensors = Tensors(STEPS["shared"], CPU)
    short, long = tensors.table.tolist()
    assert short[:2] == long[:2]
    assert sorted([short[2], *long]) == list(range(6)) == list(range(len(tensors.k)))


@pytest.fixture
def schedules(monkeypatch):
    """Installs vLLM's ops, computed by Foveate. Gives a list of the schedules that they make."""
    made = []

    def schedule(x):
        made.append(x)
        return torch.tensor([len(made) - 1])

    def forward(x):
        planned = vars(made[x.scheduler_metadata.item()])
        assert all(
            value is vars(x)[name] or value == vars(x)[name]
            for name, value in planned.items()
            if name in vars(x)
        )
        assert (planned["qkv_dtype"], planned["batch_size"]) == (x.k.dtype, len(x.page_table))
        assert (planned["num_heads"], planned["headdim"]) == x.q.shape[1:]
        assert (planned["page_size"], planned["num_heads_k"], planned["headdim_v"]) == x.v.shape[1:]
        q, k = x.q, x.k
        if x.q_v is not None:
            q, k = torch.cat([x.q_v, q], -1), torch.cat([x.v, k], -1)
        return foveate.attention_with_cache(
            q.bfloat16(),
            k,
            x.v,
            x.seqused_k,
            page_table=x.page_table,
            cu_seqlens_q=x.cu_seqlens_q,
            scale=x.softmax_scale,
            causal=x.is_causal,
            window=(x.window_size_left, x.window_size_right),
            sinks=x.s_aux,
            k_scale=None if x.k_descale is None else x.q_descale * x.k_descale,
            v_scale=x.v_descale,
            return_lse=True,
        )

    def decode(x):
        plan = x.tile_scheduler_metadata, x.num_splits
        if any(part is None for part in plan):
            plan = schedule(x), torch.zeros(1)
        operands = x.q, x.kcache, x.kcache[..., : x.head_size_v], x.seqlens_k
        options = {"page_table": x.block_table, "scale": x.softmax_scale, "causal": x.is_causal}
        return *foveate.attention_with_cache(*operands, **options, return_lse=True), *plan

    def define(library, schema, function):
        names = [argument.name for argument in torch._C.parse_schema(schema).arguments]

        def kernel(*values):
            return function(types.SimpleNamespace(**dict(zip(names, values, strict=True))))

        library.impl(library.define(schema), kernel, "CPU")

    # Under other names than vLLM's, whose real ops a GPU's tests may have loaded.
    monkeypatch.setattr(vllm_ops, "FA3", "mock_fa3")
    monkeypatch.setattr(vllm_ops, "FLASHMLA", "mock_flashmla")
    monkeypatch.setattr(vllm_ops, "available", lambda library, device: True)
    monkeypatch.setattr(vllm_ops, "_load", lambda library: None)
    scoped = torch.library._scoped_library
    with scoped("mock_fa3", "DEF") as fa3, scoped("mock_flashmla", "DEF") as flashmla:
        define(fa3, FA3_SCHEDULE, schedule)
        define(fa3, FA3_FORWARD, forward)
        define(flashmla, FLASHMLA_DECODE, decode)
        yield made


@pytest.mark.parametrize(
    ("name", "timed", "splits"),
    [
        *((x, ["vllm", "vllm-split"], [0, 32]) for x in ("mixed", "fp8", "window", "sinks")),
        ("invariant", ["vllm"], [1]),
        ("shared", ["vllm", "vllm-split", "vllm-cascade"], [0, 32, 0, 0]),
        ("latent", ["vllm", "vllm-split", "flashmla"], [0, 32, None]),
    ],
)
def test_vllm_s_ops_get_the_same_problem_and_no_schedule_is_timed(name, timed, splits, schedules):
    def clock(call):
        before = len(schedules)
        call()
        assert len(schedules) == before
        return [1.0]

    row = measured(STEPS[name], clock=clock)
    assert row.timings.notes == {}
    assert list(row.figures) == [*timed, OURS]
    assert [schedule.num_splits for schedule in schedules] == splits


def test_a_peer_is_chosen_with_all_its_ways_and_others_never_run(schedules):
    with only_peers(["vllm"]):
        assert list(measured(STEPS["latent"]).figures) == ["vllm", "vllm-split", OURS]
    assert len(schedules) == 2


@pytest.mark.parametrize(
    ("name", "timed"),
    [
        ("window", ["fa3", "fa3-split"]),
        ("latent", ["fa3", "fa3-split"]),
        ("shared", ["fa3", "fa3-split", "fa3-cascade"]),
        ("sinks", []),
    ],
)
def test_the_fa3_package_gets_the_same_problem(name, timed, monkeypatch):
    monkeypatch.setattr(peers, "flash_apis", lambda device: {"fa3": v3})
    row = measured(STEPS[name])
    assert row.timings.notes == {}
    assert list(row.figures) == [*timed, OURS]


def test_a_vllm_that_does_not_load_gets_a_note_and_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "vllm" / "vllm_flash_attn").mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").write_text("raise SystemExit")
    library = tmp_path / "vllm" / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so"
    library.write_text("not a library")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert not vllm_ops.available(vllm_ops.FA3, CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert vllm_ops.available(vllm_ops.FA3, CUDA)
    assert not vllm_ops.available(vllm_ops.FLASHMLA, CUDA)

    monkeypatch.setattr(vllm_ops, "available", lambda library, device: True)
    monkeypatch.setattr(vllm_ops, "_load", vllm_ops._load.__wrapped__)
    row = measured(replace(MIXED, requests=decoding([5]), invariant=True))
    assert list(row.timings.notes) == ["vllm"]
    assert str(library) in row.timings.notes["vllm"]
