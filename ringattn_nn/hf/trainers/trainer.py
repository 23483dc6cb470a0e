"""A `transformers.Trainer` whose every batch is split over a sequence-parallel group."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

from ringattn_nn.config import SPConfig
from ringattn_nn.hf.models.adapter import adapter_of, enable
from ringattn_nn.hf.models.batch import (
    IGNORE_INDEX,
    LABEL_KEYS,
    WholeBatch,
    count_targets,
    labels_of,
    shard_batch,
    to_device,
)
from ringattn_nn.hf.models.head import check_chunkable
from ringattn_nn.hf.models.support import transformers_model
from ringattn_nn.hf.trainers.replicas import Replicas

AFTER_TORCHS_OWN_DEVICES = 917  # a priority among torch.load's handlers; no two may be equal


class SPTrainer(Trainer):
    """Gives the result of `Trainer` on as many processes as there are groups, and enables the model itself.

    Batch sizes are per group. `chunked_loss` and `mlp_slice` are those of `enable`, and `layout` that of `shard_batch`.
    """

    model: Any
    eval_dataset: Any

    def __init__(
        self,
        *args: Any,
        sp_config: SPConfig,
        chunked_loss: bool = True,
        mlp_slice: int | None = None,
        layout: str = "auto",
        **kwargs: Any,
    ) -> None:
        if not isinstance(sp_config, SPConfig):
            raise TypeError(f"sp_config must be a ringattn_nn.SPConfig, got {type(sp_config).__name__}")
        sp_config.plan(1, layout=layout)  # refuses an unknown layout now
        self.sp_config, self.chunked_loss, self.mlp_slice, self.layout = sp_config, chunked_loss, mlp_slice, layout
        super().__init__(*args, **kwargs)
        self.enable_model(self.model)
        self.model_accepts_loss_kwargs = True  # the loss is always over the count of all micro-batches
        if self.neftune_noise_alpha is not None:  # its noise is divided by the root of the length that it sees
            self.neftune_noise_alpha /= math.sqrt(sp_config.size)

    def enable_model(self, model: nn.Module) -> nn.Module:
        if self.chunked_loss and self.compute_loss_func is None and self.label_smoother is None:
            check_chunkable(transformers_model(model))
        adapter = adapter_of(model)
        if adapter is None:
            return enable(model, self.sp_config, mlp_slice=self.mlp_slice)
        mlp_slice = adapter.mlp_slice if self.mlp_slice is None else self.mlp_slice
        return enable(model, self.sp_config, chunked_loss=adapter.chunked_loss, mlp_slice=mlp_slice)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        return self.enable_model(model) if hasattr(self, "label_smoother") else model  # else __init__ goes on to do it

    def create_accelerator_and_postprocess(self) -> None:
        refuse_unsupported(self.args, self.sp_config)
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if self.is_deepspeed_enabled or state.parallelism_config is not None:
            raise ValueError("SPTrainer works with DDP and FSDP, not with deepspeed or a parallelism_config")
        if state.distributed_type == DistributedType.MULTI_CPU:
            let_torch_load_to_numbered_cpus()
        if self.args.fsdp and state.distributed_type == DistributedType.MULTI_CPU:
            # accelerate would quietly use DDP on CPUs, though FSDP2 runs there.
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            self.is_fsdp_enabled = True
        self.replicas = Replicas(self.accelerator, self.sp_config)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.sp_config.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.sp_config.size

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        counted = self.with_length(dataset)
        return super().get_eval_dataloader(eval_dataset if counted is dataset else counted)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        return super().get_test_dataloader(self.with_length(test_dataset))

    def with_length(self, dataset: Any) -> Any:
        """Without a length, the samples that even out the replicas' last batches would be evaluated twice."""
        if self.replicas.count > 1 and isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized):
            return list(dataset)
        return dataset

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        batches = list(islice(epoch_iterator, num_batches))
        if not batches:
            return batches, None
        count = torch.stack([count_targets(batch).to(device) for batch in batches]).sum()
        return batches, self.accelerator.gather(count).sum() if self.args.average_tokens_across_devices else count

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """A loss whose mean over all ranks is the whole batch's. The outputs are the whole sequence's."""
        share, outputs = self.loss_share(model, inputs, return_outputs, num_items_in_batch)
        spans_replicas = num_items_in_batch is not None and self.args.average_tokens_across_devices
        loss = share * self.sp_config.size * (self.replicas.count if spans_replicas else 1)
        return (loss, outputs) if return_outputs else loss

    def loss_share(
        self, model: nn.Module, inputs: dict[str, Any], with_outputs: bool, count: Tensor | int | None
    ) -> tuple[Tensor, Any]:
        """This rank's share of the loss; and the outputs, which are the whole sequence's if `with_outputs`."""
        local = shard_batch(inputs, self.sp_config, layout=self.layout, num_items_in_batch=count)
        if "labels" not in local:
            raise ValueError(f"the batch has no labels to take a loss from; its keys are {sorted(inputs)}")
        plan, count = local["sp_plan"], local["num_items_in_batch"]
        if self.compute_loss_func is not None:  # it may be any function of whole logits, so every rank takes it all
            outputs = gather_outputs(model(**without_labels(local)), plan)
            labels = labels_of(targets_of(inputs))
            return self.compute_loss_func(outputs, labels, num_items_in_batch=count) / self.sp_config.size, outputs
        if self.label_smoother is not None:
            outputs = model(**without_labels(local))
            share = self.label_smoother(outputs, local["shift_labels"], num_items_in_batch=count)
        else:
            outputs = model(**local, chunked_loss=self.chunked_loss and not with_outputs, return_dict=True)
            share = outputs["loss"]
        return share, gather_outputs(outputs, plan) if with_outputs else outputs

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The loss, logits and labels of the whole batch, the same on every rank of the group."""
        inputs = {name: to_device(value, self.args.device) for name, value in inputs.items()}
        labels = tuple(inputs[name] for name in self.label_names if inputs.get(name) is not None)
        loss: Tensor | None = None
        outputs: Any = None
        with self.compute_loss_context_manager():
            if any(inputs.get(name) is not None for name in LABEL_KEYS):
                targets = targets_of(inputs).clone()
                targets[self.replicas.rows_not_repeated(len(targets)) :] = IGNORE_INDEX
                result = self.compute_loss(model, {**inputs, "shift_labels": targets}, not prediction_loss_only)
                scaled_share, outputs = (result, None) if prediction_loss_only else result
                loss = self.sp_config.all_reduce(scaled_share.float().reshape(1))[0] / self.sp_config.size
            elif not prediction_loss_only:
                local = shard_batch(inputs, self.sp_config, layout=self.layout)
                outputs = gather_outputs(model(**without_labels(local)), local["sp_plan"])
        if prediction_loss_only:
            return loss, None, None
        predictions = tuple(value for name, value in outputs.items() if name not in ("loss", *(ignore_keys or ())))
        return loss, unwrap_single(predictions), unwrap_single(labels) if labels else None


def refuse_unsupported(args: Any, config: SPConfig) -> None:
    world = dist.get_world_size() if dist.is_initialized() else 1
    if args.world_size != world or world % config.size:
        raise ValueError(
            f"Trainer sees {args.world_size} process(es), torch.distributed {world}, and sp_config has groups of "
            f"{config.size}, so gradients would not be summed. Call ringattn_nn.init_distributed() before making the "
            "TrainingArguments, and on CPUs pass use_cpu=True"
        )
    refusals = {
        "deepspeed (use DDP or fsdp)": args.deepspeed,
        "parallelism_config (sp_config takes its place)": args.parallelism_config,
        "several GPUs in one process (start a rank for each)": args.n_gpu > 1,
        "use_liger_kernel (its loss replaces the model's forward; chunked_loss saves as much)": args.use_liger_kernel,
        "dispatch_batches=True (ranks of a group need the same batch)": args.accelerator_config.dispatch_batches,
        "dataloader_in_order=False (ranks of a group need the same batch)": not args.dataloader_in_order,
        "train_sampling_strategy='batch_rebalance' (it deals batches by rank)": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "eval_use_gather_object (it would count each sample once per rank)": args.eval_use_gather_object,
    }
    for option, given in refusals.items():
        if given:
            raise ValueError(f"SPTrainer does not support {option}")


@functools.cache
def let_torch_load_to_numbered_cpus() -> None:
    """transformers 5.17 resumes a CPU rank's optimizer to "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        AFTER_TORCHS_OWN_DEVICES,
        tagger=lambda storage: None,
        deserializer=lambda storage, location: storage if location.startswith("cpu:") else None,
    )


def targets_of(batch: dict[str, Any]) -> Tensor:
    targets = WholeBatch(batch).targets()
    assert targets is not None
    return targets


def without_labels(local: dict[str, Any]) -> dict[str, Any]:
    return {**{name: value for name, value in local.items() if name not in LABEL_KEYS}, "return_dict": True}


def gather_outputs(outputs: Any, plan: Any) -> Any:
    def gather(value: Any) -> Any:
        return tuple(map(gather, value)) if isinstance(value, tuple) else plan.gather(value, grad="sum")

    return type(outputs)(**{name: value if name == "loss" else gather(value) for name, value in outputs.items()})


def unwrap_single(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values
