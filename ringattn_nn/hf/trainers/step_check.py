"""Holding a trainer's step to its unsharded self, if any of its code is the user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ringattn_nn.exactness import TOLERANCES, Outcome, Verification, compared, tolerance_for
from ringattn_nn.hf.enable.adapter import require_adapter
from ringattn_nn.hf.enable.foreign import LIBRARIES, ForeignCode, foreign_bases, foreign_code, is_foreign
from ringattn_nn.hf.probe.verification import judged
from ringattn_nn.hf.trainers.gradient_hooks import parameter_hooks
from ringattn_nn.hf.trainers.piece import placeholder_ids, short_piece, token_shapes
from ringattn_nn.hf.trainers.trial_step import TrialStep, modules_of
from ringattn_nn.hf.trainers.whole import CallSettings

PIECE_TOKENS, FEWEST_TOKENS_A_RANK = 256, 4  # in all rows of the piece together; in each row
LARGEST_WHOLE_BATCH = 4096  # tokens
LARGEST_TOLERANCE = 0.5  # where rounding alone moves the stock gradient, as it does through a router in 16 bits
RANKS_TOLERANCE = 1e-6  # between ranks that compute one loss from the same gathered values, in any dtype
STEP_TOLERANCE = 1e-5  # the same in a real step, where no unsharded run tells what the kernels' order of sums does
MOST_NOT_FINITE = 3  # batches in a row whose pieces give NaN
ONE_SHARD = "Activations from a hook, or kept by a layer, are one shard's; take them from output_hidden_states"
MIXED_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Step = Callable[[Any], Any]


class Unrunnable(Exception):
    """The unsharded step has failed on a piece, and so says nothing. Its cause is that failure."""


class NotFinite(Unrunnable):
    """That may be the batch's fault, and so later ones get a try."""


class StepCheck:
    """It is due at steps 1, 2, 4, 8 and so on, and whenever the user's code has changed. All ranks go alike.

    Attributes:
        also_stock: check a step too in which all code is the libraries'.
        report: the last `Verification`, or None.
        hooked: the parameters that have a hook of the user's, on any rank.
    """

    def __init__(self, trainer: Any, calls: CallSettings) -> None:
        self.trainer, self.calls = trainer, calls
        self.also_stock = self.is_due = self.is_running = self.draws_noise = False
        self.report: Verification | None = None
        self.code: list[ForeignCode] = []
        self.hooked: list[nn.Parameter] = []
        self.unrunnable: Unrunnable | None = None
        self.step, self.not_finite = -1, 0
        self.has_own_code = self.ranks_draw_apart = False

    def begin(self, step: int | None) -> None:
        """Before each micro-batch of an optimizer step, counted from 1; with None, before an evaluation."""
        if step == self.step or self.is_running:
            return
        if not self.trainer.check_own_code or (self.trainer.sp_config.size == 1 and not self.also_stock):
            return
        code = self.own_code()
        is_scheduled = step is not None and step.bit_count() == 1
        is_due = self.is_due or (bool(code) and code != self.code) or (is_scheduled and (bool(code) or self.also_stock))
        self.code, self.step = code, step or -1
        self.is_due, self.has_own_code = self.trainer.replicas.on_any_rank(
            [is_due, bool(code)], self.trainer.args.device
        )
        if self.is_due:
            self.hooked = self.hooked_parameters()

    def hooked_parameters(self) -> list[nn.Parameter]:
        model = self.trainer.model
        names = {code.module_name for code in parameter_hooks(model)}
        flags = [name in names for name, _ in model.named_parameters()]
        return list(compress(model.parameters(), self.trainer.replicas.on_any_rank(flags, self.trainer.args.device)))

    def end(self, loss: Tensor) -> None:
        """After each real micro-batch. Ranks that took different losses from it have read their own shards."""
        if self.is_running or not (self.has_own_code or self.is_due):
            return
        self.refuse_if_unrunnable()
        if self.calls.caller_shards or self.ranks_draw_apart or not self.trainer.check_own_code:
            return
        losses = self.trainer.sp_config.all_gather(loss.detach().float().mean().to(self.trainer.args.device)).tolist()
        tolerance = max(STEP_TOLERANCE, 2 * torch.finfo(loss.dtype).eps) * max(0.1, *map(abs, losses))
        if self.on_any_rank(differ := max(losses) - min(losses) > tolerance):
            faults = self.trainer.replicas.from_all_ranks(different_losses(losses) if differ else None)
            raise self.refusal(next(filter(None, faults)))

    def refusal(self, fault: str) -> ValueError:
        when = f"at step {self.step}" if self.step > 0 else "in evaluation"
        return ValueError(
            f"{type(self.trainer).__name__} cannot be sequence-parallel: {when}, {fault}. "
            f"The code from outside the libraries is {self.described_code()}"
        )

    def own_code(self) -> list[ForeignCode]:
        trainer = self.trainer
        functions = {name: vars(trainer).get(name) for name in ("compute_loss", "compute_loss_func", "label_smoother")}
        bases = foreign_bases(type(trainer))  # type: ignore[arg-type]
        of_trainer = [ForeignCode("trainer", "class", base) for base in bases]
        of_trainer += [ForeignCode("trainer", name, value) for name, value in functions.items() if is_foreign(value)]
        return of_trainer + foreign_code(modules_of(trainer)) + parameter_hooks(trainer.model)

    def on_any_rank(self, flag: bool) -> bool:
        return self.trainer.replicas.on_any_rank([flag], self.trainer.args.device)[0]

    def run(self, step: Step, inputs: Any, may_pass_on: bool = False) -> None:
        """If it is due, raise unless `step` on a piece of `inputs` matches. A second piece gets a second chance.

        With `may_pass_on`, a step that cannot run as a trial leaves the check to the `compute_loss` that it calls.
        """
        if not self.is_due or self.is_running:
            return
        mismatches, errors = [], []
        self.is_running, self.unrunnable = True, None
        try:
            for make_piece in self.pieces(inputs):
                try:
                    if (mismatch := self.mismatch(step, make_piece)) is None:
                        return
                    mismatches.append(mismatch)
                except Unrunnable as error:
                    errors.append(error)
        finally:
            self.is_running = False
        if mismatches:
            raise self.refusal(mismatches[0])
        if all(isinstance(error, NotFinite) for error in errors):
            self.not_finite += not may_pass_on
            if self.not_finite < MOST_NOT_FINITE:
                return  # and it stays due
        self.unrunnable = errors[0]
        if not may_pass_on:
            self.refuse_if_unrunnable()

    def refuse_if_unrunnable(self) -> None:
        if self.unrunnable is not None and not self.is_running:
            raise ValueError(
                f"the step of {type(self.trainer).__name__} cannot be checked against an unsharded one, as it fails on "
                f"a short piece of the batch: {self.unrunnable}. To train without the check, pass check_own_code=False "
                "to the trainer, which takes it also in a script under `ringattn-nn run`"
            ) from self.unrunnable.__cause__

    def pieces(self, inputs: Any) -> Iterator[Callable[[], Any]]:
        """Their length leaves filler on some rank, as a real batch's may."""
        shapes, size = list(token_shapes(inputs)), self.trainer.sp_config.size
        rows = max((rows for rows, _ in shapes), default=1)
        tokens = max(FEWEST_TOKENS_A_RANK, PIECE_TOKENS // rows // size) * size - 1
        placeholders = placeholder_ids(require_adapter(self.trainer.model).model.config)
        yield partial(short_piece, inputs, tokens, placeholders)
        if sum(rows * length for rows, length in shapes) <= LARGEST_WHOLE_BATCH:
            yield partial(short_piece, inputs, LARGEST_WHOLE_BATCH, None)
        else:
            yield partial(short_piece, inputs, 2 * tokens + 1, placeholders)

    def mismatch(self, step: Step, make_piece: Callable[[], Any]) -> str | None:
        """How the sharded step differs, on any rank."""
        trainer, config = self.trainer, self.trainer.sp_config
        functions = [code.function for code in self.code] + [type(trainer).compute_loss, type(trainer).training_step]
        packages = {str(getattr(code.function, "__module__", "")).partition(".")[0] for code in self.code} - LIBRARIES
        trial = TrialStep(trainer, self.calls, functions, packages)

        def run(sharded: bool) -> Outcome:
            return trial.run(step, make_piece, sharded, self.draws_noise)

        stock = self.unsharded(run)
        if not self.draws_noise and self.on_any_rank(trial.has_drawn):
            self.draws_noise = True
            stock = self.unsharded(run)
        if self.calls.caller_shards:  # the step is written for shards, and has no unsharded self
            self.is_due = False
            return None
        if self.on_any_rank(not stock.loss.isfinite()):
            raise NotFinite("its loss is not finite")
        if self.on_any_rank(not torch.stack(list(stock.gradients)).isfinite().all()):
            if trainer.args.fp16:
                return None  # an overflow, and it stays due
            raise NotFinite("its gradient is not finite")
        self.not_finite = 0
        own = run(True)
        losses = config.all_gather(torch.stack([own.loss, stock.loss]).to(trainer.args.device)).double()
        mean = Outcome(losses[:, 0].mean(), list(config.all_reduce(torch.stack(list(own.gradients))) / config.size))

        dtype = self.autocast_dtype()
        tolerance = max(TOLERANCES.get(dtype, 0.0), tolerance_for(trainer.model, trainer.args.device, TOLERANCES))
        report = compared(with_scale(mean), with_scale(stock), trial.names, tolerance)
        if self.on_any_rank(not report.ok):
            report = judged(
                trial.adapter,
                with_scale(mean),
                lambda: with_scale(run(False)),
                trial.names,
                autocast_dtype=dtype,
                largest_tolerance=LARGEST_TOLERANCE,
                all_agree=lambda ok: not self.on_any_rank(not ok),
            )
        self.report, fault = report, None
        spread, stock_spread = losses.amax(0) - losses.amin(0)
        self.ranks_draw_apart |= self.on_any_rank(bool(stock_spread > RANKS_TOLERANCE * with_scale(stock).loss))
        if spread > 10 * stock_spread + RANKS_TOLERANCE * with_scale(stock).loss:
            fault = different_losses(losses[:, 0].tolist())
        elif not report.ok:
            fault = (
                f"on a short piece of the batch its loss is {mean.loss:.6g}, and unsharded {stock.loss:.6g}. The "
                f"gradient is off by {report.gradient_error:.1e} (tolerance {report.tolerance:.0e}), most of all at "
                f"{report.worst_parameter}"
            )
        if self.on_any_rank(fault is not None):
            return next(filter(None, trainer.replicas.from_all_ranks(fault)))
        self.is_due = False
        return None

    def unsharded(self, run: Callable[[bool], Outcome]) -> Outcome:
        outcome, failure = None, None
        try:
            outcome = run(False)
        except Exception as error:
            failure = error
        if self.on_any_rank(failure is not None) or outcome is None:
            raise Unrunnable("on another rank" if failure is None else repr(failure)) from failure
        return outcome

    def autocast_dtype(self) -> torch.dtype:
        """TF32 has fp16's bits."""
        unmixed = torch.float16 if self.trainer.args.tf32 else torch.float32
        return MIXED_DTYPES.get(self.trainer.accelerator.mixed_precision, unmixed)

    def described_code(self) -> str:
        names = (getattr(code.function, "__qualname__", type(code.function).__name__) for code in self.code)
        kinds = dict.fromkeys(f"the {code.kind} {name}" for code, name in zip(self.code, names, strict=True))
        return ", ".join(kinds) or "none on this rank"


def different_losses(losses: list[float]) -> str:
    return f"the ranks of a group took different losses from one batch, {losses}. {ONE_SHARD}"


def with_scale(outcome: Outcome) -> Outcome:
    """A loss may be near 0, as GRPO's is. Rounding moves it in proportion to its gradient, so that is added."""
    return outcome._replace(loss=outcome.loss.abs() + torch.stack(list(outcome.gradients)).norm())
