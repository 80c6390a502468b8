"""The manual's references leave out nothing that is public."""

import inspect
import re

import pytest

import foveate
from foveate import flash_dma
from manual import PAGES, ROOT, SIGNATURES, quoted, rows, section

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/foveate/foveate.h").read_text(), flags=re.DOTALL)
STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", HEADER, re.DOTALL))


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value)
        elif callable(value) and value is not foveate.Schedule:  # which only Foveate constructs
            yield f"{module.__name__}.{name}"


def test_every_public_function_has_its_signature_on_some_page():
    """`foveate.flash_attn` has FlashAttention's, which test_flash_attn_signatures.py checks."""
    assert {*public_names(foveate), *public_names(flash_dma)} <= set(SIGNATURES)


def test_the_c_functions():
    declared = re.findall(r"^FOVEATE_API (.*?);", HEADER, re.DOTALL | re.MULTILINE)
    stated = [row[0].strip("`") for row in rows(section(PAGES["c-reference.md"], "Functions"))[1:]]
    assert sorted(stated) == sorted(" ".join(x.split()) for x in declared)


@pytest.mark.parametrize("name", STRUCTS)
def test_the_c_structs(name):
    fields = re.findall(r"\s*([^;]+) (\w+)(\[\w+\])?;", STRUCTS[name])
    table = rows(section(PAGES["c-reference.md"], name))[1:]
    stated = {field: row[1].strip("`") for row in table for field in quoted(row[0])}
    assert stated == {field: kind + extent for kind, field, extent in fields}


def test_the_sparse_header():
    text = (ROOT / "include/foveate/sparse.h").read_text()
    header = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    names = re.findall(r"^  [\w *]+ (\w+);|\b(foveate_\w+)\(", header, re.MULTILINE)
    prose = re.sub(r"```.*?```", "", PAGES["sparse-attention.md"], flags=re.DOTALL)
    explained = set(re.findall(r"\w+", " ".join(quoted(prose))))
    shared = set(re.findall(r"(\w+);", STRUCTS["foveate_problem"]))
    assert len(names) > 60
    assert {field or function for field, function in names} - shared <= explained


def test_the_c_constants():
    declared = dict(re.findall(r"(FOVEATE_\w+) = (\d+)", HEADER))
    constants = section(PAGES["c-reference.md"], "Constants")
    assert set(re.findall(r"FOVEATE_\w+", constants)) == set(declared)
    assert set(re.findall(r"\| `(FOVEATE_\w+)` \| (\d+)", constants)) <= set(declared.items())


def test_the_table_of_features():
    header, *table = rows(section(PAGES["features.md"], "Features"))
    declared = re.findall(
        r"^  (k\w+),", (ROOT / "src/problem/features.hpp").read_text(), re.MULTILINE
    )
    assert sorted(row[1].strip("`") for row in table) == sorted(declared)

    served = {}
    for path in (ROOT / "src").glob("*pu/**/backend.cpp"):
        name, last = re.search(
            r'kBackend\{"(\w+)".*?Features::through\(Feature::(\w+)\)', path.read_text(), re.DOTALL
        ).groups()
        served[name] = set(declared[: declared.index(last) + 1])
    stated = {
        name.strip("`"): {row[1].strip("`") for row in table if row[column] != "no"}
        for column, name in enumerate(header[2:], 2)
    }
    assert stated == served
