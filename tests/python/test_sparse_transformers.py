"""`use_sparse_attention` keeps the results of DeepSeek-V3.2's family, in linear memory."""

import copy
import functools
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveate
import models
from foveate.transformers import _sparse_layers
from models import LENGTH, make_batch
from test_transformers_lists import FAMILIES, eager_model

LATENT = [x for x in FAMILIES if x.removesuffix("_text") in _sparse_layers.FAMILIES]
every_family = pytest.mark.parametrize("family", LATENT)
DEEPSEEK = "deepseek_v32"
pytestmark = pytest.mark.skipif(DEEPSEEK not in LATENT, reason="this release has no DeepSeek-V3.2")


def converted(eager):
    model = copy.deepcopy(eager)
    foveate.transformers.use_sparse_attention(model)
    return model


@functools.cache
def pair(family):
    return converted(eager_model(family)), eager_model(family)


@every_family
@pytest.mark.parametrize("kind", ["full", "left", "right", "holes"])
def test_logits_and_gradients(family, kind):
    model, eager = pair(family)
    models.assert_like_eager(model, make_batch(kind), eager)


@every_family
@pytest.mark.parametrize(
    ("kind", "cache"), [("ones", "dynamic"), ("left", "dynamic"), ("left", "static")]
)
def test_generation(family, kind, cache):
    model, eager = pair(family)
    options = {"eos_token_id": None, "cache_implementation": cache}
    models.assert_generates_like_eager(model, make_batch(kind), eager, **options)


class Planes(TorchDispatchMode):
    """Records the ops whose results have a query's and a key's axis."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            sizes = [size for size, step in zip(result.shape, result.stride(), strict=True) if step]
            if sizes.count(self.LENGTH) + sizes.count(self.LENGTH + 1) > 1:
                self.ops.append(func)
        return result

    LENGTH = LENGTH - 3  # which no dimension of a model has


@every_family
def test_nothing_is_quadratic(family):
    batch = {name: x[:, : Planes.LENGTH] for name, x in make_batch("holes").items()}
    for model, quadratic in zip(pair(family), (False, True), strict=True):
        with Planes() as planes:
            model(**batch)[0].sum().backward()
        assert bool(planes.ops) == quadratic, planes.ops


def test_checkpointed_layers():
    model, eager = (copy.deepcopy(x).train() for x in pair(DEEPSEEK))
    model.gradient_checkpointing_enable()
    models.assert_like_eager(model, make_batch("left"), eager, use_cache=False)


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.gain = torch.nn.Parameter(torch.linspace(0.5, 2, base.out_features))
        self.shift = torch.nn.Parameter(torch.linspace(-1, 1, base.out_features))

    def forward(self, x):
        return self.base(x) * self.gain + self.shift


def adapt(layer, how):
    base = layer.kv_b_proj
    if how == "wrapper":
        layer.kv_b_proj = Adapted(base)
    elif how == "bias":
        base.bias = Adapted(base).shift
    elif how == "hook":
        base.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    else:
        base.forward = lambda x: 2 * torch.nn.Linear.forward(base, x)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((DEEPSEEK, how) for how in ("wrapper", "bias", "hook", "forward")),
        *((family, "wrapper") for family in LATENT if family == "hy_v4"),  # It has sinks.
    ],
)
def test_an_adapter_on_the_expansion_counts(family, how):
    model, eager = (copy.deepcopy(x) for x in pair(family))
    for layer in [x for x in (*model.modules(), *eager.modules()) if hasattr(x, "kv_b_proj")]:
        adapt(layer, how)
    models.assert_like_eager(model, make_batch("left"), eager)


def test_a_converted_model_keeps_its_parameters_and_can_go_back():
    model, eager = pair(DEEPSEEK)
    assert model.state_dict().keys() == eager.state_dict().keys()
    layer = next(x for x in model.modules() if _sparse_layers.is_linear(x))
    assert type(pickle.loads(pickle.dumps(layer))) is type(layer)
    again = converted(model)
    models.assert_like_eager(again, make_batch("left"), eager)
    again.set_attn_implementation("eager")
    batch = make_batch("full")
    assert torch.equal(again(**batch)[0], eager(**batch)[0])


def unhook_as_accelerate_does(module):
    module.forward = module.forward


@pytest.mark.parametrize("hook", [models.hook_as_accelerate_does, unhook_as_accelerate_does])
def test_a_model_with_a_device_map(hook):
    model = copy.deepcopy(eager_model(DEEPSEEK)).apply(hook)
    foveate.transformers.use_sparse_attention(model)
    models.assert_like_eager(model, make_batch("left"), eager_model(DEEPSEEK))


def test_a_replaced_forward_is_refused_before_any_change():
    model = copy.deepcopy(eager_model(DEEPSEEK))
    indexer = model.model.layers[-1].self_attn.indexer
    indexer.forward = functools.partial(indexer.forward)
    with pytest.raises(ValueError, match="DeepseekV32Indexer whose forward has been replaced"):
        foveate.transformers.use_sparse_attention(model)
    assert not any(map(_sparse_layers.is_linear, model.modules()))


def test_autocast():
    model, eager = pair(DEEPSEEK)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (x(**make_batch("right"))[0][:, :4].float() for x in (model, eager))
    assert (got - want).norm() < 0.03 * want.norm()  # Four queries keep all their keys.


def test_what_needs_quadratic_memory_is_refused():
    model = pair(DEEPSEEK)[0]
    with pytest.raises(NotImplementedError, match=r"no .*output_attentions; leave out"):
        model(**make_batch("full"), output_attentions=True)
    with pytest.raises(NotImplementedError, match="several documents"):
        model(**make_batch("packed"))
    layer = next(x for x in model.modules() if _sparse_layers.is_linear(x))
    with pytest.raises(NotImplementedError, match="no mask but a causal one"):
        layer(torch.zeros(1, 2, 8), None, torch.zeros(1, 1, 2, 2))


def test_another_model_is_refused():
    with pytest.raises(
        ValueError, match=r"LlamaForCausalLM without latent attention.*deepseek_v32"
    ):
        foveate.transformers.use_sparse_attention(models.make_model("llama"))
