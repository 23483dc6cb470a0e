"""Hybrid, MLA and indexed models with their real head sizes, in bf16, on two ranks that share a GPU."""

import copy
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, masking_utils

import ringattn_nn as ra
from ringattn_nn import hf
from tests.hf.models import gradient_of, relative_error
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.tiny import PAD, tiny_config
from tests.support.ranks import RankPool, config_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, DOCUMENTS = "cuda", (300, 3, 130, 268)
HAS_FLA = importlib.util.find_spec("fla") is not None
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05, "max_position_embeddings": 4096}
MLA = {
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "kv_lora_rank": 64,
    "moe_intermediate_size": 64,
}
SHAPES = {
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "deepseek_v3": MLA | {"q_lora_rank": 64},
    "deepseek_v32": MLA | {"q_lora_rank": 64, "index_head_dim": 128, "index_n_heads": 16, "index_topk": 64},
    "qwen4_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"indexer_head_dim": 256, "indexer_n_heads": 16, "indexer_budget": 64, "indexer_compress_ratio": 4}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [64, 32, 32]}},
    "deepseek_v4": {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128, "index_n_heads": 16}
    | {"index_topk": 32, "sliding_window": 32, "q_lora_rank": 64, "moe_intermediate_size": 64},
    "minimax_m3_vl_text": {"head_dim": 128, "index_head_dim": 128, "index_block_size": 16, "index_topk_blocks": 4},
    "kimi_linear": MLA | {"linear_head_dim": 128},
}


def wide_model(kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind, **WIDE | SHAPES[kind] | changes))
    return model.to(DEVICE, torch.bfloat16).train()


def packed():
    ids = text(1, sum(DOCUMENTS)).to(DEVICE)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None].to(DEVICE)
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return batch, [{"input_ids": each, "labels": each} for each in ids.split(DOCUMENTS, 1)]


def train(model, step):
    """The first gradient, and the losses."""
    losses, gradients = [], []
    for _ in range(4):
        loss, gradient = step(model)
        losses.append(loss.item())
        gradients.append(gradient.cpu())
        with torch.no_grad():
            weights = list(model.parameters())  # in place: a grouped product needs its weights aligned
            for weight, part in zip(weights, gradient.split([weight.numel() for weight in weights]), strict=True):
                weight.copy_(weight - 0.02 * part.view_as(weight))
    return gradients[0], losses


def train_sharded(kind, degrees):
    config = config_of(*degrees)
    model = hf.enable(wide_model(kind), config, chunked_loss=True)
    return train(model, lambda model: sharded_loss_and_gradient(model, packed()[0], config, "auto"))


def generation_errors(kind):
    """Of the logits, against fp32: ours, and the stock model's in bf16."""
    stock, ids = wide_model(kind).eval(), text(2, 300).to(DEVICE)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    found = hf.generate(enabled_copy(stock, config_of(2)), ids, prefill_chunk_size=128, pad_token_id=PAD, **options)
    plain, truth = (
        stock.to(dtype)(found.sequences[:, :-1]).logits[:, -4:] for dtype in (torch.bfloat16, torch.float32)
    )
    return relative_error(torch.stack(found.logits, 1), truth), relative_error(plain, truth)


@pytest.fixture(scope="module")
def pool():
    with RankPool(2, DEVICE) as ranks:
        yield ranks


@pytest.mark.skipif(HAS_FLA, reason="the reference is transformers' PyTorch form in fp32")
@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind != "kimi_linear"])
def test_trains_as_one_process_does(pool, kind):
    if kind not in ("qwen3_5_text", "deepseek_v3") and not hasattr(masking_utils, "create_compression_mask"):
        pytest.skip("this transformers has no interface for indexers")
    with ThreadPoolExecutor(1) as thread:
        runs = [thread.submit(pool.run, train_sharded, kind, degrees) for degrees in ((2, 1), (1, 2))]
        generated = thread.submit(pool.run, generation_errors, kind)
        exact = stock_loss_and_gradient(wide_model(kind).float(), packed()[1])[1].cpu()
        stock, stock_losses = train(wide_model(kind), lambda model: stock_loss_and_gradient(model, packed()[1]))
        for run in runs:
            gradient, losses = run.result()[0]
            errors = relative_error(gradient, exact), relative_error(stock, exact)
            print(f"{kind}: gradient errors, ours and stock's: {errors}; losses {losses}, stock's {stock_losses}")
            assert errors[0] <= 2 * errors[1]
            assert losses == pytest.approx(stock_losses, rel=1e-2) and losses[-1] < losses[0]
        ours, stocks = generated.result()[0]
    print(f"{kind}: errors of generated logits, ours and stock's: {ours, stocks}")
    assert ours <= 2 * stocks


def graph_names(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return {type(node).__name__ for node in seen}


def with_fla(kind, sharded):
    """The logits, the names in their graph, and the gradient, or fla's refusal to compute it."""
    import triton

    start = triton.runtime.Autotuner.__init__

    def untuned(self, function, names, configs, *args, **options):
        start(self, function, names, configs[:1], *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.Autotuner, "__init__", untuned)  # tuning takes minutes
        model, (batch, documents) = wide_model(kind), packed()
    if sharded:
        config = config_of(2)
        local = hf.shard_batch(batch, config)
        logits = local["sp_plan"].gather(hf.enable(model, config)(**local).logits)
    else:
        logits = torch.cat([model(each["input_ids"], use_cache=False).logits for each in documents], 1)
    names = graph_names(logits)
    try:
        torch.nn.functional.cross_entropy(logits[0, :-1].float(), batch["labels"][0, 1:]).backward()
    except RuntimeError as error:
        if "Hopper" not in str(error):
            raise
        return logits.detach().float().cpu(), names, str(error)
    gradient = config.all_reduce(gradient_of(model)) if sharded else gradient_of(model)
    return logits.detach().float().cpu(), names, gradient.cpu()


@pytest.mark.skipif(not HAS_FLA, reason="needs flash-linear-attention")
@pytest.mark.parametrize(("kind", "node"), [("qwen3_5_text", "GatedDeltaRule"), ("kimi_linear", "KDA")])
def test_with_flash_linear_attention(kind, node):
    with RankPool(2, DEVICE) as pool, RankPool(1, DEVICE) as alone, ThreadPoolExecutor(1) as thread:
        run = thread.submit(pool.run, with_fla, kind, True)
        expected_logits, _, expected = alone.run(with_fla, kind, False)[0]
        logits, names, gradient = run.result()[0]
    assert any(node in name for name in names)
    print(f"{kind} with fla: the logits differ from one process's by {relative_error(logits, expected_logits):.1e}")
    assert relative_error(logits, expected_logits) <= 5e-2
    if isinstance(expected, str):
        pytest.skip(f"the logits match, and flash-linear-attention refuses the backward pass: {expected}")
    print(f"{kind} with fla: the gradient differs by {relative_error(gradient, expected):.1e}")
    assert relative_error(gradient, expected) <= 5e-2


@pytest.mark.skipif(HAS_FLA, reason="would tune flash-linear-attention's kernels")
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_5_text"])
def test_the_probe_does_not_take_rounding_for_a_fault(kind):
    deep = {"num_hidden_layers": 24, "hidden_size": 1024}
    deep |= {"layer_types": ["linear_attention", "full_attention"] * 12} if kind != "deepseek_v3" else {}
    config, stock = ra.SPConfig(), wide_model(kind, **deep)
    batch = packed()[1][2]
    loss = hf.enable(copy.deepcopy(stock), config)(**hf.shard_batch(batch, config)).loss
    assert loss.item() == pytest.approx(stock(**batch).loss.item(), rel=2e-2)
