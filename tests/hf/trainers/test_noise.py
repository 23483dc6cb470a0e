"""Tokens on different ranks draw independent noise, and what the ranks must decide alike, they do."""

import pytest
import torch

from ringattn_nn import hf
from tests.hf.models import assert_same, gradient_of, make_model, plain_batch, relative_error
from tests.hf.references import as_torchs
from tests.hf.trainers.test_trainer import CHECKPOINTING, make_trainer
from tests.support.ranks import config_of

peft = pytest.importorskip("peft")


def with_lora_dropout(model, target="q_proj"):
    settings = peft.LoraConfig(r=2, target_modules=[target], lora_dropout=0.5, init_lora_weights=False)
    return peft.get_peft_model(model, settings).train()


def dropout_masks(target, base_trains):
    config, masks = config_of(2), []
    model = hf.enable(with_lora_dropout(make_model(), target), config)
    model.get_base_model().training = base_trains
    dropout = next(module for module in model.modules() if isinstance(module, torch.nn.Dropout))
    model(**hf.shard_batch(plain_batch(1, 64), config))
    dropout.register_forward_hook(as_torchs(lambda _, args, out: masks.extend(map(str, (out[0] == 0).tolist()))))
    for _ in range(2):
        model(**hf.shard_batch(plain_batch(1, 64), config))
    return masks, torch.rand(()).item()


@pytest.mark.parametrize(("target", "base_trains"), [("q_proj", True), ("lm_head", True), ("q_proj", False)])
def test_every_token_of_every_step_has_its_own_dropout_mask(ranks, target, base_trains):
    masks, draws_afterwards = zip(*ranks.run(dropout_masks, target, base_trains), strict=True)
    assert len({mask for of_rank in masks for mask in of_rank}) == 2 * 2 * 64  # groups, steps, tokens
    assert len(set(draws_afterwards)) == 1


def gradient_under_dropout(checkpointed):
    config = config_of(2)
    model = hf.enable(with_lora_dropout(make_model()), config)
    if checkpointed:
        getattr(model, f"{CHECKPOINTING}_enable")()
    model(**hf.shard_batch(plain_batch(), config)).loss.backward()
    return gradient_of(model)


def test_checkpointing_replays_the_ranks_own_noise(pair):
    for replayed, kept in zip(*(pair.run(gradient_under_dropout, flag) for flag in (True, False)), strict=True):
        assert relative_error(replayed, kept) < 1e-6


def with_layerdrop(sharded):
    model = make_model("opt", num_hidden_layers=4, ffn_dim=48, word_embed_proj_dim=32, layerdrop=0.5, dropout=0.0)
    config, batch, loss = config_of(2), plain_batch(), 0
    if sharded:
        model, batch = hf.enable(model, config), hf.shard_batch(batch, config)
    torch.manual_seed(1)
    for _ in range(3):
        loss = loss + model.train()(**batch).loss
    loss.backward()
    results = loss.detach().reshape(1), gradient_of(model)
    return *(map(config.all_reduce, results) if sharded else results), torch.rand(1)


def test_all_ranks_drop_the_layers_that_one_process_drops(pair):
    for result, expected in zip(*(pair.run(with_layerdrop, flag) for flag in (True, False)), strict=True):
        assert_same(result, expected)


def neftune_noise(folder):
    samples = [{"input_ids": torch.ones(63, dtype=torch.long)}] * 4
    trainer = make_trainer(
        folder, config_of(2), 2, extra={"train_dataset": samples}, layers=1, neftune_noise_alpha=5, max_steps=1
    )
    clean, noise = trainer.model.get_input_embeddings().weight[1].detach().clone(), []

    def record(layer, args):
        if args[0].requires_grad:
            noise.append(args[0][0, :31].detach() - clean)

    trainer.model.model.layers[0].register_forward_pre_hook(record)
    trainer.train()
    return torch.cat(noise)


def test_neftune_has_the_whole_sequences_scale(pair, tmp_path):
    first, second = pair.run(neftune_noise, tmp_path)
    for of_call in first.split(31):
        assert of_call.abs().max() == pytest.approx(5 / (63 * 32) ** 0.5, rel=6e-3)
    assert not torch.allclose(first, second, atol=1e-3)
