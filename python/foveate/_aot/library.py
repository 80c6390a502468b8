"""Links a library under its own namespace, and writes the files by which programs find it."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from foveate import __version__
from foveate._aot.errors import BuildError
from foveate._aot.tool import SDK, release
from foveate._aot.variant import Variant

# What src/api/embedded_edition.cpp declares. The assembler reads the two files.
_DATA = """\
extern "C" const char foveate_embedded_namespace[] = "{namespace}";
extern "C" const decltype(sizeof 0) foveate_embedded_bundle_bytes = {bundle_bytes};
asm(R"(
  .pushsection .rodata
  .globl foveate_embedded_variants, foveate_embedded_bundle
foveate_embedded_variants:
  .incbin "variants"
  .byte 0
foveate_embedded_bundle:
  .incbin "bundle"
  .popsection
)");
"""

# Both of these find their files from their own place, so the folder can move.
_CMAKE_PACKAGE = """\
if(NOT TARGET {namespace}::{namespace})
  get_filename_component(_{namespace}_root "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)
  add_library({namespace}::{namespace} SHARED IMPORTED)
  set_target_properties({namespace}::{namespace} PROPERTIES
    IMPORTED_LOCATION "${{_{namespace}_root}}/lib/lib{namespace}.so"
    IMPORTED_SONAME lib{namespace}.so
    INTERFACE_INCLUDE_DIRECTORIES "${{_{namespace}_root}}/include")
  unset(_{namespace}_root)
endif()
"""

_PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..

Name: {namespace}
Description: Exact attention, built by Foveate from a manifest
Version: {version}
Libs: -L${{prefix}}/lib -l{namespace}
Cflags: -I${{prefix}}/include
"""

_CMAKE_VERSION = """\
set(PACKAGE_VERSION {version})
if(PACKAGE_VERSION VERSION_GREATER_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
"""


def linker() -> list[str]:
    """The user's C++ compiler, with its flags for linking."""
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        flags = shlex.split(os.environ.get("LDFLAGS", ""))
    except ValueError as error:
        raise BuildError(f"can't split CXX or LDFLAGS into words: {error}") from error
    program = shutil.which(command[0])
    if program is None:
        raise BuildError(
            f"linking needs a C++ compiler, and there is no `{command[0]}`. Install g++, or set CXX"
        )
    return [str(Path(program).absolute()), *command[1:], *flags]


def files_of(
    namespace: str, variants: Collection[tuple[str, str]], bundle: bytes
) -> dict[str, bytes]:
    """Everything that a program needs, by its path under the output folder."""
    fields = {"namespace": namespace, "version": __version__}
    package = f"lib/cmake/{namespace}/{namespace.lower()}-config"
    texts = {
        f"{package}.cmake": _CMAKE_PACKAGE.format(**fields),
        f"{package}-version.cmake": _CMAKE_VERSION.format(**fields),
        f"lib/pkgconfig/{namespace}.pc": _PKG_CONFIG.format(**fields),
    }
    for suffix in (".h", ".hpp"):
        header = _renamed((SDK / f"foveate{suffix}").read_text(), namespace)
        texts[f"include/{namespace}/{namespace}{suffix}"] = header
    texts[f"include/{namespace}/sparse.h"] = _renamed((SDK / "sparse.h").read_text(), namespace)
    library = {f"lib/lib{namespace}.so": _link(namespace, variants, bundle)}
    return library | {path: text.encode() for path, text in texts.items()}


def _renamed(text: str, namespace: str) -> str:
    names = {"foveate": namespace, "FOVEATE": namespace.upper()}
    return re.sub("foveate|FOVEATE", lambda found: names[found[0]], text)


def _link(namespace: str, variants: Collection[tuple[str, str]], bundle: bytes) -> bytes:
    headers = (SDK / "foveate.h").read_text() + (SDK / "sparse.h").read_text()
    api = re.findall(r"^FOVEATE_API [^(]*?(\w+)\(", headers, re.MULTILINE)
    exported = {name: _renamed(name, namespace) for name in api}
    on_cpu = any(architecture == "cpu" for architecture, _ in variants)
    sparse = any(Variant.parse(text).module in release().sparse_modules for _, text in variants)
    overrides = [
        "embedded_edition",
        *([] if sparse else ["without_sparse"]),
        *([] if on_cpu else ["without_cpu"]),
    ]
    options = [
        f"-soname=lib{namespace}.so",
        "--version-script=exports.map",
        *(f"--undefined={name}" for name in api),
        *(f"--defsym={new}={old}" for old, new in exported.items() if new != old),
        "--no-undefined",
        "--as-needed",
        "--strip-all",
        "-z,nodelete",  # OpenMP's threads and loaded kernels outlive a dlclose
    ]
    command = [
        *linker(),
        *("-shared", "-fPIC", "-pthread", "-o", "library.so"),
        *(f"-Wl,{option}" for option in options),
        "data.cpp",
        *(str(SDK / f"{name}.cpp.o") for name in overrides),
        str(SDK / "libfoveate_host.a"),
        *(f"-l{release().openmp}", "-ldl"),
    ]
    inputs = {
        "data.cpp": _DATA.format(namespace=namespace, bundle_bytes=len(bundle)),
        "variants": "".join(f"{architecture} {text}\n" for architecture, text in sorted(variants)),
        "exports.map": f"{{ global: {'; '.join(exported.values())}; local: *; }};\n",
    }
    # Inputs go by relative names, so that the same manifest always gives the same bytes.
    with tempfile.TemporaryDirectory(prefix="foveate-link-") as name:
        folder = Path(name)
        (folder / "bundle").write_bytes(bundle)
        for file, text in inputs.items():
            (folder / file).write_text(text)
        # A compiler cache wouldn't see the files that the assembler reads, but passes a link on.
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if done.returncode != 0 or not (folder / "library.so").exists():
            complaint = done.stderr.decode(errors="replace").strip()
            raise BuildError(f"{command[0]} couldn't link lib{namespace}.so\n{complaint}".strip())
        return (folder / "library.so").read_bytes()
