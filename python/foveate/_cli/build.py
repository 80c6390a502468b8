"""`foveate build`: compiles a manifest's kernels into a library of their own, or a bundle."""

import argparse
import hashlib
import json
import os
import signal
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from foveate import __version__
from foveate._aot import contents, library, manifest, output, tool
from foveate._aot.contents import Contents
from foveate._aot.errors import BuildError, ManifestError
from foveate._aot.tool import Kernel
from foveate._cli.errors import UsageError

SUMMARY = "build a manifest's kernels into a C library, or into a bundle for this package"

RECORD_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, metavar="MANIFEST", help="a TOML file")
    parser.add_argument("-o", "--output-dir", type=Path, metavar="DIR", help="where the files go")
    parser.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="build for these architectures in place of the manifest's",
    )
    parser.add_argument(
        "--bundle", action="store_true", help="write a file for FOVEATE_BUNDLE, not a library"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list the kernels")
    parser.add_argument(
        "-j",
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="kernels to compile at once (default: one for each CPU)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.output_dir is None and not arguments.dry_run:
        raise UsageError("--output-dir is needed, except with --dry-run")
    if arguments.jobs < 1:
        raise UsageError(f"--jobs is {arguments.jobs}, but it must be at least 1")
    # A request to terminate then undoes a half-made change, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _build(arguments)
    except ManifestError as error:
        raise UsageError(str(error)) from error
    except (BuildError, OSError) as error:
        print(f"foveate build: {error}\nThe output folder is as it was.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("foveate build: interrupted. Compiled kernels stay in the cache.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _build(arguments: argparse.Namespace) -> None:
    architectures = [name for names in arguments.arch for name in names.split(",")]
    wanted = manifest.read(arguments.manifest, architectures)
    if arguments.bundle and wanted.architectures == ("cpu",):
        raise UsageError("a bundle holds GPU kernels, and the CPU needs none. Name a GPU in --arch")
    held = contents.survey(wanted, arguments.jobs)
    if arguments.dry_run:
        _list(held)
        return

    output.check_folder(arguments.output_dir)
    if not arguments.bundle:
        library.linker()
    for_nvidia = any(kernel.target.startswith("sm_") for kernel in held.kernels)
    compiler = tool.compiler_version() if for_nvidia else None
    images, compiled = _compile(held, arguments.jobs)
    bundle = contents.pack(images, tool.release().sources)
    if arguments.bundle:
        files = {f"{wanted.namespace}.bundle": bundle}
        record = f"{wanted.namespace}.bundle.json"
    else:
        files = library.files_of(wanted.namespace, held.variants, bundle)
        record = f"{wanted.namespace}.json"
    files[record] = _record(wanted, held, images, compiler, files)

    changed = output.publish(arguments.output_dir, files, record)
    product = arguments.output_dir / next(iter(files))
    print(
        f"{'Built' if changed else 'Up to date:'} {product} for {', '.join(wanted.architectures)}: "
        f"{len(images)} GPU kernels ({compiled} compiled, {len(images) - compiled} reused)"
    )


def _list(held: Contents) -> None:
    for kernel, variants in held.kernels.items():
        # What all the variants that need it have in common.
        first, *others = (text.split() for text in sorted(variants))
        common = [word for word in first[1:] if all(word in other for other in others)]
        print(f"{kernel.target:8}{kernel.entry:24} {kernel.key[:12]}  {' '.join(common)}".rstrip())
    on_cpu = any(architecture == "cpu" for architecture, _ in held.variants)
    print(f"{len(held.kernels)} GPU kernels{', and the CPU back end' if on_cpu else ''}")


def _compile(held: Contents, jobs: int) -> tuple[dict[Kernel, bytes], int]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not held.kernels) as progress:
        task = progress.add_task("Compiling", total=len(held.kernels))
        return contents.compile_all(held, jobs, lambda: progress.advance(task))


def _record(
    wanted: manifest.Manifest,
    held: Contents,
    images: dict[Kernel, bytes],
    compiler: str | None,
    files: dict[str, bytes],
) -> bytes:
    variants: dict[str, list[str]] = {name: [] for name in wanted.architectures}
    for architecture, text in sorted(held.variants):
        variants[architecture].append(text)
    record = {
        "format": RECORD_FORMAT,
        "foveate": __version__,
        "nvrtc": compiler,
        "namespace": wanted.namespace,
        "architectures": wanted.architectures,
        "modules": sorted({text.split()[0] for _, text in held.variants}),
        "variants": variants,
        "kernels": [
            {"entry": kernel.entry, "target": kernel.target, "key": kernel.key, "bytes": len(image)}
            for kernel, image in images.items()
        ],
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    return f"{json.dumps(record, indent=2)}\n".encode()
