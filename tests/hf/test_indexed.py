"""Models whose indexers choose each query's keys, against the stock model on one process."""

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.layers import indexers
from tests.hf import references
from tests.hf.models import assert_same
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.test_batches import assert_as_stock
from tests.hf.tiny import PAD, tiny_model
from tests.support.ranks import config_of, group_of
from tests.support.sweeps import only

pytestmark = pytest.mark.skipif(
    not hasattr(masking_utils, "create_compression_mask"), reason="this transformers has no interface for indexers"
)
ALONE, TOLERANCE = ra.SPConfig(), 5e-5
# Pooled index keys and n-grams; indices that later layers reuse; sinks; a choice for each group of heads; attention's
# own keys, and a pool that is handed on; pooled keys beside a window.
KINDS = ["qwen4_moe_text", "glm_moe_dsa", "hy_v4", "minimax_m3_vl_text", "kolibri1_1", "deepseek_v4"]
LORA = {
    "r": 2,
    "target_modules": r".*\.(q_proj|q_b_proj|wq_b|index_qk_proj|kv_proj|o_proj)",
    "init_lora_weights": False,
}


def padded(kind):
    """On both sides and inside. Kolibri takes padding on the left alone."""
    batch = references.left_padded()[0]
    if kind != "kolibri1_1":
        batch["attention_mask"][0, 9] = batch["attention_mask"][1, -4:] = 0
    return batch


def trains_as_stock(kind, degrees, layout, attention=None):
    if config := group_of(*degrees):
        stock = tiny_model(kind, attention=attention).train()
        model = enabled_copy(stock, config)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(indexers, "SCORES_AT_ONCE", 200)  # a few queries at a time
            assert_as_stock(stock, model, padded(kind), layout, config)
            batch, alone = references.packed()
            found = sharded_loss_and_gradient(model, batch, config, layout)
        assert_same(found, stock_loss_and_gradient(stock, alone), TOLERANCE)


PLACEMENTS = [((2, 1), "striped"), ((2, 2), "auto"), ((1, 2), "contiguous"), ((3, 1), "zigzag")]
CASES = [(kind, *placement) for kind in KINDS for placement in PLACEMENTS]


@pytest.mark.parametrize(("kind", "degrees", "layout"), only(CASES[:1], CASES), ids=str)
def test_padded_and_packed(pool_for, kind, degrees, layout):
    pool_for(degrees).run(trains_as_stock, kind, degrees, layout)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["qwen4_text", "deepseek_v32", "minimax_m3_vl_text"])
def test_under_eager_attention(pair, kind):
    pair.run(trains_as_stock, kind, (2, 1), "zigzag", "eager")


@pytest.mark.parametrize("kind", only(["kolibri1_1"], KINDS))
def test_a_gpus_indexer_scores_no_key_after_its_last_query(kind, monkeypatch):
    heads = {name: 32 for name in ("indexer_n_heads", "index_n_heads") if hasattr(tiny_model(kind).config, name)}
    stock = tiny_model(kind, **{} if "minimax" in kind else heads).train()  # so that no two scores are equal
    monkeypatch.setattr(indexers, "breaks_ties_by_length", lambda device: False)
    monkeypatch.setattr(indexers, "SCORES_AT_ONCE", 200)
    for batch, calls in (references.left_padded(), references.packed()):
        found = sharded_loss_and_gradient(enabled_copy(stock, ALONE), batch, ALONE)
        assert_same(found, stock_loss_and_gradient(stock, calls), TOLERANCE)


def generates_as_stock(kind, degrees):
    """Then comes a turn that goes on, and one that takes tokens back."""
    if config := group_of(*degrees):
        stock, cache = tiny_model(kind).eval(), hf.ShardedCache(config)
        model, options = enabled_copy(stock, config), references.GREEDY | {"pad_token_id": PAD, "eos_token_id": None}
        ids = references.prompt()["input_ids"]
        for kept, chunk_size in ((18, 6), (11, None), (0, 4)):
            prompt = {
                "input_ids": ids,
                "attention_mask": (torch.arange(ids.shape[1]) >= torch.tensor([[5], [0]])).long(),
            }
            found = hf.generate(model, past_key_values=cache, prefill_chunk_size=chunk_size, **prompt, **options)
            assert references.generation_error(found, stock.generate(**prompt, **options)) <= TOLERANCE
            ids = torch.cat([found.sequences[:, :kept], text(2, 5, seed=kept)], 1)


CASES = [(kind, degrees) for kind in KINDS for degrees in ((2, 1), (1, 3))]


@pytest.mark.parametrize(
    ("kind", "degrees"), only([("deepseek_v4", (2, 1)), ("minimax_m3_vl_text", (2, 1))], CASES), ids=str
)
def test_generating(pool_for, kind, degrees):
    pool_for(degrees).run(generates_as_stock, kind, degrees)


def with_every_option(kind, reentrant):
    config = config_of(2)
    stock = peft.get_peft_model(tiny_model(kind).train(), peft.LoraConfig(**LORA))
    model = enabled_copy(stock, config, chunked_loss=True, keep_attention=True, mlp_slice=12)
    inner = model.get_base_model()
    inner.activation_checkpointing_enable({"use_reentrant": reentrant})
    inner.enable_input_require_grads()
    for module in (*inner.model.layers, model):
        fully_shard(module)
    batch, calls = references.packed()
    loss = model(**hf.shard_batch(batch, config)).loss
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(indexers.Indexer, "choose")  # keep_attention has kept the indices
        hf.backward(loss, averaged_over=2)
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    parts = (torch.zeros(weight.shape) if weight.grad is None else weight.grad.full_tensor() for weight in trained)
    assert_same([torch.cat([part.flatten() for part in parts])], stock_loss_and_gradient(stock, calls)[1:], TOLERANCE)


CASES = [(kind, reentrant) for kind in ("qwen4_text", *KINDS) for reentrant in (False, True)]


@pytest.mark.parametrize(("kind", "reentrant"), only(CASES[:1], CASES))
def test_with_lora_checkpointing_keep_attention_slices_and_fsdp(pair, kind, reentrant):
    pair.run(with_every_option, kind, reentrant)


@pytest.mark.parametrize("kind", only(["minimax_m3_vl_text"], KINDS))
def test_a_call_that_is_not_sharded_is_as_before(kind):
    stock, batch = tiny_model(kind).eval(), padded(kind)
    assert torch.equal(enabled_copy(stock, ALONE)(**batch).logits, stock(**batch).logits)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = (value for value in tree_leaves(result) if isinstance(value, torch.Tensor))
        sizes = (tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in tensors)
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("kind", only(["glm_moe_dsa"], KINDS))
def test_nothing_has_an_entry_for_every_query_and_key(kind, monkeypatch):
    length = 2560  # the bound must pass the kernels' scratch, which is 1.2 MB at any length with AVX-512
    model, ids = enabled_copy(tiny_model(kind).train(), ALONE, chunked_loss=True), text(1, length)
    monkeypatch.setattr(indexers, "SCORES_AT_ONCE", 2**19)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # the CPU kernels' scratch grows with the threads
    model(**hf.shard_batch(references.plain()[0], ALONE))  # the probe
    with LargestTensor() as largest:
        model(**hf.shard_batch({"input_ids": ids, "labels": ids}, ALONE)).loss.backward()
    assert largest.elements <= length * length / 4


def test_what_an_indexer_cannot_take_is_refused_by_name():
    model, batch = enabled_copy(tiny_model("kolibri1_1"), ALONE), padded("any other")
    with pytest.raises(ValueError, match="padded on the left"):
        model(**hf.shard_batch(batch, ALONE))
    with pytest.raises(ValueError, match="indexer takes no 4D attention_mask"):
        model(**hf.shard_batch(batch | {"attention_mask": torch.ones(1, 1, 19, 19).bool()}, ALONE))
    model = tiny_model("deepseek_v4")
    model.model.layers[1].self_attn.compressor.rotary_emb.rope_type["compress"] = "dynamic"
    with pytest.raises(ValueError, match="no RoPE that depends on the length"):
        hf.enable(model, ALONE)(**hf.shard_batch(batch, ALONE))


def test_an_indexer_whose_tokens_meet_before_its_keys_is_refused():
    model = tiny_model("glm_moe_dsa")
    model.model.layers[0].self_attn.indexer.wk.register_forward_hook(lambda _, args, keys: keys.cumsum(1))
    with pytest.raises(ValueError, match="indexer mixes tokens"):
        hf.enable(model, ALONE)(**hf.shard_batch(references.plain()[0], ALONE))
