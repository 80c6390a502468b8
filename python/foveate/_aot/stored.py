"""Works out what an earlier build covered, from the bundle or the record that it left."""

import dataclasses
import json
from pathlib import Path

from foveate._aot import bundle, manifest, record
from foveate._aot.errors import ManifestError
from foveate._aot.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Stored:
    manifest: Manifest
    folder: Path
    bundle: str | None  # its name in the folder; None for a library
    own: tuple[str, ...] = ()  # files that are the build's, whether or not a record lists them


def read(path: Path) -> Stored:
    """`path` is a bundle, or the record of a bundle or a library."""
    data = _bytes_of(path)
    if data.startswith(bundle.SIGNATURE):
        return _from_bundle(path, data)
    if path.suffix != ".json":
        raise ManifestError(
            f"{path} is neither a bundle nor a record. For a library, give the NAME.json in its "
            "output folder; for a manifest, use `foveate build`"
        )
    told = record.parse(path, data)
    if len(told["files"]) > 1:  # a library comes with headers
        return Stored(manifest.from_listing(str(path), told), path.parent, None)
    # The bundle may be newer than its record, and cover more.
    beside = path.with_suffix("")
    if beside.is_file() and (packed := _bytes_of(beside)).startswith(bundle.SIGNATURE):
        return _from_bundle(beside, packed)
    return Stored(manifest.from_listing(str(path), told), path.parent, beside.name)


def _from_bundle(path: Path, data: bytes) -> Stored:
    if path.is_symlink():
        path = path.resolve()
    carried = bundle.manifest_in(path, data)
    if carried is None:
        wanted = _from_record_beside(path, data)
    else:
        wanted = manifest.from_listing(str(path), json.loads(carried))
    return Stored(wanted, path.parent, path.name, own=(path.name,))


def _from_record_beside(path: Path, data: bytes) -> Manifest:
    beside = path.with_name(f"{path.name}.json")
    if not beside.exists():
        raise ManifestError(
            f"{path} has format 1, which doesn't say what calls it covers, and its record {beside} "
            "is missing. Put the record back, or run `foveate build --bundle` on the manifest. If "
            "both are gone, `foveate record` writes a new manifest from a run of your program, "
            "without FOVEATE_NO_COMPILE"
        )
    told = record.parse(beside, _bytes_of(beside))
    if bundle.checksum(data) not in told["files"].values():
        raise ManifestError(
            f"{path} doesn't have the checksum in {beside}: it is damaged, or they are from "
            "different builds. To build what the record lists, move the bundle away and run "
            f"`foveate upgrade {beside}`"
        )
    return manifest.from_listing(str(beside), told)


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from error
