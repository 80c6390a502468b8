"""Finds the NVRTC that PyTorch's CUDA wheels install, so that no toolkit is needed."""

import importlib.util
import os
from pathlib import Path

from foveate import _native


def library_folders() -> list[Path]:
    """Each `nvidia/*/lib` folder."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or ()
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


def register_library_folders() -> None:
    """Tells the library about them. Loads nothing from them."""
    for folder in library_folders():
        _native.add_library_folder(os.fsencode(folder))
