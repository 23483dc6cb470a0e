"""Tiny forms of diffusers' transformers, each with the arguments of one call. No length divides by two ranks."""

import importlib
import inspect

import diffusers
import torch

BATCH, TEXT, WIDTH, FEATURES, CHANNELS = 2, 7, 32, 12, 4
AXES = (4, 6, 6)
# Each class takes those that it has a parameter for.
SMALL = {
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_heads", "n_kv_heads", "num_kv_heads", "dit_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_key_value_attention_heads", "num_cross_attention_heads"], 2),
    **dict.fromkeys(["num_layers", "num_single_layers", "n_layers", "depth", "num_hidden_layers", "dit_depth"], 2),
    **dict.fromkeys(["num_mmdit_layers", "num_single_dit_layers", "num_visual_blocks", "mmdit_layers"], 2),
    **dict.fromkeys(["num_refiner_layers", "n_refiner_layers", "num_text_blocks"], 1),
    **dict.fromkeys(["attention_head_dim", "head_dim", "cross_attention_head_dim"], 16),
    **dict.fromkeys(["hidden_size", "dim", "model_dim", "cross_attention_dim", "caption_projection_dim"], WIDTH),
    **dict.fromkeys(["embed_dim", "dit_dim"], WIDTH),
    **dict.fromkeys(["ffn_dim", "ff_dim", "intermediate_size", "ffn_hidden_size", "ff_inner_dim"], 40),
    **dict.fromkeys(["text_dim", "text_embed_dim", "joint_attention_dim", "caption_channels"], FEATURES),
    **dict.fromkeys(["pooled_projection_dim", "cap_feat_dim", "context_in_dim", "text_in_dim"], FEATURES),
    **dict.fromkeys(["in_text_dim", "in_text_dim2", "text_embed_2_dim", "image_embed_dim", "text_emb_dim"], FEATURES),
    **dict.fromkeys(["in_channels", "out_channels", "in_visual_dim", "out_visual_dim"], CHANNELS),
    **dict.fromkeys(["time_embed_dim", "freq_dim", "time_dim", "condition_dim", "adaln_lora_dim", "adaln_dim"], 8),
    **dict.fromkeys(
        ["axes_dims_rope", "rope_axes_dim", "axes_dims", "axes_dim_rope", "rope_dim_list", "rope_dim"], AXES
    ),
}
FORMS = {}
CLASSES = vars(importlib.import_module("diffusers.models.transformers"))


def form(class_name, name=None, **settings):
    def register(inputs):
        FORMS[name or class_name.split("Transformer")[0]] = class_name, settings, inputs
        return inputs

    return register


def build(name, **changes):
    """The model, with no weight left at zero, and its inputs: the same in every process."""
    class_name, settings, inputs = FORMS[name]
    kind = CLASSES.get(class_name) or getattr(diffusers, class_name)
    taken = inspect.signature(kind.__init__).parameters
    torch.manual_seed(0)
    model = kind(**{key: value for key, value in SMALL.items() if key in taken} | settings | changes).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.randn_like(weight) * (weight.shape[1:].numel() ** -0.5 if weight.dim() > 1 else 0.5))
    return model, inputs()


def noise(*shape):
    return torch.randn(BATCH, *shape)


def text_mask(length=TEXT):
    return (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()


def call(latents, text=TEXT, features=FEATURES, **more):
    steps = torch.tensor([300.0, 700.0])
    return {"hidden_states": latents, "encoder_hidden_states": noise(text, features), "timestep": steps, **more}


def video(frames=3, height=6, width=10, **more):
    return call(noise(CHANNELS, frames, height, width), **more)


def image(height=6, width=10, **more):
    return call(noise(CHANNELS, height, width), **more)


def packed(tokens=15, axes=3, **more):
    ids = {"img_ids": torch.rand(tokens, axes) * 9, "txt_ids": torch.rand(more.get("text", TEXT), axes) * 9}
    return call(noise(tokens, CHANNELS), **ids, **more) | {"timestep": torch.tensor([0.3, 0.7])}


def residuals(count, tokens=15):
    return [noise(tokens, WIDTH) for _ in range(count)]


def rope(tokens):
    angles = torch.randn(tokens, 8).repeat_interleave(2, 1)
    return angles.cos(), angles.sin()


def masked(inputs, name="encoder_attention_mask"):
    return inputs | {name: text_mask()}


def renamed(inputs, **names):
    return {names.get(name, name): value for name, value in inputs.items() if names.get(name, name)}


def with_clip():
    return video(text=512, encoder_hidden_states_image=noise(5, 6))


def hunyuan(**more):
    return masked(video(pooled_projections=noise(FEATURES), guidance=torch.tensor([3.0, 4.0]), **more))


def flux(**more):
    return packed(pooled_projections=noise(FEATURES), **more)


def qwen(shapes=((1, 3, 5),), **more):
    tokens = sum(frames * height * width for frames, height, width in shapes)
    inputs = call(noise(tokens, CHANNELS), img_shapes=[list(shapes)] * BATCH, **more)
    return masked(inputs, "encoder_hidden_states_mask")


def frames_first(**more):
    return call(noise(3, CHANNELS, 6, 10), **more)


def sizes():
    return dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.tensor([[6.0, 10.0]] * BATCH))


def ltx(**more):
    return masked(call(noise(45, CHANNELS), num_frames=3, height=3, width=5, **more))


WAN, HUNYUAN, FLUX = "WanTransformer3DModel", "HunyuanVideoTransformer3DModel", "FluxTransformer2DModel"
COG, QWEN, COSMOS = "CogVideoXTransformer3DModel", "QwenImageTransformer2DModel", "CosmosTransformer3DModel"
COG_SIZE = {"sample_width": 10, "sample_height": 6, "sample_frames": 9, "max_text_seq_length": TEXT}
CLIP = {"image_dim": 6, "added_kv_proj_dim": WIDTH}

form(WAN)(video)
form(WAN, "Wan, image to video", **CLIP)(with_clip)
form(WAN, "Wan, a timestep per token")(lambda: video(timestep=torch.rand(BATCH, 45) * 999))
form("WanVACETransformer3DModel", vace_layers=[0, 1], vace_in_channels=6)(
    lambda: video(control_hidden_states=noise(6, 2, 6, 10), control_hidden_states_scale=torch.tensor([0.5, 2.0]))
)
form(HUNYUAN)(hunyuan)
form(HUNYUAN, "HunyuanVideo, token replace", image_condition_type="token_replace")(hunyuan)
form(COG, **COG_SIZE)(frames_first)
form(COG, "CogVideoX, rotary", use_rotary_positional_embeddings=True, ofs_embed_dim=8, **COG_SIZE)(
    lambda: frames_first(image_rotary_emb=rope(45), ofs=torch.tensor([2.0]))
)
form("LTXVideoTransformer3DModel")(ltx)
form("LTXVideoTransformer3DModel", "LTXVideo, image to video")(lambda: ltx(timestep=torch.rand(BATCH, 45) * 999))
form(FLUX)(flux)
form(FLUX, "Flux, ControlNet residuals")(
    lambda: flux(controlnet_block_samples=residuals(1), controlnet_single_block_samples=residuals(2))
)
form("FluxControlNetModel", "Flux's ControlNet")(lambda: flux(controlnet_cond=noise(15, CHANNELS)))
form(QWEN)(lambda: qwen(controlnet_block_samples=residuals(2)))
form(QWEN, "QwenImage, edit", zero_cond_t=True)(lambda: qwen(((1, 3, 5), (1, 2, 3))))
form("SD3Transformer2DModel", sample_size=16, pos_embed_max_size=8, dual_attention_layers=(0,), qk_norm="rms_norm")(
    lambda: image(pooled_projections=noise(FEATURES), block_controlnet_hidden_states=residuals(1))
)
form(COSMOS, max_size=(4, 16, 16), concat_padding_mask=False)(lambda: video(attention_mask=text_mask().bool()))
form(
    COSMOS,
    "Cosmos, video to world",
    max_size=(4, 16, 16),
    concat_padding_mask=False,
    in_channels=5,
    controlnet_block_every_n=1,
)(
    lambda: video(
        timestep=torch.rand(BATCH, 1, 3, 1, 1),
        condition_mask=noise(1, 3, 6, 10),
        block_controlnet_hidden_states=residuals(2, 45),
    )
)
NAMED = list(FORMS)
