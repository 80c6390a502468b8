"""Writes a bundle, and reads back its manifest. src/aot/bundle.hpp describes the formats."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveate._aot.errors import ManifestError
from foveate._aot.tool import Kernel

FORMAT = 2
SIGNATURE = b"foveate-bundle "


def pack(
    images: Mapping[Kernel, bytes], listing: Mapping[str, Any], *, sources: str, release: str
) -> bytes:
    manifest = json.dumps(listing)
    lines = [
        f"{SIGNATURE.decode()}{FORMAT}",
        f"sources {sources}",
        f"release {release}",
        f"manifest {checksum(manifest.encode())}",
        manifest,
        f"kernels {len(images)}",
        *(f"{kernel.key} {len(image)} {checksum(image)}" for kernel, image in images.items()),
    ]
    return "".join(f"{line}\n" for line in lines).encode() + b"".join(images.values())


def manifest_in(path: Path, data: bytes) -> bytes | None:
    """The manifest's JSON, or None for format 1, which has none."""
    first, *lines = data.split(b"\n", 5)
    number = first.removeprefix(SIGNATURE)
    if number == b"1":
        return None
    if number.isdigit() and number != b"%d" % FORMAT:
        raise ManifestError(
            f"{path} has format {number.decode()}, but this release reads formats 1 to {FORMAT}. "
            "Upgrade Foveate"
        )
    if len(lines) < 5 or lines[2] != f"manifest {checksum(lines[3])}".encode():
        raise ManifestError(f"{path} is damaged or cut short. Copy or build it again")
    return lines[3]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
