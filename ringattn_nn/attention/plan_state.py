"""What a `SequencePlan` holds: masks, placement, and the steps and specs that were worked out for them."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from ringattn_nn.comm.agreement import fingerprint, report_of
from ringattn_nn.exchange.steps import DeviceSchedule, single_step, upload
from ringattn_nn.modes import unobserved
from ringattn_nn.plan.cost import Rates
from ringattn_nn.plan.key_ranges import RangeMask
from ringattn_nn.plan.layouts import Placement, lay_out
from ringattn_nn.plan.masks import SequenceMasks, WindowSize
from ringattn_nn.plan.schedule import make_schedule
from ringattn_nn.plan.traffic import VisibleKeys

_HOST = torch.device("cpu")


class Use(NamedTuple):
    """What a schedule depends on besides the plans."""

    window: WindowSize
    batch: int
    rates: Rates
    device: torch.device
    with_positions: bool


class Cache(NamedTuple):
    specs: dict[object, Any]
    steps: dict[Use, DeviceSchedule]  # never dropped, since a CUDA graph may go on reading their tensors


class PlanState:
    """A batch's masks and its placement on the ring, with the steps and specs that were worked out for it."""

    def __init__(
        self, tokens: SequenceMasks, ring_size: int, ulysses_size: int, rank: int, placement: Placement | None = None
    ):
        """Without a placement, rank r holds the r-th contiguous chunk."""
        self.tokens, self.place = tokens, (ring_size, ulysses_size, rank)
        self.local_len = -(-tokens.length // (ring_size * ulysses_size))
        self.also_compared: dict[str, str] = {}
        self.addendum, self.addendum_is_new = b"", False  # those, as a report
        self._placement = placement
        self._alone = Cache({}, {})
        self._with_keys: WeakKeyDictionary[PlanState, Cache] | None = None

    def __repr__(self) -> str:
        return (
            f"SequencePlan(seq_len={self.tokens.length}, local_len={self.local_len}, layout={self.placement.layout!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_alone": Cache({}, {}), "_with_keys": None}

    @cached_property
    def placement(self) -> Placement:
        ring_size, ulysses_size, _ = self.place
        return self._placement or lay_out("contiguous", ring_size, self.local_len * ulysses_size)

    @cached_property
    @unobserved
    def description(self) -> dict[str, object]:
        """What must be the same on all ranks."""
        length, spans, _, interior_padding, block_ends, _ = self.tokens
        masks = {"documents and padding": spans, "interior padding": interior_padding, "block_ids": block_ends}
        fields = {name: "none" if mask is None else fingerprint(mask, in_runs=True) for name, mask in masks.items()}
        return {"seq_len": length, "layout": str(self.placement), **fields}

    @cached_property
    def is_reordered(self) -> bool:
        return bool((self.placement.starts != self.placement.first_slots).any())

    @cached_property
    @unobserved
    def is_masked(self) -> bool:
        """Whether it has documents, padding, blocks, a general mask or filler."""
        length, spans, _, interior_padding, block_ends, general = self.tokens
        whole_rows = spans is None or bool((spans[1] - spans[0] == length).all())
        no_filler = length == self.placement.ranks * self.placement.slots
        return not (whole_rows and no_filler and interior_padding is block_ends is general is None)

    @property
    def has_own_masks(self) -> bool:
        """Whether it was made with any."""
        _, spans, _, interior_padding, block_ends, general = self.tokens
        return not (spans is interior_padding is block_ends is general is None)

    def general_mask(self, keys: PlanState | None, batch: int) -> RangeMask | None:
        """Its `mask=`, for a call of that batch size on those keys."""
        return None if self.tokens.mask is None else self.tokens.mask.for_call(batch, (keys or self).tokens.length)

    def compare_also(self, fields: dict[str, str]) -> None:
        self.also_compared |= fields
        self.addendum, self.addendum_is_new = report_of(self.also_compared), True

    def cache(self, keys: PlanState | None) -> Cache:
        """For whatever follows from this plan and that of the keys. It lives as long as both."""
        if keys is None:
            return self._alone
        if self._with_keys is None:
            self._with_keys = WeakKeyDictionary()
        return self._with_keys.setdefault(keys, Cache({}, {}))

    def steps(self, keys: PlanState | None, use: Use) -> DeviceSchedule:
        known = self.cache(keys).steps
        if use not in known:
            with torch.inference_mode(False):  # a plan made for evaluation must serve for training too
                known[use] = self._new_steps(keys, use)
        return known[use]

    def _new_steps(self, keys: PlanState | None, use: Use) -> DeviceSchedule:
        window, batch, rates, device, with_positions = use
        sides = [self] if keys is None else [self, keys]
        of_keys = None if keys is None else keys.tokens
        if not batch or not all(side.tokens.length for side in sides):
            return single_step(window, SequenceMasks(0), None, device, False)
        if all(side._is_whole_on(device) for side in sides):
            return single_step(window, self.tokens, of_keys, device, with_positions)
        placement, rank = self.placement, self.place[2] // self.place[1]
        queries = self.tokens.to(_HOST)._replace(mask=self.general_mask(keys, batch))
        mask = VisibleKeys(window, queries, of_keys and of_keys.to(_HOST), placement.ranks * placement.slots)
        schedule = make_schedule(mask, placement, sides[-1].placement, rank, batch, rates, with_positions)
        offset = sides[-1].tokens.length - self.tokens.length
        positions = placement.positions(rank) + offset if with_positions else None
        return upload(schedule, placement.slots, positions, batch, device)

    def _is_whole_on(self, device: torch.device) -> bool:
        """Whether this rank's ring holds just the tokens, with any masks on the device already."""
        ring_size, ulysses_size, _ = self.place
        length, spans, _, interior_padding, block_ends, general = self.tokens
        at_hand = all(mask is None or mask.device == device for mask in (spans, block_ends))
        return ring_size == 1 and length % ulysses_size == 0 and interior_padding is general is None and at_hand
