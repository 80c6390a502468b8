"""Manifests, recordings and libraries that cover sparse attention and its indexer."""

import json
import sys

import pytest
import torch

import foveate
from builds import UNSUPPORTED, Library, StatusError, build, inputs, manifest, needs_nvrtc
from foveate._cli import main

SMALL = manifest(
    modules=["sparse_forward", "top_keys"],
    dtype=["fp32"],
    head_dim=[8],
    weighted=[True],
    index_heads=[2],
)
LISTS = torch.arange(3, dtype=torch.int32).repeat(2, 20, 1, 1)
LATENT = {"dtype": "bf16", "head_dim": 576, "value_dim": 512}
INDEXER = {"dtype": "bf16", "head_dim": 128}
# In the summary of every sparse plan on the CPU, and in the source of every sparse kernel.
CPU_MARK, GPU_MARK = b"), sparse, on ", b"kernels/sparse/"

WORKLOAD = """
import torch, foveate
q, k = (torch.ones(1, 5, heads, 8, requires_grad=True) for heads in (4, 2))
indices, scores = foveate.top_keys(q, k, torch.ones(1, 5, 4), 2, return_scores=True)
out, _ = foveate.sparse_attention(q, k, 4, indices, return_mass=True)
(out.sum() + scores.sum()).backward()
with torch.no_grad():
    lengths, table = torch.tensor([3], dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    k8, step = k.to(torch.float8_e4m3fn), q[:, :1].bfloat16()
    chosen = foveate.top_keys(step, k8, None, 2, cache_seqlens=lengths, page_table=table)
    foveate.attention_with_cache(step, k8, k8.clone(), lengths, indices=chosen, softcap=9.0)
    rows, wide = torch.zeros(1, 5, 1, 656, dtype=torch.uint8), step.new_ones(1, 1, 4, 576)
    foveate.attention_with_cache(wide, rows, rows[..., :512], lengths, indices=chosen)
"""


def listed(folder, capsys, text, *options):
    """The name of each kernel of a dry run."""
    assert build(folder, text, "--dry-run", *options) == 0
    *rows, _ = capsys.readouterr().out.splitlines()
    return [row.split()[1].removeprefix("foveate_sparse_") for row in rows]


def variants_in(record):
    return json.loads(record.read_text())["variants"]


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    assert build(folder, SMALL) == 0
    return folder


def test_a_recording_names_each_variant_and_builds(tmp_path, capsys):
    path = tmp_path / "recorded.toml"
    assert main(["record", "-o", str(path), "--", sys.executable, "-c", WORKLOAD]) == 0
    assert build(tmp_path, path.read_text()) == 0
    trained = "dtype=fp32 head_dim=8 value_dim=4 causal=false packed=false values_in_keys=true"
    indexed = "head_dim=8 causal=true packed=false"
    cached = "sparse_cache dtype=bf16 head_dim={} value_dim={} causal=true packed=false"
    expected = {
        "cpu": [
            f"sparse_backward {trained}",
            f"{cached.format(576, 512)} scaled_rows=true",
            f"{cached.format(8, 8)} softcap=true fp8_cache=true",
            f"sparse_forward {trained} mass=true",
            f"top_keys dtype=bf16 {indexed} paged=true fp8_cache=true",
            f"top_keys dtype=fp32 {indexed} weighted=true index_heads=2",
            f"top_keys_backward dtype=fp32 {indexed} weighted=true",
        ]
    }
    record = tmp_path / "out/recorded.json"
    assert variants_in(record) == expected
    assert main(["upgrade", str(record)]) == 0
    assert variants_in(record) == expected

    capsys.readouterr()
    assert set(listed(tmp_path, capsys, path.read_text(), "--arch", "gfx942")) == {
        *("forward", "combine", "mass", "backward", "prepare", "round_sums"),
        *("scores", "select", "score_gradient"),
    }


@pytest.mark.parametrize(
    ("module", "keys", "expected"),
    [
        ("sparse_forward", LATENT | {"values_in_keys": True}, {"compact", "latent"}),
        ("sparse_forward", INDEXER | {"mass": True}, {"forward", "mass"}),
        ("sparse_cache", LATENT | {"values_in_keys": True}, {"compact", "latent", "combine"}),
        ("sparse_cache", LATENT | {"scaled_rows": True}, {"forward", "combine"}),
        ("sparse_backward", INDEXER, {"backward", "round_sums"}),
        ("top_keys", INDEXER | {"dtype": "fp8"}, {"scores", "select"}),
        ("top_keys_backward", INDEXER | {"weighted": True}, {"score_gradient", "round_sums"}),
    ],
)
def test_a_dry_run_lists_only_the_module_s_kernels(
    tmp_path, capsys, monkeypatch, module, keys, expected
):
    monkeypatch.setenv("FOVEATE_NVRTC", "/nowhere")
    text = manifest(architectures=["sm_90a"], modules=[module], **keys)
    assert set(listed(tmp_path, capsys, text)) == expected | {"prepare"}


def test_an_indexer_has_a_kernel_for_each_number_of_heads(tmp_path, capsys):
    keys = INDEXER | {"weighted": [False, True], "index_heads": [32, 64]}
    text = manifest(architectures=["sm_80"], modules=["top_keys"], **keys)
    assert listed(tmp_path, capsys, text).count("scores") == 3


def test_scaled_rows_stand_beside_other_caches_in_one_table(tmp_path):
    keys = {"causal": True, "packed": True, "values_in_keys": True, "fp8_cache": True}
    text = manifest(modules=["sparse_cache"], **LATENT, **keys, scaled_rows=[False, True])
    assert build(tmp_path, text) == 0
    common = "sparse_cache dtype=bf16 head_dim=576 value_dim=512 causal=true packed=true"
    assert variants_in(tmp_path / "out/mine.json")["cpu"] == [
        f"{common} fp8_cache=true values_in_keys=true",
        f"{common} scaled_rows=true",
    ]


@pytest.mark.parametrize(
    ("module", "keys", "message"),
    [
        ("top_keys", {"weighted": True}, "index_heads: missing; weighted = [true] needs it"),
        ("top_keys", {"index_heads": 64}, "index_heads: has no effect without weighted = [true]"),
        ("top_keys", {"value_dim": 64}, "value_dim: has no effect without the module"),
        ("forward", {"mass": True}, "without the module sparse_cache or sparse_forward"),
        ("sparse_forward", {"window": True}, "window: has no effect without the module"),
        ("sparse_forward", {"dtype": "fp8"}, "on cpu: q has dtype float8_e4m3"),
        ("sparse_forward", {"head_dim": 640}, "on sm_90a: a head has 640 columns"),
        ("sparse_forward", {"value_dim": 256, "values_in_keys": True}, "can have at most 128"),
        ("sparse_cache", {"head_dim": 576, "scaled_rows": True}, "in multiples of 128"),
    ],
)
def test_a_mistake_is_explained(tmp_path, capsys, module, keys, message):
    text = manifest(architectures=["cpu", "sm_90a"], modules=[module], **INDEXER | keys)
    with pytest.raises(SystemExit):
        build(tmp_path, text, "--dry-run")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("len_q", "len_k", "keep"), [(20, 20, 6), (1, 300, 100)])
def test_a_library_gives_the_package_s_bits(mine, len_q, len_k, keep):
    library = Library.built_in(mine)
    q, k, v = inputs(8, len_q=len_q, len_k=len_k)
    weights = q[..., 0]
    indices = foveate.top_keys(q, k, weights, keep)
    assert torch.equal(library.top_keys(q, k, weights, keep), indices)
    expected = foveate.sparse_attention(q, k, v, indices)
    assert torch.equal(library.sparse_attention(q, k, v, indices), expected)


def test_another_variant_is_refused_with_the_table_that_adds_it(mine, tmp_path):
    q, k, v = inputs(16)
    with pytest.raises(StatusError, match="libmine was built without this variant") as refusal:
        Library.built_in(mine).sparse_attention(q, k, v, LISTS)
    assert refusal.value.status == UNSUPPORTED

    assert build(tmp_path, SMALL + str(refusal.value).partition("\n\n")[2]) == 0
    out = Library.built_in(tmp_path).sparse_attention(q, k, v, LISTS)
    assert torch.equal(out, foveate.sparse_attention(q, k, v, LISTS))


def test_an_indexer_with_other_heads_is_refused(mine):
    q, k, _ = inputs(8)
    with pytest.raises(StatusError, match=r'(?s)modules = \["top_keys"\].*index_heads = \[4\]'):
        Library.built_in(mine).top_keys(q, k[:, :, :1], q[..., 0], 6)


def test_a_library_without_the_modules_lacks_their_code_and_names_them(mine, tmp_path):
    assert build(tmp_path, manifest(dtype=["fp32"], head_dim=[8])) == 0
    for mark in (CPU_MARK, GPU_MARK):
        assert mark in (mine / "out/lib/libmine.so").read_bytes()
        assert mark not in (tmp_path / "out/lib/libmine.so").read_bytes()
    library, (q, k, v) = Library.built_in(tmp_path), inputs(8)
    with pytest.raises(StatusError, match='Add the module "sparse_forward"') as refusal:
        library.sparse_attention(q, k, v, LISTS)
    assert refusal.value.status == UNSUPPORTED
    with pytest.raises(StatusError, match='Add the module "top_keys"'):
        library.top_keys(q, k, q[..., 0], 6)


@needs_nvrtc
def test_a_library_for_a_gpu_lacks_the_cpu_s_code(tmp_path):
    keys = {"dtype": "fp16", "head_dim": 16, "packed": False}
    assert build(tmp_path, manifest(architectures=["sm_80"], modules=["top_keys"], **keys)) == 0
    content = (tmp_path / "out/lib/libmine.so").read_bytes()
    assert b"foveate_sparse_select" in content
    assert CPU_MARK not in content
    assert b"libgomp" not in content
    library, tensors = Library.built_in(tmp_path), inputs(8)
    with pytest.raises(StatusError, match=r'built for sm_80\. Add "cpu"'):
        library.sparse_attention(*tensors, LISTS)
    with pytest.raises(StatusError, match=r'modules = \["sparse_forward"\]\ndtype = \["fp32"\]'):
        library.sparse_attention(*tensors, LISTS, claim_gpu=True)
