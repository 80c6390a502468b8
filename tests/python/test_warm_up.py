"""After `foveate.warm_up`, calls of other sizes compile nothing."""

import pytest
import torch

import foveate
from cache_oracle import assert_right
from caches import mixed
from foveate._call import _launch

# No other test has these widths, so none has loaded their kernels.
DIM, VALUE_DIM = 24, 136


def step(device, lengths, len_q, page_size=16, **options):
    """Each query weighs its keys alike, and every value is 1."""
    batch, pages = len(lengths), max(lengths) // page_size + 2
    make = {"dtype": torch.float16, "device": device}
    q = torch.zeros(batch, len_q, 4, DIM, **make)
    caches = [torch.ones(batch * pages, page_size, 1, dim, **make) for dim in (DIM, VALUE_DIM)]
    table = torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    if options.pop("append", False):
        options["k"], options["v"] = (x[:batch, :len_q].clone() for x in caches)
    return foveate.attention_with_cache(q, *caches, lengths, page_table=table, **options)


def forbid_compiling(patch, empty_folder):
    patch.setenv("FOVEATE_NO_COMPILE", "1")
    patch.setenv("FOVEATE_CACHE_DIR", str(empty_folder))


@pytest.mark.quick
def test_other_sizes_compile_nothing(gpu, tmp_path, monkeypatch):
    step(gpu, [5], 1)
    with monkeypatch.context() as patch:
        forbid_compiling(patch, tmp_path)
        with pytest.raises(RuntimeError, match="FOVEATE_NO_COMPILE is set"):
            step(gpu, [200], 100, page_size=8)

    foveate.warm_up(step, gpu, [5], 1)
    forbid_compiling(monkeypatch, tmp_path)
    outs = [
        step(gpu, [200], 100),
        step(gpu, [200], 100, page_size=8),
        step(gpu, [40, 300], 3, append=True),
        step(gpu, [300], 8, splits=2),
        step(gpu, [70, 9], 1, batch_invariant=True),
    ]
    for out in outs:
        torch.testing.assert_close(out, torch.ones_like(out))


def test_no_packed_step_compiles_after_one(gpu, tmp_path, monkeypatch):
    layer = {"dim": 32, "dim_v": 160, "dtype": torch.float16, "page_size": 16}
    foveate.warm_up(mixed((1,), (5,), **layer).call(gpu).run)
    forbid_compiling(monkeypatch, tmp_path)
    for queries in ((1, 1), (6, 6), (1, 90), (90, 90), (1,) * 32):
        for page_size in (16, 1):
            before = mixed(queries, [100] * len(queries), **layer | {"page_size": page_size}).call()
            call, hint = before.copy(gpu), {"max_seqlen_q": max(queries)}
            for schedule in (None, foveate.schedule(**call.arguments(), **hint)):
                assert_right(before, call, call.run(schedule=schedule, **hint))


def test_it_passes_arguments_and_the_result():
    out = foveate.warm_up(step, "cpu", [5], len_q=2, causal=False)
    assert torch.equal(out, torch.ones(1, 2, 4, VALUE_DIM, dtype=torch.float16))


def test_it_ends_with_a_call_that_raises():
    with pytest.raises(ValueError, match="softcap"):
        foveate.warm_up(step, "cpu", [5], 1, softcap=-1.0)
    assert not _launch.warm_ups
