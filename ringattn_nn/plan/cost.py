"""How long a pass takes, by a model of compute against link, and the exchange that makes it shortest."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringattn_nn.plan.traffic import Load

LINK_BANDWIDTH = 50e9  # one InfiniBand adapter
# A step's keys may be several shards' worth, as long as they stay within this many rows.
STEP_ROWS, STEP_SHARDS = 16384, 8
# From a causal mask up, nearly every block goes to nearly every rank.
DENSE_SHARE = 0.74
# Dense masks on such rings merge their steps, if the shards are short. A longer ring should talk to neighbours only.
MERGING_RINGS, SHORT_SHARD_ROWS = range(4, 17), 4096
# Within a node they also plan up to here, since NCCL gives a lone message few channels until it is this long.
SHORT_SHARD_ROWS_WITHIN_NODE = 16384
_FORWARD_SHARE = 2 / 7
_MOST_STEPS_TUNED = 4
_Seconds = NDArray[np.float64]


class Rates(NamedTuple):
    """Seconds for both passes, roughly as an H100 takes them with 32 query and 8 KV heads of 128 in bf16.

    A plan serves every layer, so it cannot know the real shape. Only the ratios to the link steer it.
    """

    bandwidth: float = LINK_BANDWIDTH  # bytes a second
    row_bytes: float = 4096  # one token's keys and values, or their gradients
    pair: float = 95e-12  # a visible query and key
    scattered: float = 1.1  # how much more it takes in a planned step, where few queries see each key
    token: float = 50e-9  # a query, whatever it sees
    step_token: float = 20e-9  # a query's running state and its part-filled tiles, at each further step
    step: float = 120e-6  # the launches and tails of a further step
    copy: float = 20e-9  # packing, ordering and summing a row that travels
    latency: float = 10e-6  # of a message
    within_node: bool = False  # see `Transport.is_within_node`

    def for_shape(self, query_elements: int, row_bytes: int) -> Rates:
        """For another number of elements in a token's q, and of bytes in its k and v."""
        compute, wire = query_elements / (32 * 128), row_bytes / self.row_bytes
        per_query = {name: getattr(self, name) * compute for name in ("pair", "token", "step_token")}
        return self._replace(**per_query, row_bytes=row_bytes, copy=self.copy * wire)


class ExchangeChoice(NamedTuple):
    """`weights` sizes the steps after the rank's own: each carries that part of what every pair of ranks swaps."""

    relayed: bool
    weights: tuple[int, ...]

    def seconds_at(self, load: Load, shard: int, batch: int, rates: Rates) -> _Seconds:
        """By rank."""
        if self.relayed:
            return _relayed_seconds(load, shard, batch, rates)
        return _planned_seconds(load, [self.weights], shard, batch, rates)[0]


def rows_per_step(shard: int, batch: int) -> int:
    """The most keys of one batch row in a step, but for rounding, which may add one for each rank."""
    return max(shard, min(STEP_SHARDS * shard, STEP_ROWS // max(batch, 1)))


def choose_exchange(load: Load, shard: int, batch: int, rates: Rates, may_relay: bool = True) -> ExchangeChoice:
    """`shard` counts a ring rank's slots for keys."""
    rows, ranks = load.received.shape
    most, limit = int(max(load.received.max(), load.sent.max())), rows_per_step(shard, batch)
    dense = most > 0 and load.received.sum() >= DENSE_SHARE * rows * ranks * (ranks - 1) * shard
    short = SHORT_SHARD_ROWS_WITHIN_NODE if rates.within_node else SHORT_SHARD_ROWS
    if dense and may_relay and not (ranks in MERGING_RINGS and batch * shard < short):
        return ExchangeChoice(True, (1,) * (ranks - 1))
    fewest = -(-most // limit)
    # Only the rank's own step hides the first message, so that one may be smaller.
    options = [(first, *[4] * (steps - 1)) for steps in range(fewest, fewest + 3) for first in (4, 3, 2, 1)]
    if not fewest:
        options = [()]
    elif fewest > _MOST_STEPS_TUNED:
        options = [(2, *[4] * fewest)]
    options = [weights for weights in options if most * max(weights, default=0) <= limit * sum(weights)]
    if dense:  # its steps were merged to save launches, which pays on a fast link
        options = [weights for weights in options if len(weights) == len(options[0])]
    return ExchangeChoice(False, options[int(_planned_seconds(load, options, shard, batch, rates).max(1).argmin())])


def _compute_seconds(load: Load, shard: int, batch: int, rates: Rates) -> tuple[_Seconds, _Seconds]:
    """With the rank's own keys, and with the others'."""
    pairs = load.work * (rates.pair * batch / len(load.sent))
    return pairs * load.own_share + rates.token * batch * shard, pairs * (1 - load.own_share)


def _planned_seconds(load: Load, options: list[tuple[int, ...]], shard: int, batch: int, rates: Rates) -> _Seconds:
    """`[options, ranks]`, for each option's weights."""
    own, remote = _compute_seconds(load, shard, batch, rates)
    received, sent = (keys.sum(0) * (batch / len(keys)) for keys in (load.received, load.sent))
    weights = np.array(list(zip_longest(*((0, *option) for option in options), fillvalue=0)))[..., None]
    part = weights / np.maximum(weights.sum(0), 1)  # `[steps, options, 1]`
    overhead = (rates.step + rates.step_token * batch * shard) * (received > 0)
    compute = part * (remote * rates.scattered + rates.copy * (received + sent) / 2) + (part > 0) * overhead
    compute[0] = own
    link = part * (np.maximum(received, sent) * (rates.row_bytes / rates.bandwidth))
    link += rates.latency * (link > 0)
    # Forward, a step hides the next one's keys. Backward, the gradients of the step before and the keys of the next.
    forward, backward = np.zeros((2, *link.shape))
    forward[:-1] = backward[:-1] = link[1:]
    backward[1:] += link[:-1] * (part[1:] > 0)
    seconds = np.maximum(_FORWARD_SHARE * compute, forward) + np.maximum((1 - _FORWARD_SHARE) * compute, backward)
    return seconds.sum(0)


def _relayed_seconds(load: Load, shard: int, batch: int, rates: Rates) -> _Seconds:
    ranks, rows = len(load.work), batch * shard
    total = sum(_compute_seconds(load, shard, batch, rates)) + (ranks - 1) * (rates.step + rates.step_token * rows)
    step = np.full(ranks, np.max(total) / ranks)  # the ranks move in step
    keys = rows * rates.row_bytes / rates.bandwidth + rates.latency
    # Gradients travel in fp32, since they are summed on the way.
    return step + (ranks - 1) * (
        np.maximum(_FORWARD_SHARE * step, keys) + np.maximum((1 - _FORWARD_SHARE) * step, 3 * keys)
    )
