"""Short runs of TRL's trainers, stock or sequence-parallel. SGD shows a gradient that is off by a factor."""

import os
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
)

import ringattn_nn as ra
from ringattn_nn import hf
from ringattn_nn.hf.enable.call import call_among
from ringattn_nn.hf.enable.foreign import foreign_bases, is_foreign
from ringattn_nn.hf.enable.support import CACHE_KEYWORDS
from ringattn_nn.hf.generation.cached_call import CachedCall
from ringattn_nn.hf.prefixes.sharing import METRIC
from ringattn_nn.hf.prefixes.tree_call import TreeCall
from ringattn_nn.hf.probe.probe_call import ProbeCall
from tests.hf.models import VOCABULARY, make_model, relative_error
from tests.hf.references import as_torchs
from tests.support.ranks import config_of

os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
datasets.disable_progress_bars()

SPECIAL = ["<pad>", "<eos>", "user", "assistant"]
WORDS = [f"w{index}" for index in range(VOCABULARY - len(SPECIAL))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }} <eos>"
    "{% endgeneration %} {% else %}{{ m.content }} <eos> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
MOE = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in trl.SFTConfig.__dataclass_fields__
)
TIMES = ("runtime", "_per_second", "_time")


def save_model(folder, **changes):
    """A model with its tokenizer, from which trainers also load their reference model."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(SPECIAL + WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    make_model(pad_token_id=0, eos_token_id=1, **changes).save_pretrained(folder)
    return str(folder)


def make_rows(kind, count=16):
    draw = random.Random(0)

    def text():
        return " " + " ".join(draw.choices(WORDS, k=draw.randint(6, 18)))

    def chat():
        return [{"role": role, "content": text()} for role in ("user", "assistant") * 2]

    row = {
        "SFT": lambda: {"prompt": text(), "completion": text()},
        "chats": lambda: {"messages": chat()},
        "DPO": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
        "KTO": lambda: {"prompt": text(), "completion": text(), "label": draw.random() < 0.5},
        "Reward": lambda: {"chosen": text(), "rejected": text(), "margin": draw.random()},
    }.get(kind, lambda: {"prompt": text()})
    return datasets.Dataset.from_list([row() for _ in range(count)])


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) + 0.01 * ids[0] for ids in completion_ids]


@dataclass
class Run:
    """`rows` is the batch over all replicas."""

    kind: str
    arguments: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)
    lora: dict | None = None
    quantization: dict | None = None
    data: str | None = None
    rows: int = 4
    stock_class: type | None = None
    parallel_class: type | None = None
    streams: bool = False
    evaluates: bool = True
    device: str = "cpu"
    make_rows: Callable = make_rows

    def trainer(self, source, folder, degrees, **arguments):
        """Stock TRL if there are no degrees."""
        world = dist.get_world_size() if dist.is_initialized() else 1
        config = degrees and (config_of(*degrees) if world > 1 else ra.SPConfig())
        rows = self.rows * (config.size if config else 1) // world
        defaults = {
            "per_device_train_batch_size": rows,
            "per_device_eval_batch_size": rows,
            "gradient_accumulation_steps": 2,
            "max_steps": 3,
            "max_grad_norm": 3.0,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
            "use_cpu": self.device == "cpu",
            "bf16": False,
            "pad_to_multiple_of": None,
            CHECKPOINTING: False,
        }
        keywords = {"train_dataset": self.make_rows(self.data or self.kind, 16), **self.keywords}
        keywords["eval_dataset"] = self.make_rows(self.data or self.kind, 8)
        if self.streams:
            keywords["train_dataset"] = keywords["train_dataset"].to_iterable_dataset()
        if self.kind in ("GRPO", "GMPO", "RLOO", "Distillation"):
            defaults["max_completion_length"] = 5
        if self.kind in ("GRPO", "GMPO", "RLOO"):
            defaults["num_generations"] = 2
            keywords.setdefault("reward_funcs", even_tokens)
        if self.lora is not None:
            task = "SEQ_CLS" if self.kind == "Reward" else "CAUSAL_LM"
            options = {"r": 2, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False}
            keywords["peft_config"] = peft.LoraConfig(task_type=task, **options | self.lora)
        for name in keywords.keys() & {"ref_model", "teacher_model"}:
            keywords[name] = AutoModelForCausalLM.from_pretrained(source)
            keywords[name].model.norm.weight.data *= 0.5
        home = trl
        if self.kind in ("ORPO", "CPO", "GKD", "GMPO"):
            home = import_module(f"trl.experimental.{self.kind.lower()}")
        if self.kind in ("ORPO", "CPO"):
            del defaults["pad_to_multiple_of"]
        args = getattr(home, f"{self.kind}Config")(str(folder), **defaults | self.arguments | arguments)

        trainer_class = self.stock_class or getattr(home, f"{self.kind}Trainer")
        if config:
            trainer_class = self.parallel_class or hf.sequence_parallel(trainer_class)
            keywords["sp_config"] = config
        model = source
        if self.quantization is not None:
            quantized = {"quantization_config": BitsAndBytesConfig(**self.quantization), "device_map": self.device}
            # With AVX512-BF16, stock's evaluation would round to bf16. Ours must not, whatever this CPU has.
            with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: config is not None):
                model = AutoModelForCausalLM.from_pretrained(source, **quantized)
        trainer = trainer_class(model, args=args, processing_class=AutoTokenizer.from_pretrained(source), **keywords)
        if "optim" not in self.arguments:
            trainer.optimizer_cls_and_kwargs = (torch.optim.SGD, {"lr": 0.05, "momentum": 0.5})
        trainer.remove_callback(PrinterCallback)
        return trainer

    def __call__(self, source, folder, degrees=None, resume=None, **arguments):
        trainer = self.trainer(source, folder, degrees, **arguments)
        start = weights_of(trainer.model)
        shapes = watch_shapes(trainer)
        trainer.train(resume)
        if trainer.args.fsdp:
            assert any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
        if self.evaluates:
            trainer.evaluate()
        saved = [entry.pop(METRIC) for entry in trainer.state.log_history if METRIC in entry]
        logs = [
            {name: value for name, value in entry.items() if not name.endswith(TIMES) and name != "train_loss"}
            for entry in trainer.state.log_history
        ]
        widest = torch.tensor(max(-(-tokens // rows) for rows, tokens, _ in shapes), device=trainer.args.device)
        computed = torch.tensor(sum(tokens for _, tokens, generates in shapes if not generates), device=widest.device)
        if dist.is_initialized():
            dist.all_reduce(widest, dist.ReduceOp.MAX)
            dist.all_reduce(computed)
        return Result(logs, weights_of(trainer.model) - start, int(widest), int(computed), saved)


FOUR_BITS = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.float32}  # which FSDP2 can shard
QLORA = Run("SFT", lora={}, quantization={"load_in_4bit": True, **FOUR_BITS})


@dataclass
class Result:
    logs: list
    update: torch.Tensor
    widest: int  # the most tokens per row that the policy's or the reference's first layer took, on any rank
    tokens: int  # all that they took outside generation, on all ranks together
    saved: list  # the logged shares that shared prefixes saved


def weights_of(model):
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    is_quantized = getattr(model, "is_quantized", False)
    by_zero = [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]
    with import_module("deepspeed").zero.GatheredParameters(by_zero) if by_zero else nullcontext():
        unpacked = (weight for weight in model.parameters() if weight.requires_grad or not is_quantized)
        whole = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in unpacked)
        return torch.cat([weight.detach().flatten().float().cpu() for weight in whole])


def watch_shapes(trainer):
    """For each call of a first layer: the batch's rows, the layer's tokens, and whether it generates."""
    shapes = []

    def record(layer, args, kwargs):
        call = call_among(args, kwargs)
        if not isinstance(call, ProbeCall):  # that has a few tokens of its own
            rows = len(call.rows.real if isinstance(call, TreeCall) else args[0])
            generates = isinstance(call, CachedCall) or any(kwargs.get(name) is not None for name in CACHE_KEYWORDS)
            shapes.append((rows, args[0].shape[:2].numel(), generates))

    # With code of the user's the step is checked, and only a user's list forgets that trial.
    if not (foreign_bases(type(trainer)) or is_foreign(trainer.compute_loss_func)):
        record = as_torchs(record)
    for model in (trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()):
        if model is not None:
            layer = next(module for module in model.modules() if type(module).__name__.endswith("DecoderLayer"))
            layer.register_forward_pre_hook(record, with_kwargs=True)
    return shapes


def assert_same(results, expected, size, tolerance=1e-4, but=()):
    """`but` names logged values to leave out. Every rank must have seen no more than its share of any batch."""
    assert expected.update.norm() > 1e-3
    for result in results:
        for logged, wanted in zip(result.logs, expected.logs, strict=True):
            assert logged.keys() == wanted.keys()
            # While the policy equals its reference, rounding decides which reward is the larger.
            left_out = (*but, "rewards/accuracies") if abs(wanted.get("rewards/margins", 1)) < 1e-6 else but
            for name in wanted.keys() - left_out:
                close = pytest.approx(wanted[name], rel=tolerance, abs=tolerance / 5)
                assert logged[name] == close, f"{name} at step {wanted['step']}: {logged[name]} for {wanted[name]}"
        assert (error := relative_error(result.update, expected.update)) <= tolerance, error
        assert result.widest <= -(-expected.widest // size), (result.widest, expected.widest)
