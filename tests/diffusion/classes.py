"""Tiny forms of the rest of diffusers' transformers. Importing this adds them to `tiny.FORMS`."""

import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed, get_2d_rotary_pos_embed_lumina

from tests.diffusion.tiny import (
    AXES,
    BATCH,
    CHANNELS,
    CLIP,
    COG_SIZE,
    FEATURES,
    FORMS,
    TEXT,
    WIDTH,
    call,
    form,
    frames_first,
    hunyuan,
    image,
    ltx,
    masked,
    noise,
    packed,
    qwen,
    renamed,
    rope,
    sizes,
    text_mask,
    video,
    with_clip,
)

form("AceStepTransformer1DModel", in_channels=12, audio_acoustic_hidden_dim=4, sliding_window=4)(
    lambda: call(noise(30, 4), features=WIDTH, timestep_r=torch.tensor([0.1, 0.2]), context_latents=noise(30, 8))
)
form("AllegroTransformer3DModel", sample_height=6, sample_width=10, sample_frames=3)(
    lambda: masked(video(attention_mask=torch.ones(BATCH, 3, 6, 10)))
)
form("AnyFlowTransformer3DModel")(lambda: frames_first(timestep=torch.rand(BATCH, 3), r_timestep=torch.rand(BATCH, 3)))
form("AuraFlowTransformer2DModel", sample_size=16, pos_embed_max_size=64)(image)
form("BriaTransformer2DModel", pooled_projection_dim=None)(packed)
form("BriaFiboTransformer2DModel", text_encoder_dim=6)(
    lambda: packed(text_encoder_layers=[noise(TEXT, 6) for _ in range(4)])
)
CHROMA = {"approximator_hidden_dim": 8, "approximator_layers": 1}
form("ChromaTransformer2DModel", **CHROMA)(packed)
form("ChromaTransformer2DModel", "Chroma, masked", **CHROMA)(
    lambda: packed(attention_mask=torch.cat([text_mask(), torch.ones(BATCH, 15)], 1).bool())
)
form("ChronoEditTransformer3DModel", **CLIP)(with_clip)
form("CogView3PlusTransformer2DModel", pos_embed_max_size=8)(lambda: image(**sizes()))
form("CogView4Transformer2DModel", rope_axes_dim=(8, 8))(lambda: image(**sizes()))
form("ConsisIDTransformer3DModel", use_rotary_positional_embeddings=True, **COG_SIZE)(
    lambda: frames_first(image_rotary_emb=rope(45))
)
form("DiTTransformer2DModel", sample_size=10)(
    lambda: {"hidden_states": noise(4, 10, 10), "timestep": torch.tensor([3, 7]), "class_labels": torch.tensor([1, 2])}
)
form("EasyAnimateTransformer3DModel", patch_size=2)(video)
form("ErnieImageTransformer2DModel")(
    lambda: renamed(image(3, 5, text_lens=torch.tensor([TEXT, 4])), encoder_hidden_states="text_bth")
)
form("Flux2Transformer2DModel", axes_dims_rope=(4,) * 4, guidance_embeds=False)(lambda: packed(axes=4))
form("Flux3Transformer2DModel", axes_dims_rope=(4,) * 4, cond_in_channels=CHANNELS)(lambda: packed(axes=4))
form("GlmImageTransformer2DModel", prior_vq_quantizer_codebook_size=9)(
    lambda: (
        renamed(image(**sizes()), original_size=None)
        | {
            "prior_token_id": torch.randint(9, (BATCH, 15)),
            "prior_token_drop": torch.zeros(BATCH, 15, dtype=torch.bool),
        }
    )
)
form("HeliosTransformer3DModel", guidance_cross_attn=True, is_amplify_history=True)(
    lambda: video(
        2,
        indices_hidden_states=torch.tensor([[3, 4]] * BATCH),
        latents_history_short=noise(CHANNELS, 3, 6, 10),
        indices_latents_history_short=torch.tensor([[0, 1, 2]] * BATCH),
    )
)
form(
    "HiDreamImageTransformer2DModel",
    patch_size=2,
    caption_channels=[FEATURES] * 2,
    axes_dims_rope=AXES,
    max_resolution=(10, 10),
    llama_layers=[0, 1, 0, 1],
)(
    lambda: (
        renamed(image(10, 10), encoder_hidden_states="encoder_hidden_states_t5", timestep="timesteps")
        | {"encoder_hidden_states_llama3": torch.randn(2, BATCH, TEXT, FEATURES), "pooled_embeds": noise(FEATURES)}
    )
)
form(
    "HunyuanDiT2DModel",
    "HunyuanDiT",
    patch_size=2,
    num_layers=4,
    sample_size=10,
    cross_attention_dim=FEATURES,
    cross_attention_dim_t5=8,
    text_len=TEXT,
    text_len_t5=5,
    use_style_cond_and_image_meta_size=False,
)(
    lambda: image(
        text_embedding_mask=text_mask(),
        encoder_hidden_states_t5=noise(5, 8),
        text_embedding_mask_t5=text_mask(5),
        image_rotary_emb=get_2d_rotary_pos_embed(16, ((0, 0), (3, 5)), (3, 5), output_type="pt"),
    )
)
form("HunyuanImageTransformer2DModel", rope_axes_dim=(8, 8), text_embed_2_dim=None)(lambda: masked(image(3, 5)))
form("HunyuanVideo15Transformer3DModel")(
    lambda: (
        masked(video(3, 3, 5, encoder_hidden_states_2=noise(5, FEATURES), image_embeds=noise(3, FEATURES)))
        | {"encoder_attention_mask_2": text_mask(5)}
    )
)
form("HunyuanVideoFramepackTransformer3DModel", has_image_proj=True, image_proj_dim=6, has_clean_x_embedder=True)(
    lambda: hunyuan(
        image_embeds=noise(3, 6),
        indices_latents=torch.arange(3),
        latents_clean=noise(CHANNELS, 2, 6, 10),
        indices_latents_clean=torch.arange(2),
        latents_history_2x=noise(CHANNELS, 2, 6, 10),
        indices_latents_history_2x=torch.arange(2),
        latents_history_4x=noise(CHANNELS, 4, 6, 10),
        indices_latents_history_4x=torch.arange(4),
    )
)
form("Ideogram4Transformer2DModel", llm_features_dim=FEATURES, mrope_section=(4, 2, 2))(
    lambda: call(
        noise(15, CHANNELS),
        text=15,
        position_ids=torch.randint(9, (BATCH, 15, 3)),
        segment_ids=torch.ones(BATCH, 15, dtype=torch.long),
        indicator=torch.tensor([[3] * 5 + [2] * 10] * BATCH),
    )
)
form("JoyImageEditTransformer3DModel")(video)
form("Kandinsky5Transformer3DModel")(
    lambda: call(
        noise(3, 6, 10, CHANNELS),
        pooled_projections=noise(FEATURES),
        visual_rope_pos=[torch.arange(size) for size in (3, 3, 5)],
        text_rope_pos=torch.arange(TEXT),
    )
)
form(
    "Krea2Transformer2DModel",
    text_hidden_dim=8,
    num_text_layers=3,
    text_num_attention_heads=2,
    text_num_key_value_heads=2,
    text_intermediate_size=8,
    num_key_value_heads=1,
)(
    lambda: (
        call(noise(14, CHANNELS), position_ids=torch.randint(9, (TEXT + 14, 3)))
        | {"encoder_hidden_states": noise(TEXT, 3, 8), "encoder_attention_mask": text_mask().bool()}
    )
)
form(
    "LatteTransformer3DModel",
    sample_size=10,
    patch_size=2,
    norm_type="ada_norm_single",
    num_embeds_ada_norm=1000,
    video_length=3,
)(lambda: video(3, 10, 10))
form("LongCatAudioDiTTransformer", dit_text_dim=FEATURES, latent_dim=CHANNELS)(
    lambda: call(noise(15, CHANNELS), encoder_attention_mask=text_mask().bool(), attention_mask=text_mask(15).bool())
)
form("LongCatImageTransformer2DModel")(packed)
form(
    "LTX2VideoTransformer3DModel",
    audio_in_channels=4,
    audio_out_channels=4,
    audio_num_attention_heads=2,
    audio_attention_head_dim=4,
    audio_cross_attention_dim=8,
)(lambda: ltx(audio_hidden_states=noise(9, 4), audio_encoder_hidden_states=noise(TEXT, FEATURES), audio_num_frames=9))
form("Lumina2Transformer2DModel", multiple_of=8, axes_lens=(32, 16, 16))(lambda: masked(image()))
form("LuminaNextDiT2DModel", "LuminaNext", multiple_of=8, cross_attention_dim=FEATURES)(
    lambda: (
        masked(image(image_rotary_emb=get_2d_rotary_pos_embed_lumina(16, 8, 8)), "encoder_mask")
        | {"cross_attention_kwargs": {}}
    )
)
form("MiniMaxMusic3Transformer1DModel", rotary_dim=8)(lambda: call(noise(CHANNELS, 14), text=14, features=8))
form("MochiTransformer3DModel", text_embed_dim=16, pooled_projection_dim=16)(lambda: masked(video(features=16)))
form("MotifVideoTransformer3DModel", image_embed_dim=None)(lambda: masked(video()))
form(
    "NucleusMoEImageTransformer2DModel",
    num_layers=5,
    attention_head_dim=64,
    axes_dims_rope=(16, 24, 24),
    num_experts=4,
    moe_intermediate_dim=8,
    capacity_factors=2.0,
)(lambda: qwen() | {"img_shapes": [(1, 3, 5)] * BATCH})
form("OvisImageTransformer2DModel")(packed)
form("PAN2Transformer3DModel")(video)
form("PixArtTransformer2DModel", sample_size=10, use_additional_conditions=False)(lambda: masked(image()))
form("PRXTransformer2DModel", axes_dim=[8, 8])(lambda: image(attention_mask=text_mask().bool()))
form("SanaTransformer2DModel", sample_size=8)(lambda: masked(image(3, 5)))
form("SanaVideoTransformer3DModel")(lambda: masked(video()))
form("SkyReelsV2Transformer3DModel")(video)
form("SkyReelsV2Transformer3DModel", "SkyReelsV2, causal", num_frame_per_block=2)(
    lambda: video(4, timestep=torch.rand(BATCH, 4) * 999, enable_diffusion_forcing=True)
)
form(
    "StableAudioDiTModel", "StableAudio", time_proj_dim=8, global_states_input_dim=6, cross_attention_input_dim=FEATURES
)(
    lambda: call(
        noise(CHANNELS, 14), global_hidden_states=noise(1, 6), rotary_embedding=tuple(x[:, :8] for x in rope(15))
    )
)
form(
    "Transformer2DModel",
    "Transformer2D",
    in_channels=8,
    out_channels=8,
    norm_num_groups=2,
    cross_attention_dim=FEATURES,
)(lambda: call(noise(8, 3, 5)))
form("ZImageTransformer2DModel", axes_lens=[64, 16, 16])(
    lambda: {
        "x": [torch.randn(CHANNELS, 1, 6, 10), torch.randn(CHANNELS, 1, 14, 10)],
        "t": torch.tensor([0.3, 0.7]),
        "cap_feats": [torch.randn(TEXT, FEATURES), torch.randn(4, FEATURES)],
    }
)


def one_sequence(**indices):
    """MiniMax's prompt, video and sound, with the places of each in one sequence of 27 tokens."""
    places = {"text_indices": torch.arange(TEXT), "position_ids": torch.rand(27, 3) * 9, "timestep": torch.rand(2)}
    kinds = {"timestep_indices": torch.randint(2, (27,)), "token_tags": torch.randint(3, (27,))}
    return call(noise(len(next(iter(indices.values()))), 4 * CHANNELS)) | places | kinds | indices


MINIMAX = {"rope_freq_dim": 2, "time_embed_hidden_dim": 8}
form("MiniMaxH3Transformer3DModel", audio_in_channels=4, **MINIMAX)(
    lambda: one_sequence(
        video_indices=torch.arange(7, 22), audio_indices=torch.arange(22, 27), audio_hidden_states=noise(5, 4)
    )
)
form("MiniMaxH3ImageTransformer2DModel", **MINIMAX)(
    lambda: one_sequence(image_indices=torch.arange(7, 27), pdd_step_index=1)
)
form(
    "Cosmos3OmniTransformer",
    latent_channel=4,
    patch_latent_dim=16,
    vocab_size=9,
    num_key_value_heads=1,
    rope_axes_dim=[4, 2, 2],
)(
    lambda: {
        "input_ids": torch.randint(9, (TEXT,)),
        "text_indexes": torch.arange(TEXT),
        "position_ids": torch.randint(9, (3, TEXT + 45)),
        "und_len": TEXT,
        "sequence_length": TEXT + 45,
        "vision_tokens": [torch.randn(1, CHANNELS, 3, 6, 10)],
        "vision_token_shapes": [(3, 3, 5)],
        "vision_sequence_indexes": torch.arange(45) + TEXT,
        "vision_mse_loss_indexes": torch.arange(45) + TEXT,
        "vision_timesteps": torch.rand(45) * 999,
        "vision_noisy_frame_indexes": [torch.arange(3)],
    }
)
form(
    "WanAnimateTransformer3DModel",
    in_channels=12,
    latent_channels=4,
    image_dim=None,
    motion_encoder_channel_sizes={"4": 4, "8": 4},
    motion_encoder_size=8,
    motion_style_dim=4,
    motion_dim=2,
    motion_encoder_dim=4,
    face_encoder_hidden_dim=4,
    face_encoder_num_heads=2,
    inject_face_latents_blocks=2,
)(lambda: call(noise(12, 3, 6, 10), pose_hidden_states=noise(4, 2, 6, 10), face_pixel_values=noise(3, 5, 8, 8)))
form(
    "OmniGenTransformer2DModel",
    vocab_size=9,
    pad_token_id=0,
    pos_embed_max_size=8,
    rope_scaling={"long_factor": [1.0] * 8, "short_factor": [1.0] * 8, "type": "su"},
)(
    lambda: (
        renamed(image(input_ids=torch.randint(9, (BATCH, TEXT))), encoder_hidden_states=None)
        | {"input_img_latents": [], "input_image_sizes": {}, "position_ids": torch.arange(23).repeat(BATCH, 1)}
        | {
            "attention_mask": (
                torch.arange(23) <= torch.arange(23).clamp(max=8).index_fill(0, torch.arange(8, 23), 22)[:, None]
            )
            .float()
            .repeat(BATCH, 1, 1)
        }
    )
)
form("QwenImage21Transformer2DModel")(
    lambda: call(
        noise(16, CHANNELS),
        img_shapes=[[(1, 4, 4)]] * BATCH,
        img_mask=(torch.arange(TEXT + 4) >= TEXT).repeat(BATCH, 1),
    )
)
form("Kandinsky6Transformer3DModel", visual_cond=False, in_audio_dim=4, out_audio_dim=4)(
    lambda: call(noise(3, 6, 10, CHANNELS), pooled_projections=noise(FEATURES), audio_hidden_states=noise(9, 4))
)
form("JoyImageEditPlusTransformer3DModel")(
    lambda: masked(
        call(noise(15, CHANNELS, 1, 2, 2), shape_list=[[(1, 3, 5)], [(1, 2, 3), (1, 2, 2)]]),
        "encoder_hidden_states_mask",
    )
)
form("PriorTransformer", embedding_dim=FEATURES, num_embeddings=TEXT)(
    lambda: call(noise(FEATURES), proj_embedding=noise(FEATURES), attention_mask=text_mask())
)
form("TransformerTemporalModel", "Temporal", in_channels=8, norm_num_groups=2, cross_attention_dim=None)(
    lambda: {"hidden_states": torch.randn(5, 8, 2, 2), "num_frames": 5}
)
form("T5FilmDecoder", input_dims=4, targets_length=15, d_model=WIDTH, d_kv=16, d_ff=8)(
    lambda: {
        "encodings_and_masks": [(noise(TEXT, WIDTH), text_mask())],
        "decoder_input_tokens": noise(15, 4),
        "decoder_noise_time": torch.rand(BATCH),
    }
)
form("DreamLiteTransformer2DModel", in_channels=8, out_channels=8, norm_num_groups=2, cross_attention_dim=FEATURES)(
    lambda: call(noise(8, 3, 5))
)
form(
    "StableAudio3DiTModel",
    io_channels=4,
    cond_token_dim=FEATURES,
    global_cond_dim=6,
    num_memory_tokens=3,
    embed_dim=128,
)(lambda: masked(call(noise(CHANNELS, 14), global_hidden_states=noise(6))))
form("Ideogram46Transformer2DModel", llm_features_dim=FEATURES, mrope_section=(4, 2, 2))(FORMS["Ideogram4"][2])
form("MiniMaxMusic3RVQDepthDecoder")(lambda: {"inputs_embeds": noise(7, WIDTH)})
form(
    "BriaFibo2Transformer2DModel", injection_layer_ids=(0,), min_num_gist_tokens=4, max_num_gist_tokens=4, gist_step=2
)(lambda: image(encoder_hidden_states=noise(2, TEXT, FEATURES), encoder_attention_mask=text_mask().bool()))
form(
    "SanaWMLTX2RefinerTransformer3DModel",
    audio_num_attention_heads=2,
    audio_attention_head_dim=4,
    audio_cross_attention_dim=8,
)(lambda: masked(call(noise(15, CHANNELS), video_rotary_emb=(noise(15, WIDTH), noise(15, WIDTH)))))
