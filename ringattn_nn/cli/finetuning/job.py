"""One rank's part of a fine-tuning run."""

from __future__ import annotations

import argparse
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import PrinterCallback, TrainerCallback, TrainerState, TrainingArguments

from ringattn_nn import hf
from ringattn_nn.backends import choose_backend
from ringattn_nn.cli.finetuning.documents import Corpus
from ringattn_nn.cli.finetuning.folder import OutputFolder, step_of
from ringattn_nn.cli.finetuning.packing import collate, packed_dataset
from ringattn_nn.cli.finetuning.progress import Progress, write_losses
from ringattn_nn.comm import init_distributed
from ringattn_nn.config import SPConfig
from ringattn_nn.hf.trainers.trainer import SPTrainer

FULL_LEARNING_RATE = 2e-5
LORA_LEARNING_RATE = 2e-4
LORA_ALPHA_PER_RANK = 2
WARMUP_SHARE = 0.03
# The unsharded side of --verify has to fit one rank.
VERIFIED_TOKENS = 1024


def finetune(args: argparse.Namespace, corpus: Corpus) -> None:
    device = init_distributed(device=args.device, timeout=args.timeout)
    config = make_config(args)
    replicas = dist.get_world_size() // config.size
    in_bf16 = device.type != "cpu" if args.dtype is None else args.dtype == "bf16"
    transformers.logging.disable_progress_bar()

    folder, summary = OutputFolder(args.output), corpus.summary()
    source = model_source(args.model)
    settings = run_settings(args, source, summary.digest, replicas)
    checkpoint = folder.last_checkpoint() if args.resume else None
    if checkpoint is not None:
        folder.check_same_run(settings)
    model_config = load(transformers.AutoConfig, source).get_text_config()
    head_dim = getattr(model_config, "head_dim", None) or model_config.hidden_size // model_config.num_attention_heads
    backend = choose_backend(args.backend, device, torch.bfloat16 if in_bf16 else torch.float32, head_dim).name
    tokenizer = load(transformers.AutoTokenizer, source)
    if summary.has_chats and tokenizer.chat_template is None:
        raise ValueError(f"--data holds chat messages, but {args.model} has no chat template; use an instruct model")

    rows = packed_dataset(corpus, summary.digest, tokenizer, args.seq_len, folder.data_cache)
    steps = args.steps or math.ceil(args.epochs * math.ceil(len(rows) / (args.batch_size * args.accumulate * replicas)))
    say(f"data: {summary.documents:,} document(s), packed into {len(rows):,} row(s) of up to {args.seq_len:,} tokens")
    if args.text_unit is None and any(file.suffix.lower() == ".txt" for file in corpus.files):
        say("      each line of a .txt file is a document; --text-unit file keeps a file whole")
    say(f"ranks: ring {config.ring_size} x Ulysses {config.ulysses_size} x {replicas} replica(s) on {device.type}")
    say(f"back end: {backend}")
    if args.seq_len > (longest := getattr(model_config, "max_position_embeddings", math.inf)):
        say(f"warning: --seq-len {args.seq_len} is past the model's max_position_embeddings of {longest}")

    if checkpoint is not None and step_of(checkpoint) >= steps:
        say(f"{checkpoint} has already reached step {steps}")
        state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        if dist.get_rank() == 0:
            folder.copy_model(checkpoint)
    else:
        trainer = SPTrainer(
            model=load_model(args, source, in_bf16),
            args=training_arguments(args, device, steps, settings["--lr"], in_bf16),
            train_dataset=rows,
            data_collator=collate,
            processing_class=tokenizer,
            callbacks=[Checkpoints(folder), *([Progress(backend)] if dist.get_rank() == 0 else [])],
            sp_config=config,
            mlp_slice=args.mlp_slice,
        )
        trainer.remove_callback(PrinterCallback)
        if args.verify:
            verify_first_batch(trainer)
        if args.resume:
            say(f"resuming from {checkpoint}" if checkpoint else "no whole checkpoint yet: starting from step 0")
        if checkpoint is None and dist.get_rank() == 0:
            folder.start(settings)
        state = train(trainer, checkpoint)
    finish(state, folder)


def make_config(args: argparse.Namespace) -> SPConfig:
    world = dist.get_world_size()
    ring = args.ring or max(1, world // args.ulysses)
    if world % (ring * args.ulysses):
        raise ValueError(
            f"--ring {ring} times --ulysses {args.ulysses} must divide the number of ranks, which is {world}; "
            f"start them with --nproc {ring * args.ulysses} or a launcher"
        )
    if args.fsdp and world == 1:
        raise ValueError("--fsdp needs several ranks; start them with --nproc or a launcher")
    return SPConfig.from_degrees(ring=ring, ulysses=args.ulysses, backend=args.backend, timeout=args.timeout)


def model_source(name: str) -> str:
    """A folder's full path, which a LoRA adapter records as its base."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    if name.startswith((".", "/")) or name.count("/") > 1:
        raise ValueError(f"--model {name}: no such folder")
    return name


def run_settings(args: argparse.Namespace, source: str, digest: str, replicas: int) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run."""
    return {
        "--model": source,
        "--data": digest,
        "--seq-len": args.seq_len,
        "--batch-size": args.batch_size,
        "--accumulate": args.accumulate,
        "--lora": args.lora,
        "--lr": args.lr or (LORA_LEARNING_RATE if args.lora else FULL_LEARNING_RATE),
        "--seed": args.seed,
        "--fsdp": args.fsdp,
        "number of data-parallel replicas": replicas,
    }


def load(auto_class: Any, source: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(source, **options)
    except (OSError, ValueError) as error:
        raise ValueError(f"--model {source}: {' '.join(str(error).splitlines()[:2])}") from error


def load_model(args: argparse.Namespace, source: str, in_bf16: bool) -> torch.nn.Module:
    transformers.set_seed(args.seed)
    # Weights that are trained stay in fp32, where small updates are not rounded away.
    dtype = torch.bfloat16 if in_bf16 and args.lora else torch.float32
    model = load(transformers.AutoModelForCausalLM, source, dtype=dtype)
    if not args.lora:
        return model
    import peft

    alpha = LORA_ALPHA_PER_RANK * args.lora
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=args.lora, lora_alpha=alpha, target_modules="all-linear")
    return peft.get_peft_model(model, lora)


def training_arguments(
    args: argparse.Namespace, device: torch.device, steps: int, learning_rate: float, in_bf16: bool
) -> TrainingArguments:
    fields = TrainingArguments.__dataclass_fields__
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in fields else "gradient_checkpointing"
    memory: dict[str, Any] = {checkpointing: args.activation_checkpointing, "fsdp": args.fsdp or None}
    return TrainingArguments(
        output_dir=str(args.output),
        max_steps=steps,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=learning_rate,
        warmup_steps=int(WARMUP_SHARE * steps),
        bf16=in_bf16,
        use_cpu=device.type == "cpu",
        seed=args.seed,
        save_strategy="no" if args.no_checkpoints else "steps",
        save_steps=args.save_every,
        logging_steps=1,
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="non_padding",
        remove_unused_columns=False,
        dataloader_pin_memory=device.type != "cpu",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
        **memory,
    )


def verify_first_batch(trainer: SPTrainer) -> None:
    batch = next(iter(trainer.get_train_dataloader()))
    with trainer.accelerator.autocast():
        model = trainer.model.to(trainer.args.device)
        report = hf.verify(model, {name: tensor[:, :VERIFIED_TOKENS] for name, tensor in batch.items()})
    if not report:
        raise ValueError(f"--verify: sharded attention against unsharded stock attention: {report}")
    say(f"first batch against unsharded stock attention: {report}")


def train(trainer: SPTrainer, checkpoint: Path | None) -> TrainerState:
    trainer.model.config.use_cache = True  # Trainer clears it, and it would be saved so
    trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
    trainer.save_model()
    return trainer.state


def finish(state: TrainerState, folder: OutputFolder) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        losses = write_losses(state, folder.path)
        shutil.rmtree(folder.data_cache, ignore_errors=True)
        say(f"loss: {losses[0]:.3f} at step 1, {losses[-1]:.3f} at step {state.global_step}")
        say(f"the model and loss.png are in {folder.path}")


class Checkpoints(TrainerCallback):
    """Seals each checkpoint, and stops a run that has diverged before it can replace the good ones."""

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        for name in ("loss", "grad_norm"):
            if not math.isfinite(value := kwargs["logs"].get(name, 0.0)):
                raise ValueError(f"{name} is {value} at step {state.global_step}; try a lower --lr")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            self.folder.seal(state.global_step)
            write_losses(state, self.folder.path)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
