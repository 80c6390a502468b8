"""The GPU suites `prefill`, `mixed`, `step` and `latent`: the calls that engines make.

Each row is one layer's attention: packed queries over a paged cache, as a graph's replay.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import foveate
from foveate._bench import serving_peers
from foveate._bench.clocks import Clock, gpu_clock, replayed
from foveate._bench.race import REFERENCE, TOLERANCE, Contender, race
from foveate._bench.results import OURS, Case, Timings
from foveate._bench.steps import Request, Step, Tensors, decoding
from foveate._bench.training import Heads

_PAGE = 16  # vLLM's default
_FP8_TOLERANCE = 0.08  # FlashAttention-3 rounds its weights to FP8, and truncates their long sums

_paged = partial(Step, page_size=_PAGE)


def prefill(device: torch.device) -> list[Case]:
    long, chunk = _paged("b1 q2k s32k", [Request(2048, 32768)]), [Request(2048, 8192)]
    steps = [
        _paged("b1 q8k s8k", [Request(8192, 8192)]),
        _paged("b16 prompts", [Request(n, n) for n in _lengths(16, 200, 1500)]),
        long,
        replace(long, fp8=True),
        _paged("b4 q512 s8k", [Request(512, 8192)] * 4, page_size=256),
        _paged("b1 q2k s8k", chunk, Heads(64, 8, 64), sinks=True),
        _paged("b1 q2k s8k", chunk, Heads(16, 8, 256)),
    ]
    return serving_cases("prefill", steps, device, gpu_clock)


def mixed(device: torch.device) -> list[Case]:
    """A chunk of a prompt beside decoding requests, and steps that verify guessed tokens."""
    short_chunk = _paged("b128 ragged + q256 s2k", [*_ragged(128), Request(256, 2048)])
    steps = [
        _paged("b96 ragged + q2k s8k", [*_ragged(96), Request(2048, 8192)]),
        short_chunk,
        replace(short_chunk, fp8=True),
        _paged("b64 q4 s4k", [Request(4, 4096)] * 64),
        _paged("b64 q8 s4k", [Request(8, 4096)] * 64, Heads(64, 8, 128)),
    ]
    return serving_cases("mixed", steps, device, gpu_clock)


def step(device: torch.device) -> list[Case]:
    """One new token for each request."""
    busy = _paged("b128 ragged", _ragged(128))
    after_prefix = decoding(8192 + n for n in _lengths(128, 50, 500))
    steps = [
        _paged("b1 s4k", decoding([4096])),
        _paged("b8 ragged", decoding(_lengths(8, 500, 4000))),
        busy,
        replace(busy, fp8=True),
        replace(busy, heads=Heads(64, 8, 64), window=128, sinks=True),
        _paged("b64 ragged", _ragged(64), Heads(8, 1, 128)),
        _paged("b64 ragged", _ragged(64), Heads(16, 2, 256)),
        _paged("b4 s32k", decoding([32768] * 4), invariant=True),
        _paged("b128 shared8k", after_prefix, shared_pages=8192 // _PAGE),
    ]
    return serving_cases("step", steps, device, gpu_clock)


def latent(device: torch.device) -> list[Case]:
    """DeepSeek's cache, in the pages of 64 that FlashMLA needs."""

    def batch(size: int, queries: int, length: int, heads: int) -> Step:
        label, requests = (
            f"b{size} q{queries} s{length // 1024}k",
            [Request(queries, length)] * size,
        )
        return Step(label, requests, Heads(heads, 1, 576), page_size=64, latent_dim=512)

    steps = [batch(128, 1, 4096, heads) for heads in (16, 64, 128)]
    steps += [batch(128, 2, 4096, 128), batch(4, 1, 32768, 128)]
    return serving_cases("latent", steps, device, gpu_clock)


def serving_cases(
    suite: str, steps: Iterable[Step], device: torch.device, clock: Clock
) -> list[Case]:
    return [Case(suite, str(step), partial(_measure, step, device, clock)) for step in steps]


def _measure(step: Step, device: torch.device, clock: Clock) -> Timings:
    tensors = Tensors(step, device)

    def by_request(call: Callable[[], Tensor]) -> Contender:
        # Each is checked alone: in a norm of the batch, a prompt would hide a wrong decoded token.
        return replayed(lambda: call().split(step.queries), device)

    calls = {**serving_peers.calls(tensors), OURS: our_call(tensors)}
    contenders = {name: by_request(call) for name, call in calls.items()}
    tolerance = _FP8_TOLERANCE if step.fp8 else TOLERANCE
    return race({**contenders, REFERENCE: tensors.reference}, clock, tolerance=tolerance)


def our_call(tensors: Tensors) -> Callable[[], Tensor]:
    """Like a peer, it makes its schedule in its first call, which is never timed."""
    step = tensors.step
    arguments = tensors.q, tensors.k, tensors.v, tensors.lengths
    options: dict[str, Any] = {
        "page_table": tensors.table,
        "cu_seqlens_q": tensors.offsets,
        "max_seqlen_q": max(step.queries),
        "window": step.reach,
        "sinks": tensors.sinks,
        "k_scale": tensors.k_scale,
        "v_scale": tensors.v_scale,
        "batch_invariant": step.invariant,
    }

    @cache
    def scheduled() -> Callable[[], Tensor]:
        schedule = foveate.schedule(*arguments, **options)
        return partial(foveate.attention_with_cache, *arguments, **options, schedule=schedule)

    return lambda: scheduled()()


def _ragged(count: int) -> list[Request]:
    return decoding(_lengths(count, 500, 6000))


def _lengths(count: int, least: int, most: int) -> list[int]:
    """The same in every run."""
    rng = random.Random(count)
    return [rng.randint(least, most) for _ in range(count)]
