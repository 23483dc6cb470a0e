"""Short passes of a model with `ProbeCall` for attention and scans, from which the probe draws its conclusions."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringattn_nn import exactness
from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import refusal, tolerance_for, uncompiled
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.call import Call, CallMask
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.support import decoder_of, parameter_names, required_names
from ringattn_nn.hf.loss.router import wants_router_loss
from ringattn_nn.hf.probe.probe_call import ProbeCall
from ringattn_nn.noise import default_generator
from ringattn_nn.probing import stacking
from ringattn_nn.trial_runs import Place, state_kept

POSITION = 3
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 1e-2}
PACKAGE = Path(exactness.__file__).parent
# By name, the dtype and the shape for one token of the inputs that a user's forward may need.
Extras = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


class Result(NamedTuple):
    """Of one pass."""

    call: ProbeCall
    output: Any
    per_token: list[Tensor]  # hidden states, and logits if there are any
    drew_noise: bool
    changes: dict[Place, Any]  # to the model's buffers and attributes


class Trials:
    """`forward` is `model`'s, and `running` makes a call the current one. Generation goes without `with_head`."""

    def __init__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., Any],
        running: Callable[[Call, int], AbstractContextManager[None]],
        group: SPConfig,
        device: torch.device,
        with_head: bool,
        extras: Extras,
    ) -> None:
        self.model, self.forward, self.running, self.device = model, forward, running, device
        self.decoder, self.group, self.with_head, self.extras = decoder_of(model), group, with_head, extras
        config = self.decoder.config
        self.embeddings = self.decoder.get_input_embeddings()
        vocabulary = upstream.vocabulary_of(self.embeddings)
        pad_id = getattr(config, "pad_token_id", None)
        self.pad_id = pad_id if pad_id is not None and 0 <= pad_id < vocabulary else None
        self.ids = [token for token in range(vocabulary // 2, vocabulary)[:8] if token != self.pad_id]
        self.required = required_names(model)
        self.far = max(POSITION, (getattr(config, "max_position_embeddings", None) or 0) // 2)
        self.arguments: dict[str, Any] = {} if model.config.return_dict else {"return_dict": True}
        self.arguments |= {"use_cache": False} if "use_cache" in parameter_names(model) else {}
        if wants_router_loss(model.config, {}):
            self.arguments["output_router_logits"] = False
        none = {"logits_to_keep": torch.zeros(0, dtype=torch.long, device=device)}
        self.no_logits: dict[str, Any] = none if "logits_to_keep" in parameter_names(model) else {}
        self.arguments |= {} if with_head else self.no_logits
        self.tolerance = tolerance_for(model, device, TOLERANCES)
        self.mask: CallMask | None = None
        self.stack: list[nn.Module] = [model]  # the modules that are running, or were when one failed

    @contextmanager
    def session(self) -> Iterator[None]:
        """Round all passes. It leaves no trace, and turns a failure into a refusal that names the module."""
        with ExitStack() as stack:
            generator = default_generator(self.device)
            stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(torch.no_grad())
            stack.enter_context(uncompiled())
            self.state = stack.enter_context(
                state_kept(self.model, [code.function for code in foreign_code(self.model)])
            )
            stack.enter_context(stacking(self.model, self.stack))
            try:
                yield
            except torch.OutOfMemoryError:
                raise
            except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, AssertionError) as error:
                raise refusal(self.model, self.reason_for(error)) from error

    def run(
        self,
        ids: Tensor,
        real: Tensor,
        *,
        tracks: bool = False,
        checks_eager: bool = False,
        keeps_changes: bool = False,
        seed: int = 0,
        **extra: Any,
    ) -> Result:
        """One pass over `ids`, as a shard of a sequence with the mask `real`. `extra` goes to the forward.

        Afterwards the model is as at the start of the session, unless it `keeps_changes` for the next pass.
        """
        call = ProbeCall(real, ids.shape, checks_eager)
        for name, (dtype, shape) in self.extras.items():
            extra[name] = ids.new_full((*ids.shape, *shape), not name.endswith("_ids"), dtype=dtype)
        for_loss = {"labels": ids, "shift_labels": ids, "num_items_in_batch": ids.numel()}
        extra = {name: value for name, value in for_loss.items() if name in self.required} | extra
        call.keywords, self.mask = list(extra), CallMask(call)
        call.counts.stack, self.stack[:] = self.stack, [self.model]
        arguments = {"input_ids": ids, "attention_mask": self.mask, "sp_plan": call.plan, **self.arguments, **extra}
        generator = default_generator(self.device)
        before = generator.manual_seed(seed).get_state()
        with self.running(call, self.far), call.counts if tracks else nullcontext():
            output = self.forward(**arguments)
        drew_noise = not torch.equal(generator.get_state(), before)
        found = self.state.changes()
        changes = {place: value.clone() if isinstance(value, Tensor) else value for place, value in found.items()}
        if not keeps_changes:
            self.state.restore(found)
        if call.hidden is None:
            raise ValueError(f"it does not call its {type(self.decoder).__name__} through forward")
        candidates = call.hidden, logits_in(output) if self.with_head and "logits_to_keep" not in extra else None
        return Result(call, output, [tensor for tensor in candidates if tensor is not None], drew_noise, changes)

    def varied_batch(self) -> tuple[Tensor, Tensor]:
        """Ids and mask: padded on the left, and with one more pad token that is not masked."""
        ids = torch.tensor(self.ids, device=self.device).repeat(2, 7)[:, :7].contiguous()
        real = torch.ones_like(ids, dtype=torch.bool)
        real[0, :2] = False
        if self.pad_id is not None:
            ids[0, :2] = ids[1, 3] = self.pad_id
        return ids, real

    def reason_for(self, error: Exception) -> str:
        name = self.name_of(self.stack[-1])
        if Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(PACKAGE):
            return f"in {name}, {error}"
        was_read = self.mask is not None and self.mask.was_read
        cause = "uses the attention_mask outside AttentionInterface" if was_read else "fails on a shard"
        return f"{name} {cause} ({type(error).__name__}: {error})"

    def name_of(self, module: nn.Module | None) -> str:
        name = next((name for name, part in self.model.named_modules() if part is module), "")
        return f"{name} ({type(module).__name__})" if name else "its forward"


def logits_in(output: Any) -> Tensor | None:
    """None if the output has none by that name."""
    return output.get("logits") if isinstance(output, Mapping) else None
