"""Finding out by experiment where a block's tensors have their tokens, or why it cannot be sharded.

A replica of the block takes the test of `probing`, for each guess at which of its arguments go with the tokens. It runs
on a long sample of tokens, on a few of those, and on the few with one of them NaN. Where that turns up in what reaches
attention, and in what the block returns, shows where each has its tokens.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ringattn_nn.diffusion.arguments import PLAIN, Arguments, Spans, is_noise_in_probe
from ringattn_nn.diffusion.attention import UNSUPPORTED_MASK, SdpaCall, read_padding
from ringattn_nn.diffusion.replica import Noise, replica_of, users_hooks
from ringattn_nn.diffusion.shards import Span
from ringattn_nn.diffusion.upstream import tree_flatten
from ringattn_nn.exactness import FULL_PRECISION_TOLERANCE, TOLERANCES, tensors_in, uncompiled
from ringattn_nn.modes import unobserved
from ringattn_nn.probing import Trace, fault_of_gradients, first_to_differ, first_to_mix, stacking, tracing
from ringattn_nn.sdpa import has_no_bias
from ringattn_nn.trial_runs import noise_off, state_kept
from ringattn_nn.upstream import version_of

FEW, NAN_AT, SAMPLE = 13, 5, 4096
DECISIONS = re.compile("_*([gl][te]|eq|ne|bool|item|tolist)_*|__float__")  # these lose a NaN
CHECKPOINTING = "torch.utils.checkpoint"
DEPENDS_ON_PLACE = "depends on a token's place or on the number of tokens, other than through its arguments"


class UnshardableError(Exception):
    """The reason, as it reads after a module's name; that module's path in the block; and how far the guess got."""

    def __init__(self, reason: str, path: str = "", progress: int = 0) -> None:
        super().__init__(reason)
        self.path, self.progress = path, progress


class Attention(NamedTuple):
    """One of a block's SDPA calls. A length stands for what every rank has whole. To whole keys, any queries do."""

    queries: Span | int
    keys: Span | int
    mask: int | None = None  # the argument that hides sharded keys: a padding mask, or if it is not cut a square one


class Recipe(NamedTuple):
    inputs: Spans
    attentions: tuple[Attention, ...]
    outputs: Spans


class Run(TorchFunctionMode):
    """One call of the replica, with an attention that leaves each token to itself, and what was seen of it."""

    def __init__(self, replica: nn.Module, leaves: list[Any]) -> None:
        super().__init__()
        self.leaves, self.stack = leaves, [replica]
        self.trace: Trace = []
        self.outputs: list[Any] = []
        self.calls: list[tuple[SdpaCall, nn.Module]] = []
        self.counts: list[tuple[int, nn.Module]] = []
        self.dtypes: set[torch.dtype] = set()
        self.decider: nn.Module | None = None  # which decides something by a value that all tokens went into
        self.checkpointer: nn.Module | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return self.attend(SdpaCall(*args, **(kwargs or {})))
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func is torch.arange:
            self.counts.append((len(result), self.stack[-1]))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if "empty" in name:
                result.zero_()  # old memory may hold NaN
        if DECISIONS.fullmatch(name) and any(FEW * x.isnan().sum() > x.numel() for x in tensors_in(args)):
            self.decider = self.stack[-1]
        return result

    def attend(self, call: SdpaCall) -> Tensor:
        self.calls.append((call, self.stack[-1]))
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(2)))
        if CHECKPOINTING in takewhile(__name__.__ne__, callers):
            self.checkpointer = self.stack[-1]
        query, key, value = call[:3]
        if value.requires_grad and value.shape[-2] == query.shape[-2]:  # so that the gradient takes their way too
            query = query + (key.mean(-1, keepdim=True) + value.mean(-1, keepdim=True)).mean(-3, keepdim=True)
        return query[..., torch.arange(value.shape[-1], device=query.device) % query.shape[-1]].tanh()


@unobserved
def probe(block: nn.Module, arguments: Arguments, local_len: int) -> Recipe:
    """The same on every rank, as it depends on no sharded value. It never communicates.

    The sample has `SAMPLE` tokens, or if that is more `local_len`: the whole sequence may not fit.
    """
    for name, leaf in zip(arguments.names, arguments.leaves, strict=True):
        if not isinstance(leaf, (Tensor, *PLAIN)):
            raise UnshardableError(f"takes a {type(leaf).__name__} as {name}, and what that holds cannot be sharded")
    device = arguments.leaves[arguments.stream].device
    is_training = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_training),  # as the block may ask
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # in place of a checkpoint's
        uncompiled(),
    ):
        noise, reasons, failures = Noise(device), [], []
        for spans in arguments.guesses():
            try:
                replica = replica_of(block, noise)
                with state_kept(replica, users_hooks(replica)):
                    return Experiment(replica, arguments, spans, noise, local_len).recipe()
            except UnshardableError as reason:
                reasons.append(reason.with_traceback(None))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # most wrong guesses end so
                failures.append(f"{type(error).__name__}: {error}")
    if reasons:
        raise max(reasons, key=lambda reason: reason.progress)
    raise UnshardableError(f"fails on a part of its tokens ({failures[0]})")


def real_tokens(mask: Tensor) -> Tensor:
    """Of a mask among the arguments, which may be boolean, of ones and zeros, or additive."""
    return torch.where((mask > 0).any() | (not mask.is_floating_point()), mask != 0, mask == 0)


class Experiment:
    """Tries one guess at the arguments' spans."""

    def __init__(self, replica: nn.Module, arguments: Arguments, spans: Spans, noise: Noise, local_len: int) -> None:
        self.replica, self.arguments, self.spans, self.noise = replica, arguments, spans, noise
        # A number among the arguments may be a place in the sequence, so the sample reaches past it.
        places = [2 * leaf for leaf in arguments.leaves if isinstance(leaf, int)]
        length = min(arguments.tokens, max(SAMPLE, local_len, *places))
        self.length = length + (length == FEW)
        margin = int(self.length > 3)  # the first and the last token may be treated specially
        self.few = torch.linspace(margin, self.length - 1 - margin, FEW, device=noise.device).round().long()
        self.real = noise.values(self.length) > -0.5
        self.real[self.few[NAN_AT]], self.real[self.few[-1]] = True, False
        self.located = 0
        self.sample = [self.sampled(place) for place in range(len(spans))]

    def recipe(self) -> Recipe:
        with noise_off(self.replica):
            self.short = short = self.run(self.few)
            self.long = long = self.run(torch.arange(self.length, device=self.noise.device))
            inverse = self.run(self.few, real=~self.real)
            of_gradients = self.why_gradients_mix() if torch.is_grad_enabled() else None
        self.spoiled = self.run(self.few, with_nan=True)  # with its noise, as dropout does not stop a NaN
        # A GPU may multiply in TF32, which is as coarse as fp16.
        dtypes = long.dtypes | {torch.float32 if self.noise.device.type == "cpu" else torch.float16}
        self.tolerance = max(TOLERANCES.get(dtype, FULL_PRECISION_TOLERANCE) for dtype in dtypes)
        if self.spoiled.decider is not None:
            raise self.mixing(self.spoiled.decider)
        if self.spoiled.checkpointer is not None and torch.is_grad_enabled():
            reason = "checkpoints attention by itself; use enable_gradient_checkpointing() or checkpoint_wrapper"
            raise self.fault(reason, self.spoiled.checkpointer)
        for module in self.replica.modules():
            held = [*vars(module).values(), *getattr(getattr(module, "processor", None), "__dict__", {}).values()]
            if any(not x.is_meta and x.isnan().any() for x in tensors_in(held)):
                raise self.fault("keeps tokens from one call to the next", module)
        for (count, module), (other, _) in zip(short.counts, long.counts, strict=False):
            if count != other:
                raise self.fault("numbers the tokens itself", module)
        runs = short, long, self.spoiled, inverse
        if len({(len(run.calls), len(run.outputs)) for run in runs}) > 1:
            raise self.fault(DEPENDS_ON_PLACE)
        attentions = [self.attention(runs, number) for number in range(len(short.calls))]
        outputs = [self.locate(*results) for results in zip(*(run.outputs for run in runs[:3]), strict=True)]
        if of_gradients is not None:
            raise self.fault(of_gradients)
        return Recipe(self.spans, tuple(dict.fromkeys(attentions)), tuple(outputs))

    def why_gradients_mix(self) -> str | None:
        run = self.run(self.few, with_gradient=True)
        hidden = run.leaves[self.arguments.stream]
        for output in tensors_in(run.outputs):
            if output.requires_grad and output.shape[:-1] == hidden.shape[:-1]:
                with suppress(RuntimeError):  # then it has no backward pass at all
                    return fault_of_gradients(output, hidden, (), hidden.shape[:-1].numel(), FULL_PRECISION_TOLERANCE)
        return None

    def sampled(self, place: int) -> Any:
        leaf, span, shape = self.arguments.leaves[place], self.spans[place], self.arguments.shapes[place]
        if shape is None:
            return leaf
        if is_noise_in_probe(leaf) and not self.arguments.is_mask(place):
            sizes = list(shape)
            if span is not None:
                sizes[span.dim] = span.others + self.length
            return self.noise.values(sizes, leaf.dtype.is_complex)
        leaf = self.noise.copy_of(leaf)
        if span is None:
            return leaf
        spread = torch.linspace(0, self.arguments.tokens - 1, self.length, dtype=torch.float64).long()
        return span.replace(leaf, span.tokens(leaf).index_select(span.dim, spread.to(leaf.device)))

    def run(
        self, index: Tensor, with_nan: bool = False, with_gradient: bool = False, real: Tensor | None = None
    ) -> Run:
        """On these tokens of the sample. Masks get holes, to see whether those reach attention."""
        leaves, real = [], (self.real if real is None else real)[index]
        for place, (leaf, span) in enumerate(zip(self.sample, self.spans, strict=True)):
            if span is not None:
                tokens = span.tokens(leaf).index_select(span.dim, index)
                if self.arguments.is_mask(place):
                    shown = real.view(-1, *[1] * (-span.dim - 1)).expand(tokens.shape)
                    is_additive = leaf.is_floating_point() and not (leaf > 0).any()
                    tokens.copy_(~shown * -1e4 if is_additive else shown)
                elif with_nan and tokens.is_floating_point() and tokens.dim() > 1:
                    tokens.select(span.dim, NAN_AT).fill_(torch.nan)
                leaf = span.replace(leaf, tokens)
            else:
                leaf = self.arguments.recounted(
                    place, leaf, lambda _: int((index < self.length // 2).sum()), len(index)
                )
            leaves.append(leaf)
        hidden, dim = leaves[self.arguments.stream].requires_grad_(with_gradient), self.arguments.dim
        watched = torch.arange(FEW, device=index.device) if index is self.few else self.few
        watched = watched[watched != NAN_AT] if with_nan else watched
        args, kwargs = self.arguments.rebuilt(leaves)
        versions, run = [version_of(x) for x in tensors_in(leaves)], Run(self.replica, leaves)
        with (
            stacking(self.replica, run.stack),
            tracing(
                self.replica, hidden.shape, hidden.device, lambda x: x.index_select(dim, watched)[None]
            ) as run.trace,
            run,
        ):
            output = self.replica(*args, **kwargs)
        has_grown = len(tree_flatten((args, kwargs))[0]) > len(leaves)
        if has_grown or versions != [version_of(x) for x in tensors_in(leaves)]:
            raise self.fault("changes its arguments in place")
        run.outputs = tree_flatten(output)[0]
        return run

    def locate(self, short: Any, long: Any, spoiled: Any, module: nn.Module | None = None) -> Span | None:
        """Where a tensor of the three runs has its tokens, if it has any."""
        self.located += 1
        if not isinstance(short, Tensor):
            if not isinstance(short, PLAIN) or short != long:
                raise self.fault(f"returns a {type(short).__name__}, which cannot be gathered")
            return None
        dims = [dim for dim in range(-short.dim(), 0) if short.shape[dim] != long.shape[dim]]
        if not dims:
            if spoiled.isnan().any():
                raise self.mixing(module)
            self.compare(short, long, module)
            return None
        dim, others = dims[0], short.shape[dims[0]] - FEW
        if len(dims) > 1 or long.shape[dim] != self.length + others:
            raise self.fault("regroups the tokens", module)
        rows = spoiled.isnan().movedim(dim, 0).reshape(FEW + others, -1).any(1).nonzero().flatten().tolist()
        if len(rows) > 1:
            raise self.mixing(module)
        span = Span(dim, rows[0] - NAN_AT if rows else 0, others)
        if not 0 <= span.start <= others:
            raise self.mixing(module)
        self.compare(short, self.few_of(long, span), module)
        return span

    def attention(self, runs: Sequence[Run], number: int) -> Attention:
        (short, module), (long, _), (spoiled, _) = (run.calls[number] for run in runs[:3])
        keys, values = (self.locate(short[at], long[at], spoiled[at], module) for at in (1, 2))
        # Some tokens alone may attend to the prompt. The block's results then show whether those are the right ones.
        is_partial = keys is None and self.arguments.layout.trailing_count is not None and not short.is_causal
        queries = None if is_partial else self.locate(short.query, long.query, spoiled.query, module)
        if keys != values or any(span and (span.dim != -2 or short.query.dim() != 4) for span in (queries, keys)):
            raise self.fault("attends among groups of tokens that it forms itself", module)
        if short.scale != long.scale:
            raise self.fault(DEPENDS_ON_PLACE, module)
        found = Attention(queries or short.query.shape[-2], keys) if keys else Attention(0, short.key.shape[-2])
        is_plain = queries == keys == Span(-2)
        if short.is_causal and (queries or keys) and not (is_plain and short.attn_mask is None):
            raise self.fault("attends causally, with a mask or a prompt", module)
        if (mask := short.attn_mask) is None or long.attn_mask is None:
            return found
        if keys is None:
            rows = queries if mask.dim() > 1 and mask.shape[-2] > 1 else None
            self.compare(mask, long.attn_mask if rows is None else self.few_of(long.attn_mask, rows), module)
            return found
        masks = [at for at, shape in enumerate(self.arguments.shapes) if shape and self.arguments.is_mask(at)]
        if is_plain and mask.shape[-2:] == (self.arguments.tokens,) * 2 and mask.shape[-3:-2] in ((), (1,)):
            for at in masks:
                if self.spans[at] is None and runs[0].leaves[at] is mask and has_no_bias(mask):
                    return found._replace(mask=at)
        for source in (None, *(at for at in masks if self.spans[at])):
            first, *others = (self.beside_padding(run, number, queries, keys, source) for run in runs)
            if first is not None and all(other is not None and torch.equal(other, first) for other in others):
                return found._replace(mask=source)
        raise self.fault(f"gives attention {UNSUPPORTED_MASK}", module)

    def beside_padding(
        self, run: Run, number: int, queries: Span | None, keys: Span, source: int | None
    ) -> Tensor | None:
        """What a mask says of the whole rows, if of the sharded ones it says just what the argument `source` does."""
        (call, _), real = run.calls[number], None
        if call.attn_mask is None or call.attn_mask.shape[-1] != call.key.shape[-2]:
            return None
        if source is not None and (span := self.spans[source]) is not None:
            real = span.tokens(real_tokens(run.leaves[source])).movedim(span.dim, -1)
            real = real.reshape(-1, real.shape[-1])
            if len(real) not in (1, len(call.query)):
                return None
        seeing, seen, is_padding = read_padding(call.attn_mask, len(call.query), keys._replace(dim=-1), real)
        if queries is not None and seeing.shape[1] > 1:
            own = (span := queries._replace(dim=-1)).tokens(seeing)
            is_padding = is_padding & (own.all() | (real is not None and (own == real).all()))
            seeing = torch.cat(span.beside(seeing), 1)
        return torch.cat([seeing, seen], 1) if is_padding else None

    def few_of(self, long: Tensor, span: Span) -> Tensor:
        return span.replace(long, span.tokens(long).index_select(span.dim, self.few))

    def compare(self, found: Tensor, expected: Tensor, module: nn.Module | None) -> None:
        if found.shape == expected.shape and torch.equal(found, expected):
            return
        if found.shape == expected.shape and found.is_floating_point() and expected.isfinite().all():
            last, other = ([(self.replica, x[None])] for x in (found, expected))
            if found.isfinite().all() and first_to_differ(last, other, self.tolerance) is None:
                return
        culprit = first_to_differ(self.short.trace, self.long.trace, self.tolerance)
        raise self.fault(DEPENDS_ON_PLACE, module if culprit is None else culprit)

    def mixing(self, module: nn.Module | None) -> UnshardableError:
        culprit = first_to_mix(self.spoiled.trace)
        return self.fault("mixes tokens outside scaled_dot_product_attention", module if culprit is None else culprit)

    def fault(self, reason: str, module: nn.Module | None = None) -> UnshardableError:
        path = next((path for path, part in self.replica.named_modules() if part is module), "")
        return UnshardableError(reason, path, self.located)
