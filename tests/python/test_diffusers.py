"""Small random models of diffusers give the same results on Foveate, in both passes."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveate.diffusers
from foveate._call import _launch
from optional_packages import require

diffusers = require("diffusers")
pytestmark = pytest.mark.filterwarnings("error:.*Foveate")


def kept(*lengths, width=6):
    return torch.arange(width) < torch.tensor(lengths)[:, None]


def unet():
    """Older processors, with a mask that becomes a bias."""
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": 3}
    text = {"encoder_hidden_states": torch.randn(2, 6, 8), "encoder_attention_mask": kept(6, 2)}
    return model, inputs | text, 4


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, {"sample": torch.randn(2, 3, 6, 6)}, 2


def wan_vae():
    """Its attention has no processor."""
    model = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return model, {"sample": torch.randn(1, 3, 1, 16, 16)}, 2


def flux():
    """The dispatcher."""
    sizes = {"in_channels": 4, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=1, **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 9, 4),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(9, 3),
        "txt_ids": torch.randn(6, 3),
    }
    return model, inputs, 3


def qwen_image():
    """The dispatcher, with padding between the text and the image."""
    sizes = {"in_channels": 16, "out_channels": 4, "attention_head_dim": 16}
    sizes |= {"num_attention_heads": 2, "joint_attention_dim": 8, "axes_dims_rope": (8, 4, 4)}
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 4, 16),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "encoder_hidden_states_mask": kept(6, 2),
        "timestep": torch.rand(2),
        "img_shapes": [(1, 2, 2)] * 2,
    }
    return model, inputs, 2


def z_image():
    """A batch that is a list of images and of texts, each of its own size."""
    sizes = {"in_channels": 4, "dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8}
    sizes |= {"axes_dims": [8, 4, 4], "axes_lens": [128, 32, 32]}
    model = diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=1, **sizes)
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    images = [torch.randn(4, 1, 16, 12), torch.randn(4, 1, 4, 4)]
    texts = [torch.randn(5, 8), torch.randn(40, 8)]
    return model, {"x": images, "t": torch.rand(2), "cap_feats": texts}, 3


def build(make):
    """The model, its inputs, and how often it attends."""
    torch.manual_seed(0)
    return make()


class PyTorchAttention(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += "scaled_dot_product" in func.name() or "softmax" in func.name()
        return func(*args, **kwargs or {})


def outcome(model, inputs):
    model.zero_grad()
    result = torch.cat([x.flatten() for x in model(**inputs, return_dict=False)[0]])
    result.sin().sum().backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return result.detach(), torch.cat(gradients)


def assert_near(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def launches(model, inputs):
    with torch.no_grad(), _launch.forced() as plans:
        model(**inputs)
    return len(plans)


@pytest.mark.parametrize("make", [unet, vae, wan_vae, flux, qwen_image, z_image])
def test_results_and_gradients(make):
    model, inputs, layers = build(make)
    want = outcome(model, inputs)
    foveate.diffusers.enable(model)
    with _launch.forced() as plans:
        assert_near(outcome(model, inputs), want)
    assert len(plans) == 2 * layers
    with PyTorchAttention() as theirs:
        launches(model, inputs)
    assert theirs.calls == 0

    foveate.diffusers.disable(model)
    with PyTorchAttention() as theirs:
        assert launches(model, inputs) == 0
    assert theirs.calls == layers
    assert not any("forward" in vars(x) or x._forward_pre_hooks for x in model.modules())


@pytest.mark.parametrize("make", [unet, flux])
def test_checkpointed_layers_run_again_on_foveate(make):
    model, inputs, layers = build(make)
    want = outcome(model, inputs)
    foveate.diffusers.enable(model)
    model.enable_gradient_checkpointing()
    with _launch.forced() as plans:
        assert_near(outcome(model, inputs), want)
    assert len(plans) > 2 * layers


def wan_block():
    """The dispatcher, in the smallest model that checkpoints."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8}
    model = diffusers.WanTransformer3DModel(num_layers=1, in_channels=4, freq_dim=8, **sizes)
    inputs = {"hidden_states": torch.randn(1, 4, 1, 4, 4), "timestep": torch.tensor([3])}
    return model, inputs | {"encoder_hidden_states": torch.randn(1, 6, 8)}, 2


def vae_block():
    """An older processor."""
    model = vae()[0].decoder.mid_block
    return model, {"hidden_states": torch.randn(2, 16, 3, 3)}, 1


@pytest.mark.parametrize("make", [vae_block, wan_block])
def test_it_compiles_to_one_graph(make):
    model, inputs, layers = build(make)
    want = model(**inputs)[0]
    foveate.diffusers.enable(model)
    if make is wan_block:
        model.enable_gradient_checkpointing()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with _launch.forced() as plans:
        assert_near([compiled(**inputs)[0]], [want])
    assert len(plans) == layers


def test_a_pipeline():
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    others = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionPipeline(
        vae=build(vae)[0],
        unet=build(unet)[0],
        scheduler=scheduler,
        requires_safety_checker=False,
        **others,
    )
    pipeline.set_progress_bar_config(disable=True)
    inputs = {"prompt_embeds": torch.randn(1, 6, 8), "latents": torch.randn(1, 4, 8, 8)}
    inputs |= {"guidance_scale": 1, "num_inference_steps": 2, "output_type": "pt"}
    want = pipeline(**inputs).images
    foveate.diffusers.enable(pipeline)
    foveate.diffusers.enable(pipeline)
    assert_near([pipeline(**inputs).images], [want])
    assert launches(pipeline, inputs) == 2 * 4 + 1
    foveate.diffusers.disable(pipeline.vae)
    assert launches(pipeline, inputs) == 2 * 4
    pipeline.fuse_qkv_projections(vae=False)  # It replaces the processors.
    assert launches(pipeline, inputs) == 2 * 4


def test_it_replaces_a_chosen_back_end_until_it_is_disabled():
    model, inputs, layers = build(flux)
    model.set_attention_backend("_native_math")
    foveate.diffusers.enable(model)
    foveate.diffusers.enable(model)
    assert launches(model, inputs) == layers
    assert {x._attention_backend for x in model.attn_processors.values()} == {"native"}
    foveate.diffusers.disable(model)
    assert {x._attention_backend for x in model.attn_processors.values()} == {"_native_math"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_uses_its_own_weights(duplicate):
    model, inputs, layers = build(vae)
    want = outcome(model, inputs)
    foveate.diffusers.enable(model)
    other = duplicate(model)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert_near(outcome(other, inputs), want)
    assert launches(other, inputs) == layers


@pytest.mark.parametrize("hook_first", [True, False])
def test_skip_layer_guidance_still_skips(hook_first):
    model, inputs, layers = build(unet)
    blocks = "mid_block.attentions.0.transformer_blocks"
    skip = diffusers.LayerSkipConfig(
        [0], blocks, skip_attention=False, skip_attention_scores=True, skip_ff=False
    )
    twin = copy.deepcopy(model)
    diffusers.apply_layer_skip(twin, skip)
    steps = [
        lambda: diffusers.apply_layer_skip(model, skip),
        lambda: foveate.diffusers.enable(model),
    ]
    for step in steps if hook_first else reversed(steps):
        step()
    assert_near(outcome(model, inputs)[:1], outcome(twin, inputs)[:1])
    assert launches(model, inputs) == layers - 1
    foveate.diffusers.disable(model)
    assert launches(model, inputs) == 0
    assert_near(outcome(model, inputs)[:1], outcome(twin, inputs)[:1])


def test_layers_out_of_reach_are_named():
    model, inputs, _ = build(unet)
    model.set_attention_slice(1)
    with pytest.warns(UserWarning, match="SlicedAttnProcessor calls neither"):
        foveate.diffusers.enable(model)
    assert launches(model, inputs) == 0

    with pytest.warns(UserWarning, match="SelfAttention1d calls neither"):
        foveate.diffusers.enable(diffusers.models.unets.unet_1d_blocks.SelfAttention1d(8))

    model = build(flux)[0]
    model.set_attention_backend("flex")
    with pytest.warns(UserWarning, match="FluxAttnProcessor gives its block masks"):
        foveate.diffusers.enable(model)
    assert {x._attention_backend for x in model.attn_processors.values()} == {"flex"}


def test_block_masks_still_reach_flex_attention_as_the_default_back_end(monkeypatch):
    from diffusers.models import attention_dispatch
    from diffusers.models.transformers.transformer_kandinsky import Kandinsky5Attention

    layer, inputs = Kandinsky5Attention(8, 8), {"hidden_states": torch.zeros(1, 64, 8)}
    foveate.diffusers.enable(layer)
    assert launches(layer, inputs) == 1
    flex = mock.Mock(return_value=torch.zeros(1, 1, 64, 8))  # The real one compiles for seconds.
    monkeypatch.setattr(attention_dispatch.flex_attention, "flex_attention", flex)
    sparse = {"sparse_params": {"sta_mask": torch.ones(1, 1, dtype=torch.bool), "P": 0.5}}
    with diffusers.attention_backend("flex"):
        assert launches(layer, inputs | sparse) == 0
    assert flex.call_args.kwargs["block_mask"] is not None


def test_a_call_that_no_back_end_serves_says_what_to_do():
    model, inputs, _ = build(vae)
    foveate.diffusers.enable(model.double())
    with pytest.raises((TypeError, NotImplementedError), match=r"float64.*diffusers\.disable"):
        model(inputs["sample"].double())


def test_bad_targets():
    with pytest.raises(TypeError, match="target is a str"):
        foveate.diffusers.enable("flux")
    with pytest.raises(ValueError, match="Linear without an attention layer"):
        foveate.diffusers.enable(torch.nn.Linear(1, 1))


def test_an_untested_release_is_named(monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.99.0")
    with pytest.warns(UserWarning, match=r"0\.99\.0; Foveate is tested with 0\.44\.0"):
        foveate.diffusers.enable(build(vae)[0])
