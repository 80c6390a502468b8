"""Finds the NVRTC that PyTorch's CUDA wheels install, so that no toolkit is needed."""

import importlib.util
import os
from pathlib import Path

from foveate import _native


def register_library_folders() -> None:
    """Tells the library about each `nvidia/*/lib` folder. Loads nothing from them."""
    package = importlib.util.find_spec("nvidia")
    if package is None:
        return
    for root in package.submodule_search_locations or ():
        for folder in sorted(Path(root).glob("*/lib")):
            _native.add_library_folder(os.fsencode(folder))
