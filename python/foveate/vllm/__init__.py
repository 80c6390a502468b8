"""Foveate as vLLM's attention back ends FOVEATE, FOVEATE_MLA and FOVEATE_MLA_SPARSE.

vLLM imports this package once one of them is selected. `_foveate_vllm` registers the names.
"""

import _foveate_vllm

__all__: list[str] = []

# This comes before the modules that subclass vLLM's, so it also explains their failure to import.
if _foveate_vllm.installed_release() not in _foveate_vllm.TESTED_RELEASES:
    _foveate_vllm.logger.warning(
        "%s The interface of its back ends changes between releases, so compare your results "
        "with another back end's, or install a tested release.",
        _foveate_vllm.about_releases(),
    )
