"""One step of a trainer, sharded or not, that leaves no trace and whose result can be compared.

The gradient is that of a gain of 1 on the features that leave the embedding and each layer. All paths to the weights
pass those, and no weight gets a gradient. So DDP, FSDP2 and ZeRO reduce nothing, and a trial needs no memory for it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

from ringattn_nn import upstream
from ringattn_nn.exactness import Outcome, replaced, tensors_in, uncompiled
from ringattn_nn.hf.enable.adapter import require_adapter
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.swaps import StandIn
from ringattn_nn.hf.trainers.processes import AcceleratorView
from ringattn_nn.hf.trainers.snapshot import Snapshot, WeightsKept
from ringattn_nn.hf.trainers.whole import CallSettings
from ringattn_nn.trial_runs import noise_off, state_kept, without_checkpointing

GAINS = 256  # for each module; further features take them again
FP16_SCALE = 1024.0  # or small gradients would vanish


def modules_of(trainer: Any) -> nn.ModuleList:
    """Its models, with their wrappers, and any module that its loss uses."""
    return nn.ModuleList(value for value in vars(trainer).values() if isinstance(value, nn.Module))


class TrialStep:
    """Runs `step(batch)`, which returns a loss, and may take its backward pass too.

    `functions` and `packages` are the user's; what they hold is put back afterwards.
    """

    def __init__(
        self, trainer: Any, calls: CallSettings, functions: Collection[Callable[..., Any]], packages: Collection[str]
    ) -> None:
        self.trainer, self.calls, self.functions, self.packages = trainer, calls, functions, packages
        self.modules, self.adapter = modules_of(trainer), require_adapter(trainer.model)
        decoder = self.adapter.decoder
        layers = (module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer))
        self.gained = [decoder.get_input_embeddings(), *layers]
        names = {module: name for name, module in self.adapter.model.named_modules()}
        self.names = [names[module] for module in self.gained]
        self.has_drawn = False

    def run(self, step: Callable[[Any], Any], make_batch: Callable[[], Any], sharded: bool, quiet: bool) -> Outcome:
        """This rank's loss and gradients. With `quiet`, dropout and other noise in the modules are off."""
        trainer = self.trainer
        gains = torch.ones(len(self.gained), GAINS, device=trainer.args.device, requires_grad=True)
        scale, gradients = FP16_SCALE if trainer.args.fp16 else 1.0, []

        def backward(loss: Tensor) -> None:
            if loss.requires_grad:
                [gradient] = torch.autograd.grad(loss * scale, gains, retain_graph=True, materialize_grads=True)
                gradients.append(gradient / scale)

        with ExitStack() as stack:
            stack.enter_context(self.without_trace())
            stack.enter_context(self.with_backward(backward))
            stack.enter_context(replaced(self.calls, is_sharded=sharded))
            for context in (uncompiled(), torch.enable_grad(), without_checkpointing(self.modules)):
                stack.enter_context(context)
            if quiet:  # what the probe finds under it must not last
                findings = {key: copy.copy(found) for key, found in self.adapter.findings.items()}
                stack.enter_context(replaced(self.adapter, findings=findings))
                stack.enter_context(noise_off(self.modules))
            for index, module in enumerate(self.gained):
                stack.enter_context(module.register_forward_hook(partial(with_gain, gains, index), prepend=True))
            loss = next(tensors_in(step(make_batch()))).mean()
            if not gradients:
                backward(loss)
        return Outcome(loss.detach().float(), list(sum(gradients, torch.zeros_like(gains))))

    @contextmanager
    def without_trace(self) -> Iterator[None]:
        trainer, code = self.trainer, foreign_code(self.modules)
        owners = trainer, trainer.state, trainer.control, self.calls.sharing
        snapshot = Snapshot(owners, self.packages, trainer.args.device)
        with ExitStack() as stack:
            stack.callback(lambda: snapshot.restore(keeps_set_up=foreign_code(self.modules) != code))
            stack.enter_context(state_kept(self.modules, self.functions))
            stack.enter_context(WeightsKept(self.modules))
            stack.enter_context(replaced(trainer, log=lambda *args, **kwargs: None))
            for module in self.modules.modules():
                if isinstance(module, DistributedDataParallel) or module is getattr(trainer, "deepspeed", None):
                    stack.enter_context(StandIn(module, module.module))
            yield
            self.has_drawn |= snapshot.has_drawn()

    @contextmanager
    def with_backward(self, backward: Callable[[Tensor], None]) -> Iterator[None]:
        """It takes the place of a step's own backward pass, after which DeepSpeed would also update the weights."""
        stock = torch.autograd.backward

        def outermost(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            return stock(loss, *args, **kwargs) if upstream.is_in_backward() else backward(loss)

        accelerator = AcceleratorView(self.trainer.accelerator, backward=lambda loss, **options: backward(loss))
        with replaced(self.trainer, accelerator=accelerator), replaced(torch.autograd, backward=outermost):
            yield


def with_gain(gains: Tensor, index: int, module: nn.Module, args: Any, output: Any) -> Any:
    hidden = output[0] if type(output) is tuple else output
    if type(hidden) is not Tensor:
        return None
    gain = gains[index].repeat(-(-hidden.shape[-1] // GAINS))[: hidden.shape[-1]]
    gained = (hidden * gain.to(hidden.device)).to(hidden.dtype)
    return (gained, *output[1:]) if type(output) is tuple else gained
