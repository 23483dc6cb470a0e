"""What needs no second rank: unsharded calls, refusals and the chunked loss."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import (
    FAMILIES,
    VOCABULARY,
    assert_exact,
    assert_same,
    make_model,
    padded_batch,
    plain_batch,
    relative_error,
    sharded_result,
    stock_result,
    tokens,
)

ALONE = ra.SPConfig()


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_plan_it_is_the_stock_model(family):
    stock = make_model(family).eval()
    model = hf.enable(copy.deepcopy(stock), ALONE, chunked_loss=True)
    holes = padded_batch()
    holes["attention_mask"][1, 4] = 0
    packed = plain_batch(1, 6) | {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}
    dense = plain_batch(1, 6) | {"attention_mask": torch.zeros(1, 1, 6, 6)}
    for batch in (holes, packed, dense):
        assert torch.equal(model(**batch).logits, stock(**batch).logits)
    prompt = {"input_ids": tokens(2, 5), "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5])}
    for cache in (None, "static"):
        options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache, "pad_token_id": 0}
        assert torch.equal(model.generate(**prompt, **options), stock.generate(**prompt, **options))


def test_disable_leaves_no_trace():
    model = make_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0})

    def traces():
        return [(sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    before = traces()
    for _ in range(2):
        hf.enable(model, ALONE, chunked_loss=True, mlp_slice=4)
    model(**hf.shard_batch(plain_batch(), ALONE))
    hf.disable(hf.disable(model))
    assert traces() == before
    assert model.config._attn_implementation == "sdpa"


def test_a_model_that_is_not_enabled_refuses_a_sharded_batch():
    config = make_model().config
    enabled, other = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    hf.enable(enabled, ALONE)
    for model in (other, make_model("gemma2")):
        with pytest.raises((ValueError, AttributeError), match=r"hf\.enable"):
            model(**hf.shard_batch(plain_batch(), ALONE))


def test_a_copy_of_an_enabled_model_is_its_own():
    model = hf.enable(make_model(), ALONE, chunked_loss=True, mlp_slice=4)
    twin = copy.deepcopy(model)
    hf.disable(model)
    twin(**hf.shard_batch(plain_batch(), ALONE)).loss.backward()
    assert all(p.grad is None for p in model.parameters()) and all(p.grad is not None for p in twin.parameters())


def test_a_checkpoint_holds_nothing_of_ours(tmp_path):
    model = hf.enable(make_model(), ALONE, chunked_loss=True, mlp_slice=4)
    model.save_pretrained(tmp_path)
    assert not any(b"ringattn" in file.read_bytes() for file in tmp_path.iterdir())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens(1, 4)).logits, model(tokens(1, 4)).logits)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: make_model("gemma2", output_attentions=True), "output_attentions"),
        (lambda: AutoModel.from_config(AutoConfig.for_model("t5")), "encoder-decoder"),
        (lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom")), "AttentionInterface"),
    ],
)
def test_enable_refuses_by_name(make, cause):
    with torch.device("meta"):
        model = make()
    with pytest.raises(ValueError, match=cause):
        hf.enable(model, ALONE)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"pixel_values": torch.zeros(2, 3, 4, 4)}, "pixel_values"),
        ({"labels": torch.zeros(2, dtype=torch.long)}, "labels"),
        ({"attention_mask": torch.zeros(2, 1, 16, 16)}, "4D"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"position_ids": None}, "position_ids"),
        ({"shift_labels": None}, "shift_labels"),
        ({"encoder_hidden_states": torch.zeros(2, 16, 32)}, "cross-attention"),
    ],
)
def test_a_sharded_call_refuses_by_name(extra, cause):
    with pytest.raises(ValueError, match=cause):
        hf.enable(make_model("gpt_oss"), ALONE)(**hf.shard_batch(plain_batch(), ALONE) | extra)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"attention_mask": torch.ones(2, 1, 16, 16)}, "added to the scores"),
        ({"attention_mask": torch.zeros(2, 1, 16, 15)}, r"4D.*\[2, 1, 16, 16\]"),
        ({"attention_mask": torch.zeros(2, 16)}, "additive"),
        ({"attention_mask": torch.ones(2, 15)}, r"attention_mask.*\[2, 16\].*\[2, 15\]"),
        ({"labels": torch.zeros(2, 15, dtype=torch.long)}, "labels"),
        ({"input_ids": None}, "one of input_ids and inputs_embeds"),
        ({"input_ids": [[1, 2]]}, "input_ids.*a list"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 30])}, "cu_seq_lens_q"),
        ({"logits_to_keep": 1}, "logits_to_keep"),
    ],
)
def test_shard_batch_refuses_by_name(extra, cause):
    with pytest.raises(ValueError, match=cause):
        hf.shard_batch(plain_batch() | extra, ALONE)


@pytest.mark.parametrize("chunked_loss", [False, True])
def test_a_batch_with_no_target_has_loss_zero(chunked_loss):
    batch = plain_batch() | {"labels": torch.full((2, 16), -100)}
    loss, gradient = sharded_result(make_model(), batch, ALONE, chunked_loss=chunked_loss)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("family", "changes"), [("granite", {"logits_scaling": 3.0}), ("cohere", {"logit_scale": 0.3}), ("phi", {})]
)
def test_chunked_loss_with_scaled_logits_or_a_bias(family, changes):
    assert_exact(make_model(family, **changes), padded_batch(), ALONE, chunked_loss=True)


def test_learned_positions():
    assert_exact(make_model("gpt2").eval(), padded_batch(), ALONE, chunked_loss=True)


def test_chunked_loss_refuses_what_it_would_get_wrong():
    model = make_model()
    model.loss_function = lambda *args, **kwargs: 0
    with pytest.raises(ValueError, match="loss_function"):
        hf.enable(model, ALONE, chunked_loss=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunked_loss_in_16_bits_is_as_close_as_stock(dtype):
    _, exact = stock_result(make_model("gemma2"), padded_batch())
    model = make_model("gemma2").to(dtype)
    _, stock = stock_result(model, padded_batch())
    _, chunked = sharded_result(model, padded_batch(), ALONE, chunked_loss=True)
    assert relative_error(chunked, exact) <= 2 * relative_error(stock, exact)


def test_chunked_loss_costs_no_extra_product():
    from torch.utils.flop_counter import FlopCounterMode

    def operations(chunked_loss):
        with FlopCounterMode(display=False) as counter:
            sharded_result(make_model(), plain_batch(), ALONE, chunked_loss=chunked_loss)
        return counter.get_total_flops()

    assert operations(True) <= operations(False)


def test_memory_options_keep_nothing_wide_for_every_token():
    def saved_shapes(**options):
        shapes = set()
        model = hf.enable(make_model(), ALONE, **options)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.add(t.shape) or t, lambda t: t):
            model(**hf.shard_batch(plain_batch(1, 100), ALONE))
        return {shape[-1] for shape in shapes if 100 in shape[:-1]}

    wide = {VOCABULARY, make_model().config.intermediate_size}
    assert wide <= saved_shapes()
    assert not wide & saved_shapes(chunked_loss=True, mlp_slice=10)


def test_the_output_may_be_a_tuple():
    model = hf.enable(make_model(), ALONE)
    local = hf.shard_batch(plain_batch(), ALONE)
    output = model(**local)
    assert_same(model(**local, return_dict=False), (output.loss, output.logits))


def test_H10_without_transformers():
    program = """
import sys
sys.modules["transformers"] = None
import torch, ringattn_nn as ra
q = torch.ones(1, 2, 1, 8)
assert torch.equal(ra.attention(q, q, q), q)
import ringattn_nn.hf
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stderr.strip().endswith("pip install 'ringattn_nn[hf]'"), result.stderr


def test_sharding_in_a_loader_worker_is_an_error_and_no_stall():
    def collate(rows):
        return hf.shard_batch({"input_ids": torch.stack(rows)}, ra.SPConfig())

    loader = DataLoader(tokens(2, 5), collate_fn=collate, num_workers=1, multiprocessing_context="fork", timeout=60)
    with pytest.raises(RuntimeError, match="loader worker"):
        next(iter(loader))
