"""Includes run one way: each folder of src/ includes only itself and the layers below it."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"

# From the top. The folders of one layer don't include each other.
LAYERS = (
    ("api",),
    ("aot",),
    ("gpu/sparse",),
    ("cpu", "gpu/hopper", "gpu/portable"),
    ("gpu/steps",),
    ("gpu/jit",),
    ("gpu/runtime",),
    ("problem",),
    ("kernels/sparse",),
    ("kernels/hopper", "kernels/portable"),
    ("kernels/dynamic_mask",),
    ("kernels/small",),
    ("kernels/fragment",),
    ("kernels/common",),
    ("kernels/ptx", "kernels/cdna"),
    ("schedule",),
    ("rules",),
    ("base",),
)
DEPTHS = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
# These belong to their parent, and may include each other.
SUBFOLDERS = {
    "cpu/kernels",
    "cpu/targets",
    "kernels/hopper/backward",
    "kernels/hopper/decode",
    "kernels/hopper/forward",
    "kernels/hopper/latent",
    "kernels/hopper/tangent",
}
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def folder_of(name):
    folder = Path(name).parent
    return (folder.parent if str(folder) in SUBFOLDERS else folder).as_posix()


def faults_in(root):
    for path in sorted(root.rglob("*")):
        if path.suffix not in {".h", ".hpp", ".cpp", ".cu", ".cuh"}:
            continue
        name = path.relative_to(root).as_posix()
        own = folder_of(name)
        if own not in DEPTHS:
            yield f"{name} is in no layer"
            continue
        for included in INCLUDE.findall(path.read_text()):
            if included.startswith("foveate/"):
                continue  # the public header
            other = folder_of(included)
            # AMD's compiler is given the files of kernels/cdna under the name kernels/ptx.
            if own == "kernels/cdna" and (root / own / Path(included).name).exists():
                other = other.replace("kernels/ptx", own)
            if other != own and DEPTHS.get(other, -1) <= DEPTHS[own]:
                yield f"{name} includes {included}"


def test_each_folder_includes_only_those_below_it():
    assert list(faults_in(SOURCE)) == []


def test_every_listed_folder_exists():
    assert [name for name in (*DEPTHS, *SUBFOLDERS) if not (SOURCE / name).is_dir()] == []


@pytest.mark.parametrize(
    ("name", "included", "fault"),
    [
        ("gpu/steps/a.hpp", "aot/b.hpp", "includes aot/b.hpp"),
        ("gpu/hopper/a.cpp", "gpu/portable/b.hpp", "includes gpu/portable/b.hpp"),
        ("kernels/cdna/a.cuh", "kernels/ptx/b.cuh", "includes kernels/ptx/b.cuh"),
        ("api/a.cpp", "../aot/b.hpp", "includes ../aot/b.hpp"),
        ("gpu/blackwell/a.cpp", "base/b.hpp", "is in no layer"),
    ],
)
def test_a_fault_is_found(tmp_path, name, included, fault):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(f'#include "base/math.hpp"\n#include "{included}"\n')
    assert list(faults_in(tmp_path)) == [f"{name} {fault}"]
