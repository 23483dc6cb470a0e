"""Any `transformers.Trainer`, with every batch split over a sequence-parallel group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from accelerate import ParallelismConfig
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ringattn_nn.attention.arguments import check_flag
from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import replaced
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.adapter import adapter_of, enable, require_adapter
from ringattn_nn.hf.enable.batch import LABEL_KEYS
from ringattn_nn.hf.enable.foreign import is_foreign
from ringattn_nn.hf.enable.support import head_kind, transformers_model
from ringattn_nn.hf.loss.head import check_chunkable
from ringattn_nn.hf.memory.liger import leave_out_ligers_loss
from ringattn_nn.hf.prefixes.sharing import PrefixSharing
from ringattn_nn.hf.trainers import rollouts, towers
from ringattn_nn.hf.trainers.gradient_hooks import averaged_before_hooks
from ringattn_nn.hf.trainers.local_logits import with_local_logits
from ringattn_nn.hf.trainers.options import carrying_options, with_carried_options
from ringattn_nn.hf.trainers.outputs import ShardedSmoother, WholeOutput
from ringattn_nn.hf.trainers.parallelism import Degrees, group_config
from ringattn_nn.hf.trainers.processes import AcceleratorView, Processes, with_lookahead
from ringattn_nn.hf.trainers.replicas import Replicas
from ringattn_nn.hf.trainers.step_check import StepCheck
from ringattn_nn.hf.trainers.support import (
    CHECKPOINTING,
    accelerator_environment,
    check_world,
    complete_accelerator,
    refuse_unsupported,
    trl_bases,
)
from ringattn_nn.hf.trainers.whole import CallSettings, WholeBatchModel
from ringattn_nn.plan.layouts import check_layout

MODELS = ("model", "ref_model", "teacher_model", "teacher_models")


def sequence_parallel(trainer_class: type[Trainer]) -> type[Any]:
    """Make any trainer sequence-parallel. Its loss code runs unchanged.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as one of TRL's.

    Returns:
        A subclass that also takes `sp_config` and the other options of `SPTrainer`.
    """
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
    """A `Trainer` in which each group acts as one process, so batch sizes are per group. It enables the model itself.

    Args:
        sp_config: this rank's group. Without it, `cp_size` and `sp_size` of the `parallelism_config` give the degrees.
        chunked_loss, mlp_slice, keep_attention, offload: as for `enable`.
        layout: as for `shard_batch`.
        share_prefixes: as for `token_logprobs`. The logs give the share of the tokens that it has saved.
        check_own_code: if the model, a hook or the loss has code from outside transformers, peft and TRL, compare the
            step with an unsharded one on a short piece of the batch, at steps 1, 2, 4, 8 and so on.
    """

    model: Any
    eval_dataset: Any
    label_smoother: Any
    default_degrees: Degrees | None = None  # under `ringattn-nn run`
    _in_step = False

    @with_carried_options
    def __init__(
        self,
        *args: Any,
        sp_config: SPConfig | None = None,
        chunked_loss: bool = True,
        mlp_slice: int | None = None,
        layout: str = "auto",
        keep_attention: bool = False,
        offload: bool = False,
        share_prefixes: bool | None = None,
        check_own_code: bool = True,
        **kwargs: Any,
    ) -> None:
        if sp_config is not None and not isinstance(sp_config, SPConfig):
            raise TypeError(f"sp_config must be a ringattn_nn.SPConfig, got {type(sp_config).__name__}")
        check_layout(layout)
        check_flag("check_own_code", check_own_code)
        self._given_config, self.chunked_loss, self.mlp_slice, self.layout = sp_config, chunked_loss, mlp_slice, layout
        self.enable_options: dict[str, Any] = {
            "mlp_slice": mlp_slice,
            "keep_attention": keep_attention,
            "offload": offload,
        }
        self._enabled: WeakSet[nn.Module] = WeakSet()
        self._calls = CallSettings(self.layout, PrefixSharing(share_prefixes))
        self.check_own_code, self.step_check = check_own_code, StepCheck(self, self._calls)
        vars(self)["training_step"] = functools.partial(self.checked_step, self.training_step)
        vars(self)["compute_loss"] = functools.partial(self.checked_loss, self.compute_loss)
        # Within these, models take whole batches and a group counts as one process. Elsewhere, as in a callback that
        # generates on rank 0 alone, both are stock. On the instance, since a subclass need not call our methods.
        for name in (method.checked() for method in (*upstream.TRAINER_STEPS, *upstream.TRAINER_LOADERS)):
            vars(self)[name] = self.as_one_process()(getattr(self, name))
        for base in trl_bases(type(self)) & upstream.PRECOMPUTE.keys():
            name = upstream.PRECOMPUTE[base].checked()
            vars(self)[name] = functools.partial(self.precompute, getattr(self, name))
        super().__init__(*args, **kwargs)

        self.enable_model(self.model)
        if self.is_fsdp_enabled and self.replicas.count > 1:
            towers.keep_towers_in_root_unit(self.accelerator.state.fsdp_plugin, self.model)
        if self.is_language_model() and self.label_smoother is not None:
            self.label_smoother = ShardedSmoother(self.label_smoother.epsilon)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        following = cls.__mro__[cls.__mro__.index(SPTrainer) + 1]
        if following is not Trainer and issubclass(following, Trainer):
            raise TypeError(f"derive {cls.__name__} from hf.sequence_parallel({following.__name__}), not from both")
        if not issubclass(next(base for base in cls.__mro__ if "__init__" in vars(base)), SPTrainer):
            cls.__init__ = carrying_options(cls.__init__, SPTrainer.__init__)  # type: ignore[method-assign]

    def create_accelerator_and_postprocess(self) -> None:
        refuse_unsupported(self.args)
        leave_out_ligers_loss(self.args)
        upstream.ACCELERATOR_ARGUMENTS.checked()
        from_launcher = parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG")
        self._parallelism = ParallelismConfig() if from_launcher else ParallelismConfig(1, 1, 1, 1, sp_size=1)
        with accelerator_environment(self.args):
            super().create_accelerator_and_postprocess()
        check_world(self.args)
        if self._given_config is not None and self.default_degrees not in (None, Degrees()):
            raise ValueError("the script passes sp_config itself, so leave out --ring and --ulysses")
        given, tp = self._given_config or self.default_degrees, self._parallelism.tp_size
        if tp > 1 and rollouts.samples_completions(self.args):
            raise ValueError("a sequence-parallel trainer that samples completions does not support tp_size")
        self.sp_config = group_config(given, self._parallelism, self.args.world_size, self.args.device.type)
        complete_accelerator(self, self._parallelism)
        self.replicas = Replicas(self.sp_config, tp)
        self._processes = Processes(self.accelerator, self.replicas)
        self._calls.shards_generation = rollouts.samples_completions(self.args) or "GKDTrainer" in trl_bases(type(self))
        rollouts.count_generations_by_replica(self.args, self.replicas)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        self._parallelism = arguments.pop("parallelism_config", None) or self._parallelism
        return arguments

    # Models

    def enable_model(self, model: nn.Module) -> nn.Module:
        """An option that the trainer was not given stays as the caller's own `enable` left it."""
        adapter = adapter_of(model)
        earlier = {name: getattr(adapter, name) for name in ("chunked_loss", *self.enable_options) if adapter}
        given = {name: value for name, value in self.enable_options.items() if value is not None and value is not False}
        enable(model, self.sp_config, **self.enable_options | earlier | given)
        upstream.keep_4_bit_weights_trainable(model)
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
                stack.enter_context(with_local_logits(self, self._calls))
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

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | self._calls.sharing.report() if "loss" in logs else logs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        rollouts.seed_by_replica(self.args, self.replicas)
        if self.args.eval_strategy != "no":
            rollouts.check_eval_generations(self.args, self.replicas)
        # A step of the user's own may read `.grad`, which between two reductions would be this rank's share.
        state, is_own = self.accelerator.gradient_state, is_foreign(type(self).training_step)
        syncs = {"sync_each_batch": True} if is_own and self.sp_config.size > 1 else {}
        with replaced(state, plugin_kwargs=state.plugin_kwargs | syncs):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        rollouts.seed_by_replica(self.args, self.replicas)
        rollouts.check_eval_generations(self.args, self.replicas)
        self.step_check.begin(None)
        return super().evaluation_loop(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        return with_lookahead(super().get_train_dataloader(), self.sp_config)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        return with_lookahead(super().get_resumed_dataloader(dataloader, num_batches), self.sp_config)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        listed = self.listed(dataset)
        with replaced(self._processes, keeps_batches=not rollouts.samples_completions(self.args)):
            return super().get_eval_dataloader(eval_dataset if listed is dataset else listed)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        with replaced(self._processes, keeps_batches=not rollouts.samples_completions(self.args)):
            return super().get_test_dataloader(self.listed(test_dataset))

    def listed(self, dataset: Any) -> Any:
        """A stream does not tell which batches only fill the replicas' last round."""
        return list(dataset) if self.replicas.count > 1 and isinstance(dataset, IterableDataset) else dataset

    # Steps

    def checked_step(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Stands round the `training_step` of any subclass. One that samples is checked at its `compute_loss`."""
        check = self.step_check
        check.begin(self.state.global_step + 1)
        if check.is_due and is_foreign(training_step) and not rollouts.samples_completions(self.args):
            model.train()
            check.run(lambda piece: training_step(model, piece, *args, **kwargs), inputs, may_pass_on=True)
        is_replaced = check.is_due and is_foreign(self.compute_loss)  # by the user, on the instance
        checked = {"compute_loss": functools.partial(self.checked_loss, self.compute_loss)} if is_replaced else {}
        with replaced(self, **checked), averaged_before_hooks(check.hooked, self.sp_config):
            loss = training_step(model, inputs, *args, **kwargs)
        check.end(loss)
        return loss

    def checked_loss(
        self, compute_loss: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands round the `compute_loss` of any subclass."""
        self.step_check.run(lambda piece: compute_loss(model, piece, *args, **kwargs), inputs)
        if self.replicas.count > 1 and (modules := towers.tower_modules(self.model)):
            zero_stage = self.accelerator.state.deepspeed_plugin.zero_stage if self.is_deepspeed_enabled else 0
            towers.check_media(inputs, modules, zero_stage, self.replicas)
        return compute_loss(model, inputs, *args, **kwargs)

    def group_backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        """Stands round `accelerator.backward`."""
        if self.is_fsdp_enabled and self.replicas.count > 1:
            towers.fill_unused_gradients(loss, towers.tower_modules(self.model), self.replicas)
        backward(loss, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """Trainer's own. It reads no logits, so the model need not form them."""
        takes_models_loss = self.takes_models_loss(self.model)
        if takes_models_loss and all(inputs.get(name) is None for name in LABEL_KEYS):
            raise ValueError(f"the batch has no labels to take a loss from; its keys are {sorted(inputs)}")
        chunked = self.chunked_loss and takes_models_loss and (self._calls.drops_outputs or not return_outputs)
        with (
            self.as_one_process(),
            replaced(self._calls, chunked_loss=chunked),
            ExitStack() as stack,
        ):
            if isinstance(self.label_smoother, ShardedSmoother):
                # Trainer goes by the class's name, which FSDP2 changes.
                name = type(transformers_model(self.model)).__name__.removeprefix("FSDP")
                shifts = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
                stack.enter_context(replaced(self.label_smoother, always_shifts=shifts))
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs and isinstance(result[1], WholeOutput) and not self._calls.drops_outputs:
            return result[0], result[1].as_stock()
        return result

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """Trainer's own, on a batch that counts its own labels as in one process. Logits are formed if wanted."""
        drops_outputs = prediction_loss_only and type(self).compute_loss is SPTrainer.compute_loss
        with (
            replaced(self._calls, drops_outputs=drops_outputs, gathers_at_once=not prediction_loss_only),
            replaced(self.args, average_tokens_across_devices=False),
        ):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)


def models_in(attribute: Any) -> list[nn.Module]:
    """The transformers models, wrapped or not, that it is or holds."""
    held = list(attribute.values()) if type(attribute) is dict else attribute
    if not isinstance(held, (list, tuple)) or not held or not callable(held[0]):  # a dataset may be a long list
        held = [attribute]
    modules = (value for value in held if isinstance(value, nn.Module))
    return [module for module in modules if any(isinstance(part, PreTrainedModel) for part in module.modules())]
