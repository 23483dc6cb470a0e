"""Quantised weights, low-bit optimizers, audio, video, and resuming on other ranks. Against the stock trainer."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests.hf.models import WIDE, relative_error, tokens
from tests.hf.test_images import model_of
from tests.hf.test_towers import video
from tests.hf.tiny import tiny_model
from tests.hf.trainers.runs import FSDP, QLORA, Run, assert_same, save_model, weights_of
from tests.hf.trainers.test_trainer import make_trainer, train
from tests.support.ranks import config_of

pytestmark = pytest.mark.sweep
AUDIO = 2
RUNS = {
    "QLoRA": (QLORA, {}),
    "QLoRA, FSDP2": (QLORA, FSDP),
    "QLoRA, DPO": (replace(QLORA, kind="DPO"), {}),
    "DoRA": (Run("SFT", lora={"use_dora": True}), {}),
}


@pytest.mark.parametrize("name", RUNS)
def test_adapters_on_two_groups_match_one_process(ranks, tmp_path, name):
    pytest.importorskip("bitsandbytes")
    (run, wrapper), where = RUNS[name], (save_model(tmp_path / "model", **WIDE), tmp_path / "out")
    assert_same(ranks.run(run, *where, (2, 1), **wrapper), run(*where), 2, but=("total_flos", "eval_loss"))


@pytest.mark.parametrize("run", [QLORA, Run("GMPO")], ids=["QLoRA", "GMPO"])
def test_two_ranks_match_one_process(pair, tmp_path, run):
    pytest.importorskip("bitsandbytes")
    where = save_model(tmp_path / "model", **WIDE), tmp_path / "out"
    assert_same(pair.run(run, *where, (2, 1)), run(*where), 2)


def test_an_8_bit_optimizer(pair, tmp_path):
    """Adam divides by the gradient's size, and its state is rounded to 8 bits; both magnify rounding in the weights."""
    pytest.importorskip("bitsandbytes")
    run, where = Run("SFT", {"optim": "paged_adamw_8bit"}), (save_model(tmp_path / "model", **WIDE), tmp_path / "out")
    expected = run(*where)
    for result in pair.run(run, *where, (2, 1)):
        assert result.logs[2]["loss"] == pytest.approx(expected.logs[2]["loss"], rel=1e-4)
        assert relative_error(result.update, expected.update) < 1e-2
        assert result.widest <= -(-expected.widest // 2)


def with_audio(samples):
    """Two clips of four tokens in each row."""
    ids = torch.stack([tokens(21, seed=sample["seed"]) % 50 + 10 for sample in samples])
    ids[:, 2:6] = ids[:, 9:13] = AUDIO
    clips = torch.cat([torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(row["seed"])) for row in samples])
    masks = {"attention_mask": torch.ones_like(ids), "feature_attention_mask": torch.ones(len(clips), 16).long()}
    return {"input_ids": ids, "labels": ids, "input_features": clips, **masks}


def with_video(samples):
    """The tower takes all rows' frames in one."""
    rows = [video(3, 4) for _ in samples]
    for row, sample in zip(rows, samples, strict=True):
        row["pixel_values_videos"] += sample["seed"] / 4
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def audio_model():
    tower = {"model_type": "qwen2_audio_encoder", "num_mel_bins": 4, "max_source_positions": 8, "d_model": 32}
    tower |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    return tiny_model("qwen2_audio", AutoModelForSeq2SeqLM, audio_token_index=AUDIO, audio_config=tower)


def with_media(folder, degrees, kind):
    model, collator = (audio_model(), with_audio) if kind == "audio" else (model_of("qwen3_vl"), with_video)
    extra = {"train_dataset": [{"seed": seed} for seed in range(12)], "data_collator": collator}
    config = degrees and config_of(*degrees)
    arguments = {"remove_unused_columns": False, "per_device_train_batch_size": 2}
    trainer = make_trainer(folder, config, 2, model=model, extra=extra, **arguments)
    start, widths = weights_of(model), []
    trainer.check_own_code = False  # the hook only watches
    model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:3]], weights_of(model) - start, widths[-1]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", ["audio", "video"])
def test_media_match_as_many_stock_processes_as_groups(pair, ranks, tmp_path, kind, groups):
    job = with_media, tmp_path, None, kind
    losses, update, width = with_media(*job[1:]) if groups == 1 else pair.run(*job)[0]
    for found in (pair if groups == 1 else ranks).run(with_media, tmp_path, (2, 1), kind):
        assert found[0] == pytest.approx(losses, rel=1e-5)
        assert relative_error(found[1], update) < 1e-4 and found[2] <= -(-width // 2)


def test_a_sharded_checkpoint_resumes_on_other_ranks(ranks, pair, tmp_path):
    sharded = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    expected = train(tmp_path / "stock", None, {})
    ranks.run(train, tmp_path / "first", (2, 2), {"save_strategy": "steps", "save_steps": 1} | sharded)
    assert (tmp_path / "first" / "checkpoint-1" / "pytorch_model_fsdp_0").is_dir()
    curves = pair.run(train, tmp_path / "second", (2, 1), sharded, str(tmp_path / "first" / "checkpoint-1"))
    for found in curves:
        assert found[0] == pytest.approx(expected[0], rel=1e-5) and found[1] == pytest.approx(expected[1], rel=1e-5)
