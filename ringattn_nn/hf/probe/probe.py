"""Finding out by experiment whether a model can be sharded, and what it does round its layers.

The model runs a few times on some dozen tokens, with `ProbeCall` for attention and scans. Then equal tokens must give
equal results, wherever they stand and whatever stands beside them. One neighbour is NaN, which passes even a gate
whose weights are still zero. Passes that are compared have equally many tokens, so that they round alike.
"""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ringattn_nn.exactness import evaluating, refusal, tensors_in, tolerance_for, uncompiled
from ringattn_nn.hf.enable.batch import IGNORE_INDEX
from ringattn_nn.hf.enable.call import Call, CallMask
from ringattn_nn.hf.enable.foreign import foreign_code
from ringattn_nn.hf.enable.positions import Numbering, known_numberings
from ringattn_nn.hf.enable.support import decoder_of, has_stock_forward, head_kind, parameter_names
from ringattn_nn.hf.layers.wrappers import find_scanning_layers
from ringattn_nn.hf.loss.chunked import LogitTransform, token_losses
from ringattn_nn.hf.loss.head import fitted_transform, known_logits
from ringattn_nn.hf.loss.router import wants_router_loss
from ringattn_nn.hf.probe.probe_call import CountTracker, ProbeCall, RowsApart
from ringattn_nn.noise import default_generator
from ringattn_nn.trial_runs import state_kept

SHAPES = ((5, 7), (7, 5))
NAN_AT, OTHER_AT = (0, 2), (1, 2)
LONGEST = 256  # for a layer that reaches back further than the short passes are long
POSITION = 3
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 1e-2}
LOSS_TOLERANCE = 1e-5
LEAP = 100
# The ordinary tokens of each hidden state in turn, and the module that made it.
Trace = list[tuple[nn.Module, Tensor]]


class Findings(NamedTuple):
    refusal: str | None = None
    numbering: Numbering | None = Numbering()
    transform: LogitTransform | None = None  # None if the model does more than that after its head
    loss_is_plain: bool = True  # the cross entropy of its logits, and nothing else
    loss_is_a_sum: bool = False  # its own forward takes shift_labels, and divides all by num_items_in_batch
    draws_noise: bool = True
    is_conclusive: bool = True
    shares_positions: bool = False  # it counts 0, 1, 2, ..., and one row of those serves a whole batch
    loss_takes_count: bool = True  # it hands num_items_in_batch on to its loss
    has_foreign_code: bool = True
    scans: bool = True


class Occasion(NamedTuple):
    """The call that the probe comes before."""

    device: torch.device
    with_head: bool  # generation needs nothing of the head, or the loss
    tokens: int  # of the shard, which bounds the longest pass
    extras: dict[str, tuple[torch.dtype, tuple[int, ...]]]  # a user's forward may need these: dtype, shape per token


class Result(NamedTuple):
    call: ProbeCall
    output: Any
    per_token: list[Tensor]  # hidden states, and logits if there are any


class Probe:
    """`forward` is `model`'s. `running` makes a call the current one; `repair` mends an attention layer that counts."""

    def __init__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., Any],
        running: Callable[[Call, int], AbstractContextManager[None]],
        repair: Callable[[nn.Module], None],
        occasion: Occasion,
    ) -> None:
        device, with_head, self.tokens, self.extras = occasion
        self.model, self.forward, self.running, self.repair, self.device = model, forward, running, repair, device
        self.decoder, self.with_head = decoder_of(model), with_head
        config = self.decoder.config
        self.embeddings = self.decoder.get_input_embeddings()
        vocabulary = cast(Tensor, self.embeddings.weight).shape[0]
        pad_id = getattr(config, "pad_token_id", None)
        self.pad_id = pad_id if pad_id is not None and 0 <= pad_id < vocabulary else None
        self.ids = [each for each in range(vocabulary // 2, vocabulary)[:8] if each != self.pad_id]
        parameters = inspect.signature(type(model).forward).parameters
        self.required = [name for name, each in parameters.items() if each.default is each.empty]
        self.width = getattr(config, "hidden_size", None)
        self.far = max(POSITION, (getattr(config, "max_position_embeddings", None) or 0) // 2)
        self.arguments: dict[str, Any] = {} if model.config.return_dict else {"return_dict": True}
        if wants_router_loss(model.config, {}):
            self.arguments["output_router_logits"] = False
        none = {"logits_to_keep": torch.zeros(0, dtype=torch.long, device=device)}
        self.no_logits: dict[str, Any] = none if "logits_to_keep" in parameter_names(model) else {}
        self.arguments |= {} if with_head else self.no_logits
        self.tolerance = tolerance_for(model, device, TOLERANCES)

    def findings(self) -> Findings:
        with torch.no_grad(), state_kept(self.model), uncompiled():
            try:
                return self.experiments(min(max(self.tokens, SHAPES[0][1]), LONGEST))
            except (ValueError, TypeError, AttributeError, IndexError, RuntimeError, AssertionError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise refusal(self.model, self.reason_for(error)) from error

    def experiments(self, longest: int) -> Findings:
        with evaluating(self.model):
            ids, real = self.varied_batch()
            if any(each.isnan().any() for each in self.run(ids, real, checks_eager=True).per_token):
                warnings.warn(f"{type(self.model).__name__} gives NaN, and so could not be checked", stacklevel=1)
                return Findings(is_conclusive=False)
            if (reason := self.why_not_token_by_token()) is not None:
                return Findings(refusal=reason)
            expected = self.run(ids, real).call.hidden[real].float()
            found = Findings(numbering=self.numbering(ids, real, expected))
            if found.numbering == Numbering():
                found = found._replace(shares_positions=self.shares_positions(ids, real, expected))
            if self.with_head and self.model.get_output_embeddings() is not None:
                found = found._replace(transform=self.transform(ids, real))
        # In the model's own mode, as dropout does not stop a NaN.
        if (reason := self.why_mixed(self.run_alike((2, longest), only_for_nan=True)[1])) is not None:
            return Findings(refusal=reason)
        drew = not torch.equal(default_generator(self.device).get_state(), self.generator_state)
        found = found._replace(draws_noise=drew, has_foreign_code=bool(foreign_code(self.model)))
        found = found._replace(scans=bool(find_scanning_layers(self.decoder)))
        if self.with_head and head_kind(self.model) == "next_token":
            is_plain, is_a_sum = self.loss_kinds(ids, real)
            found = found._replace(loss_is_plain=is_plain, loss_is_a_sum=is_a_sum)
        if self.with_head and head_kind(self.model) in ("next_token", "token"):
            found = found._replace(loss_takes_count=self.loss_takes_count(ids))
        return found

    def run(
        self, ids: Tensor, real: Tensor, *, tracks: bool = False, checks_eager: bool = False, **extra: Any
    ) -> Result:
        call = ProbeCall(real, ids.shape, checks_eager)
        for name, (dtype, shape) in self.extras.items():
            extra[name] = ids.new_full((*ids.shape, *shape), not name.endswith("_ids"), dtype=dtype)
        for_loss = {"labels": ids, "shift_labels": ids, "num_items_in_batch": ids.numel()}
        extra = {name: each for name, each in for_loss.items() if name in self.required} | extra
        call.keywords, self.mask = list(extra), CallMask(call)
        arguments = {"input_ids": ids, "attention_mask": self.mask, "sp_plan": call.plan, **self.arguments, **extra}
        devices = [] if self.device.type == "cpu" else [self.device]
        with (
            torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"),
            self.running(call, self.far),
            call.counts if tracks else nullcontext(),
        ):
            output = self.forward(**arguments)
            self.generator_state = default_generator(self.device).get_state()
        if call.hidden is None:
            raise ValueError(f"it does not call its {type(self.decoder).__name__} through forward")
        candidates = call.hidden, logits_in(output) if self.with_head and "logits_to_keep" not in extra else None
        return Result(call, output, [each for each in candidates if each is not None])

    def varied_batch(self) -> tuple[Tensor, Tensor]:
        """Padded on the left, and with one more pad token that is not masked."""
        ids = torch.tensor(self.ids, device=self.device).repeat(2, 7)[:, :7].contiguous()
        real = torch.ones_like(ids, dtype=torch.bool)
        real[0, :2] = False
        if self.pad_id is not None:
            ids[0, :2] = ids[1, 3] = self.pad_id
        return ids, real

    def run_alike(
        self, shape: tuple[int, int], tracks: bool = False, only_for_nan: bool = False
    ) -> tuple[CountTracker, Trace]:
        """A shard of one token, over and over, but for two. The mask is that of a longer sequence, with holes."""
        ids = torch.full(shape, self.ids[0], device=self.device)
        positions = torch.full_like(ids, POSITION)
        ids[OTHER_AT], positions[OTHER_AT] = self.ids[-1], self.far if shape == SHAPES[0] else 0
        real = (torch.arange(2 * shape[1] + 2, device=self.device) % 3 != 1).expand(shape[0], -1)
        trace: Trace = []

        def spoil(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
            embeddings = embeddings.clone()
            if embeddings.shape[:2] == shape:
                embeddings[NAN_AT] = torch.nan
            return embeddings

        def note(module: nn.Module, value: Any) -> None:
            tensor = next(tensors_in(value), None)
            if tensor is not None and tensor.shape == (*shape, self.width) and tensor.is_floating_point():
                tokens = ordinary_tokens(tensor)
                trace.append((module, tokens.amax(0) if only_for_nan else tokens))

        with ExitStack() as hooks, RowsApart() if self.device.type == "cpu" else nullcontext():
            hooks.enter_context(self.embeddings.register_forward_hook(spoil))
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(lambda module, args, output: note(module, output)))
                for child in module.children():  # what a child is given is its parent's work
                    hooks.enter_context(child.register_forward_pre_hook(lambda _, args, by=module: note(by, args[:1])))
            call, _, results = self.run(
                ids, real, tracks=tracks, position_ids=positions, **self.no_logits if only_for_nan else {}
            )
        if any(each.shape[:2] != shape for each in results):
            raise ValueError("its output does not have one row for each token")
        call.counts.elsewhere.update(*map(call.counts.sources, results))
        return call.counts, [*trace, *((self.model, ordinary_tokens(each)) for each in results)]

    def why_not_token_by_token(self) -> str | None:
        (first, trace), (second, other_trace) = (self.run_alike(shape, tracks=True) for shape in SHAPES)
        if (reason := self.why_mixed(trace) or self.why_mixed(other_trace)) is not None:
            return reason
        for module in first.elsewhere & second.elsewhere:  # in one pass, a size of the model's may be the tokens'
            return f"{self.name_of(module)} numbers the tokens itself, without position_ids"
        if counting := first.in_own_attention & second.in_own_attention:
            for layer in counting:
                self.repair(layer)
            trace, other_trace = (self.run_alike(shape)[1] for shape in SHAPES)
        if [module for module, _ in trace] != [module for module, _ in other_trace]:
            trace, other_trace = trace[-1:], other_trace[-1:]
        # Rounding grows from layer to layer, and may turn a router. A fault shows at once.
        rounding = 0.0
        for (module, tokens), (_, others) in zip(trace, other_trace, strict=True):
            tokens = torch.cat([tokens, others]).float().nan_to_num(0, 0, 0)  # some models rule logits out with -inf
            spread = ((tokens - tokens[0]).abs().max() / tokens.abs().max().clamp(min=torch.finfo().tiny)).item()
            if spread > max(self.tolerance, LEAP * rounding):
                return (
                    f"{self.name_of(module)} depends on a token's place, or on the length or the attention_mask of "
                    "the sequence, other than through position_ids and AttentionInterface"
                )
            rounding = max(rounding, spread)
        return None

    def why_mixed(self, trace: Trace) -> str | None:
        """Names the first module that passed the NaN on to another token."""
        culprit = next((module for module, tokens in trace if tokens.isnan().any()), None)
        if culprit is None:
            return None
        if any(isinstance(each, nn.Conv1d) for each in (culprit, *culprit.children())):
            return f"{self.name_of(culprit)} mixes tokens in a convolution or recurrent layer of an unknown kind"
        return f"{self.name_of(culprit)} mixes tokens outside AttentionInterface, or in an unknown recurrent layer"

    def numbering(self, ids: Tensor, real: Tensor, expected: Tensor) -> Numbering | None:
        """Which positions give what the model computes when it is given none."""
        errors = {}
        for numbering in known_numberings(self.pad_id):
            positions = numbering.positions(real, ids, None)
            if positions.max() > max(2 * self.far - 1, 2 * ids.shape[1]):  # past the end of a learned table
                continue
            errors[numbering] = self.error_with(positions, ids, real, expected)
            if errors[numbering] == 0:
                break
        best = min(errors, key=errors.__getitem__)
        if not errors[best] <= self.tolerance / 10:
            return None
        return self.with_padding_numbered(best, ids, real) if best.skips_masked else best

    def with_padding_numbered(self, numbering: Numbering, ids: Tensor, real: Tensor) -> Numbering:
        """The position is read from what the model hands to its parts, as a guess could lie outside a learned table."""
        real = real & real.flip(1)
        handed: list[Tensor] = []

        def note(module: nn.Module, args: Any, kwargs: Any) -> None:
            handed.extend(each for each in tensors_in([args, kwargs]) if each.shape == ids.shape)

        with ExitStack() as hooks:
            for module in self.decoder.modules():
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            expected = self.run(ids, real).call.hidden.float()
        for positions in (each.to(self.device) for each in handed if each.dtype == torch.long):
            guess = numbering._replace(at_masked=int(positions[~real][0]))
            if torch.equal(guess.positions(real, ids, None), positions):
                found = self.run(ids, real, position_ids=positions).call.hidden.float()
                return guess if (found - expected).norm() <= self.tolerance / 10 * expected.norm() else numbering
        return numbering

    def shares_positions(self, ids: Tensor, real: Tensor, expected: Tensor) -> bool:
        try:
            return self.error_with(Numbering().positions(real[:1], None, None), ids, real, expected) == 0
        except (RuntimeError, IndexError, ValueError):
            return False

    def error_with(self, positions: Tensor, ids: Tensor, real: Tensor, expected: Tensor) -> float:
        found = self.run(ids, real, position_ids=positions).call.hidden[real].float()
        return ((found - expected).norm() / expected.norm()).item()

    def transform(self, ids: Tensor, real: Tensor) -> LogitTransform | None:
        head, raw = self.model.get_output_embeddings(), []
        with head.register_forward_hook(lambda module, args, output: raw.append(output.clone())):
            logits = logits_in(self.run(ids, real).output)
        if len(raw) != 1 or logits is None or raw[0].shape != logits.shape:
            return None
        try:
            with head.register_forward_hook(lambda *_: known_logits()):
                transform = fitted_transform(self.run(ids, real).output["logits"])
        except (RuntimeError, IndexError):  # it does something to some tokens of the vocabulary
            return None
        if transform is None:
            return None
        error = (transform.apply(raw[0].float()) - logits).abs().max()
        return transform if error <= 4 * torch.finfo(raw[0].dtype).eps * logits.abs().max() else None

    def loss_kinds(self, ids: Tensor, real: Tensor) -> tuple[bool, bool]:
        real = torch.ones_like(real)
        targets = pad(ids[:, 1:], (0, 1), value=IGNORE_INDEX)
        count = ids[:, 1:].numel()
        output = self.run(ids, real, labels=ids, shift_labels=targets, num_items_in_batch=count).output
        loss, logits = loss_in(output), logits_in(output)
        if loss is None:
            return True, False
        tolerance = max(LOSS_TOLERANCE, 2 * torch.finfo(loss.dtype).eps) * loss.abs()
        is_plain = logits is not None and bool(
            (token_losses(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).mean() - loss).abs() <= tolerance
        )
        if is_plain and has_stock_forward(self.model):
            return True, False
        half = loss_in(
            self.run(ids, real, labels=ids.flip(1), shift_labels=targets, num_items_in_batch=2 * count).output
        )
        return is_plain, half is not None and bool((loss - 2 * half).abs() <= tolerance)

    def loss_takes_count(self, ids: Tensor) -> bool:
        real, labels = torch.ones_like(ids, dtype=torch.bool), torch.zeros_like(ids)
        first, second = (
            loss_in(self.run(ids, real, labels=labels, num_items_in_batch=count).output) for count in (1, 8)
        )
        return first is None or second is None or bool(first > 2 * second)

    def reason_for(self, error: Exception) -> str:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = (each for frame in reversed(frames) if isinstance(each := frame.f_locals.get("self"), nn.Module))
        name = self.name_of(next(modules, self.model))
        if frames[-1].f_globals.get("__name__", "").startswith("ringattn_nn."):
            return f"in {name}, {error}"
        cause = "uses the attention_mask outside AttentionInterface" if self.mask.was_read else "fails on a shard"
        return f"{name} {cause} ({type(error).__name__}: {error})"

    def name_of(self, module: nn.Module | None) -> str:
        name = next((name for name, each in self.model.named_modules() if each is module), "")
        return f"{name} ({type(module).__name__})" if name else "its forward"


def logits_in(output: Any) -> Tensor | None:
    return output.get("logits") if isinstance(output, Mapping) else None


def loss_in(output: Any) -> Tensor | None:
    return output.get("loss") if isinstance(output, Mapping) else next(tensors_in(output), None)


def ordinary_tokens(tensor: Tensor) -> Tensor:
    ordinary = tensor.new_ones(tensor.shape[:2], dtype=torch.bool)
    ordinary[NAN_AT] = ordinary[OTHER_AT] = False
    return tensor[ordinary]
