"""Every private or patched name of transformers, accelerate, TRL and torch that `hf` uses.

None is looked up before it is needed, so TRL stays optional. One that is gone then raises an error that names the
library's version.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from ringattn_nn.upstream import find


class Name(NamedTuple):
    """Something at `"module:attribute.attribute"` that we call, override or replace."""

    path: str

    def get(self) -> Any:
        """The object."""
        return find(self.path)

    def checked(self) -> str:
        """The last attribute's name, for `getattr` and `setattr`, once it is known to exist."""
        self.get()
        return self.path.rpartition(":")[2].rpartition(".")[2]


# transformers: models

ATTENTION_NAME = Name("transformers:PreTrainedConfig._attn_implementation")  # it has a public setter, and no getter
DISTRIBUTE_MODEL = Name("transformers:PreTrainedModel.maybe_distribute_model")  # just before the weights are read
RECURRENT_MASK = Name("transformers.masking_utils:create_recurrent_attention_mask")
NONE_FOR_A_MISSING_FILE = {  # arguments of `cached_file`, which raises without them
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


def keep_4_bit_weights_trainable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, an evaluation makes bitsandbytes repack them in a form that has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


# Indexed attention. Releases that lack these names have no layer that we would take for an indexed one.
COMPRESSION_MASK, TOPK_MASK = "create_compression_mask", "build_attention_mask_from_topk"
SELECTION_MASK = Name("transformers.masking_utils:build_selection_mask")
INDEXED_ATTENTION = (
    *(Name(f"transformers.masking_utils:{function}") for function in (COMPRESSION_MASK, TOPK_MASK)),
    *(Name(f"transformers:Cache.{method}") for method in ("update_compressed_states", "get_compression_tail")),
)
# Where an indexer's tokens first meet. Each model has its own copy, beside its classes.
INDEX_KEY_FUNCTIONS = ("prepare_indexer_keys", "prepare_compression_groups", "compress_kv")
INDEXERS_KEYS, INDEXERS_POOL = "key_states", "index_pool"  # arguments that only some indexers take
INDEXERS_HEADS_FIRST = ("query_states", INDEXERS_KEYS)


def attention_name(model: Any) -> str:
    return getattr(model.config, ATTENTION_NAME.checked())


def own_loss_function(model: nn.Module) -> Any:
    """The `loss_function` that was set on a model, or None. The property would log a warning for a backbone."""
    return getattr(model, "_loss_function", None)


# transformers: Trainer

TRAINER_STEPS = tuple(
    Name(f"transformers:Trainer.{method}")
    for method in ("training_step", "prediction_step", "compute_loss", "get_batch_samples")
)
TRAINER_LOADERS = tuple(Name(f"transformers:Trainer.get_{split}_dataloader") for split in ("train", "eval", "test"))
ACCELERATOR_ARGUMENTS = Name("transformers:Trainer._build_accelerator_args")
SAVE_CHECKPOINT = Name("transformers:Trainer._save_checkpoint")
TP_SIZE = Name("transformers:Trainer.get_tp_size")
UNSPLIT_MODULES = Name("transformers:PreTrainedModel._no_split_modules")

# accelerate

ACCELERATOR_GATHER = Name("accelerate:Accelerator.gather")
ACCELERATOR_GATHER_FOR_METRICS = Name("accelerate:Accelerator.gather_for_metrics")
ACCELERATOR_PREPARE_LOADER = Name("accelerate:Accelerator.prepare_data_loader")
PLAIN_LOADER = "base_dataloader"  # of an instance of its loaders
COLLECTIVES = tuple(Name(f"accelerate.utils:{function}") for function in ("gather", "gather_object", "reduce"))

# TRL

PRECOMPUTE = {name: Name(f"trl:{name}._precompute_ref_logps") for name in ("DPOTrainer", "KTOTrainer")}
VLLM_GENERATION = Name("trl.generation.vllm_generation:VLLMGeneration")
VLLM_GENERATE = Name(f"{VLLM_GENERATION.path}.generate")
TRL_TP_SIZE = "_tp_size"  # set by its trainers' __init__, so there is no path to look up

# torch

AFTER_BACKWARD = Name("torch.autograd:Variable._execution_engine.queue_callback")
VIEW_BASE = Name("torch:Tensor._base")
GLOBAL_HOOKS = tuple(
    Name(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)


NEXT_NODE_NUMBER = Name("torch.autograd:_get_sequence_nr")


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return NEXT_NODE_NUMBER.get()()


def number_of_node(node: Any) -> int:
    return node._sequence_nr()


def is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(module, "unshard")


def gathers_weights_inside(module: nn.Module) -> bool:
    """Whether FSDP2 or DeepSpeed's ZeRO-3 communicates in a call of its `forward`."""
    inside = (part for part in module.modules() if part is not module)
    return any(map(is_fsdp_module, inside)) or any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def groups_that_shard(parameter: Any) -> tuple[Any, list[Any]] | None:
    """The device and the process groups over which FSDP2, tensor parallelism or ZeRO-3 has cut it up."""
    if hasattr(parameter, "ds_id"):
        return parameter.device, [parameter.ds_process_group]
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return None
    dims = (dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate())
    return mesh.device_type, [mesh.get_group(dim) for dim in dims]


def global_hooks() -> list[Any]:
    """The functions that are registered as hooks of all modules."""
    return [hook for table in GLOBAL_HOOKS for hook in table.get().values()]


def backward_hooks_of(module: nn.Module) -> list[Any]:
    """The functions that are registered as its backward hooks."""
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def hooks_of(module: nn.Module) -> list[Any]:
    """The functions that are registered as its forward and backward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *backward_hooks_of(module)]
