"""A tiny random model of any of transformers' model types, with every kind of layer that the type has."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tests.hf.models import VOCABULARY

MOST_PARAMETERS = 20_000_000
PAD = 1
# Model types have many names for one size.
NAMES_BY_VALUE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "output_embedding_size input_embedding_size out_hidden_size adapter_in_dim adapter_out_dim adapter_input_size "
    "projector_hidden_size ple_embed_dim hidden_size_global",
    24: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size "
    "mlp_only_intermediate_size projection_intermediate_size feed_forward_size",
    16: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "shared_experts_intermediate_size downsample_hidden_size hc_lowrank",
    8: "head_dim d_kv kv_channels qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim swa_head_dim "
    "linear_head_dim mamba_d_head mamba_head_dim mamba_headdim hidden_size_per_layer_input attention_chunk_size "
    "index_head_dim swa_v_head_dim mamba_chunk_size chunk_size laurel_rank adapter_rank global_head_dim",
    5: "sliding_window sliding_window_size attention_window_size local_attention",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim linear_num_value_heads "
    "linear_num_heads mamba_d_state ssm_state_size state_size rotary_dim floor_scale swa_num_attention_heads "
    "mamba_dt_rank time_step_rank index_topk index_n_heads zero_expert_num index_kpool",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts "
    "linear_num_key_heads n_groups mamba_n_groups mamba_ngroups num_global_key_value_heads swa_num_key_value_heads "
    "hc_count hc_mult hc_sinkhorn_iters o_groups",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    64: "max_position_embeddings n_positions mamba_d_ssm",
}
SIZES = {name: value for value, names in NAMES_BY_VALUE.items() for name in names.split()}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_num_heads": 8, "n_mamba_heads": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
# Budgets so small that the indexers really choose.
QWEN4 = MROPE | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 6}
QWEN4 |= {"indexer_compress_ratio": 3}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
WINDOWED_MLA = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8, "head_dim": 12}
WINDOWED_MLA |= {"qk_nope_head_dim": 8, "v_head_dim": 8}
INDEXED = {
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        **{"num_key_value_heads": 1, "index_topk": 3, "partial_rotary_factor": 0.5},
    },
    "dots3_note_text": {"head_dim": 12, **{f"swa_{name}": size for name, size in WINDOWED_MLA.items()}},
    "glm5_next_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
        **{"indexer_types": ["full", "full", "shared"], "qk_rope_head_dim": 0, "index_kpool": 2},
    },
    "glm_moe_dsa": {"indexer_types": ["full", "shared"]},
    "hy_v4_vl_text": {"qk_rope_head_dim": 8},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["indexed_attention", "sliding_attention", "indexed_attention"],
        **{"kv_source_layers": [0, 1, 0], "index_layers": [0], "mlp_only_layers": [0], "head_dim": 16},
        **{"index_topk": 2, "index_pool_size": 8, "index_compression": 2, "index_num_heads": 2},
        **{"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    },
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        **{"index_n_heads": 2, "index_block_size": 3, "index_topk_blocks": 2},
    },
    "mistral_large4_text": {
        "num_hidden_layers": 3,
        "layer_types": ["indexed_attention"] * 3,
        "mlp_layer_types": ["dense", "sparse", "dense"],
        **{"indexer_types": ["full", "shared", "full"], "no_rope_layers": [1, 1, 0], "kv_source_layers": [0, 0, 2]},
    },
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | NGRAMS,
    "qwen4_exp_text": QWEN4 | NGRAMS,
}
# Sizes that depend on each other in ways that the table does not know.
CHANGES = {
    **INDEXED,
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense", "sparse"]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind, **changes):
    """`kind` is a model type, or a config of full size."""
    full = CONFIG_MAPPING[kind]() if isinstance(kind, str) else kind
    fields = {field.name for field in dataclasses.fields(full)}
    values = {name: vars(full).get(name) for name in fields}
    settings = {name: size for name, size in (SIZES | MAMBA_HEADS).items() if isinstance(values.get(name), int)}
    settings |= {name: SIZES[name] for name in ("num_key_value_heads", "head_dim") if name in fields}
    if "qk_rope_head_dim" in fields:  # MLA expands its latent to every head
        settings |= {"num_key_value_heads": 4} if "num_key_value_heads" in fields else {}
        settings.pop("head_dim", None)

    count = next((values[name] for name in LAYER_COUNTS if isinstance(values.get(name), int)), 0)
    per_layer = {
        name: each for name, each in values.items() if isinstance(each, list | tuple) and len(each) == count > 1
    }
    first_of_kind = {repr([each[layer] for each in per_layer.values()]): layer for layer in reversed(range(count))}
    layers = (sorted(first_of_kind.values())[:4] * 2)[: max(2, min(4, len(first_of_kind)))]
    settings |= {name: len(layers) for name in LAYER_COUNTS if isinstance(values.get(name), int)}
    for name, each in per_layer.items():
        settings[name] = [SIZES.get(name, each[layer]) for layer in layers]

    for name, each in values.items():
        if isinstance(each, PreTrainedConfig):
            settings[name] = tiny_config(each, **changes.pop(name, {}))
        elif name.endswith(("dropout", "pdrop", "dropout_prob", "layerdrop", "jitter_noise")) and each:
            settings[name] = 0.0
    special = {"pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 0, "is_decoder": True}
    settings |= {name: each for name, each in special.items() if name in fields}
    if "mrope_section" in (values.get("rope_parameters") or {}):
        settings |= MROPE
    return type(full)(**settings | CHANGES.get(full.model_type, {}) | changes)


def tiny_model(kind, auto=AutoModelForCausalLM, attention=None, **changes):
    """Its weights are large enough that attention is far from uniform, and no gate is left at zero."""
    config, options = tiny_config(kind, **changes), {"attn_implementation": attention, "dtype": torch.float32}
    with torch.device("meta"):
        if auto.from_config(config, **options).num_parameters() > MOST_PARAMETERS:
            raise ValueError(f"{kind} has sizes that tiny_config does not know")
    torch.manual_seed(0)
    model = auto.from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # DeepSeek V4's experts by token id
                table.copy_(torch.rand(len(table), 4).argsort()[:, : table.shape[1]])
    return model
