"""The entry point that makes Foveate's names known to vLLM.

vLLM calls it in every process of every run. It stands outside the `foveate` package, so that a run
with another back end loads neither Foveate's library nor its PyTorch ops.
"""

import importlib
import logging
from enum import Enum
from typing import Any

TESTED_RELEASES = ("0.33.0",)

# vLLM's logging settings cover only the loggers under its own name.
logger = logging.getLogger("vllm.foveate")

# Foveate takes names of its own, which leaves vLLM's one CUSTOM slot to other plug-ins.
_REGISTRIES = {
    ("vllm.v1.attention.backends.registry", "AttentionBackendEnum"): {
        "FOVEATE": "foveate.vllm._dense.FoveateBackend",
        "FOVEATE_MLA": "foveate.vllm._latent.FoveateMLABackend",
        "FOVEATE_MLA_SPARSE": "foveate.vllm._sparse.FoveateSparseBackend",
    },
    ("vllm.v1.attention.backends.mla.prefill.registry", "MLAPrefillBackendEnum"): {
        "FOVEATE": "foveate.vllm._latent_prefill.FoveateMLAPrefillBackend",
    },
}


def register() -> None:
    """Never raises, since that would stop a vLLM that doesn't even use Foveate."""
    try:
        for registry, backends in _REGISTRIES.items():
            for name in backends:
                _member(registry, name)
    except Exception as error:
        logger.warning("Foveate's back ends are unavailable (%r). %s", error, about_releases())


def installed_release() -> str:
    import vllm

    return str(vllm.__version__).partition("+")[0]  # What follows names a build, as in +cu129.


def about_releases() -> str:
    tested = ", ".join(TESTED_RELEASES)
    return f"This is vLLM {installed_release()}; Foveate is tested with vLLM {tested}."


def _member(registry: tuple[str, str], name: str) -> Enum:
    """The enum member that selects a back end, which is added if this process lacks it."""
    module, enum_name = registry
    names: Any = getattr(importlib.import_module(module), enum_name)
    if name not in names.__members__:
        added = names.register(name, _REGISTRIES[registry][name])
        # A spawned engine or worker unpickles its configuration before it loads any plug-in.
        added.__reduce_ex__ = lambda protocol: (_member, (registry, name))
    member: Enum = names[name]
    return member
