"""Manifests and bundles that hold expression graphs."""

import json
import os
import subprocess
import sys

import pytest

from builds import build, manifest
from foveate._cli import main

CAUSAL = "score;batch;head;query;key;le(4,3);keep(5)"
WORKLOAD = """
import torch
from foveate import flex

def attend(device, dtype):
    q = torch.ones(1, 2, 150, 64, device=device, dtype=dtype, requires_grad=True)
    gain = torch.ones(2, device=device, requires_grad=True)
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, 150, 150, device)
    out = flex.flex_attention(q, q, q, lambda s, b, h, i, j: s * gain[h], mask)
    out.sum().backward()
    assert (out == 1).all()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("flex") / "recorded.toml"
    program = WORKLOAD + "attend('cpu', torch.bfloat16)"
    assert main(["record", "-o", str(path), "--", sys.executable, "-c", program]) == 0
    return path.read_text()


def test_a_recording_names_each_graph(recorded, tmp_path):
    assert build(tmp_path, recorded) == 0
    variants = json.loads((tmp_path / "out/recorded.json").read_text())["variants"]["cpu"]
    common = "dtype=bf16 head_dim=64 value_dim=64 causal=false window=false packed=false"
    graph = "score;batch;head;query;key;load_float32.0(2);mul(0,5);le(4,3);logit(6);keep(7)"
    assert variants == [
        f"backward {common} graph={graph};learn.0",
        f"block_mask graph={CAUSAL}",
        f"forward {common} graph={graph}",
    ]


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_a_bundle_of_it_serves_a_gpu_without_a_compiler(recorded, tmp_path):
    assert build(tmp_path, recorded, "--bundle", "--arch", "sm_90a") == 0
    settings = {
        "FOVEATE_BUNDLE": str(tmp_path / "out/recorded.bundle"),
        "FOVEATE_NO_COMPILE": "1",
        "FOVEATE_CACHE_DIR": str(tmp_path / "cache"),
    }
    program = WORKLOAD + "attend('cuda', torch.bfloat16)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)


@pytest.mark.parametrize(
    ("modules", "keys", "message"),
    [
        (["block_mask"], {"graph": "score; logit(0)"}, "needs a graph with keep"),
        (["block_mask"], {"causal": True}, "graph: missing"),
        (["block_mask"], {"graph": 'key"); #include <x>'}, "isn't the text of an expression graph"),
        (["forward"], {"dtype": "bf16", "head_dim": 64, "graph": "sin(0)"}, "node 0 doesn't come"),
        (["cache"], {"dtype": "bf16", "head_dim": 64, "graph": CAUSAL}, "has no effect without"),
    ],
)
def test_a_wrong_graph_is_explained(tmp_path, capsys, modules, keys, message):
    with pytest.raises(SystemExit):
        build(tmp_path, manifest(modules=modules, **keys))
    assert message in capsys.readouterr().err


def test_a_table_with_a_graph_needs_no_more_than_its_sizes(tmp_path):
    keys = {"dtype": "fp32", "head_dim": 8, "graph": CAUSAL.replace(";", "; ")}
    assert build(tmp_path, manifest(modules=["forward", "block_mask"], **keys)) == 0
    variants = json.loads((tmp_path / "out/mine.json").read_text())["variants"]["cpu"]
    assert len(variants) == 5 and all(x.endswith(f"graph={CAUSAL}") for x in variants)
