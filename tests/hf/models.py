"""Small random models, batches, and the comparison with stock transformers on one process."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ringattn_nn import hf

VOCABULARY = 61
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,  # large enough that attention is far from uniform
}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
ONE_LAYER = {"num_hidden_layers": 1}  # for what happens round the layers; it saves a third of the time
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {},
    "gemma2": {
        "sliding_window": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 5,
    },
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 3, "num_experts_per_tok": 2},
}
NEED_EAGER = ("gemma2", "gpt_oss")
TOLERANCE = 1e-5


def make_model(family="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SHAPE | FAMILIES.get(family, {}) | changes))
    options = {"attn_implementation": "eager"} if family in NEED_EAGER else {}
    return AutoModelForCausalLM.from_config(config, **options)


def tokens(*shape, seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def plain_batch(rows=2, length=16):
    return {"input_ids": tokens(rows, length), "labels": tokens(rows, length)}


def padded_batch(length=15):
    """One row padded on the left and one on the right. The labels are left unmasked."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    return plain_batch(2, length) | {"attention_mask": mask}


def gradient_of(model):
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    return torch.cat([gradient.flatten().float() for gradient in gradients])


def relative_error(value, expected):
    return ((value - expected).norm() / expected.norm()).item()


def stock_result(model, *batches):
    """Loss and gradient of a copy of the model, over the labels of all the batches."""
    model = copy.deepcopy(model)
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    loss = sum(model(**batch, use_cache=False, num_items_in_batch=count).loss for batch in batches)
    loss.backward()
    return loss.detach(), gradient_of(model)


def sharded_result(model, batch, config, layout="zigzag", **options):
    model = hf.enable(copy.deepcopy(model), config, **options)
    local = hf.shard_batch(batch, config, layout=layout)
    assert config.size == 1 or 0 < (local["sp_plan"].indices >= 0).sum() < local["sp_plan"].seq_len
    loss = model(**local).loss
    loss.backward()
    return config.all_reduce(loss.detach().reshape(1))[0], config.all_reduce(gradient_of(model))


def assert_same(result, expected, tolerance=TOLERANCE):
    errors = [relative_error(value, wanted) for value, wanted in zip(result, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors


def assert_exact(model, batch, config, **options):
    assert_same(sharded_result(model, batch, config, **options), stock_result(model, batch))
