"""`enable` and `disable`, and what happens round each call of an enabled transformer."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ringattn_nn.config import SPConfig
from ringattn_nn.diffusion import upstream
from ringattn_nn.diffusion.blocks import Block, ShardedCall, checkpointed
from ringattn_nn.diffusion.inputs import check_same_inputs, first_ranks, with_mean_gradient
from ringattn_nn.diffusion.probe import Recipe
from ringattn_nn.diffusion.replica import is_quantised
from ringattn_nn.diffusion.shards import gathered
from ringattn_nn.exactness import refusal, replaced
from ringattn_nn.upstream import disable_dynamo

_Module = TypeVar("_Module", bound=nn.Module)
ATTRIBUTE = "_ringattn_adapter"
BLOCK_LISTS = ("blocks", "layers", "refiner")  # the ends of their names
WHOLE_LISTS = ("text", "txt", "context", "audio", "controlnet")  # these see no latents, or do not attend


def enable(transformer: _Module, config: SPConfig) -> _Module:
    """Split the tokens of a diffusers transformer over the ranks of `config`, in place.

    It is called as before, with the same whole inputs on every rank of the group, and returns the whole output on each.
    Averaged over the ranks, as by DDP or FSDP, its gradients are the stock ones. If its blocks cannot be sharded
    exactly, a call raises a ValueError that names the layer.

    Args:
        transformer: such as `pipe.transformer` or a ControlNet, also inside peft's, DDP's or torch.compile's wrapper.
        config: the ranks that share each image or video.

    Returns:
        `transformer`.
    """
    if not isinstance(config, SPConfig):
        raise TypeError(f"config is a {type(config).__name__}; it must be an SPConfig")
    model = diffusers_model(transformer)
    if not block_lists(model):
        raise refusal(model, "it has no nn.ModuleList of transformer blocks")
    check_attention(model)
    disable(model)
    vars(model)[ATTRIBUTE] = Adapter(model, config)
    return transformer


def disable(transformer: _Module) -> _Module:
    """Undo `enable`, if it was called. Returns the transformer."""
    if (adapter := vars(diffusers_model(transformer)).pop(ATTRIBUTE, None)) is not None:
        adapter.remove()
    return transformer


def diffusers_model(wrapper: nn.Module) -> nn.Module:
    if not isinstance(wrapper, nn.Module):
        raise TypeError(f"transformer is a {type(wrapper).__name__}; it must be a module, such as pipe.transformer")
    for module in wrapper.modules():
        if isinstance(module, ModelMixin) or block_lists(module):
            return module
    return wrapper


def block_lists(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Those that are to run on shards. Any others run whole, which is exact too."""
    lists = {
        name: child
        for name, child in model.named_children()
        if isinstance(child, nn.ModuleList) and any(vars(block)[upstream.CHILDREN] for block in child)
        if not any(word in name for word in WHOLE_LISTS)
    }
    return {name: blocks for name, blocks in lists.items() if name.endswith(BLOCK_LISTS)} or lists


def check_attention(model: nn.Module) -> None:
    if upstream.has_own_parallelism(model):
        raise refusal(model, "diffusers' own enable_parallelism is on; use one or the other")
    processors = [module.processor for module in model.modules() if "processor" in vars(module)]
    for backend in {upstream.backend_of(processor) for processor in processors}:
        if "native" not in backend or backend.endswith(("npu", "xla")):
            raise refusal(
                model,
                f"its attention backend is {backend!r}, which would attend within each shard; call "
                "set_attention_backend('native'), and choose the kernel with SPConfig(backend=...)",
            )


class Adapter:
    """It works by torch's hooks: accelerate's offloading resets `forward` after every run of a pipeline."""

    def __init__(self, model: nn.Module, config: SPConfig) -> None:
        self.config, self.is_active = config, True
        self.recipes: dict[Hashable, Recipe] = {}
        self.call: ShardedCall | None = None
        self.changes = ExitStack()
        self.hooks = [
            model.register_forward_pre_hook(self.begin, with_kwargs=True),
            model.register_forward_hook(self.end, prepend=True, always_call=True),  # before FSDP looks at the output
        ]

    def remove(self) -> None:
        self.changes.close()
        for hook in self.hooks:
            hook.remove()

    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.prepare(model, args, kwargs, torch.compiler.is_compiling())

    @disable_dynamo
    def prepare(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool) -> Any:
        self.changes.close()  # of a call that was interrupted
        if not self.is_active:
            return None
        if is_compiled:
            message = "torch.compile of the whole transformer does not reach its sharded blocks"
            warnings.warn(f"{message}; call compile_repeated_blocks() instead", stacklevel=2)
        check_attention(model)
        check_same_inputs(model, self.config, args, kwargs)
        self.call = ShardedCall(model, self.config, self.recipes)
        lists = block_lists(model)
        for name, blocks in lists.items():  # an instance's attribute comes before its registered modules
            vars(model)[name] = [Block(self.call, f"{name}.{index}", block) for index, block in enumerate(blocks)]
            self.changes.callback(vars(model).pop, name)
        if (checkpoint := vars(model).get(upstream.CHECKPOINT_FUNCTION)) is not None:
            self.changes.enter_context(
                replaced(model, **{upstream.CHECKPOINT_FUNCTION: partial(checkpointed, checkpoint)})
            )
        for name, child in model.named_children():
            for module in () if name in lists else _needing_plain_tensors(child):
                self.changes.enter_context(module.register_forward_pre_hook(_gather, prepend=True, with_kwargs=True))
        return with_mean_gradient((args, kwargs), self.config)

    @disable_dynamo
    def end(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.changes.close()
        call, self.call = self.call, None
        if call is None or output is None:
            return None
        if not call.most_tokens:
            raise refusal(model, f"its forward calls no block of {', '.join(block_lists(model))}")
        if call.most_tokens == 1 and self.config.size > 1:
            message = "ran whole on every rank: its blocks' hidden states have one token before their last dimension"
            warnings.warn(f"{type(model).__name__} {message}", stacklevel=2)
        if call.ranks_round_apart:  # and the next step's inputs, which follow from this, must have the same bits
            output = upstream.tree_map_only(Tensor, partial(first_ranks, config=self.config), output)
        return gathered(output)


def _needing_plain_tensors(outside_blocks: nn.Module) -> Iterator[nn.Module]:
    """FSDP, backward hooks and quantised layers put their inputs through an autograd Function."""
    for module in outside_blocks.modules():
        marks = upstream.FORWARD_HOOKS[0], *upstream.BACKWARD_HOOKS, upstream.COMPILED_CALL
        if any(map(vars(module).get, marks)) or is_quantised(module) or upstream.unwrapped(module) is not module:
            yield module


@disable_dynamo
def _gather(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return gathered((args, kwargs))
