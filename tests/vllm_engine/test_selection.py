"""How vLLM finds the back ends, and what they decline."""

import argparse
import importlib
import pickle
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

import _foveate_vllm
from layers import Buffers, builder_of

load_general_plugins()


def python(program, given=b""):
    done = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()[-1]


@pytest.fixture
def messages(monkeypatch):
    logged = []
    monkeypatch.setattr(_foveate_vllm.logger, "warning", lambda text, *x: logged.append(text % x))
    return logged


def test_importing_foveate_imports_no_vllm():
    assert python("import sys, foveate; print('vllm' in sys.modules)") == "False"


def test_a_new_process_learns_the_names_from_a_pickle_and_loads_no_foveate():
    """A spawned worker gets its configuration before it loads the plug-ins."""
    chosen = [AttentionBackendEnum["FOVEATE_MLA"], MLAPrefillBackendEnum["FOVEATE"]]
    program = """
import pickle, sys
chosen = pickle.load(sys.stdin.buffer)
import _foveate_vllm
_foveate_vllm.register()
print(*(x.name for x in chosen), 'foveate' in sys.modules)
"""
    assert python(program, pickle.dumps(chosen)) == "FOVEATE_MLA FOVEATE False"


def test_registering_again_is_quiet_and_the_custom_slots_stay_free(messages):
    _foveate_vllm.register()
    assert messages == []
    assert not AttentionBackendEnum.CUSTOM.is_overridden()
    assert not MLAPrefillBackendEnum.CUSTOM.is_overridden()


def test_the_command_line_takes_the_name():
    parser = vllm.EngineArgs.add_cli_args(argparse.ArgumentParser())
    name = parser.parse_args(["--attention-backend", "FOVEATE"]).attention_backend
    assert vllm.config.AttentionConfig(backend=name).backend.get_class().get_name() == "FOVEATE"


@pytest.mark.parametrize(("release", "warns"), [("0.33.0+cu129", False), ("0.34.1", True)])
def test_an_untested_release_is_named_with_the_tested_ones(monkeypatch, messages, release, warns):
    package = importlib.import_module("foveate.vllm")
    monkeypatch.setattr(vllm, "__version__", release)
    importlib.reload(package)
    about = "This is vLLM 0.34.1; Foveate is tested with vLLM 0.33.0."
    assert [about in message for message in messages] == [True] * warns


def test_a_release_without_the_registry_still_starts(monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    _foveate_vllm.register()
    (message,) = messages
    assert "unavailable" in message
    assert "tested with vLLM 0.33.0" in message


def reasons(name, capability=(9, 0), **changes):
    latent = name == "FOVEATE_MLA"
    usual = AttentionSelectorConfig(576 if latent else 128, torch.bfloat16, "auto", None, latent)
    return "; ".join(
        AttentionBackendEnum[name]
        .get_class()
        .validate_configuration(
            device_capability=DeviceCapability(*capability), **usual._replace(**changes)._asdict()
        )
    )


@pytest.mark.parametrize("name", ["FOVEATE", "FOVEATE_MLA"])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "a float16 cache needs a model of that dtype"),
        ({"head_size": 640}, "head_size"),
        ({"block_size": 24}, "block_size"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_pcp": True}, "PCP"),
        ({"capability": (7, 0), "dtype": torch.float16}, "compute capability"),
        ({"capability": (7, 5)}, "bfloat16 needs"),
    ],
)
def test_what_is_declined(name, changes, reason):
    assert reasons(name) == ""
    assert reason in reasons(name, **changes)


def test_only_latent_attention_takes_decode_context_parallelism():
    assert "DCP" in reasons("FOVEATE", use_dcp=True)
    assert reasons("FOVEATE_MLA", use_dcp=True) == ""


def test_the_wrong_name_is_told_the_right_one():
    assert reasons("FOVEATE", use_mla=True).endswith("select FOVEATE_MLA")
    assert reasons("FOVEATE_MLA", use_mla=False).endswith("select FOVEATE")


def test_each_kind_of_layer_can_have_its_name(config):
    config.attention_config = vllm.config.AttentionConfig(
        backend="FOVEATE", backend_per_kind={"mla_attention": "FOVEATE_MLA"}
    )
    chosen = [get_attn_backend(512, torch.bfloat16, "auto", use_mla=x) for x in (False, True)]
    assert [backend.get_name() for backend in chosen] == ["FOVEATE", "FOVEATE_MLA"]


def test_what_no_capability_check_asks_about_is_refused(config):
    with pytest.raises(NotImplementedError, match="takes dual_chunk_attention_config"):
        Attention(4, 32, 1.0, prefix="layers.0", dual_chunk_attention_config={})
    with pytest.raises(NotImplementedError, match="keys of size 32 and values of size 16"):
        builder_of(Attention(4, 32, 1.0, prefix="layers.1", head_size_v=16), config)

    layer = Attention(4, 32, 1.0, prefix="layers.2")
    with pytest.raises(NotImplementedError, match="mixes causal and bidirectional"):
        builder_of(layer, config).build(0, Buffers().common(causal=torch.ones(5)))
    with pytest.raises(NotImplementedError, match="doesn't quantise its output"):
        layer.impl.forward(layer, *[None] * 6, output_scale=torch.ones(1))
