"""The libraries that `foveate build` makes, and what it does to its output folder."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveate
from builds import (
    FIXTURES,
    UNSUPPORTED,
    Library,
    StatusError,
    build,
    inputs,
    manifest,
    needs_nvrtc,
    snapshot,
)
from foveate._aot import bundle, tool
from foveate._cli import main

SMALL = manifest(dtype=["fp32"], head_dim=[8], causal=[True])
LARGER = SMALL.replace("[8]", "[8, 16]")
# The two smallest kernels there are.
MERGING = manifest(architectures=["sm_90a"], modules=["merge"])

TWO_LIBRARIES = """
#include <Other/Other.hpp>
#include <mine/mine.hpp>
#include <cstdio>

#define TRY(name, dtype, dim)                                                    \\
  try {                                                                          \\
    float in[dim] = {5}, result[dim] = {};                                       \\
    const auto q = name::make_tensor(in, dtype, {1, 1, 1, dim});                 \\
    const auto out = name::make_tensor(result, dtype, {1, 1, 1, dim});           \\
    auto problem = name::make_problem();                                         \\
    problem.q = problem.k = problem.v = &q;                                      \\
    problem.out = &out;                                                          \\
    problem.causal = problem.threads = 1;                                        \\
    alignas(256) static char workspace[1 << 22];                                 \\
    name::Plan(problem).run(problem, workspace, sizeof workspace);               \\
    std::printf("%g ", result[0]);                                               \\
  } catch (const name::Error& error) {                                           \\
    std::printf("status %d ", error.status());                                   \\
  }

int main() {
  TRY(mine, MINE_FLOAT32, 8) TRY(Other, OTHER_FLOAT32, 8)
  TRY(mine, MINE_FLOAT32, 16) TRY(Other, OTHER_FLOAT32, 16)
}
"""
TWO_PACKAGES = """
cmake_minimum_required(VERSION 3.18)
project(two LANGUAGES CXX)
find_package(mine 0.1 REQUIRED)
find_package(Other REQUIRED)
add_executable(two two.cpp)
target_link_libraries(two mine::mine Other::Other)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(library):
    section = run("readelf", "--dynamic", library, env=os.environ | {"LC_ALL": "C"})
    return set(re.findall(r"Shared library: \[(?!ld-)([^.]+)", section))


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    """A library for the CPU, which has been moved since it was built."""
    first, folder = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("moved")
    assert build(first, SMALL) == 0
    (first / "out").rename(folder / "out")
    return folder


@pytest.fixture
def rebuilt(mine, tmp_path):
    """A folder whose `out` already holds that library."""
    shutil.copytree(mine / "out", tmp_path / "out")
    return tmp_path


def test_a_library_gives_the_packages_bits(mine):
    q, k, v = inputs(8)
    expected = foveate.attention(q, k, v, causal=True)
    assert torch.equal(Library.built_in(mine).attention(q, k, v), expected)


def test_only_the_api_is_exported_and_only_the_system_is_needed(mine):
    library = mine / "out/lib/libmine.so"
    headers = "".join(path.read_text() for path in (mine / "out/include/mine").glob("*.h"))
    declared = re.findall(r"\b(mine_\w+)\(", headers)
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert "mine_plan_run" in exported
    assert sorted(exported) == sorted(declared)
    system = {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++", "libgomp", "libomp"}
    assert {"libc"} <= needed(library) <= system
    for absent in (b"libnvrtc", b"nvrtcCompileProgram", b"FOVEATE_BUNDLE", b"FOVEATE_CACHE_DIR"):
        assert absent not in library.read_bytes()


def test_two_namespaces_work_in_one_program(rebuilt):
    assert build(rebuilt, manifest("Other", dtype=["fp32"], head_dim=[16])) == 0
    (rebuilt / "two.cpp").write_text(TWO_LIBRARIES)
    (rebuilt / "CMakeLists.txt").write_text(TWO_PACKAGES)
    run("cmake", "-S", rebuilt, "-B", rebuilt / "b", f"-DCMAKE_PREFIX_PATH={rebuilt}/out")
    run("cmake", "--build", rebuilt / "b")
    assert run(rebuilt / "b/two") == "5 status 4 status 4 5 "


@pytest.mark.skipif(shutil.which("pkg-config") is None, reason="needs pkg-config")
def test_pkg_config_serves_a_c_program(mine, tmp_path):
    source = "#include <mine/mine.h>\n#include <stdio.h>\nint main(void) { puts(mine_version()); }"
    (tmp_path / "a.c").write_text(source)
    paths = {"PKG_CONFIG_PATH": f"{mine}/out/lib/pkgconfig", "LD_LIBRARY_PATH": f"{mine}/out/lib"}
    flags = run("pkg-config", "--cflags", "--libs", "mine", env=os.environ | paths).split()
    run("cc", "-std=c99", "-pedantic", "-Werror", "a.c", *flags, cwd=tmp_path)
    assert run(tmp_path / "a.out", env=os.environ | paths) == f"{foveate.__version__}\n"


@pytest.mark.parametrize(("dim", "causal"), [(16, True), (8, False)])
def test_a_problem_outside_the_manifest_names_the_table_that_adds_it(mine, tmp_path, dim, causal):
    tensors = inputs(dim)
    with pytest.raises(StatusError, match="libmine was built without this variant") as refusal:
        Library.built_in(mine).attention(*tensors, causal=causal)
    assert refusal.value.status == UNSUPPORTED

    table = str(refusal.value).partition("\n\n")[2]
    assert build(tmp_path, SMALL + table) == 0
    out = Library.built_in(tmp_path).attention(*tensors, causal=causal)
    assert torch.equal(out, foveate.attention(*tensors, causal=causal))


def test_a_library_for_the_cpu_refuses_a_gpu(mine):
    with pytest.raises(StatusError, match="built for the CPU alone"):
        Library.built_in(mine).attention(*inputs(8), claim_gpu=True)


def test_the_record_tells_what_was_built(mine):
    record = json.loads((mine / "out/mine.json").read_text())
    files = snapshot(mine / "out")
    del files[mine / "out/mine.json"]
    assert record.pop("files") == {
        str(path.relative_to(mine / "out")): hashlib.sha256(data).hexdigest()
        for path, data in files.items()
    }
    variant = "forward dtype=fp32 head_dim=8 value_dim=8 causal=true window=false packed=false"
    assert variant in record.pop("variants")["cpu"]
    assert record == {
        "format": 1,
        "foveate": foveate.__version__,
        "nvrtc": None,
        "namespace": "mine",
        "architectures": ["cpu"],
        "modules": ["forward"],
        "kernels": [],
    }


@needs_nvrtc
def test_gpu_kernels_are_embedded_and_compiled_once(tmp_path, kernel_cache, capsys):
    library = tmp_path / "out/lib/libmine.so"
    assert build(tmp_path, MERGING) == 0
    assert "2 GPU kernels (2 compiled, 0 reused)" in capsys.readouterr().out
    for entry in kernel_cache.iterdir():
        assert entry.read_bytes()[64:] in library.read_bytes()
    assert needed(library).isdisjoint({"libgomp", "libomp"})
    with pytest.raises(StatusError, match=r'built for sm_90a\. Add "cpu"'):
        Library.built_in(tmp_path).attention(*inputs(8))
    with pytest.raises(StatusError, match=r'dtype = \["bf16"\]\nhead_dim = \[96\]'):
        Library.built_in(tmp_path).attention(*inputs(96, torch.bfloat16), claim_gpu=True)

    before = library.stat()
    assert build(tmp_path, MERGING) == 0
    assert re.match(r"Up to date.*\(0 compiled, 2 reused\)", capsys.readouterr().out)
    assert (library.stat().st_ino, library.stat().st_mtime_ns) == (
        before.st_ino,
        before.st_mtime_ns,
    )


def test_a_library_for_amd_needs_no_nvrtc_to_build(tmp_path, kernel_cache, monkeypatch, capsys):
    monkeypatch.setenv("FOVEATE_NVRTC", "/nowhere")
    status = build(tmp_path, MERGING, "--arch", "gfx942")
    if "clang, which compiles the kernels for AMD GPUs, wasn't found" in capsys.readouterr().err:
        pytest.skip("needs clang")
    assert status == 0
    assert b"amdgcn-amd-amdhsa--gfx942" in (tmp_path / "out/lib/libmine.so").read_bytes()


def test_bundles_are_written_in_format_2():
    images = {"a": b"first image\n", "b": b"the second\n"}
    kernels = {tool.Kernel("", "", key * 64, ""): image for key, image in images.items()}
    listing = {
        "namespace": "mine",
        "architectures": ["sm_90a"],
        "modules": ["merge"],
        "variants": {"sm_90a": ["merge"]},
    }
    packed = bundle.pack(kernels, listing, sources="0" * 64, release="0.2.0")
    assert packed == (FIXTURES / "kernels-2.bundle").read_bytes()


@pytest.mark.parametrize(
    ("text", "variable", "value", "expected"),
    [
        (LARGER, "CXX", "false", "couldn't link libmine.so"),
        (LARGER, "CXX", "no-such-compiler", "there is no `no-such-compiler`"),
        (MERGING, "FOVEATE_NVRTC", "/nowhere", "FOVEATE_NVRTC names no usable NVRTC"),
    ],
    ids=["link", "no-compiler", "no-nvrtc"],
)
def test_a_failed_build_leaves_the_previous_output(
    rebuilt, monkeypatch, capsys, text, variable, value, expected
):
    before = snapshot(rebuilt / "out")
    monkeypatch.setenv(variable, value)
    assert build(rebuilt, text) == 1
    assert expected in capsys.readouterr().err
    assert snapshot(rebuilt / "out") == before


def test_an_interruption_between_two_files_is_undone(rebuilt, monkeypatch):
    before = snapshot(rebuilt / "out")
    replace = Path.replace

    def interrupted(source, target):
        if target.name == "mine.json":
            assert snapshot(rebuilt / "out/lib").items() - before.items()
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert build(rebuilt, LARGER) == 130
    assert snapshot(rebuilt / "out") == before


def test_the_users_own_files_are_kept(rebuilt, capsys):
    (rebuilt / "out/lib/notes.txt").write_text("mine too")
    assert build(rebuilt, LARGER) == 0
    assert (rebuilt / "out/lib/notes.txt").read_text() == "mine too"

    (rebuilt / "out/mine.json").write_text('{"files": ["lib/libmine.so"]}')
    before = snapshot(rebuilt / "out")
    assert build(rebuilt, SMALL) == 1
    assert "is in the way, and no earlier build made it" in capsys.readouterr().err
    assert snapshot(rebuilt / "out") == before


def test_a_file_is_no_output_folder(tmp_path, capsys):
    (tmp_path / "out").write_text("precious")
    assert build(tmp_path, SMALL) == 1
    assert "out isn't a folder" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "precious"


WORKLOAD = """
import torch, foveate
q = torch.ones(1, 5, 2, 8, requires_grad=True)
foveate.attention(q, q, q, causal=True).sum().backward()
with torch.no_grad():
    lengths = torch.tensor([3], dtype=torch.int32)
    out, lse = foveate.attention_with_cache(q, q, -q, lengths, softcap=9.0, return_lse=True)
    foveate.dynamic_mask_attention(q, q, q, torch.ones(1, 2, 5), keep=2)
    foveate.merge([out, out], [lse, lse])
"""


def test_a_recorded_manifest_builds_a_library_for_its_workload(tmp_path):
    path = tmp_path / "recorded.toml"
    assert main(["record", "-o", str(path), "--", sys.executable, "-c", WORKLOAD]) == 0
    assert build(tmp_path, path.read_text()) == 0
    common = "dtype=fp32 head_dim=8 value_dim=8 causal=true window=false packed=false"
    dynamic = "dtype=fp32 head_dim=8 value_dim=8 causal=true packed=false gradients=false"
    assert json.loads((tmp_path / "out/recorded.json").read_text())["variants"] == {
        "cpu": [
            f"backward {common}",
            f"cache {common} softcap=true",
            f"dynamic_mask {dynamic}",
            f"forward {common}",
            "merge",
        ]
    }
    assert Library.built_in(tmp_path, "recorded").attention(*inputs(8)).isfinite().all()


def test_recording_overwrites_nothing_and_reports_an_idle_command(tmp_path, capsys):
    path = tmp_path / "recorded.toml"
    assert main(["record", "-o", str(path), "--", "sh", "-c", "exit 7"]) == 7
    assert main(["record", "-o", str(path), "--", "true"]) == 1
    assert "made no call to Foveate" in capsys.readouterr().err
    assert not path.exists()

    path.write_text("precious")
    with pytest.raises(SystemExit):
        main(["record", "-o", str(path), "--", "true"])
    assert "exists" in capsys.readouterr().err
    assert path.read_text() == "precious"
