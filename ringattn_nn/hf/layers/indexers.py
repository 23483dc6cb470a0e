"""A model's own indexer, which chooses each query's keys, run as transformers runs it for a prompt in chunks.

It is called in three ways, and stopped once it has given what was wanted:

    states   on this rank's tokens, up to where they first meet   [batch, tokens, ...], which the ranks gather
    keys     on a document's states, up to its cache              [1, groups of tokens, size]
    choose   on a run of queries, with those keys from its cache  indices, counted from the document's start

Its `attention_mask` counts the real tokens before each column, and the queries are the last columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.positions import bounds_of_runs
from ringattn_nn.hf.enable.swaps import functions_swapped, names_in

SCORES_AT_ONCE = 2**28  # in fp32, and an indexer holds about three such tensors
NONE_CHOSEN = -1


class Document(NamedTuple):
    """Some columns of one row."""

    row: int
    begin: int
    end: int


class Run(NamedTuple):
    """Neighbouring queries of one document."""

    slot: int  # the first one's, among this rank's tokens
    column: int  # and within the document
    length: int


class Queries:
    """Where this rank's queries lie. It serves all layers of a forward pass.

    Args:
        real: `[batch, columns]`, false at padding.
        documents: ids of that shape, or None.
        columns: `[batch or 1, tokens]`, the column of each query, or -1 for filler.
        device: that of the layers.
    """

    def __init__(self, real: Tensor, documents: Tensor | None, columns: Tensor, device: torch.device) -> None:
        real, columns = real.cpu(), columns.cpu().expand(len(real), -1)
        begins, ends = bounds_of_runs(
            torch.zeros_like(real, dtype=torch.long) if documents is None else documents.cpu()
        )
        self.counts = pad(real.cumsum(1), (1, 0)).to(device)
        self.pads_only_left = not ((real[:, :-1] > real[:, 1:]) & (begins.diff() == 0)).any()
        row, column = divmod(int((ends - begins).argmax()), real.shape[1])
        self.longest = Document(row, int(begins[row, column]), int(ends[row, column]))
        begins, ends, self.columns = (
            begins.gather(1, columns.clamp(min=0)),
            ends.gather(1, columns.clamp(min=0)),
            columns,
        )
        self.runs: dict[Document, list[Run]] = {self.longest: []}
        is_first = pad((columns.diff() != 1) | (begins.diff() != 0) | (columns[:, :-1] < 0), (1, 0), value=True)
        lengths = (is_first.flatten().cumsum(0) - 1).bincount()
        table = [*is_first.nonzero().T, columns[is_first], begins[is_first], ends[is_first], lengths]
        for row, slot, column, begin, end, length in torch.stack(table, 1)[columns[is_first] >= 0].tolist():
            self.runs.setdefault(Document(row, begin, end), []).append(Run(slot, column - begin, length))

    def counts_in(self, document: Document) -> Tensor:
        """`[1, its columns + 1]`: its real tokens before each column."""
        counts = self.counts[document.row, None, document.begin : document.end + 1]
        return counts - counts[:, :1]


class Keys(NamedTuple):
    """What an indexer scores its queries against."""

    tensor: Tensor  # `[rows, groups, ...]`
    group_size: int = 1  # the tokens that are pooled into one key
    tail: Tensor | None = None  # the states that wait for their group to be complete


class Stopped(Exception):
    """The indexer has given what was wanted."""


class CacheStandIn(NamedTuple):
    """The part of transformers' `Cache` that an indexer uses."""

    update_compressed_states: Callable[..., Tensor]
    get_compression_tail: Callable[..., Tensor | None] = lambda *args, **kwargs: None


class Indexer:
    """One call of an indexer. `inputs` are its arguments that have an entry per token, as `[batch, tokens, ...]`."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.module, self.forward = module, forward
        self.key_function = next((name for name in upstream.INDEX_KEY_FUNCTIONS if name in names_in(module)), None)
        self.takes_keys = upstream.INDEXERS_KEYS in arguments  # those of attention, and so it keeps none
        arguments = {name: tokens_second(name, value) for name, value in arguments.items()}
        batch, tokens = next(tensors_in(list(arguments.values()))).shape[:2]
        self.inputs = {
            name: map_tensors(value, lambda tensor: tensor.expand(batch, *tensor.shape[1:]))
            for name, value in arguments.items()
            if any(tensor.shape[:2] in ((batch, tokens), (1, tokens)) for tensor in tensors_in(value))
        }
        self.options = {name: value for name, value in arguments.items() if name not in self.inputs}
        self.device = next(tensors_in(list(self.inputs.values()))).device

    @property
    def shape(self) -> torch.Size:
        """`[batch, tokens]`."""
        return next(tensors_in(self.inputs)).shape[:2]

    def call(self, inputs: Mapping[str, Any], counts: Tensor, cache: CacheStandIn | None) -> Any:
        arguments = {name: tokens_second(name, value) for name, value in inputs.items()} | {"attention_mask": counts}
        return self.forward(**self.options | arguments | ({} if cache is None else {"cache": cache}))

    def cut(self, rows: slice, slots: slice) -> dict[str, Any]:
        return map_tensors(self.inputs, lambda tensor: tensor[rows, slots])

    def states(self) -> list[Tensor]:
        """What the keys are made from."""
        if self.takes_keys:
            return [self.inputs[upstream.INDEXERS_KEYS]]
        found: list[Tensor] = []

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            found.extend(value for value in args if is_states(value))
            raise Stopped

        counts = torch.arange(self.shape[1] + 1, device=self.device).expand(self.shape[0], -1)
        with suppress(Stopped), functions_swapped(self.module, {self.key_function: stop} if self.key_function else {}):
            self.call(self.inputs, counts, CacheStandIn(stop))
        if not found:
            raise ValueError(f"{type(self.module).__name__} does not take its keys through the cache's interface")
        return found

    def keys(self, states: list[Tensor], counts: Tensor, tail: Callable[[], Tensor | None] = lambda: None) -> Keys:
        """From the states of all columns of `counts`. Without a `key_function` they are those, padding included."""
        if self.key_function is None:
            return Keys(states[0])
        found: list[Keys] = []

        def on_all_states(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            whole = iter(states)
            return function(*(next(whole) if is_states(value) else value for value in args), **kwargs)

        def stop(keys: Tensor, *args: Any, group_size: int = 1, tail: Tensor | None = None, **kwargs: Any) -> NoReturn:
            found.append(Keys(keys, group_size, tail))
            raise Stopped

        with suppress(Stopped), functions_swapped(self.module, {self.key_function: on_all_states}):
            self.call(
                self.cut(slice(len(counts)), slice(1)), counts, CacheStandIn(stop, lambda *args, **kwargs: tail())
            )
        return found[0]

    def keys_of(self, states: list[Tensor], queries: Queries, document: Document) -> Keys:
        """From the states of the whole batch."""
        own = [tensor[document.row, None, document.begin : document.end] for tensor in states]
        return self.keys(own, queries.counts_in(document))

    @torch.no_grad()
    def choose(self, queries: Queries, keys_of: Callable[[Document], Keys]) -> Any:
        """The indexer's results, with the tokens second, and with indices in place of a boolean mask."""
        if self.takes_keys and not queries.pads_only_left:
            raise ValueError(f"{type(self.module).__name__} chooses the wrong keys unless rows are padded on the left")
        results: Any = None
        for document, runs in queries.runs.items():
            keys, counts, row = keys_of(document), queries.counts_in(document), document.row
            if results is None:
                results = self.nothing_chosen(keys, counts.shape[1] - 1)
            for slot, column, length in self.pieces(runs, keys):
                inputs = self.cut(slice(row, row + 1), slice(slot, slot + length))
                chosen = self.choose_for(inputs, keys, counts, column + length)
                for result, part in zip(as_tuple(results), as_tuple(chosen), strict=True):
                    if part is not None:
                        result[row, slot : slot + length, ..., : part.shape[-1]] = part[0]
        return results

    def nothing_chosen(self, keys: Keys, longest: int) -> Any:
        """Every rank learns the results' sizes from a query that has the most keys to choose from."""
        inputs = self.cut(slice(1), slice(1))
        if (pool := inputs.get(upstream.INDEXERS_POOL)) is not None:
            inputs[upstream.INDEXERS_POOL] = torch.arange(pool.shape[2], device=self.device).view_as(pool)
        sample = self.choose_for(inputs, keys, torch.arange(longest + 1, device=self.device)[None], longest)
        return map_tensors(sample, lambda x: x.new_full((*self.shape, *x.shape[2:]), NONE_CHOSEN, dtype=torch.int32))

    def pieces(self, runs: list[Run], keys: Keys) -> Iterator[Run]:
        sizes = (size for name, size in vars(self.module).items() if name.endswith("heads") and isinstance(size, int))
        most = max(1, SCORES_AT_ONCE // (max(sizes, default=1) * keys.tensor.shape[1]))
        for slot, column, length in runs:
            yield from (Run(slot + done, column + done, min(most, length - done)) for done in range(0, length, most))

    def choose_for(self, inputs: dict[str, Any], keys: Keys, counts: Tensor, end: int) -> Any:
        """For the queries that end at that column of a document."""
        width = counts.shape[1] - 1 if breaks_ties_by_length(self.device) else end
        seen = keys.tensor[:, : -(-width // keys.group_size)]
        counts = torch.cat([torch.arange(end - width, 0, device=self.device)[None], counts[:, : end + 1]], 1)
        if (pool := inputs.get(upstream.INDEXERS_POOL)) is not None:
            as_mask = upstream.SELECTION_MASK.get()(pool, -(-width // getattr(self.module, "compression", 1)))
            inputs[upstream.INDEXERS_POOL] = as_mask if as_mask.any() else None  # a short document has none
        with KeysOnce():
            if self.takes_keys:
                chosen = self.call(inputs | {upstream.INDEXERS_KEYS: seen}, counts, None)
            else:
                chosen = self.call(inputs, counts, CacheStandIn(lambda *args, **kwargs: seen))
        return map_tensors(chosen, lambda tensor: as_indices(tensor).movedim(-2, 1))


def moved(
    tensor: Tensor, to_heads: Callable[[Tensor], Tensor], to_tokens: Callable[[Tensor, int], Tensor], ranks: int
) -> Tensor:
    """From one placement of the tokens, which has that `to_heads`, to another, which has that `to_tokens`."""
    flat = tensor.reshape(*tensor.shape[:2], -1)
    features = flat.shape[2]
    flat = pad(flat, (0, -features % ranks))
    flat = to_tokens(to_heads(flat), flat.shape[2])[..., :features]
    return flat.reshape(*flat.shape[:2], *tensor.shape[2:])


class KeysOnce(TorchFunctionMode):
    """Indexers broadcast their keys over the queries. That would be one small matrix product for each query."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and len(args) == 2 and args[0].ndim == 4 and args[1].shape[:-2] == (1, 1):
            args = args[0].contiguous(), args[1][0, 0]
        return func(*args, **(kwargs or {}))


def breaks_ties_by_length(device: torch.device) -> bool:
    """Equal scores are common. Which of them a CPU's `topk` picks depends even on the masked keys after them."""
    return device.type == "cpu"


def tokens_second(name: str, value: Any) -> Any:
    """Its own inverse."""
    return value.transpose(1, 2) if name in upstream.INDEXERS_HEADS_FIRST else value


def is_states(value: Any) -> bool:
    """Whether an argument of a key function has an entry per token."""
    return isinstance(value, Tensor) and value.ndim == 3


def as_indices(chosen: Tensor) -> Tensor:
    """The places at which a mask is true. Indices stay as they are."""
    if chosen.dtype != torch.bool:
        return chosen
    is_chosen, indices = chosen.byte().topk(int(chosen.sum(-1).max()))
    return indices.masked_fill(is_chosen == 0, NONE_CHOSEN)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """An indexer returns one result or several."""
    return value if isinstance(value, tuple) else (value,)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """With `change` applied to the tensors in nested tuples and dicts."""
    if isinstance(value, dict):
        return {name: map_tensors(part, change) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_tensors(part, change) for part in value)
    return change(value) if isinstance(value, Tensor) else value
