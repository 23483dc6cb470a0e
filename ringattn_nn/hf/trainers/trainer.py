"""Any `transformers.Trainer`, with every batch split over a sequence-parallel group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedModel, Trainer, TrainingArguments

from ringattn_nn.config import SPConfig
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.adapter import adapter_of, enable, require_adapter
from ringattn_nn.hf.enable.batch import IGNORE_INDEX, LABEL_KEYS, WholeBatch, count_targets, loss_divisor
from ringattn_nn.hf.enable.support import head_kind, transformers_model
from ringattn_nn.hf.enable.swaps import replaced
from ringattn_nn.hf.loss.head import check_chunkable
from ringattn_nn.hf.memory.liger import leave_out_ligers_loss
from ringattn_nn.hf.trainers import rollouts
from ringattn_nn.hf.trainers.options import carrying_options, with_carried_options
from ringattn_nn.hf.trainers.outputs import NextTokenSmoother
from ringattn_nn.hf.trainers.processes import AcceleratorView, Processes
from ringattn_nn.hf.trainers.replicas import Replicas
from ringattn_nn.hf.trainers.support import complete_accelerator, refuse_unsupported, trl_bases
from ringattn_nn.hf.trainers.whole import CallSettings, WholeBatchModel

MODELS = ("model", "ref_model", "teacher_model", "teacher_models")
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # the argument's new name, and its old one


def sequence_parallel(trainer_class: type[Trainer]) -> type[Any]:
    """A subclass that also takes `sp_config` and the other options of `SPTrainer`. Its loss code runs unchanged."""
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        raise TypeError(f"trainer_class must be transformers.Trainer or a subclass of it, got {trainer_class!r:.80}")
    if issubclass(trainer_class, SPTrainer):
        return trainer_class
    if asynchronous := [name for name in trl_bases(trainer_class) if name.startswith("Async")]:
        raise ValueError(f"{asynchronous[0]} cannot be sequence-parallel: it shards vLLM's rollouts by rank")
    if trainer_class is Trainer:
        return SPTrainer
    return type(trainer_class.__name__, (trainer_class, SPTrainer), {"__doc__": trainer_class.__doc__})


class SPTrainer(Trainer):
    """Gives the result of `Trainer` on as many processes as there are groups, and enables the model itself.

    Batch sizes are per group. `layout` is that of `shard_batch`, and the other options are those of `enable`.
    """

    model: Any
    eval_dataset: Any
    label_smoother: Any
    _in_step = False

    @with_carried_options
    def __init__(
        self,
        *args: Any,
        sp_config: SPConfig,
        chunked_loss: bool = True,
        mlp_slice: int | None = None,
        layout: str = "auto",
        keep_attention: bool = False,
        offload: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sp_config, SPConfig):
            raise TypeError(f"sp_config must be a ringattn_nn.SPConfig, got {type(sp_config).__name__}")
        sp_config.plan(1, layout=layout)  # refuses an unknown layout now
        self.sp_config, self.chunked_loss, self.mlp_slice, self.layout = sp_config, chunked_loss, mlp_slice, layout
        self.enable_options: dict[str, Any] = {
            "mlp_slice": mlp_slice,
            "keep_attention": keep_attention,
            "offload": offload,
        }
        self._enabled: WeakSet[nn.Module] = WeakSet()
        self._calls = CallSettings(self.layout)
        # Within these, models take whole batches and a group counts as one process. Elsewhere, as in a callback that
        # generates on rank 0 alone, both are stock. On the instance, since a subclass need not call our methods.
        for name in (method.checked() for method in (*upstream.TRAINER_STEPS, *upstream.TRAINER_LOADERS)):
            vars(self)[name] = self.as_one_process()(getattr(self, name))
        for name in (
            upstream.PRECOMPUTE[base].checked() for base in trl_bases(type(self)) & upstream.PRECOMPUTE.keys()
        ):
            vars(self)[name] = functools.partial(self.precompute, getattr(self, name))
        super().__init__(*args, **kwargs)

        self.enable_model(self.model)
        if self.is_language_model() and self.label_smoother is not None:
            self.label_smoother = NextTokenSmoother(self.label_smoother.epsilon)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        following = cls.__mro__[cls.__mro__.index(SPTrainer) + 1]
        if following is not Trainer and issubclass(following, Trainer):
            raise TypeError(f"derive {cls.__name__} from hf.sequence_parallel({following.__name__}), not from both")
        if not issubclass(next(base for base in cls.__mro__ if "__init__" in vars(base)), SPTrainer):
            cls.__init__ = carrying_options(cls.__init__, SPTrainer.__init__)  # type: ignore[method-assign]

    def create_accelerator_and_postprocess(self) -> None:
        refuse_unsupported(self.args, self.sp_config)
        leave_out_ligers_loss(self.args)
        super().create_accelerator_and_postprocess()
        complete_accelerator(self)
        self.replicas = Replicas(self.sp_config)
        self._processes = Processes(self.accelerator, self.replicas)
        self._calls.shards_generation = rollouts.samples_completions(self.args)
        rollouts.count_generations_by_replica(self.args, self.replicas)

    # Models

    def enable_model(self, model: nn.Module) -> nn.Module:
        """An option that the trainer was not given stays as the caller's own `enable` left it."""
        adapter = adapter_of(model)
        earlier = {name: getattr(adapter, name) for name in ("chunked_loss", *self.enable_options) if adapter}
        given = {name: value for name, value in self.enable_options.items() if value is not None and value is not False}
        enable(model, self.sp_config, **self.enable_options | earlier | given)
        if any(vars(self.args).get(name) for name in CHECKPOINTING):
            require_adapter(model).saving.slice_norms()
        self._enabled.add(transformers_model(model))
        if self.chunked_loss and type(self).compute_loss is SPTrainer.compute_loss and self.takes_models_loss(model):
            check_chunkable(transformers_model(model))
        return model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        return self.enable_model(model) if hasattr(self, "label_smoother") else model  # else __init__ goes on to do it

    def sharded_models(self) -> list[nn.Module]:
        """The policy, its reference or teacher, and any other model of the trainer's that the caller has enabled."""
        for model in (model for name in MODELS for model in models_in(getattr(self, name, None))):
            if transformers_model(model) not in self._enabled or adapter_of(model) is None:
                self.enable_model(model)
        models = dict.fromkeys(transformers_model(held) for value in vars(self).values() for held in models_in(value))
        return [model for model in models if adapter_of(model) is not None]

    def is_language_model(self, model: nn.Module | None = None) -> bool:
        return head_kind(self.model if model is None else model) == "next_token"

    def takes_models_loss(self, model: nn.Module) -> bool:
        own_loss = self.compute_loss_func is not None or self.label_smoother is not None
        return not own_loss and self.is_language_model(model)

    @contextmanager
    def as_one_process(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._in_step:
                for model in self.sharded_models():
                    stack.enter_context(WholeBatchModel(model, self._calls).in_place())
                stack.enter_context(self._processes.shown_to(self))
                stack.enter_context(replaced(self, _in_step=True))
                stack.enter_context(rollouts.sampling_by_group(self))
            yield

    def precompute(self, stock: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's main process writes the results beside the dataset. One in memory has such a folder per process."""
        writes = self.accelerator.is_main_process or not getattr(dataset, "cache_files", True)
        with (
            self.as_one_process(),
            replaced(self, accelerator=AcceleratorView(self.accelerator, is_main_process=writes)),
        ):
            return stock(dataset, *args, **kwargs)

    # Batches and counts

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.sp_config.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.sp_config.size

    def train(self, *args: Any, **kwargs: Any) -> Any:
        rollouts.seed_by_replica(self.args, self.replicas)
        if self.args.eval_strategy != "no":
            rollouts.check_eval_generations(self.args, self.replicas)
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        rollouts.seed_by_replica(self.args, self.replicas)
        rollouts.check_eval_generations(self.args, self.replicas)
        return super().evaluation_loop(*args, **kwargs)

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

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Counts the targets that `shard_batch` keeps, which leaves out padding that has a label."""
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and (count is not None or self.model_accepts_loss_kwargs) and self.has_targets(batches[0]):
            count = torch.stack([count_targets(batch).to(device) for batch in batches]).sum()
            spans_replicas = self.args.average_tokens_across_devices
            count = loss_divisor(self.accelerator.gather(count).sum() if spans_replicas else count)
        return batches, count

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """A head that labels each token leaves out the labels at padding too."""
        if head_kind(self.model) == "token":
            batch_samples = list(map(without_labels_at_padding, batch_samples))
        return super()._get_num_items_in_batch(batch_samples, device)

    def own_count(self, batch: dict[str, Any]) -> Tensor | int:
        """The `num_items_in_batch` that gives the mean over this batch alone, after Trainer's own scaling."""
        scale = self.replicas.count if self.args.average_tokens_across_devices else 1
        return loss_divisor(count_targets(batch)) * scale

    def has_targets(self, batch: Any) -> bool:
        """Whether it is a language model's batch with a label per token."""
        if not isinstance(batch, Mapping) or not self.is_language_model():
            return False
        tokens = batch.get("input_ids", batch.get("inputs_embeds"))
        shapes = [getattr(batch.get(name), "shape", None) for name in LABEL_KEYS]
        return isinstance(tokens, Tensor) and tokens.shape[:2] in shapes

    # Losses

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """Trainer's own. It reads no logits, so the model need not form them."""
        takes_models_loss = self.takes_models_loss(self.model)
        if self.has_targets(inputs):
            if num_items_in_batch is None and self.model_accepts_loss_kwargs:
                num_items_in_batch = self.own_count(inputs)
            if not takes_models_loss:
                inputs = self.with_masked_labels(inputs)
        elif takes_models_loss and all(inputs.get(name) is None for name in LABEL_KEYS):
            raise ValueError(f"the batch has no labels to take a loss from; its keys are {sorted(inputs)}")
        chunked = self.chunked_loss and takes_models_loss and not return_outputs
        with self.as_one_process(), replaced(self._calls, by_stock_loss=True, chunked_loss=chunked):
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        return (result[0], as_stock(result[1])) if return_outputs else result

    def with_masked_labels(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a loss that shifts `labels` itself. The smoother also takes a target that lies past the last token."""
        targets = WholeBatch(batch).targets()
        assert targets is not None
        labels = pad(targets, (1, 0 if self.compute_loss_func is None else -1), value=IGNORE_INDEX)
        return {name: value for name, value in batch.items() if name not in LABEL_KEYS} | {"labels": labels}

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """Unlike Trainer's, it asks for logits only if they are wanted, and leaves repeated samples out of the loss."""
        if not self.has_targets(inputs):
            with replaced(self._calls, gathers_at_once=True):
                return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

        inputs = dict(self._prepare_inputs(inputs))
        labels = tuple(inputs[name] for name in self.label_names if inputs.get(name) is not None)
        for name in LABEL_KEYS:
            if inputs.get(name) is not None:
                inputs[name] = masked = inputs[name].clone()
                masked[self._processes.rows_not_repeated(len(masked)) :] = IGNORE_INDEX
        count = self.own_count(inputs) if self.model_accepts_loss_kwargs or self.compute_loss_func else None
        with torch.no_grad(), self.compute_loss_context_manager():
            result = self.compute_loss(model, inputs, not prediction_loss_only, num_items_in_batch=count)
        if prediction_loss_only:
            return result.mean(), None, None
        loss, outputs = result[0].mean(), as_stock(result[1])
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", [])
        if isinstance(outputs, Mapping):
            outputs = (loss, *(value for name, value in outputs.items() if name not in ("loss", *ignore_keys)))
        return loss, unwrap_single(outputs[1:]), unwrap_single(labels) if labels else None


def models_in(attribute: Any) -> list[nn.Module]:
    """The transformers models, wrapped or not, that it is or holds."""
    held = list(attribute.values()) if type(attribute) is dict else attribute
    if not isinstance(held, (list, tuple)) or not held or not callable(held[0]):  # a dataset may be a long list
        held = [attribute]
    modules = (value for value in held if isinstance(value, nn.Module))
    return [module for module in modules if any(isinstance(part, PreTrainedModel) for part in module.modules())]


def without_labels_at_padding(batch: Any) -> Any:
    labels, mask = (batch.get(name) if isinstance(batch, Mapping) else None for name in ("labels", "attention_mask"))
    if not isinstance(labels, Tensor) or not isinstance(mask, Tensor) or labels.shape != mask.shape:
        return batch
    return {**batch, "labels": labels.masked_fill(mask == 0, IGNORE_INDEX)}


def as_stock(outputs: Any) -> Any:
    return outputs.as_stock() if hasattr(outputs, "as_stock") else outputs


def unwrap_single(values: Any) -> Any:
    return values[0] if len(values) == 1 else values
