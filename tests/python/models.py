"""Small random models of transformers, and comparisons with their eager attention."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveate

transformers = pytest.importorskip("transformers")
foveate.transformers.register()

LENGTH, WINDOW = 24, 7
BATCHES = ("full", "ones", "right", "left", "holes", "packed")
SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # large, so that each token depends on those that it sees
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {
        "sliding_window": WINDOW,
        # Every expert is chosen, so that rounding can't change the choice.
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "experts_implementation": "eager",
    },
    "llama4_text": {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64},
    "doge": {"keep_window_size": WINDOW},
}


def make_model(family, auto="AutoModelForCausalLM", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config, attn_implementation="foveate").eval()
    for name, parameter in model.named_parameters():
        if name.endswith((".sinks", ".A")):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def eager_twin(model):
    twin = copy.deepcopy(model)
    twin.config._attn_implementation = "eager"
    for module in twin.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    return twin


def make_batch(kind, device="cpu"):
    """Keyword arguments of a model. No row has a token twice, as that would tie Doge's scores."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.stack([1 + torch.randperm(98, generator=generator)[:LENGTH] for _ in range(3)])
    columns, lengths = torch.arange(LENGTH), torch.tensor([[LENGTH], [15], [4]])
    masks = {
        "ones": torch.ones_like(tokens),
        "right": columns < lengths,
        "left": columns >= LENGTH - lengths,
        "holes": (columns < lengths + 2) & (columns % 5 != 2),
    }
    batch = {"input_ids": tokens}
    if kind in masks:
        batch["attention_mask"] = masks[kind].long()
    elif kind == "packed":
        batch["position_ids"] = torch.stack([columns, columns % 13, columns % 10])
    else:
        assert kind == "full"
    return {name: x.to(device) for name, x in batch.items()}


def sequences_of(batch):
    starts = batch["position_ids"].flatten().eq(0).nonzero()[1:, 0]
    return batch["input_ids"].flatten().tensor_split(starts.tolist())


def offsets_of(batch):
    """What a collator gives FlashAttention."""
    lengths = torch.tensor([0, *(len(x) for x in sequences_of(batch))])
    offsets = lengths.cumsum(0).int().to(batch["input_ids"].device)
    longest = {"max_length_q": lengths.max(), "max_length_k": int(lengths.max())}
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()} | longest


def outcome(model, batch, **options):
    """The results at the tokens that aren't padding, and the parameters' gradients."""
    model.zero_grad()
    if "position_ids" in batch and model.config._attn_implementation == "eager":
        results = torch.cat([model(x[None], **options)[0][0] for x in sequences_of(batch)])
        results = results.float().unflatten(0, batch["input_ids"].shape)
    else:
        results = model(**batch, **options)[0].float()
    real = batch.get("attention_mask")
    if real is not None and real.shape == results.shape[:2]:
        results = results[real.bool()]
    weights = torch.arange(results.numel(), device=results.device).remainder(5) - 2
    (results.flatten() @ weights.float()).backward()
    gradients = [x.grad.float().flatten() for x in model.parameters() if x.grad is not None]
    return results.detach(), torch.cat(gradients)


def assert_near(got, want, tolerance=1e-5):
    for name, ours, theirs in zip(("results", "gradients"), got, want, strict=False):
        error = ((ours - theirs).norm() / theirs.norm()).item()
        assert error < tolerance, f"the {name} differ by {error:.2g} of their norm"


def assert_like_eager(model, batch, twin=None, **options):
    twin = twin or eager_twin(model)
    assert_near(outcome(model, batch, **options), outcome(twin, batch, **options))


def assert_as_near_as_eager(model, twin, batch):
    """In a 16-bit type, the error against fp32 may be twice that of eager attention."""
    plain, got = (outcome(x, batch, use_cache=False) for x in (twin, model))
    exact = outcome(copy.deepcopy(twin).float(), batch, use_cache=False)
    for ours, theirs, want in zip(got, plain, exact, strict=True):
        assert (ours - want).norm() <= 2 * (theirs - want).norm()


def assert_generates_like_eager(model, batch, twin=None, **options):
    options |= {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True}
    got, want = (x.generate(**batch, **options) for x in (model, twin or eager_twin(model)))
    assert torch.equal(got.sequences, want.sequences)
    assert_near([torch.stack(got.logits)], [torch.stack(want.logits)])


def hook_as_accelerate_does(module):
    module._old_forward = module.forward
    module.forward = lambda *args, **kwargs: module._old_forward(*args, **kwargs)


class Squares(TorchDispatchMode):
    """Records the ops whose results hold a value for each query and key."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        shape = result.shape[2:] if isinstance(result, torch.Tensor) else ()
        if shape in ((LENGTH, LENGTH), (LENGTH, LENGTH + 1)) and 0 not in result.stride()[2:]:
            self.ops.append(func)
        return result
