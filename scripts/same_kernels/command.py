"""Compares the working tree's plans and machine code with a revision's, without a GPU.

Exits with 1 if anything differs, and with 2 if it couldn't compare.
"""

import argparse
import importlib.util
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from same_kernels import builds, compare, problems
from same_kernels.images import machine_code
from same_kernels.problems import Problem
from same_kernels.record import GPUS, Records, record


@dataclass(frozen=True)
class Recorder:
    stand_in: Path
    cache: Path

    def plans(self, build: Path, target: str, chosen: list[Problem]) -> Records:
        """Compiles nothing: a kernel's image is its source."""
        settings = {
            "FOVEATE_NVRTC": str(self.stand_in),
            "FOVEATE_CLANG": str(builds.HERE / "clang"),
            "FOVEATE_CACHE_DIR": str(self.stand_in.parent / "sources"),
            # malloc then gives zeros, for the padding that a plan copies into parameters.
            "GLIBC_TUNABLES": "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0",
        }
        return self._record(build, target, chosen, settings)

    def code(self, build: Path, target: str, chosen: list[Problem]) -> Records:
        settings = {"FOVEATE_CACHE_DIR": str(self.cache / "kernels"), **wheel_nvrtc()}
        return self._record(build, target, chosen, settings)

    def _record(
        self, build: Path, target: str, chosen: list[Problem], settings: dict[str, str]
    ) -> Records:
        context = multiprocessing.get_context("spawn")
        with patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as pool:
            return pool.submit(record, build, self.stand_in, GPUS[target], chosen).result()


def wheel_nvrtc() -> dict[str, str]:
    """The setting for the NVRTC that came with PyTorch, unless the user has chosen one."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or ()
    files = sorted(file for root in roots for file in Path(root).glob("*/lib/libnvrtc.so.1?"))
    return {"FOVEATE_NVRTC": str(files[0])} if files and "FOVEATE_NVRTC" not in os.environ else {}


def parameter_sizes(compiled: Records) -> dict[str, int]:
    """Where an entry's size depends on its config, the least."""
    sizes: dict[str, int] = {}
    for kernel in {launch.kernel for each in compiled.values() for launch in each.launches}:
        size = machine_code(kernel.image, kernel.entry).figures["parameter bytes"]
        sizes[kernel.entry] = min(size, sizes.get(kernel.entry, size))
    return sizes


def baseline(build: Path, target: str, recorder: Recorder) -> tuple[Records, dict[str, int]]:
    """A revision's plans, and its parameters' sizes. No compiler changes either."""
    file = build / f"{target}-{builds.digest(*sorted(builds.HERE.glob('*.*')))}.pickle"
    if not file.exists():
        sizes = parameter_sizes(recorder.code(build, target, problems.covering_set(target)))
        draft = file.with_suffix(f".{os.getpid()}")
        plans = recorder.plans(build, target, problems.grid(target))
        draft.write_bytes(zlib.compress(pickle.dumps((plans, sizes))))
        draft.replace(file)
    plans, sizes = pickle.loads(zlib.decompress(file.read_bytes()))
    return plans, sizes


def keep(pair: compare.KernelPair, target: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"\W+", "-", f"{target} {pair.place}").strip("-")
    suffix = "hsaco" if GPUS[target].amd_target else "cubin"
    (folder / f"{stem}.old.{suffix}").write_bytes(pair.old.image)
    (folder / f"{stem}.new.{suffix}").write_bytes(pair.new.image)


def compare_target(
    target: str, old: Path, new: Path, recorder: Recorder, options: argparse.Namespace
) -> int:
    """Prints the differences, and returns their number."""
    all_old_plans, sizes = baseline(old, target, recorder)
    grid = [each for each in problems.grid(target) if re.search(options.only, each.name)]
    old_plans = {each.name: all_old_plans[each.name] for each in grid}
    new_plans = recorder.plans(new, target, grid)
    lines = list(compare.plan_differences(old_plans, new_plans, sizes))

    cover = [each for each in problems.covering_set(target) if re.search(options.only, each.name)]
    pairs = []
    if cover and not options.plans_only:
        pairs = compare.kernel_pairs(*(recorder.code(each, target, cover) for each in (old, new)))
    for pair in pairs:
        if changes := compare.code_changes(pair):
            lines.append(f"{pair.place}: {', '.join(changes)}")
            if options.keep:
                keep(pair, target, options.keep)

    wording = compare.wording_differences(old_plans, new_plans) if options.verbose else ()
    for line in (*wording, *lines):
        print(f"{target} {line}")
    print(
        f"{target}: {len(grid)} plans, {len(pairs)} kernels, {len(lines)} differences", flush=True
    )
    return len(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="same-kernels", description=__doc__)
    add = parser.add_argument
    add("revision", metavar="REV")
    add("--targets", nargs="+", choices=GPUS, default=list(GPUS), help="sm_90 is portable")
    add("--only", metavar="REGEX", default="", help="take the problems whose names have a match")
    add("--plans-only", action="store_true", help="compile none of the working tree's kernels")
    add("--keep", metavar="FOLDER", type=Path, help="write the kernels that differ there")
    add("--cache", metavar="FOLDER", type=Path, help="default: same-kernels in .git")
    add("--verbose", action="store_true", help="also list the summaries that differ")
    options = parser.parse_args()
    try:
        pattern = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    if not any(pattern.search(each.name) for each in problems.grid(options.targets[0])):
        parser.error(f"no problem's name matches {options.only!r}")
    return options


def main() -> int:
    options = parse_options()
    for name in os.environ.keys() - {"FOVEATE_NVRTC", "FOVEATE_CLANG", "FOVEATE_LOG"}:
        if name.startswith("FOVEATE_"):
            del os.environ[name]
    try:
        cache = (options.cache or builds.shared_folder()).resolve()
        old, new = builds.build_revision(options.revision, cache), builds.build_tree(builds.ROOT)
        with tempfile.TemporaryDirectory() as folder:
            recorder = Recorder(builds.build_stand_in(Path(folder)), cache)
            total = sum(compare_target(t, old, new, recorder, options) for t in options.targets)
    except (OSError, RuntimeError) as error:
        print(f"same-kernels: {error}", file=sys.stderr)
        return 2
    print(f"{total} differences from {options.revision}")
    return 1 if total else 0
