"""Builds the stand-in, and each tree's library."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
JOBS = int(os.environ.get("JOBS", len(os.sched_getaffinity(0))))

# Unoptimised, which is the quickest to build. Variables and stack frames start as zeros, so that
# the padding in a kernel's parameters is the same in every run.
CMAKE_OPTIONS = (
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=None",
    "-DCMAKE_UNITY_BUILD=ON",
    "-DCMAKE_CXX_FLAGS=-ftrivial-auto-var-init=zero -p -mfentry",
    f'-DCMAKE_SHARED_LINKER_FLAGS="{HERE / "wipe_stack.s"}"',
)


def run(*command: str | Path, **settings: str) -> str:
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, text=True, capture_output=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def digest(*files: Path) -> str:
    """Part of the name of a cached result that these files made."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def shared_folder() -> Path:
    """The same for every worktree of the repository."""
    return ROOT / run("git", "rev-parse", "--git-common-dir") / "same-kernels"


def build_stand_in(folder: Path) -> Path:
    file = folder / "libcuda.so.1"
    options = "-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{file.name}"
    run(os.environ.get("CXX", "c++"), *options, HERE / "stand_in.cpp", "-o", file)
    return file


def build_tree(tree: Path) -> Path:
    """Returns a folder with the library and its header."""
    build = tree / "build" / "same-kernels"
    launcher = f"-DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which('ccache') or ''}"
    run("cmake", "-S", tree, "-B", build, *CMAKE_OPTIONS, launcher)
    target = "--target", "foveate", "--parallel", str(JOBS)
    run("cmake", "--build", build, *target, CCACHE_BASEDIR=str(tree))
    shutil.copy(tree / "include" / "foveate" / "foveate.h", build)
    return build


def build_revision(revision: str, cache: Path) -> Path:
    commit = run("git", "rev-parse", "--verify", f"{revision}^{{commit}}")
    kept = cache / f"{commit}-{digest(HERE / 'builds.py', HERE / 'wipe_stack.s')}"
    if not (kept / "libfoveate.so").exists():
        kept.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            run("git", "archive", "--output", f"{folder}/tree.tar", commit)
            run("tar", "-xf", f"{folder}/tree.tar", "-C", folder)
            build = build_tree(Path(folder))
            for name in "foveate.h", "libfoveate.so":
                (build / name).resolve().replace(kept / name)
    return kept
