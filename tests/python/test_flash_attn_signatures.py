"""Callers pass FlashAttention's arguments by position, and look its parameters up by name."""

import inspect

import pytest

from flash_contract import plain_signature
from foveate import flash_attn
from foveate.flash_attn import bert_padding, flash_attn_interface, v2_5, v3
from foveate.flash_attn.layers import rotary
from foveate.flash_attn.v2_5 import bert_padding as old_bert_padding
from foveate.flash_attn.v2_5 import flash_attn_interface as old_interface
from foveate.flash_attn.v2_5.layers import rotary as old_rotary


def optional(names):
    return ", ".join(f"{name}=None" for name in names.split())


CU = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
BUFFERS = "dout, q, k, v, out, softmax_lse, dq, dk, dv"
SCALE = "softmax_scale=None, causal=False"
TAIL = (
    f"dropout_p=0.0, {SCALE}, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
PUBLIC = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {CU}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {CU}, {TAIL}",
    "flash_attn_with_kvcache": (
        f"q, k_cache, v_cache, {optional('k v rotary_cos rotary_sin cache_seqlens')}, "
        f"{optional('cache_batch_idx cache_leftpad block_table')}, {SCALE}, window_size=(-1, -1), "
        "softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}
SINCE_2_6 = ("softcap=0.0", "cache_leftpad=None", "return_softmax_lse=False")
OLD_PUBLIC = {
    name: ", ".join(part for part in text.split(", ") if part not in SINCE_2_6)
    for name, text in PUBLIC.items()
}

OLD_RULES = "dropout_p, softmax_scale, causal, window_size, alibi_slopes"
RULES = OLD_RULES.replace("window_size", "window_size_left, window_size_right, softcap")
STATE = "deterministic, rng_state=None"
PRIVATE = {
    "_flash_attn_forward": f"q, k, v, {RULES}, return_softmax",
    "_flash_attn_varlen_forward": (
        f"q, k, v, {CU}, dropout_p, softmax_scale, causal, window_size_left=-1, "
        "window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False, "
        f"{optional('block_table leftpad_k seqused_k')}, zero_tensors=False, num_splits=0"
    ),
    "_flash_attn_backward": f"{BUFFERS}, {RULES}, {STATE}",
    "_flash_attn_varlen_backward": f"{BUFFERS}, {CU}, {RULES}, {STATE}, zero_tensors=False",
}
OLD_PRIVATE = {
    "_flash_attn_forward": f"q, k, v, {OLD_RULES}, return_softmax",
    "_flash_attn_varlen_forward": f"q, k, v, {CU}, {OLD_RULES}, return_softmax, block_table",
    "_flash_attn_backward": f"{BUFFERS}, {OLD_RULES}, {STATE}",
    "_flash_attn_varlen_backward": f"{BUFFERS}, {CU}, {OLD_RULES}, {STATE}",
}
BLOCK_SIZE = {"_get_block_size_n": "device, head_dim, is_dropout, is_causal"}

DESCALES = optional("q_descale k_descale v_descale")
WINDOW = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
TAIL_3 = (
    f"{SCALE}, qv=None, {DESCALES}, {WINDOW}, num_splits=1, pack_gqa=None, deterministic=False, "
    "sm_margin=0, return_attn_probs=False"
)
ENGINES = optional("sinks out")
RANKS = "cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None"
RELEASE_3 = {
    "flash_attn_func": f"q, k, v, {TAIL_3}, {ENGINES}",
    "flash_attn_varlen_func": f"q, k, v, {CU}, seqused_q=None, seqused_k=None, {TAIL_3}, {ENGINES}",
    "flash_attn_qkvpacked_func": (
        f"qkv, {SCALE}, {DESCALES}, {WINDOW}, deterministic=False, num_heads_q=None, sm_margin=0, "
        "return_attn_probs=False"
    ),
    "flash_attn_with_kvcache": (
        f"q, k_cache, v_cache, {optional('k v qv rotary_cos rotary_sin cache_seqlens')}, "
        f"{optional('cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new')}, "
        f"{optional('max_seqlen_q rotary_seqlens')}, {DESCALES}, {SCALE}, {WINDOW}, "
        "rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, "
        f"sm_margin=0, return_softmax_lse=False, {ENGINES}, {RANKS}"
    ),
    "_flash_attn_forward": (
        f"q, k, v, {optional('k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new')}, "
        f"{optional('seqused_q seqused_k max_seqlen_q max_seqlen_k page_table kv_batch_idx')}, "
        f"{optional('leftpad_k rotary_cos rotary_sin seqlens_rotary')}, {DESCALES}, {SCALE}, "
        "window_size_left=-1, window_size_right=-1, attention_chunk=0, softcap=0.0, "
        "rotary_interleaved=True, scheduler_metadata=None, num_splits=1, pack_gqa=None, "
        f"sm_margin=0, {RANKS}"
    ),
    "_flash_attn_backward": (
        f"dout, q, k, v, out, softmax_lse, {optional('cu_seqlens_q cu_seqlens_k sequed_q')}, "
        f"{optional('sequed_k max_seqlen_q max_seqlen_k dq dk dv softmax_scale')}, "
        "is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0, "
        "deterministic=False, sm_margin=0"
    ),
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, "
        "cache_seqlens, qkv_dtype=torch.bfloat16, "
        f"{optional('headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size')}, "
        "max_seqlen_k_new=0, causal=False, window_size=(-1, -1), attention_chunk=0, "
        "has_softcap=False, num_splits=0, pack_gqa=None, sm_margin=0"
    ),
}

PADDING = {
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "unpad_input_for_concatenated_sequences": "hidden_states, attention_mask_in_length",
    "pad_input": "hidden_states, indices, batch, seqlen",
}
PLACES = "seqlen_offsets=0, cu_seqlens=None, max_seqlen=None"
EMBEDDING = "dim, base=10000.0, interleaved=False, scale_base=None"
ROTARY = {
    "rotate_half": "x, interleaved=False",
    "apply_rotary_emb_torch": "x, cos, sin, interleaved=False",
    "apply_rotary_emb": f"x, cos, sin, interleaved=False, inplace=False, {PLACES}",
    "apply_rotary_emb_func": f"x, cos, sin, interleaved=False, inplace=False, {PLACES}",
    "apply_rotary": f"x, cos, sin, {PLACES}, interleaved=False, inplace=False, conjugate=False",
    "apply_rotary_emb_qkv_": (
        "qkv, cos, sin, cos_k=None, sin_k=None, interleaved=False, seqlen_offsets=0, "
        "num_heads_q=None"
    ),
    "apply_rotary_emb_kv_": "kv, cos, sin, interleaved=False, seqlen_offsets=0",
    "RotaryEmbedding": f"{EMBEDDING}, device=None",
}

WRAPPED = {f"_wrapped{name}": text for name, text in PRIVATE.items()}
MODULES = {
    flash_attn: PUBLIC,
    flash_attn_interface: PUBLIC | PRIVATE | WRAPPED | BLOCK_SIZE,
    bert_padding: PADDING,
    rotary: ROTARY,
    v2_5: OLD_PUBLIC,
    old_interface: OLD_PUBLIC | OLD_PRIVATE | BLOCK_SIZE,
    old_bert_padding: PADDING | {"unpad_input": "hidden_states, attention_mask"},
    old_rotary: ROTARY | {"RotaryEmbedding": f"{EMBEDDING}, pos_idx_in_fp32=True, device=None"},
    v3: RELEASE_3,
}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_signatures(module):
    expected = MODULES[module]
    assert {name: plain_signature(getattr(module, name)) for name in expected} == expected


@pytest.mark.parametrize("name", PRIVATE)
@pytest.mark.parametrize("module", [flash_attn_interface, old_interface], ids=["2.8.3", "2.5.7"])
def test_private_passes_are_plain_functions(module, name):
    """ring-flash-attn takes anything else for a registered op, and reaches into it."""
    assert inspect.isfunction(getattr(module, name))


def test_versions():
    assert (flash_attn.__version__, v2_5.__version__) == ("2.8.3", "2.5.7")
