"""Every private name of torch and diffusers that `diffusion` uses."""

from __future__ import annotations

from typing import Any

from torch import nn

from ringattn_nn.upstream import find

tree_flatten = find("torch.utils._pytree:tree_flatten")
tree_unflatten = find("torch.utils._pytree:tree_unflatten")
tree_map_only = find("torch.utils._pytree:tree_map_only")
without_subclasses = find("torch._C:DisableTorchFunctionSubclass")
active_backend = find("diffusers.models.attention_dispatch:_AttentionBackendRegistry.get_active_backend")

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
CHECKPOINT_FUNCTIONS = CHECKPOINT_FUNCTION, "checkpoint_fn"  # diffusers', and that of torch's checkpoint_wrapper
CACHE_DECISION = "_should_compute_remaining_blocks"
HOOK_REGISTRY, COMPILED_CALL = "_diffusers_hook", "_compiled_call_impl"
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
BACKWARD_HOOKS = "_backward_pre_hooks", "_backward_hooks"
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"


def keep_from_compiler(subclass: type) -> None:
    """torch.compile then breaks its graph at such a tensor. Releases that lack the setting do so anyway."""
    kept: set[type] = getattr(find("torch._dynamo:config"), "nontraceable_tensor_subclasses", set())
    kept.add(subclass)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile and of activation checkpointing."""
    children = vars(module)[CHILDREN]
    return next((unwrapped(children[name]) for name in _WRAPPED if name in children), module)


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get(HOOK_REGISTRY), "hooks", {})


def backend_of(processor: object) -> str:
    backend = getattr(processor, "_attention_backend", None) or active_backend()[0]
    return str(getattr(backend, "value", backend))


def context_parallel_inputs(transformer: nn.Module, blocks: str) -> dict[str, int]:
    """The arguments that diffusers would split as they enter that list of blocks, and their dimensions."""
    plan = getattr(transformer, "_cp_plan", None) or {}
    entry = plan.get(f"{blocks}.0", plan.get(f"{blocks}.*"))
    return {
        name: split.split_dim % split.expected_dims - split.expected_dims
        for name, split in (entry.items() if isinstance(entry, dict) else ())
        if isinstance(name, str) and getattr(split, "expected_dims", None)
    }


def has_own_parallelism(transformer: nn.Module) -> bool:
    return getattr(transformer, "_parallel_config", None) is not None
