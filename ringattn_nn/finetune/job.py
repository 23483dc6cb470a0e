"""One rank's part of a fine-tuning run."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from transformers import PrinterCallback, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from ringattn_nn import hf
from ringattn_nn.backends import choose_backend
from ringattn_nn.finetune.folder import ADAPTER, CHECKPOINT_DATA, OutputFolder, planned_steps, step_of
from ringattn_nn.finetune.fsdp import save_sharded
from ringattn_nn.finetune.inputs import check_output, output_folder, read_data
from ringattn_nn.finetune.memory import advice_when_out_of_memory
from ringattn_nn.finetune.models import Pretrained
from ringattn_nn.finetune.options import FinetuneOptions
from ringattn_nn.finetune.plots import write_losses
from ringattn_nn.finetune.preparation import describe, list_files, prepare
from ringattn_nn.finetune.progress import Progress
from ringattn_nn.finetune.settings import VERSION, check_same_run, resumed_settings, settings_of
from ringattn_nn.finetune.stored_rows import RunData, hash_of_files
from ringattn_nn.finetune.trainer import FirstStepCheck, RunTrainer, Supervisor, curves_of, training_arguments
from ringattn_nn.finetune.weights import DTYPES, convert
from ringattn_nn.finetune.world import World, from_first_rank, is_first_rank, say
from ringattn_nn.hf.enable.batch import IGNORE_INDEX
from ringattn_nn.hf.memory.liger import check_liger

# The unsharded side of --verify has to fit one rank.
VERIFIED_TOKENS = 1024


class Outcome(NamedTuple):
    """What `finetune` returns.

    Attributes:
        losses: the training loss by step, in nats per token.
        eval_losses: the held-out loss by step, if there is held-out data.
        finished: False after SIGTERM, which leaves a checkpoint to resume from.
    """

    losses: dict[int, float]
    eval_losses: dict[int, float]
    finished: bool


def finetune(options: FinetuneOptions) -> Outcome:
    """Train a model on files, as `ringattn-nn finetune` does, and save it in `options.output`.

    Every rank makes the same call. It joins the launcher, or runs as one process.

    Args:
        options: the command's flags.

    Returns:
        The losses by step, the same on every rank.

    Raises:
        ValueError: for bad data or options, and for an output folder that holds other work.
    """
    world, folder = World.join(options), output_folder(options)
    if options.fsdp and dist.get_world_size() == 1:
        raise ValueError("--fsdp needs several ranks; start them with --nproc or a launcher")
    check_reporters(options)
    if (options.load_in_4bit or options.optimizer.endswith("bit")) and importlib.util.find_spec("bitsandbytes") is None:
        raise ValueError("--load-in-4bit and the 8-bit, paged and Lion optimizers need: pip install bitsandbytes")
    if options.liger:
        check_liger(world.device.type, "--liger")
    with ExitStack() as stack:
        from_first_rank(lambda: stack.enter_context(folder.claimed()))
        return train(options, world, folder, from_first_rank(lambda: set_up(options, world, folder)))


class Setup(NamedTuple):
    pretrained: Pretrained
    settings: dict[str, Any]
    checkpoint: Path | None
    data: RunData
    steps: int
    merge: bool
    backend: str


def set_up(options: FinetuneOptions, world: World, folder: OutputFolder) -> Setup:
    """All that can be refused without the weights. One rank does it, so that only one reads the data."""
    check_output(options)
    checkpoint, resumed = folder.last_checkpoint() if options.resume else None, resumed_settings(options)
    files = hash_of_files(options)
    stored = RunData.load(checkpoint / CHECKPOINT_DATA) if checkpoint else None
    if resumed and stored and stored.files == files:
        digest, read = resumed["--data"], None
    else:
        read = read_data(options, resumed["version"] if resumed else VERSION)
        digest = read[0].summary.digest
        say(list_files(*read))

    pretrained = Pretrained.find(options.model, options)
    say(pretrained.lengthen(options, options.seq_len))
    lora_rank = pretrained.lora_rank(options)
    settings = settings_of(options, pretrained.name, digest, lora_rank, world.replicas)
    if resumed is not None:
        check_same_run(resumed, settings, folder.path)
    if checkpoint is not None:
        keep_template(checkpoint, pretrained.tokenizer)
    merge = must_merge(options, pretrained, folder)
    backend = choose_backend(options.backend, world.device, world.dtype, head_dim_of(pretrained.config)).name

    with folder.writing("the tokenized data"):
        data = stored and stored.linked_to(folder.data_cache / "resumed")
        if read is not None:
            fresh = RunData(*prepare(options, *read, pretrained.tokenizer, folder.data_cache), files)
            data = fresh._replace(rows=data.rows) if data else fresh
    assert data is not None
    say(describe("data", data.rows, options.seq_len))
    say(describe("held out", data.eval_rows, options.seq_len) if data.eval_rows else ())
    say([str(world), f"backend: {backend}"])
    rows_per_step = options.batch_size * options.accumulate * world.replicas
    steps = options.steps or math.ceil((options.epochs or 1) * math.ceil(len(data.rows) / rows_per_step))
    if checkpoint is not None:
        steps = steps if options.steps or options.epochs else planned_steps(checkpoint)
        folder.check_resumes(checkpoint, steps)
    return Setup(pretrained, resumed or settings, checkpoint, data, steps, merge, backend)


def train(options: FinetuneOptions, world: World, folder: OutputFolder, setup: Setup) -> Outcome:
    checkpoint = setup.checkpoint
    if checkpoint is not None and step_of(checkpoint) >= setup.steps:
        say(f"{checkpoint} has already reached step {setup.steps}")
        from_first_rank(folder.take_over)
        state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        return finish(options, world, folder, setup, state, checkpoint)

    trainer = make_trainer(options, world, folder, setup)
    if options.verify and options.fsdp:  # `hf.verify` needs whole weights
        trainer.add_callback(FirstStepCheck(trainer.step_check))
    elif options.verify:
        verify_first_batch(trainer)
    progress, supervisor = Progress(setup.backend), Supervisor(options, world, folder, setup.pretrained, setup.data)
    for callback in (supervisor, *([progress] if is_first_rank() else [])):
        trainer.add_callback(callback)
    if options.resume:
        say(f"resuming from {checkpoint}" if checkpoint else "no whole checkpoint yet: starting from step 0")
    from_first_rank(folder.take_over)
    if checkpoint is None and is_first_rank():
        folder.start(setup.settings, options.overwrite)
        if folder.replaced.exists():
            say(f"the earlier run stays in {folder.replaced} until this one has saved something")

    with supervisor.catching_sigterm(), advice_when_out_of_memory(options):
        with closing(progress):  # so that an error starts on a line of its own
            trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
        if trainer.state.global_step >= setup.steps:
            return finish(options, world, folder, setup, trainer.state, trainer)
        say(f"stopped by SIGTERM; --resume goes on from {folder.path / f'checkpoint-{trainer.state.global_step}'}")
        dist.barrier()
        return Outcome(*curves_of(trainer.state), finished=False)


def make_trainer(options: FinetuneOptions, world: World, folder: OutputFolder, setup: Setup) -> RunTrainer:
    transformers.set_seed(options.seed)
    eval_first = setup.data.eval_rows is not None and setup.checkpoint is None
    trainer = RunTrainer(
        world,
        folder,
        model=setup.pretrained.load_for_training(options, world, setup.merge),
        args=training_arguments(options, world, setup.steps, eval_first, setup.settings["version"]),
        train_dataset=setup.data.rows,
        eval_dataset=setup.data.eval_rows,
        processing_class=setup.pretrained.tokenizer,
        mlp_slice=options.mlp_slice,
        keep_attention=options.keep_attention,
        offload=options.offload,
    )
    trainer.remove_callback(PrinterCallback)
    restore_use_cache(trainer.model.config)
    return trainer


def check_reporters(options: FinetuneOptions) -> None:
    try:
        for callback in get_reporting_integration_callbacks(list(options.report_to)):
            callback()
    except (ValueError, RuntimeError, ImportError) as error:
        raise ValueError(f"--report-to: {error}") from error


def keep_template(checkpoint: Path, tokenizer: Any) -> None:
    began_with = transformers.AutoTokenizer.from_pretrained(checkpoint).chat_template
    if began_with != tokenizer.chat_template:
        say(f"the chat template has changed; this run goes on with the one in {checkpoint}")
        tokenizer.chat_template = began_with


def must_merge(options: FinetuneOptions, pretrained: Pretrained, folder: OutputFolder) -> bool:
    if not options.lora or not (options.merge or pretrained.config_differs):
        return False
    if not options.merge:
        say("the adapter will be merged, as other programs would load it on the base model's RoPE")
    if (adapter := folder.path / ADAPTER).exists() and adapter not in folder.entries():
        raise ValueError(f"a merged model's adapter goes in {adapter}, which no run wrote; choose another --output")
    return True


def head_dim_of(config: Any) -> int:
    """For a model with no attention, such as Mamba, one that every backend takes."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    return vars(text).get("head_dim") or (text.hidden_size // heads if heads else 64)


def restore_use_cache(config: Any) -> None:
    """Trainer clears it, even where a config has no such field, and it would be saved so."""
    if config.get_text_config() is config:
        config.use_cache = True
    else:
        vars(config).pop("use_cache", None)


def verify_first_batch(trainer: RunTrainer) -> None:
    batch = next(iter(trainer.get_train_dataloader()))
    with trainer.accelerator.autocast():
        model = trainer.model.to(trainer.args.device)
        start = {name: tensor[:, :VERIFIED_TOKENS] for name, tensor in batch.items()}
        # Every token counts here: a long prompt would leave none in the loss.
        start["labels"] = start["input_ids"].masked_fill(start["position_ids"] == 0, IGNORE_INDEX)
        report = hf.verify(model, start)
    if not report:
        raise ValueError(f"--verify: sharded attention against unsharded stock attention: {report}")
    say(f"first batch against unsharded stock attention: {report}")


def finish(
    options: FinetuneOptions,
    world: World,
    folder: OutputFolder,
    setup: Setup,
    state: TrainerState,
    weights: RunTrainer | Path,
) -> Outcome:
    """Saves the final model, from the trainer or from a checkpoint."""
    pretrained, (losses, eval_losses) = setup.pretrained, curves_of(state)

    def on_first_rank(work: Callable[[], object]) -> None:
        from_first_rank(folder.writing("the model")(work))

    def publish() -> None:
        pretrained.tokenizer.save_pretrained(folder.saving)
        pretrained.save_companions(folder.saving)
        if options.save_dtype is not None:
            convert(folder.saving, {}, DTYPES[options.save_dtype])
        elif (setup.merge or not options.lora) and setup.settings["version"] > 2:  # those before saved in fp32
            convert(folder.saving, pretrained.stored_dtypes(), pretrained.config.dtype or torch.float32)
        write_losses(losses, eval_losses, folder.path)
        folder.publish_model()
        folder.delete(folder.data_cache)

    on_first_rank(folder.check_owned)
    on_first_rank(folder.begin_model)
    trained = folder.saving / ADAPTER if setup.merge else folder.saving
    if isinstance(weights, Path):
        on_first_rank(lambda: folder.copy_model(weights, trained))
    else:
        with folder.writing("the model"):
            weights.save_model(str(trained))
    on_first_rank(lambda: pretrained.save_companions(trained))
    if setup.merge and (shards := pretrained.shards(options, world)):
        merged = shards.hand_to_fsdp(pretrained.load(torch.float32, str(trained), True, shards))
        with folder.writing("the model"):
            save_sharded(merged, folder.saving)
    elif setup.merge:  # from the files, so that it needs no device
        on_first_rank(lambda: pretrained.load(torch.float32, str(trained), True, None).save_pretrained(folder.saving))
    on_first_rank(publish)
    for name, curve in (("loss", losses), ("held-out loss", eval_losses)):
        if curve:
            say(f"{name}: {curve[min(curve)]:.3f} at step {min(curve)}, {curve[max(curve)]:.3f} at step {max(curve)}")
    say(f"the model and loss.png are in {folder.path}")
    return Outcome(losses, eval_losses, finished=True)
