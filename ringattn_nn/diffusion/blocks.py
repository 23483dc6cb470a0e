"""One call of a transformer: each of its blocks is given this rank's tokens, and returns a `Shard`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ringattn_nn.config import SPConfig
from ringattn_nn.diffusion import caches, upstream
from ringattn_nn.diffusion.arguments import Arguments
from ringattn_nn.diffusion.attention import Route, ShardedAttention
from ringattn_nn.diffusion.layouts import layout_of
from ringattn_nn.diffusion.probe import Attention, Recipe, UnshardableError, probe, real_tokens
from ringattn_nn.diffusion.replica import kind_of
from ringattn_nn.diffusion.shards import Cut, Shard, Span, filler, gathered, is_sharded
from ringattn_nn.exactness import refusal, replaced
from ringattn_nn.noise import independent_noise
from ringattn_nn.sdpa import read_mask
from ringattn_nn.sequence_plan import SequencePlan
from ringattn_nn.upstream import disable_dynamo, version_of

MOST_RECIPES = 1024
Checkpoint = Callable[..., Any]


class ShardedCall:
    """`recipes` outlives the call, and holds what the probe has found."""

    def __init__(self, transformer: nn.Module, config: SPConfig, recipes: dict[Hashable, Recipe]) -> None:
        self.transformer, self.config, self.recipes = transformer, config, recipes
        self.made = WeakTensorKeyDictionary()  # from the arguments that all blocks share
        self.cached_lengths: set[int] = set()
        self.most_tokens = 0
        self.ranks_round_apart = False  # whole tokens, such as a prompt's, have attended to sharded ones

    def run(self, path: str, block: nn.Module, checkpoint: Checkpoint | None, /, *args: Any, **kwargs: Any) -> Any:
        inner = upstream.unwrapped(block)
        arguments = Arguments(inner, layout_of(self.transformer, path, inner), args, kwargs)
        self.most_tokens = max(self.most_tokens, arguments.tokens)
        if arguments.tokens < 2:
            return (block if checkpoint is None else partial(checkpoint, block))(*gathered(args), **gathered(kwargs))
        cut = cut_of(self.config, arguments.tokens)
        recipe, local_len = self.recipe(path, block, arguments, cut), cut.plan.local_len
        if caches.is_cached_across_blocks(block):
            self.cached_lengths.add(arguments.tokens)
            if (reason := caches.why_not_cached(block, self.cached_lengths)) is not None:
                raise refusal(self.transformer, reason)
        if (rows := _telling_rows(recipe.attentions, local_len)) is None:
            raise refusal(
                self.transformer, f"{path} attends twice with equal lengths, to other keys or with other masks"
            )
        leaves = [self.local(arguments, place, span, cut, rows) for place, span in enumerate(recipe.inputs)]
        routes = [self.route(attention, arguments, recipe, leaves, cut, rows) for attention in recipe.attentions]
        running = BlockOnShard(block, ShardedAttention(self.config, routes, local_len))
        args, kwargs = arguments.rebuilt(leaves)
        with (
            independent_noise(self.config, block, leaves[arguments.stream].device),
            caches.deciding_together(block, cut),
        ):
            output = running(*args, **kwargs) if checkpoint is None else checkpoint(running, *args, **kwargs)
        results, structure = upstream.tree_flatten(output)
        results = [_as_whole(x, span, cut, rows) for x, span in zip(results, recipe.outputs, strict=True)]
        return upstream.tree_unflatten(results, structure)

    def recipe(self, path: str, block: nn.Module, arguments: Arguments, cut: Cut) -> Recipe:
        key = kind_of(block), arguments.signature(), torch.is_grad_enabled()
        if (recipe := self.recipes.get(key)) is None:
            try:
                recipe = probe(block, arguments, cut.plan.local_len if self.config.size > 1 else 0)
            except UnshardableError as reason:
                module = upstream.unwrapped(block).get_submodule(reason.path)
                name = f"{path}.{reason.path}".rstrip(".")
                raise refusal(self.transformer, f"{name} ({type(module).__name__}) {reason}") from None
            if len(self.recipes) >= MOST_RECIPES:
                self.recipes.clear()
            self.recipes[key] = recipe
        return recipe

    def local(self, arguments: Arguments, place: int, span: Span | None, cut: Cut, rows: int) -> Any:
        """An argument as the block gets it, with `rows` tokens."""
        leaf, spare = arguments.leaves[place], rows - cut.plan.local_len
        if span is None:
            return arguments.recounted(place, gathered(leaf), cut.among_first, rows)

        def filled(own: Tensor) -> Tensor:
            return torch.cat([own, filler(own, span.dim, spare)], span.dim) if spare else own

        if is_sharded(leaf) and span == Span(leaf.token_dim):
            return filled(leaf.own())
        whole = gathered(leaf)

        def take() -> Tensor:
            return span.replace(whole, filled(cut.take(span.tokens(whole), span.dim)))

        # An inference tensor does not tell whether it was written to. Nor has it a gradient, whose cost this saves.
        return take() if whole.is_inference() else self.once(whole, (span, cut, rows, torch.is_grad_enabled()), take)

    def route(
        self, attention: Attention, arguments: Arguments, recipe: Recipe, leaves: list[Any], cut: Cut, rows: int
    ) -> Route:
        queries, keys, source = attention
        route, plan = Route(*_lengths(attention, rows)), cut.plan
        if isinstance(keys, int):
            return route
        route = route._replace(keys=keys, plan=plan)
        if source is not None:
            mask, span = gathered(arguments.leaves[source]), recipe.inputs[source]
            if span is None:
                square = self.once(mask, cut, partial(_with_square_mask, cut.plan, arguments.names[source], mask))
                return route._replace(plan=square, has_mask=True)
            batch = arguments.leaves[arguments.stream].shape[:-1].numel() // arguments.tokens
            plan, real = self.once(mask, (cut, span, rows), partial(_padded, mask, span, cut, batch, rows))
            route = route._replace(real_keys=real)
        if queries == keys == Span(-2) and plan is cut.plan:
            return route
        self.ranks_round_apart |= queries != Span(-2)
        # Whole queries are repeated on every rank, as if they were its share of a longer sequence.
        return route._replace(plan=cut_of(self.config, route.query_len * self.config.size).plan, kv_plan=plan)

    def once(self, source: Tensor, key: Hashable, make: Callable[[], Any]) -> Any:
        made, key = self.made.setdefault(source, {}), (key, source.is_inference() or version_of(source))
        if key not in made:
            made[key] = make()
        return made[key]


class Block:
    """What the transformer's forward finds in a block's place. The module tree is left as it is."""

    def __init__(self, call: ShardedCall, path: str, block: nn.Module) -> None:
        vars(self).update(_block=block, _run=partial(call.run, path, block))

    @disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._block, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._block)


@disable_dynamo
def checkpointed(checkpoint: Checkpoint, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the transformer's checkpoint function: it saves shards, and recomputes with this call's plans."""
    if type(module) is Block:
        return module._run(checkpoint, *args, **kwargs)
    return checkpoint(module, *gathered(args), **gathered(kwargs))


class BlockOnShard:
    """A block, or a part of one, with its attention sharded: now, and when a backward pass recomputes it."""

    def __init__(self, block: Callable[..., Any], attention: ShardedAttention) -> None:
        self.block, self.attention = block, attention

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for module in self.block.modules() if isinstance(self.block, nn.Module) and torch.is_grad_enabled() else ():
                for name in upstream.CHECKPOINT_FUNCTIONS:
                    if (checkpoint := vars(module).get(name)) is not None:
                        stack.enter_context(
                            replaced(module, **{name: partial(_recomputable, checkpoint, self.attention)})
                        )
            with self.attention:
                return self.block(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)


def _recomputable(checkpoint: Checkpoint, attention: ShardedAttention, part: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint inside a block. A compiled one recomputes within its graph."""
    return checkpoint(part if torch.compiler.is_compiling() else BlockOnShard(part, attention), *args, **kwargs)


@lru_cache(64)
def cut_of(config: SPConfig, tokens: int) -> Cut:
    return Cut(config.plan(tokens, layout="contiguous", causal=False))


def _lengths(attention: Attention, rows: int) -> tuple[int, int]:
    queries, keys = (part if isinstance(part, int) else rows + part.others for part in attention[:2])
    return queries, keys


def _telling_rows(attentions: tuple[Attention, ...], local_len: int) -> int | None:
    """How many rows a shard gets. Calls are told apart by their lengths, so one as long as the prompt gets more."""
    whole = {attention.keys for attention in attentions if isinstance(attention.keys, int)}
    for rows in range(local_len, local_len + len(attentions) ** 2 + 1):
        sharded = [_lengths(attention, rows) for attention in attentions if isinstance(attention.keys, Span)]
        if len(set(sharded)) == len(sharded) and not any(keys in whole for _, keys in sharded):
            return rows
    return None


def _with_square_mask(plan: SequencePlan, name: str, mask: Tensor) -> SequencePlan:
    seen = read_mask(name, mask)
    return plan.with_masks(mask=seen.reshape(-1, *seen.shape[-2:]).expand(-1, plan.seq_len, plan.seq_len))


def _padded(mask: Tensor, span: Span, cut: Cut, batch: int, rows: int) -> tuple[SequencePlan, Tensor | None]:
    """The plan of the keys, and which of this rank's rows are real."""
    real = span.tokens(real_tokens(mask)).movedim(span.dim, -1).reshape(-1, cut.plan.seq_len)
    if real.all():
        return cut.plan, None
    own = cut.take(real, -1)
    own = torch.cat([own, filler(own, -1, rows - cut.plan.local_len)], -1)
    return cut.plan.with_masks(attention_mask=real.expand(batch, -1)), own


def _as_whole(x: Any, span: Span | None, cut: Cut, rows: int) -> Any:
    if span is None:
        return x
    own = span.tokens(x) if span.others else x
    shard = Shard.of(own if rows == cut.plan.local_len else own.narrow(span.dim, 0, cut.plan.local_len), cut, span.dim)
    return span.replace(x, shard)
