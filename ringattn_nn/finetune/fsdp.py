"""Loading, merging and saving under `--fsdp`, with no rank ever holding the whole model.

Each rank reads its shard of every weight. Until FSDP takes the shards, the model has placeholders of the whole shapes,
which peft needs. Their memory is never written, so the system never provides it.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers.distributed import DistributedConfig

from ringattn_nn.finetune.weights import INDEX, WEIGHTS
from ringattn_nn.finetune.world import World, is_first_rank
from ringattn_nn.hf import upstream

LAYER = re.compile(r".*?\.\d+\.")
SMALLEST_FILE, LARGEST_FILE = 1 << 26, 5 << 30  # bytes


class Shards:
    """This rank's part of a model's weights, by their placeholders."""

    def __init__(self, world: World) -> None:
        self.world, self.mesh = world, init_device_mesh(world.device.type, (dist.get_world_size(),))
        self.of: dict[Tensor, Any] = {}

    def load(self, from_pretrained: Callable[..., Any]) -> Any:
        """transformers reads only the local part of a weight that is a DTensor when the reading starts."""

        def distribute(model: nn.Module, *_: Any) -> nn.Module:
            return replace_parameters(model, lambda weight: distribute_tensor(weight.data, self.mesh, [Shard(0)]))

        hook = upstream.DISTRIBUTE_MODEL.checked()
        setattr(transformers.PreTrainedModel, hook, staticmethod(distribute))
        try:
            model = from_pretrained(distributed_config=DistributedConfig(fsdp_size=1))  # or the hook is not called
        finally:
            delattr(transformers.PreTrainedModel, hook)  # it is a base class's
        shards = dict(model.named_parameters())
        replace_parameters(model, lambda weight: torch.empty(weight.shape, dtype=weight.dtype))
        self.of = {placeholder: shards[name].data for name, placeholder in model.named_parameters()}
        return model

    @torch.no_grad()
    def merge(self, with_adapter: Any) -> Any:
        """As `merge_and_unload`, with one layer whole at a time."""
        from peft.tuners.tuners_utils import BaseTunerLayer

        for layer in (module for module in with_adapter.modules() if isinstance(module, BaseTunerLayer)):
            weights = [weight for weight in layer.get_base_layer().parameters() if weight in self.of]
            for weight in weights:
                weight.data = self.of[weight].full_tensor().cpu()
            layer.merge()
            for weight in weights:
                self.of[weight] = distribute_tensor(weight.data, self.mesh, [Shard(0)])
                weight.data = torch.empty_like(weight)
        return with_adapter.unload()

    def hand_to_fsdp(self, model: Any) -> Any:
        """A unit for each layer of the decoder. What is no placeholder, such as an adapter, FSDP shards itself."""
        shards = {weight: nn.Parameter(shard, weight.requires_grad) for weight, shard in self.of.items()}
        state = {
            name: shards[weight] for name, weight in model.named_parameters(remove_duplicate=False) if weight in shards
        }
        replace_parameters(model, lambda weight: weight.to("meta") if weight in shards else weight)
        policy = MixedPrecisionPolicy(self.world.dtype, reduce_dtype=torch.float32)
        layers = getattr(model, upstream.UNSPLIT_MODULES.checked()) or ()
        for module in reversed(list(model.get_decoder().modules())):
            if type(module).__name__ in layers:
                fully_shard(module, mesh=self.mesh, mp_policy=policy)
        fully_shard(model, mesh=self.mesh, mp_policy=policy)
        model.load_state_dict(state, strict=False, assign=True)
        return model


def replace_parameters(model: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """Tied ones stay tied."""
    changed = cache(lambda weight: nn.Parameter(change(weight), weight.requires_grad))
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, changed(weight))
    return model


def save_sharded(model: Any, folder: Path) -> None:
    """As `save_pretrained`, on every rank. The first one gathers and writes a file at a time."""
    state = model.state_dict()
    if hasattr(model, "peft_config"):
        adapter = gathered({name: tensor for name, tensor in state.items() if f".{model.active_adapter}" in name})
        if is_first_rank():
            model.save_pretrained(folder, state_dict=adapter)
        return
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    parts = list(in_files({name: tensor for name, tensor in state.items() if name not in tied}))
    files: dict[str, str] = {}
    for number, part in enumerate(map(gathered, parts), 1):
        if is_first_rank():
            model.save_pretrained(folder / "part", state_dict=part)  # it gives the weights their published names
            name = WEIGHTS if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
            with safe_open((folder / "part" / WEIGHTS).replace(folder / name), "pt") as file:
                files |= dict.fromkeys(file.keys(), name)
        part.clear()
    if is_first_rank():
        shutil.copytree(folder / "part", folder, dirs_exist_ok=True)
        shutil.rmtree(folder / "part")
        if len(parts) > 1:
            total = sum(tensor.nbytes for part in parts for tensor in part.values())
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))


def in_files(state: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Of about half a rank's share each. A layer stays in one, as saving may join its weights."""
    share = sum(tensor.nbytes for tensor in state.values()) // dist.get_world_size()
    limit, part = min(max(share // 2, SMALLEST_FILE), LARGEST_FILE), dict[str, Tensor]()
    for _, layer in groupby(state, lambda name: found[0] if (found := LAYER.match(name)) else name.rpartition(".")[0]):
        if sum(tensor.nbytes for tensor in part.values()) >= limit:
            yield part
            part = {}
        part |= {name: state[name] for name in layer}
    yield part


def gathered(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """In the first rank's host memory. Empty on the others."""
    whole = ((name, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor) for name, tensor in state.items())
    return {name: tensor.cpu() for name, tensor in whole if is_first_rank()}
