"""Calls the program that the package carries for listing and compiling kernels.

It is the library's own planner and compiler; src/api/tool.cpp describes its commands.
"""

import dataclasses
import functools
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveate import _native, _nvidia_wheels
from foveate._aot.errors import BuildError

SDK = Path(_native.__file__).parent / "_sdk"


@dataclasses.dataclass(frozen=True)
class Key:
    """A key of [[variants]]. src/aot/manifest_entry.hpp explains the fields."""

    name: str
    kind: str
    modules: frozenset[str]
    needs: str


@dataclasses.dataclass(frozen=True)
class Release:
    """What this release can build."""

    sources: str
    architectures: tuple[str, ...]
    modules: tuple[str, ...]
    sparse_modules: frozenset[str]
    keys: dict[str, Key]
    openmp: str


@dataclasses.dataclass(frozen=True, order=True)
class Kernel:
    target: str
    entry: str
    key: str
    source: str


@functools.cache
def release() -> Release:
    told = json.loads(_call("describe"))
    keys = [Key(**key | {"modules": frozenset(key["modules"])}) for key in told["keys"]]
    return Release(
        told["sources"],
        ("cpu", *told["gpus"]),
        tuple(told["modules"]),
        frozenset(told["sparse_modules"]),
        {key.name: key for key in keys},
        told["openmp"],
    )


def list_kernels(architecture: str, variants: Sequence[str]) -> list[dict[str, Any]]:
    """For each variant, its canonical `text` and its `kernels`, or else an `error`."""
    answers: list[dict[str, Any]] = json.loads(_call("list", architecture, *variants))
    return answers


def image_of(kernel: Kernel) -> tuple[bytes, bool]:
    """The machine code, and whether the kernel cache already had it."""
    folders = _nvidia_wheels.library_folders()
    answer = _call("compile", kernel.entry, kernel.target, kernel.source, *folders)
    origin, _, image = answer.partition(b"\n")
    return image, origin == b"cached"


def compiler_version() -> str:
    return _call("compiler", *_nvidia_wheels.library_folders()).decode()


def _call(*arguments: str | Path) -> bytes:
    program = SDK / "foveate_kernels"
    try:
        done = subprocess.run([program, *arguments], capture_output=True, check=False)
    except OSError as error:
        raise BuildError(f"can't run {program}: {error.strerror}. Reinstall Foveate") from error
    if done.returncode != 0:
        complaint = done.stderr.decode(errors="replace").strip()
        raise BuildError(complaint or f"{program} ended with status {done.returncode}")
    return done.stdout
