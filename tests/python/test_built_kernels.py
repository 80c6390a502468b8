"""Kernels that were built ahead of time, running on a GPU where nothing can be compiled."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import foveate
from builds import (
    FIXTURES,
    SERVED,
    UNAVAILABLE,
    Library,
    StatusError,
    build,
    inputs,
    manifest,
    released_bundle,
    serving_bundle,
)
from foveate import _native
from foveate._cli import main

MANIFEST = manifest(architectures=["sm_90a"], dtype=["bf16"], head_dim=[128], causal=[True])
SPARSE_MANIFEST = manifest(
    architectures=["sm_90a"],
    modules=["sparse_forward", "top_keys"],
    dtype=["bf16"],
    head_dim=[32],
    packed=[False],
    weighted=[True],
    index_heads=[2],
)


@pytest.fixture
def problems(gpu):
    """A prefill and a decoding step, each with the result of kernels compiled at run time."""
    lengths = [(150, 150), (1, 1500)]
    all_tensors = [inputs(128, torch.bfloat16, *pair, device=gpu) for pair in lengths]
    return [(tensors, foveate.attention(*tensors, causal=True)) for tensors in all_tensors]


@pytest.fixture
def lose_the_compiler(tmp_path, monkeypatch):
    def lose():
        monkeypatch.setenv("FOVEATE_NVRTC", "/nowhere")
        monkeypatch.setenv("FOVEATE_CACHE_DIR", str(tmp_path / "cache"))

    return lose


def full_library(folder):
    """As a new process has it, with no kernel loaded."""
    original = Path(_native.__file__).with_name("libfoveate.so")
    return Library(shutil.copy(original, folder), "foveate")


@pytest.fixture
def fresh(tmp_path):
    return full_library(tmp_path)


@pytest.mark.quick
def test_embedded_kernels_give_the_same_bits(problems, tmp_path, lose_the_compiler, monkeypatch):
    assert build(tmp_path, MANIFEST) == 0
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_BUNDLE", str(FIXTURES / "kernels-1.bundle"))  # which it ignores
    for tensors, expected in problems:
        assert torch.equal(Library.built_in(tmp_path).attention(*tensors), expected)


@pytest.mark.quick
def test_a_bundle_gives_the_same_bits(problems, fresh, tmp_path, lose_the_compiler, monkeypatch):
    assert build(tmp_path, MANIFEST, "--bundle") == 0
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    good = (tmp_path / "out/mine.bundle").read_bytes()
    bad_bundles = [
        (good[:-1], "is damaged or cut short"),
        (good[:150], "is damaged or cut short"),
        (good.replace(b"\x7fELF", b"\x7fELG"), "is damaged or cut short"),
        (good.replace(b'"mine"', b'"mien"'), "is damaged or cut short"),
        (good.replace(b"bundle 2", b"bundle 3"), "has format 3, but this release reads formats 1"),
        (MANIFEST.encode(), "isn't a kernel bundle"),
        ((FIXTURES / "kernels-1.bundle").read_bytes(), "holds the kernels of another release"),
        ((FIXTURES / "kernels-2.bundle").read_bytes(), "holds the kernels of another release"),
        ((FIXTURES / "kernels-2.bundle").read_bytes()[:-1] + b"!", "is damaged or cut short"),
        (None, "which can't be read: No such file"),
    ]
    for number, (content, expected) in enumerate(bad_bundles):
        path = tmp_path / f"{number}.bundle"
        if content is not None:
            path.write_bytes(content)
        monkeypatch.setenv("FOVEATE_BUNDLE", str(path))
        with pytest.raises(StatusError, match=f"{path.name}.* {expected}"):
            fresh.attention(*problems[0][0])

    monkeypatch.setenv("FOVEATE_BUNDLE", f":{tmp_path}/out/mine.bundle")
    for tensors, expected in problems:
        assert torch.equal(fresh.attention(*tensors), expected)


@pytest.mark.quick
def test_a_released_bundle_gives_way_until_it_is_upgraded(
    problems, fresh, tmp_path, lose_the_compiler, monkeypatch, capfd
):
    (prefill, prefilled), (step, stepped) = problems
    old = released_bundle("prefill", tmp_path / "old")
    assert main(["upgrade", str(old), f"--output-dir={tmp_path}/new"]) == 0
    # Other sources for certain, whether or not the kernels have changed since that release.
    old.write_bytes(re.sub(rb"sources \w+", b"sources other", old.read_bytes(), count=1))
    advice = f"another release of Foveate, 0.1.0. Run `foveate upgrade {old}`"
    monkeypatch.setenv("FOVEATE_BUNDLE", str(old))
    with monkeypatch.context() as patch:
        patch.setenv("FOVEATE_NO_COMPILE", "1")
        with pytest.raises(StatusError, match=f"{re.escape(advice)}.*NO_COMPILE is set") as refusal:
            fresh.attention(*prefill)
        assert refusal.value.status == UNAVAILABLE
    with monkeypatch.context() as patch:
        patch.setenv("FOVEATE_NVRTC", "/nowhere")
        with pytest.raises(StatusError, match=f"{re.escape(advice)}.*no usable NVRTC"):
            fresh.attention(*prefill)

    assert torch.equal(fresh.attention(*prefill), prefilled)
    assert torch.equal(fresh.attention(*step), stepped)
    assert capfd.readouterr().err.count(advice) == 1

    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    monkeypatch.setenv("FOVEATE_BUNDLE", f"{old}:{tmp_path}/new/prefill.bundle")
    restarted = full_library(tmp_path / "new")
    assert torch.equal(restarted.attention(*prefill), prefilled)
    assert torch.equal(restarted.attention(*step), stepped)
    assert advice not in capfd.readouterr().err


def test_every_variant_of_an_upgraded_bundle_is_served(
    gpu, fresh, tmp_path, lose_the_compiler, monkeypatch
):
    path = serving_bundle(tmp_path)
    assert main(["upgrade", str(path)]) == 0
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    calls = [
        (inputs(dim, dtypes[dtype], *lengths, device=gpu), causal)
        for dtype, dim, causal in SERVED
        for lengths in ((70, 70), (1, 1100))
    ]
    results = [foveate.attention(*tensors, causal=causal) for tensors, causal in calls]
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    monkeypatch.setenv("FOVEATE_BUNDLE", str(path))
    for (tensors, causal), expected in zip(calls, results, strict=True):
        assert torch.equal(fresh.attention(*tensors, causal=causal), expected)


@pytest.mark.quick
def test_another_release_s_bundle_serves_while_the_sources_are_the_same(
    problems, fresh, gpu, tmp_path, lose_the_compiler, monkeypatch
):
    assert build(tmp_path, MANIFEST, "--bundle") == 0
    path = tmp_path / "out/mine.bundle"
    path.write_bytes(re.sub(rb"release \S+", b"release 0.3.1", path.read_bytes(), count=1))
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    monkeypatch.setenv("FOVEATE_BUNDLE", str(path))
    tensors, expected = problems[1]
    assert torch.equal(fresh.attention(*tensors), expected)

    # A kernel that it lacks may be a new tile shape, or a new variant.
    with pytest.raises(StatusError, match=r"(?s)`foveate upgrade .*head_dim = \[232\]"):
        fresh.attention(*inputs(232, torch.float16, device=gpu))


@pytest.mark.quick
def test_format_1_is_named_but_never_serves(problems, fresh, tmp_path, monkeypatch):
    assert build(tmp_path, MANIFEST, "--bundle") == 0
    path = tmp_path / "out/mine.bundle"
    _, sources, *_, kernels = path.read_bytes().split(b"\n", 5)
    path.write_bytes(b"\n".join([b"foveate-bundle 1", sources, kernels]))
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    monkeypatch.setenv("FOVEATE_BUNDLE", str(path))
    with pytest.raises(StatusError, match=r"release of Foveate, 0\.1\.0\. Run `foveate upgrade "):
        fresh.attention(*problems[0][0])


@pytest.mark.quick
def test_forbidding_compiles_leaves_the_cache(problems, fresh, gpu, tmp_path, monkeypatch):
    if not json.loads(_native.system_report())["cache"]["usable"]:
        pytest.skip("needs a kernel cache")
    assert build(tmp_path, MANIFEST, "--bundle") == 0  # which fills the cache
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    tensors, expected = problems[0]
    assert torch.equal(fresh.attention(*tensors), expected)

    wanted = r'(?s)FOVEATE_NO_COMPILE is set.* for sm_90a.*dtype = \["fp16"\]\nhead_dim = \[232\]'
    with pytest.raises(StatusError, match=wanted) as refusal:
        fresh.attention(*inputs(232, torch.float16, device=gpu))
    assert refusal.value.status == UNAVAILABLE


@pytest.mark.quick
def test_built_sparse_kernels_give_the_same_bits(
    fresh, gpu, tmp_path, lose_the_compiler, monkeypatch
):
    q, k, v = inputs(32, torch.bfloat16, device=gpu)
    weights = q[..., 0].float()
    indices = foveate.top_keys(q, k, weights, 6)
    expected = foveate.sparse_attention(q, k, v, indices)
    assert build(tmp_path, SPARSE_MANIFEST) == 0
    assert build(tmp_path, SPARSE_MANIFEST, "--bundle") == 0
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    monkeypatch.setenv("FOVEATE_BUNDLE", str(tmp_path / "out/mine.bundle"))
    for library in (Library.built_in(tmp_path), fresh):
        assert torch.equal(library.top_keys(q, k, weights, 6), indices)
        assert torch.equal(library.sparse_attention(q, k, v, indices), expected)


@pytest.mark.quick
def test_a_missing_sparse_kernel_names_the_table_that_builds_it(
    gpu, tmp_path, lose_the_compiler, monkeypatch, capsys
):
    lose_the_compiler()
    monkeypatch.setenv("FOVEATE_NO_COMPILE", "1")
    q, k, _ = inputs(232, torch.float16, device=gpu)
    with pytest.raises(RuntimeError, match=r"(?s)foveate_sparse_scores .*for sm_90a") as refusal:
        foveate.top_keys(q, k, q[..., 0].float(), 6)
    table = str(refusal.value).partition("\n\n")[2]
    assert table.endswith("weighted = [true]\nindex_heads = [2]")
    top = manifest(architectures=["sm_90a"], modules=["top_keys"])
    assert build(tmp_path, top + table, "--dry-run") == 0
    assert "foveate_sparse_scores" in capsys.readouterr().out
