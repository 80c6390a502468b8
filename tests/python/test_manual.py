"""The manual's examples run, and its references say what the code says."""

import ast
import inspect
import os
import pkgutil
import re
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import foveate
from manual import PAGES, ROOT, SIGNATURES, blocks, quoted, rows, section

# Pages whose Python blocks run in order as one program. Those of other pages need only parse.
RUNNABLE = (
    "README.md",
    "distributed.md",
    "dynamic-mask.md",
    "flash-attention.md",
    "flex-attention.md",
    "python-api.md",
    "pytorch.md",
    "sparse-attention.md",
    "transformers.md",
    "troubleshooting.md",
)


@pytest.fixture
def sandbox(monkeypatch):
    """Undoes what examples do to the process, and stands in for torchrun."""
    start = dist.init_process_group
    monkeypatch.setattr(
        dist, "init_process_group", lambda x: start(x, store=dist.HashStore(), rank=0, world_size=1)
    )
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    del sys.modules["flash_attn"]
    with mock.patch.dict(
        os.environ, LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    ):
        yield


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, sandbox):
    programs = [compile(block, page, "exec") for block in blocks(PAGES[page], "python")]
    if page not in RUNNABLE:
        return
    assert programs
    namespace = {}
    try:
        for program in programs:
            exec(program, namespace)
    except OSError as error:
        if "from_pretrained" not in PAGES[page]:
            raise
        pytest.skip(f"cannot fetch a model: {error}")


def test_the_log_is_as_shown(sandbox, capfd):
    foveate._native.clear_plans()
    example = blocks(PAGES["troubleshooting.md"], "python")[0]
    exec(example + "foveate.attention(q, k, v, causal=True)", {})
    shown = re.search(r"# (foveate: .*)", example)[1]
    pattern = re.sub(r"\w*\d+", r"\\w+", shown)
    assert re.fullmatch(pattern + "\n", capfd.readouterr().err)


def parameters_of(definition):
    """Names, kinds, types and defaults, as text."""
    return ast.unparse(ast.parse(definition).body[0].args).replace("'", "").removeprefix("self, ")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_the_real_one(name):
    page, block = SIGNATURES[name]
    function = pkgutil.resolve_name(name)
    source = inspect.getsource(function.__init__ if inspect.isclass(function) else function)
    stated = f"def _{block.removeprefix(name).strip()}: ..."
    assert parameters_of(stated) == parameters_of(source.strip())

    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    explained = set(re.findall(r"\w+", " ".join(quoted(prose))))
    assert set(inspect.signature(function).parameters) <= explained


def test_the_listed_error_messages_exist():
    files = [*(ROOT / "src").rglob("*.?pp"), *(ROOT / "python").rglob("*.py")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text() for path in files))
    table = rows(section(PAGES["troubleshooting.md"], "Error messages"))
    messages = [row[0].strip("`") for row in table if row[0].startswith("`")]
    assert messages
    assert [message for message in messages if message not in source] == []
