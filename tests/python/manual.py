"""The manual's pages, and ways to read them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
PAGES = {name: path.read_text() for name, path in FILES.items()}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def section(text, title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[1]


def rows(text):
    lines = (line for line in text.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


SIGNATURES = {
    block.partition("(")[0]: (page, block)
    for page, text in PAGES.items()
    for block in blocks(text, "pyi")
}
