"""One model for each mechanism, against the stock model on one process. test_sweep.py has all the others."""

import copy
import sys
import weakref

import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import set_checkpoint_early_stop

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.layers.scans import Scan
from tests.hf import references
from tests.hf.models import assert_same, gradient_of
from tests.hf.references import enabled_copy, sharded_loss_and_gradient, stock_loss_and_gradient, text
from tests.hf.tiny import PAD, tiny_model
from tests.support.operators import Operators, assert_same_operators
from tests.support.ranks import config_of, group_of
from tests.support.sweeps import only

TOLERANCE = 5e-5  # a scan's chunks are summed in another order once documents are cut apart
MECHANISMS = {
    "gated delta rule": ("qwen3_5_text", (2, 1)),
    "Kimi's delta rule, and MLA": ("kimi_linear", (1, 2)),
    "Mamba-2 with fewer groups than ranks": ("nemotron_h", (2, 2)),
    "Mamba, on ranks that do not divide its channels": ("jamba", (3, 1)),
    "short convolution": ("lfm2", (1, 2)),
    "MLA": ("deepseek_v3", (2, 1)),
    "chunks, and a temperature by position": ("llama4_text", (2, 1)),
    "positions from the mask": ("opt", (2, 1)),
    "positions from the token ids": ("roberta", (2, 1)),
    "text in a multimodal class": ("gemma3", (2, 1)),
    "attention output that is viewed": ("jetmoe", (2, 1)),
}


def trains_and_generates_as_stock(kind, degrees):
    if config := group_of(*degrees):
        stock = tiny_model(kind).eval()
        model = enabled_copy(stock, config)
        for name, layout in (("left-padded", "zigzag"), ("packed", "auto")):
            batch, calls = references.BATCHES[name]()
            found = sharded_loss_and_gradient(model, batch, config, layout, chunked_loss=name == "packed")
            assert_same(found, stock_loss_and_gradient(stock, calls), TOLERANCE)
        options = references.prompt() | references.GREEDY | {"pad_token_id": PAD}
        found = hf.generate(model, prefill_chunk_size=4, **options)
        assert references.generation_error(found, stock.generate(**options)) <= TOLERANCE


@pytest.mark.parametrize("mechanism", only([name for name in MECHANISMS if "Kimi" not in name], list(MECHANISMS)))
def test_padded_packed_and_generating(pool_for, mechanism):
    kind, degrees = MECHANISMS[mechanism]
    pool_for(degrees).run(trains_and_generates_as_stock, kind, degrees)


def recomputes_the_same_operators(kind, degrees):
    def contexts():
        regions.append((Operators(), Operators()))
        return regions[-1]

    if config := group_of(*degrees):
        model, regions = enabled_copy(tiny_model(kind).train(), config), []
        checkpoint = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        checkpoint({"use_reentrant": False, "context_fn": contexts})
        for name in ("packed", "left-padded"):
            with set_checkpoint_early_stop(False):
                model(**hf.shard_batch(references.BATCHES[name]()[0], config)).loss.backward()
        used = [pair for pair in regions if pair[0].counts]  # the probe's passes need no gradient, and enter none
        assert len(used) == 2 * model.config.get_text_config().num_hidden_layers
        for first, second in used:
            assert_same_operators(first, second)


@pytest.mark.parametrize(
    "kind",
    only(["qwen3_5_text", "llama4_text", "gemma3"], ["qwen3_5_text", "nemotron_h", "lfm2", "llama4_text", "gemma3"]),
)
def test_selective_checkpointing_finds_the_same_operators_in_a_recomputed_layer(pair, kind):
    pair.run(recomputes_the_same_operators, kind, (2, 1))


def hybrid_with_everything(kind, reentrant):
    config = config_of(2, 2)
    lora = peft.LoraConfig(r=2, target_modules=["in_proj_qkv", "x_proj", "q_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(tiny_model(kind).train(), lora)
    model = enabled_copy(stock, config, chunked_loss=True)
    inner = model.get_base_model()
    checkpoint = getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
    checkpoint({"use_reentrant": reentrant})
    inner.enable_input_require_grads()
    for module in (*inner.model.layers, model):
        fully_shard(module)
    batch, calls = references.packed()
    hf.backward(model(**hf.shard_batch(batch, config)).loss, averaged_over=4)
    gradient = torch.cat([each.grad.full_tensor().flatten() for each in model.parameters() if each.requires_grad])
    assert_same([gradient], stock_loss_and_gradient(stock, calls)[1:], TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "reentrant"), [("qwen3_5_text", False), pytest.param("jamba", True, marks=pytest.mark.sweep)]
)
def test_a_hybrid_with_lora_checkpointing_and_fsdp(ranks, kind, reentrant):
    ranks.run(hybrid_with_everything, kind, reentrant)


@pytest.mark.parametrize("kind", ["nemotron_h", "granitemoehybrid"])
def test_mlps_under_other_names_are_sliced(kind):
    config, stock, (batch, calls), tokens = ra.SPConfig(), tiny_model(kind).train(), references.plain(), []
    model = enabled_copy(stock, config, mlp_slice=5)
    for name, module in model.named_modules():
        if name.endswith(("up_proj", "input_linear", "experts")):
            module.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:-1].numel()))
    assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, calls), TOLERANCE)
    assert max(tokens) == 5


def test_a_checkpointed_layer_holds_nothing_of_a_scan_in_slices(monkeypatch):
    config, inputs, start = ra.SPConfig(), [], Scan.__init__
    model = hf.enable(tiny_model("qwen3_5_text").train(), config, mlp_slice=5)
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()

    def noting(scan, *args):
        start(scan, *args)
        inputs.append(weakref.ref(scan.tensors[scan.MAIN].untyped_storage()))

    monkeypatch.setattr(Scan, "__init__", noting)
    loss = model(**hf.shard_batch(references.plain()[0], config)).loss
    assert loss.requires_grad and inputs and all(storage() is None for storage in inputs)


def test_an_mlp_with_more_inputs_refuses_slices_by_name():
    config = ra.SPConfig()
    with pytest.raises(ValueError, match=r"experts\.mlp .*mlp_slice"):
        hf.enable(tiny_model("dbrx"), config, mlp_slice=5)(**hf.shard_batch(references.plain()[0], config))


def scans_see_a_share_of_the_heads():
    config, stock = config_of(2), tiny_model("qwen3_5_text").eval()
    model, calls = enabled_copy(stock, config), []
    namespace = vars(sys.modules[type(stock).__module__])
    plain = namespace["torch_chunk_gated_delta_rule"]

    def kernel(q, k, v, g, beta, cu_seqlens=None, **options):
        """Takes packed documents, as flash-linear-attention's does."""
        calls.append((v.shape[1:3], cu_seqlens is not None))
        pieces = (
            each.split(v.shape[1] if cu_seqlens is None else cu_seqlens.diff().tolist(), 1)
            for each in (q, k, v, g, beta)
        )
        return torch.cat([plain(*each, **options)[0] for each in zip(*pieces, strict=True)], 1), None

    batch, alone = references.packed()
    expected = stock_loss_and_gradient(stock, alone)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(namespace, "torch_chunk_gated_delta_rule", kernel)
        sharded_loss_and_gradient(model, batch, config)
        calls.clear()
        assert_same(sharded_loss_and_gradient(model, batch, config), expected, TOLERANCE)
        assert namespace["torch_chunk_gated_delta_rule"] is kernel
    assert calls == [((batch["input_ids"].numel(), stock.config.linear_num_value_heads // 2), True)]


def test_an_installed_kernel_gets_all_documents_of_its_heads_in_one_call(pair):
    pair.run(scans_see_a_share_of_the_heads)


def saved_bytes(config):
    model, storages = hf.enable(tiny_model("qwen3_5_text").train(), config, chunked_loss=True), {}
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**hf.shard_batch({"input_ids": text(1, 512), "labels": text(1, 512)}, config)).loss
    assert loss.requires_grad
    return sum(size for address, size in storages.items() if address not in weights)


def share_of_saved_bytes():
    return saved_bytes(config_of(2, 2)) / saved_bytes(ra.SPConfig())


def test_a_hybrid_keeps_its_share_of_the_activations(ranks):
    assert max(ranks.run(share_of_saved_bytes)) < 0.28


def router_loss_is_exact(degrees):
    stock = tiny_model("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5).train()
    model = enabled_copy(stock, config := config_of(*degrees), mlp_slice=8)
    for batch, chunked_loss in ((references.left_padded()[0], False), (references.plain()[0], True)):
        stock.zero_grad()
        expected = stock(**batch, use_cache=False)
        expected.loss.backward()
        found = sharded_loss_and_gradient(model, batch, config, chunked_loss=chunked_loss)
        assert_same(found, (expected.loss.detach(), gradient_of(stock)))
        assert_same([model(**hf.shard_batch(batch, config)).aux_loss], [expected.aux_loss])


def other_router_loss_is_exact():
    namespace = vars(sys.modules[type(tiny_model("qwen3_moe")).__module__])
    switch = namespace["load_balancing_loss_func"]

    def squared(gate_logits, num_experts, top_k, attention_mask):
        return switch(gate_logits, num_experts, top_k, attention_mask) ** 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(namespace, "load_balancing_loss_func", squared)
        router_loss_is_exact((2, 1))


def test_router_loss(ranks, pair):
    ranks.run(router_loss_is_exact, (2, 2))
    pair.run(other_router_loss_is_exact)


def masks_that_say_more():
    config, stock = config_of(2), tiny_model("llama").eval()
    model, ids = enabled_copy(stock, config), text(1, 6)
    numbered = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.tensor([[1, 1, 2, 2, 2, 0]])}
    numbered["labels"][0, -1] = -100
    alone = [{"input_ids": each, "labels": each} for each in (ids[:, :2], ids[:, 2:5])]
    assert_same(sharded_loss_and_gradient(model, numbered, config), stock_loss_and_gradient(stock, alone))
    holes = numbered | {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]])}
    holes["labels"] = ids.index_fill(1, torch.tensor([2, 3]), -100)
    assert_same(sharded_loss_and_gradient(model, holes, config), stock_loss_and_gradient(stock, [holes]))


def test_a_mask_that_numbers_documents_or_has_a_hole(pair):
    pair.run(masks_that_say_more)


def verify_gives_stock_the_users_batch():
    stock, (batch, calls) = tiny_model("opt").eval(), references.left_padded()
    report = hf.verify(enabled_copy(stock, config_of(2)), batch)
    assert report.ok and report.stock_loss == pytest.approx(stock_loss_and_gradient(stock, calls)[0].item(), rel=1e-6)


def test_verify_with_positions_from_the_mask(pair):
    pair.run(verify_gives_stock_the_users_batch)


@pytest.mark.parametrize("family", ["mistral", pytest.param("llama", marks=pytest.mark.sweep)])
def test_a_model_compiles_to_one_graph(family):
    config, stock, (batch, calls) = ra.SPConfig(), tiny_model(family).train(), references.left_padded()
    model = torch.compile(hf.enable(copy.deepcopy(stock), config), fullgraph=True, backend="eager")
    assert_same(sharded_loss_and_gradient(model, batch, config), stock_loss_and_gradient(stock, calls))
