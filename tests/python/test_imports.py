"""Imports run one way between the package's parts."""

import ast
import graphlib
from collections.abc import Iterator
from pathlib import Path

import pytest

import foveate

PACKAGE = Path(foveate.__file__).parent
# A part is a folder, or a module at the top. Each imports only the parts listed before it.
ORDER = (
    "_native",
    "_nvidia_wheels",
    "_call",
    "_torch",
    "_masks",
    "_merge",
    "_attention",
    "_sparse",
    "_schedule",
    "_step_schedules",
    "_sdpa",
    "_dynamic_mask",
    "_dynamic_cache",
    "_key_scores",
    "_warm_up",
    "flex",
    "flash_attn",
    "flash_dma",
    "transformers",
    "diffusers",
    "sglang",
    "distributed",
    "__init__",
    "vllm",
    "_aot",
    "_bench",
    "_cli",
    "__main__",
)


def name_of(path: Path) -> str:
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


MODULES = {name_of(path): path for path in sorted(PACKAGE.rglob("*.py"))}
KNOWN = {*MODULES, "foveate._native"}


def part_of(module: str) -> str:
    return module.split(".")[1]


def imports_in(source: str) -> Iterator[str]:
    """The package's modules that it names, also inside functions and for annotations alone."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            choices = [(alias.name,) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} has a relative import"
            choices = [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
        else:
            continue
        for names in choices:
            modules = (x for name in names for x in (name, f"{name}.__init__") if x in KNOWN)
            if module := next(modules, None):
                yield module


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("import torch, foveate", "foveate.__init__"),
        ("from foveate import attention", "foveate.__init__"),
        ("from foveate import _native", "foveate._native"),
        ("from foveate import flash_attn", "foveate.flash_attn.__init__"),
        ("from foveate._torch import _ops", "foveate._torch._ops"),
        ("def late():\n    from foveate._torch._ops import TAIL", "foveate._torch._ops"),
    ],
)
def test_each_form_of_import_is_seen(source, module):
    assert list(imports_in(source)) == [module]


def test_each_part_has_a_place():
    assert set(map(part_of, KNOWN)) == set(ORDER)


def test_a_part_imports_only_those_below_it():
    upward = [
        f"{name} imports {imported}"
        for name, path in MODULES.items()
        for imported in imports_in(path.read_text())
        if ORDER.index(part_of(imported)) > ORDER.index(part_of(name))
    ]
    assert not upward


def test_no_modules_import_each_other():
    graph = {name: set(imports_in(path.read_text())) for name, path in MODULES.items()}
    # The sorter raises at a cycle, and names it.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == KNOWN
