"""Every private or patched name of transformers, accelerate, TRL and torch that `hf` uses.

None is looked up before it is needed, so TRL stays optional. One that is gone then raises an error that names the
library's version.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from types import FrameType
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


class Attribute(NamedTuple):
    """One that only instances have. The code at `setter` sets it."""

    name: str
    setter: str

    def checked(self) -> str:
        """The name, once that code is known to have it."""
        return checked_attribute(*self)


@functools.cache
def checked_attribute(name: str, setter: str) -> str:
    """In the file of the setter's class, since others patch the setter, as torch.compile does `Module.__init__`."""
    module, _, path = setter.partition(":")
    if name not in inspect.getsource(sys.modules[find(f"{module}:{path.partition('.')[0]}").__module__]):
        find(f"{setter}.{name}")  # raises
    return name


# transformers: models

ATTENTION_NAME = Name("transformers:PreTrainedConfig._attn_implementation")  # it has a public setter, and no getter
DISTRIBUTE_MODEL = Name("transformers:PreTrainedModel.maybe_distribute_model")  # just before the weights are read
RECURRENT_MASK = Name("transformers.masking_utils:create_recurrent_attention_mask")
NONE_FOR_A_MISSING_FILE = {  # arguments of `cached_file`, which raises without them
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


def keep_4_bit_weights_trainable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, an evaluation makes bitsandbytes repack them in a form that has no backward pass.

    FSDP2 would also gather them again in the first form, and they would be read as the second.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


OWN_LOSS_FUNCTION = Attribute("_loss_function", "transformers:PreTrainedModel.loss_function.fset")
# Where transformers' layers, and torch's CheckpointWrapper (FSDP's activation checkpointing), have their function.
CHECKPOINT_FUNCTIONS = (
    Attribute("_gradient_checkpointing_func", "transformers:PreTrainedModel._set_gradient_checkpointing"),
    Attribute(
        "checkpoint_fn", "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper.__init__"
    ),
)


def beside_classes(model_type: str, function: str) -> str:
    """A function of which every model that uses it has its own copy. `model_type` is one of those.

    If it is renamed, the layer that calls it is no longer known, and the probe refuses the model.
    """
    MODEL_FUNCTIONS.append(Name(f"transformers.models.{model_type}.modeling_{model_type}:{function}"))
    return function


MODEL_FUNCTIONS: list[Name] = []
EAGER_ATTENTION = beside_classes("llama", "eager_attention_forward")
ROUTER_LOSS = beside_classes("mixtral", "load_balancing_loss_func")
CONVOLUTION = beside_classes("qwen3_5", "causal_conv1d_fn")
GATED_DELTA_RULE = beside_classes("qwen3_5", "torch_chunk_gated_delta_rule")
GATED_DELTA_STEP = beside_classes("qwen3_5", "torch_recurrent_gated_delta_rule")
KIMI_DELTA_RULE = beside_classes("kimi_linear", "chunk_kimi_delta_attention")
KIMI_DELTA_STEP = beside_classes("kimi_linear", "recurrent_kimi_delta_attention")
MAMBA2_SCAN = beside_classes("mamba2", "mamba2_chunk_scan")
MAMBA2_STEP = beside_classes("mamba2", "mamba2_selective_state_update")
MAMBA_SCAN = beside_classes("mamba", "mamba_selective_scan")
MAMBA_STEP = beside_classes("mamba", "mamba_selective_state_update")
# These fuse a layer's projections with its scan. Where they return None, the layer takes the steps one by one.
FUSED_LAYERS = beside_classes("mamba2", "mamba2_split_conv1d_scan_combined"), beside_classes("mamba", "mamba_inner_fn")

# Indexed attention. Releases that lack these names have no layer that we would take for an indexed one.
COMPRESSION_MASK, TOPK_MASK = "create_compression_mask", "build_attention_mask_from_topk"
SELECTION_MASK = Name("transformers.masking_utils:build_selection_mask")
INDEXED_ATTENTION = (
    *(Name(f"transformers.masking_utils:{function}") for function in (COMPRESSION_MASK, TOPK_MASK)),
    *(Name(f"transformers:Cache.{method}") for method in ("update_compressed_states", "get_compression_tail")),
)
# Where an indexer's tokens first meet.
INDEX_KEY_FUNCTIONS = (
    beside_classes("deepseek_v32", "prepare_indexer_keys"),
    beside_classes("qwen4", "prepare_compression_groups"),
    beside_classes("deepseek_v4", "compress_kv"),
)
INDEXERS_KEYS, INDEXERS_POOL = "key_states", "index_pool"  # arguments that only some indexers take
INDEXERS_HEADS_FIRST = ("query_states", INDEXERS_KEYS)
LLAMA_NORM = Name("transformers.models.llama.modeling_llama:LlamaRMSNorm.forward")
LLAMA_ROPE = Name("transformers.models.llama.modeling_llama:apply_rotary_pos_emb")
LLAMA_ROTATE_HALF = Name("transformers.models.llama.modeling_llama:rotate_half")


def attention_name(model: Any) -> str:
    """The model's `attn_implementation`."""
    return getattr(model.config, ATTENTION_NAME.checked())


def plain_function(function: Any) -> Any:
    """Where the `kernels` package is installed, transformers wraps some of its functions in modules."""
    is_wrapped = isinstance(function, nn.Module)
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func") if is_wrapped else function


def own_loss_function(model: nn.Module) -> Any:
    """The `loss_function` that was set on a model, or None. The property would log a warning for a backbone."""
    return getattr(model, OWN_LOSS_FUNCTION.checked(), None)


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
LOGITS_READERS = {
    "ORPOTrainer": Name("trl.experimental.orpo.orpo_trainer:selective_log_softmax"),
    "CPOTrainer": Name("trl.experimental.cpo.cpo_trainer:selective_log_softmax"),
    "GKDTrainer": Name("trl.experimental.gkd.gkd_trainer:GKDTrainer.generalized_jsd_loss"),
    "DistillationTrainer": Name("trl.trainer.distillation_trainer:_chunked_divergence_loss"),
}
TRL_TP_SIZE = "_tp_size"  # set by its trainers' __init__, so there is no path to look up

# torch

CHILDREN = Attribute("_modules", "torch.nn:Module.__init__")
VIEW_BASE = Name("torch:Tensor._base")
TENSOR_HOOKS = Name("torch:Tensor._backward_hooks"), Name("torch:Tensor._post_accumulate_grad_hooks")
GLOBAL_HOOKS = tuple(
    Name(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)


NEXT_NODE_NUMBER = Name("torch.autograd:_get_sequence_nr")


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return NEXT_NODE_NUMBER.get()()


def view_base(tensor: Any) -> Any:
    """The tensor of which it is a view, or None."""
    return getattr(tensor, VIEW_BASE.checked())


def number_of_node(node: Any) -> int:
    """As `next_node_number` gave it."""
    return node._sequence_nr()


def parents_of(module: nn.Module) -> list[nn.Module]:
    """A module does not know them. The garbage collector leads to their tables of children, and on to them."""
    tables = [holder for holder in gc.get_referrers(module) if type(holder) is dict]
    holders = gc.get_referrers(*tables) if tables else []
    children = CHILDREN.checked()
    holders += gc.get_referrers(*[holder for holder in holders if type(holder) is dict and children in holder])
    return list({holder for holder in holders if issubclass(type(holder), nn.Module) and module in holder.children()})


def is_fsdp_module(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return hasattr(module, "unshard")


def is_zero_parameter(parameter: Any) -> bool:
    """Whether DeepSpeed's ZeRO-3 has cut it up."""
    return hasattr(parameter, "ds_id")


def is_zeros_walk(frame: FrameType) -> bool:
    """Whether it is ZeRO-3 that goes through a module's output, which it does by key, to hook each tensor."""
    return frame.f_globals.get("__name__") == "deepspeed.runtime.zero.utils"


def gathers_weights_inside(module: nn.Module) -> bool:
    """Whether FSDP2 or DeepSpeed's ZeRO-3 communicates in a call of its `forward`."""
    inside = (part for part in module.modules() if part is not module)
    return any(map(is_fsdp_module, inside)) or any(map(is_zero_parameter, module.parameters()))


def vocabulary_of(embeddings: Any) -> int:
    """The rows of their weight, which under ZeRO-3 is empty outside their own call."""
    return getattr(embeddings.weight, "ds_shape", embeddings.weight.shape)[0]


def groups_that_shard(parameter: Any) -> tuple[Any, list[Any]] | None:
    """The device and the process groups over which FSDP2, tensor parallelism or ZeRO-3 has cut it up."""
    if is_zero_parameter(parameter):
        return parameter.device, [parameter.ds_process_group]
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return None
    dims = (dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate())
    return mesh.device_type, [mesh.get_group(dim) for dim in dims]


def hook_tables_of(tensor: Any) -> list[dict[int, Any]]:
    """Its hooks by their handles' ids: those on its gradient, and those that follow the accumulation."""
    return [getattr(tensor, name.checked()) or {} for name in TENSOR_HOOKS]


def global_hooks() -> list[Any]:
    """The functions that are registered as hooks of all modules."""
    return [hook for table in GLOBAL_HOOKS for hook in table.get().values()]


def hooks_of(module: nn.Module) -> list[Any]:
    """The functions that are registered as its forward and backward hooks."""
    forward = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]
