"""Loading what `--model` names: a language model, a multimodal one, or a LoRA adapter on either."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers.utils import cached_file

from ringattn_nn.finetune.fsdp import Shards
from ringattn_nn.finetune.options import DEFAULT_LORA_RANK, FinetuneOptions, ModelOptions, flag
from ringattn_nn.finetune.rope import lengthen
from ringattn_nn.finetune.weights import INDEX, WEIGHTS, dtypes_in
from ringattn_nn.finetune.world import World
from ringattn_nn.hf import upstream
from ringattn_nn.hf.memory.advice import auto_class_for

LORA_ALPHA_PER_RANK = 2
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass
class Pretrained:
    """All of a model but its weights."""

    name: str  # a folder's full path, which a LoRA adapter records as its base; or a name on the Hub
    base: str  # where the weights are: another place if this is an adapter
    adapter: dict[str, Any] | None  # its adapter_config.json
    config: Any
    tokenizer: Any
    config_differs: bool  # from the base's

    @classmethod
    def find(cls, given: str | Path, options: ModelOptions) -> Pretrained:
        name = full_name(str(given), "--model")
        with blaming(name):
            adapter, base = adapter_and_base(name)
            has_config = adapter is None or file_of(name, "config.json") is not None
            config = transformers.AutoConfig.from_pretrained(name if has_config else base)
            has_tokenizer = adapter is None or file_of(name, "tokenizer_config.json") is not None
            tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_tokenizer else base)
            if tokenizer.chat_template is None and (of_processor := file_of(base, "chat_template.json")):
                tokenizer.chat_template = json.loads(Path(of_processor).read_bytes())["chat_template"]
        if options.chat_template is not None:
            tokenizer.chat_template = Path(options.chat_template).read_text(encoding="utf-8-sig")
        return cls(name, base, adapter, config, tokenizer, config_differs=adapter is not None and has_config)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def lengthen(self, options: ModelOptions, tokens: int | None) -> list[str]:
        """Applies the RoPE options, for sequences of that many tokens. Returns what the user should hear."""
        lines = []
        if change := lengthen(self.config, options, tokens):
            self.config_differs = True
            self.tokenizer.model_max_length = max(self.tokenizer.model_max_length, self.context or 0)
            lines.append(change)
        if tokens and self.context and tokens > self.context:
            lines.append(
                f"warning: {tokens:,} tokens are past the max_position_embeddings of {self.name}, "
                f"{self.context:,}; --rope-scaling lengthens a context"
            )
        return lines

    def lora_rank(self, options: FinetuneOptions) -> int | None:
        asked = options.lora
        if not asked or self.adapter is None:
            return DEFAULT_LORA_RANK if asked is True else asked or None
        if asked is not True and asked != self.adapter.get("r"):
            raise ValueError(f"--lora {asked}, but --model is an adapter of rank {self.adapter.get('r')}; pass --lora")
        if given := options.adapter_options:
            raise ValueError(f"{flag(given[0])} is for a new adapter, but --model is an adapter already")
        return self.adapter.get("r")

    @property
    def quantization(self) -> dict[str, Any] | None:
        return getattr(self.config, "quantization_config", None)

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """Of the base's weights, by name. Empty unless they are in safetensors files."""
        index = file_of(self.base, INDEX)
        names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {WEIGHTS}
        return dtypes_in(filter(None, (file_of(self.base, name) for name in names)))

    def load_base(self, dtype: torch.dtype, **how: Any) -> Any:
        transformers.logging.disable_progress_bar()
        with blaming(self.name):
            # The Hub's kernels are fetched at the first step, and a node without network would fail there.
            model, loading = auto_class_for(self.config).from_pretrained(
                self.base, config=self.config, dtype=dtype, output_loading_info=True, use_kernels=False, **how
            )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"--model {self.name} lacks {len(missing)} weight(s), such as {missing[0]}")
        upstream.keep_4_bit_weights_trainable(model)
        return model

    def load(self, dtype: torch.dtype, adapter: str | None, merge: bool, shards: Shards | None, **how: Any) -> Any:
        """With that adapter on it, or merged into it. With `shards`, it has placeholders for its weights."""
        load_base = partial(self.load_base, dtype, **how)
        model = shards.load(load_base) if shards else load_base()
        if merge and getattr(model, "hf_quantizer", None) is not None:
            raise self.is_quantized()
        if adapter is None:
            return model
        model = with_adapter(model, adapter, trainable=True)
        return model if not merge else shards.merge(model) if shards else model.merge_and_unload()

    def is_quantized(self) -> ValueError:
        return ValueError(
            f"--model {self.name} is quantized, so its weights can be neither trained nor merged into. Train an "
            "adapter with --lora, without --merge or a change of RoPE; or pass the unquantized model and --load-in-4bit"
        )

    def shards(self, options: FinetuneOptions, world: World) -> Shards | None:
        """None unless each rank is to read only its part. Quantizing takes whole weights."""
        if not options.fsdp or self.quantization is not None:
            return None
        if (start := (self.adapter or {}).get("init_lora_weights", True)) not in (True, False, "gaussian"):
            raise ValueError(f"--fsdp cannot load an adapter that changes its base, as {start} does; merge it first")
        return Shards(world)

    def load_for_inference(self, dtype: torch.dtype, device: torch.device) -> Any:
        model = self.load_base(dtype)  # merging in bf16 would round part of an adapter away
        return (model if self.adapter is None else with_adapter(model, self.name, trainable=False)).to(device).eval()

    def load_for_training(self, options: FinetuneOptions, world: World, will_merge: bool) -> Any:
        """Weights that are trained are in fp32, where small updates are not rounded away."""
        rank, how = self.lora_rank(options), self.in_4_bits(options, world)
        shards = None if how else self.shards(options, world)
        adapter = None if self.adapter is None else self.name
        model = self.load(world.dtype if rank else torch.float32, adapter, not rank, shards, **how)
        if will_merge and self.quantization is not None and getattr(model, "hf_quantizer", None) is not None:
            raise self.is_quantized()
        if self.adapter is None and rank:
            model = with_new_adapter(model, rank, options)
        elif self.adapter is not None and not rank:
            model.requires_grad_(True)
        indexers = [module for name, module in model.named_modules() if name.endswith(".indexer")]
        for part in (*towers_of(model.get_base_model() if rank else model).values(), *indexers):
            part.requires_grad_(False)  # it gets no gradient, for which DDP would wait
        return shards.hand_to_fsdp(model) if shards else model

    def in_4_bits(self, options: FinetuneOptions, world: World) -> dict[str, Any]:
        """What `from_pretrained` needs for --load-in-4bit."""
        if not options.load_in_4bit or (self.quantization or {}).get("load_in_4bit"):
            return {}
        if self.quantization is not None:
            raise ValueError(f"--load-in-4bit, but --model {self.name} is quantized in another way already")
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=world.dtype,
            bnb_4bit_quant_storage=world.dtype if options.fsdp else torch.uint8,  # FSDP shards only floats
        )
        return {"quantization_config": config, "device_map": {"": world.device}}

    def save_companions(self, folder: Path) -> None:
        """What Trainer does not save: an image processor, and an adapter's changed config."""
        for name in PROCESSOR_FILES if self.config.get_text_config() is not self.config else ():
            if file := file_of(self.base, name):
                shutil.copyfile(file, folder / name)
        if self.config_differs and (folder / "adapter_config.json").exists():
            self.config.save_pretrained(folder)


def adapter_and_base(name: str) -> tuple[dict[str, Any] | None, str]:
    """Its adapter_config.json, if it is an adapter, and where the weights are."""
    file = file_of(name, "adapter_config.json")
    adapter = json.loads(Path(file).read_bytes()) if file else None
    return adapter, name if adapter is None else full_name(str(adapter.get("base_model_name_or_path")), "its base")


def full_name(name: str, what: str) -> str:
    if Path(name).is_dir():
        return str(Path(name).resolve())
    if name.startswith((".", "/")) or name.count("/") > 1 or Path(name).exists():
        raise ValueError(f"{what} {name}: no such folder")
    return name


def file_of(model: str, name: str) -> str | None:
    return cached_file(model, name, **upstream.NONE_FOR_A_MISSING_FILE)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"--model {name}: {' '.join(str(error).splitlines()[:2])}") from error


def towers_of(model: Any) -> dict[str, nn.Module]:
    """The parts of a multimodal model that text does not pass through."""
    decoder = model.get_decoder()
    parts = model.base_model.children() if decoder is not model.base_model else ()
    is_multimodal = model.config.get_text_config() is not model.config
    towers = [part for part in parts if is_multimodal and decoder not in part.modules()]
    return {name: module for name, module in model.named_modules() if module in towers}


def with_adapter(model: Any, adapter: str, trainable: bool) -> Any:
    import peft

    with blaming(adapter):
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=trainable, torch_device="cpu")


def with_new_adapter(model: Any, rank: int, options: FinetuneOptions) -> Any:
    import peft

    # Llama 4's router is a Linear that returns a tuple, which LoRA cannot add to.
    routers = [
        name
        for name, module in model.named_modules()
        if name.endswith(".router") and isinstance(module, nn.Linear) and type(module) is not nn.Linear
    ]
    excluded = "|".join(map(re.escape, (*towers_of(model), *routers)))
    targets = [name for name in options.lora_target_modules if name != "all-linear"]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            there = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, nn.Linear)}
            raise ValueError(f"--lora-target-modules {target}: no such layer; there are {', '.join(sorted(there))}")
    if targets and len(targets) < len(options.lora_target_modules):
        raise ValueError("--lora-target-modules takes all-linear or the names of layers, not both")
    alpha: Any = options.lora_alpha or LORA_ALPHA_PER_RANK * rank  # peft takes a float too, but declares an int
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha if alpha % 1 else int(alpha),
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=targets or "all-linear",
        exclude_modules=rf"({excluded})(\..*)?" if excluded else None,
    )
    return peft.get_peft_model(model, lora)
