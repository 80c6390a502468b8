"""Each release of Dynamo traces a different part of Python, and all must trace Foveate's calls.

`make test-install` runs this file under older releases of PyTorch too.
"""

import pytest
import torch

import foveate
from foveate import attention, attention_with_cache, flash_attn, flash_dma
from foveate import scaled_dot_product_attention as sdpa
from foveate.flash_attn import v2_5, v3

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(2, 8, 2, 16, generator=GENERATOR)
BIAS = torch.randn(8, 8, generator=GENERATOR)
BY_HEAD = torch.rand(2, generator=GENERATOR)
TURNS = torch.rand(16, 4, generator=GENERATOR)
LISTS = torch.randint(8, (2, 8, 1, 3), generator=GENERATOR)
MASK = BIAS > -1
LENGTHS = torch.tensor([3, 5], dtype=torch.int32)
OFFSETS = torch.tensor([0, 5, 16], dtype=torch.int32)
PAGES = torch.tensor([[1], [0]], dtype=torch.int32)
VARLEN = (OFFSETS, OFFSETS, 11, 11)


def thrice(x):
    return x, x, x


def tokens(x):
    return thrice(x.flatten(0, 1))


def caches():
    return torch.zeros(2, 256, 2, 16), torch.zeros(2, 256, 2, 16)


def rules(x):
    options = {"causal": True, "window": (3, 0), "softcap": 2.0, "return_lse": True}
    return attention(x, x, x, mask=MASK, bias=BIAS, sinks=BY_HEAD, alibi_slopes=BY_HEAD, **options)


def appending(x):
    options = {"page_table": PAGES, "rotary_cos": TURNS, "rotary_sin": TURNS, "sinks": BY_HEAD}
    return attention_with_cache(x, *caches(), LENGTHS, k=x, v=x, **options)


def fp8_cache(x):
    cache = x.to(torch.float8_e4m3fn)
    return attention_with_cache(x.half(), cache, cache, 5, k_scale=BY_HEAD, v_scale=2.0)


def flex(x):
    def add_bias(score, b, h, i, j):
        return score + BIAS[i, j] / (1 + (i - j).abs())

    return foveate.flex_attention(*thrice(x.transpose(1, 2)), add_bias)


TRAINING = {
    "rules": rules,
    "summary": lambda x: attention(x, x, x, mask=foveate.summarize_mask(MASK), seqlens_k=LENGTHS),
    "packed": lambda x: attention(*tokens(x), cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS),
    "more results": lambda x: attention(x, x, x, return_weights=True, return_max_scores=True),
    "merge": lambda x: foveate.merge([x, -x], [x[..., 0].mT, x[..., 1].mT]),
    "dynamic mask": lambda x: foveate.dynamic_mask_attention(x, x, x, x[..., 0].mT, keep=3),
    "sparse": lambda x: foveate.sparse_attention(x, x, x, LISTS),
    "top_keys": lambda x: foveate.top_keys(x, x, None, 3, causal=False, return_scores=True)[1],
    "flex": flex,
    "sdpa": lambda x: sdpa(*thrice(x.transpose(1, 2)), is_causal=True),
    "sdpa mask": lambda x: sdpa(*thrice(x.transpose(1, 2)), MASK),
    "sdpa bias": lambda x: sdpa(*thrice(x.transpose(1, 2).contiguous()), BIAS),
    "flash_dma": lambda x: flash_dma.flash_dmattn_func(x, x, x, is_causal=True),
    "flash 2": lambda x: flash_attn.flash_attn_qkvpacked_func(torch.stack(thrice(x), 2)),
    "flash 2 varlen": lambda x: flash_attn.flash_attn_varlen_func(*tokens(x), *VARLEN),
    "flash 2.5 varlen": lambda x: v2_5.flash_attn_varlen_qkvpacked_func(
        torch.stack(tokens(x), 1), OFFSETS, 11
    ),
    "flash 3": lambda x: v3.flash_attn_func(x, x, x, causal=True),
    "flash 3 varlen": lambda x: v3.flash_attn_varlen_func(*tokens(x), *VARLEN, seqused_k=LENGTHS),
}
SERVING = {
    "appending": appending,
    "fp8 cache": fp8_cache,
    "lists": lambda x: attention_with_cache(x, x, x, 8, indices=LISTS),
    "flash 2 cache": lambda x: flash_attn.flash_attn_with_kvcache(
        x, *caches(), x, x, cache_seqlens=LENGTHS
    ),
    "flash 2 pages": lambda x: flash_attn.flash_attn_varlen_func(
        x.flatten(0, 1), *caches(), *VARLEN, block_table=PAGES
    ),
    "flash 3 pages": lambda x: v3.flash_attn_with_kvcache(
        x, *caches(), x, x, cache_seqlens=LENGTHS, page_table=PAGES
    ),
}


def outcome(function, x):
    results = function(x)
    out = results[0] if isinstance(results, tuple) else results
    return out, torch.autograd.grad(out, x, out.detach()) if x.requires_grad else ()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [*TRAINING, *SERVING])
def test_a_call_compiles_into_one_graph(name, dynamic):
    if name == "flex" and torch.__version__ < "2.6":
        pytest.skip("this Dynamo can't trace the recorder")
    torch.compiler.reset()
    function, x = (TRAINING | SERVING)[name], X.clone().requires_grad_(name in TRAINING)
    backend = "eager" if dynamic else "aot_eager"
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(outcome(compiled, x), outcome(function, x))


@pytest.mark.parametrize("name", ["rules", "dynamic mask", "sdpa mask", "flash 2"])
def test_torch_func_gives_the_same_gradient(name):
    def loss(x):
        results = TRAINING[name](x)
        return (results[0] if isinstance(results, tuple) else results).square().sum()

    x = X.clone().requires_grad_()
    torch.testing.assert_close(torch.func.grad(loss)(X), torch.autograd.grad(loss(x), x)[0])
