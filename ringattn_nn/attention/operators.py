"""The executor as `torch.library` operators, for torch.compile, tracing and meta tensors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn_nn.attention import calls, execute, tape
from ringattn_nn.attention.arguments import Inputs, Options
from ringattn_nn.attention.group import Group, one_device
from ringattn_nn.attention.handles import target_of
from ringattn_nn.attention.heads import most_stages, split_heads
from ringattn_nn.attention.remainder import keeps_remainder
from ringattn_nn.attention.spec import Call, Spec, resolve
from ringattn_nn.backends.contract import accumulator_dtype
from ringattn_nn.plan.cost import STEP_ROWS, STEP_SHARDS
from ringattn_nn.plan.key_ranges import KeyRanges
from ringattn_nn.plan.masks import MaskArguments, WindowSize


class OneDevice(NamedTuple):
    """In the place of a config for `ra.attention`, since a graph cannot make one."""

    backend: str
    deterministic: bool
    handle: Tensor | None = None  # of a `Group`, if the backend is an object
    ring_size: int = 1
    ring_rank: int = 0
    ulysses_size: int = 1
    ulysses_rank: int = 0
    ulysses_stages: int = 1


class _Counts(NamedTuple):
    left: int
    right: int
    first_head: int = 0
    backward_may_follow: int = 0
    deterministic: int = 0
    ring_size: int = 1
    ulysses_size: int = 1
    ulysses_rank: int = 0
    most_stages: int = 1


class _Settings(NamedTuple):
    """All arguments but q, k and v."""

    alibi_slopes: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    indices: Tensor | None
    attention_mask: Tensor | None
    document_ids: Tensor | None
    cu_seqlens: Tensor | None
    block_ids: Tensor | None
    boolean_mask: Tensor | None
    key_ranges: Tensor | None
    group: Tensor | None
    plan: Tensor | None
    kv_plan: Tensor | None
    counts: list[int]  # a `_Counts`
    numbers: list[float]  # scale (inf for the default), softcap (0 for none), dropout
    backend: str


_TENSOR_SETTINGS = _Settings._fields[:-3]
_SETTINGS = "".join(f"Tensor? {name}, " for name in _TENSOR_SETTINGS) + "int[] counts, float[] numbers, str backend"


def is_operand(mask: object) -> bool:
    return mask is None or isinstance(mask, (Tensor, KeyRanges))


def attend(config: Any, call: Call, plan: Any, kv_plan: Any, masks: MaskArguments) -> tuple[Tensor, Tensor]:
    """Spell a call out in tensors, numbers and strings, which are all that an operator takes."""
    (q, k, v, slopes, sinks, first_head, indices), options = call.inputs, call.options
    seed = torch.ops.ringattn_nn.draw_seed(torch.empty(1, device=q.device)) if options.dropout else None
    cu_seqlens = None if masks.cu_seqlens is None else torch.as_tensor(masks.cu_seqlens)
    handles = [None if owner is None else owner.handle for owner in (config, plan, kv_plan)]
    if not is_operand(masks.mask):
        raise TypeError(f"mask is a {type(masks.mask).__name__}, which a graph cannot hold; give it to config.plan")
    general = (None, masks.mask.ranges) if isinstance(masks.mask, KeyRanges) else (masks.mask, None)
    of_masks = masks.attention_mask, masks.document_ids, cu_seqlens, masks.block_ids, *general
    tensors = slopes, sinks, seed, indices, *of_masks, *handles
    counts = _Counts(
        *options.window,
        first_head=first_head,
        backward_may_follow=int(call.backward_may_follow),
        deterministic=int(config.deterministic),
        ring_size=config.ring_size,
        ulysses_size=config.ulysses_size,
        ulysses_rank=config.ulysses_rank,
        most_stages=most_stages(config.ulysses_stages, q) if config.ulysses_size > 1 else 1,
    )
    numbers = [math.inf if options.scale is None else options.scale, options.softcap or 0.0, options.dropout]
    backend = config.backend if config.handle is None else ""
    out, lse, _ = torch.ops.ringattn_nn.attention(q, k, v, *tensors, list(counts), numbers, backend)
    return out, lse


# An operator of its own, so that compiled code takes from torch's generator just what eager code does. Its argument
# keeps the compiler from merging two draws, and its tag makes a recomputation replay the draw.
torch.library.define("ringattn_nn::draw_seed", "(Tensor unique) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl("ringattn_nn::draw_seed", "default", lambda unique: calls.draw_seed(unique.device))
torch.library.register_fake("ringattn_nn::draw_seed", lambda unique: unique.new_empty(1, dtype=torch.int64))


def _group(settings: _Settings) -> Group:
    return target_of(settings.group) or one_device(settings.backend, bool(_Counts(*settings.counts).deterministic))


def _options(settings: _Settings) -> Options:
    scale, softcap, dropout = settings.numbers
    return Options(WindowSize(*settings.counts[:2]), None if scale == math.inf else scale, softcap or None, dropout)


def _resolve(group: Group, q: Tensor, k: Tensor, v: Tensor, settings: _Settings, compare: bool) -> tuple[Call, Spec]:
    """q, k and v give only shapes, dtype and device."""
    counts, options = _Counts(*settings.counts), _options(settings)
    inputs = Inputs(q, k, v, settings.alibi_slopes, settings.sinks, counts.first_head, settings.indices)

    def read() -> Call:
        plans = target_of(settings.plan), target_of(settings.kv_plan)
        general = settings.boolean_mask if settings.key_ranges is None else KeyRanges(settings.key_ranges)
        masks = MaskArguments(
            settings.attention_mask, settings.document_ids, settings.cu_seqlens, settings.block_ids, general
        )
        return calls.with_masks(Call(inputs, options, *plans, bool(counts.backward_may_follow), True), masks)

    return resolve(group, read, compare)


@torch.library.custom_op(
    "ringattn_nn::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor, Tensor[])",
)
def attention(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the output, `lse`, and what the backward pass needs that is neither an input nor an output.

    That is the call's number, the seed and the indices that were used, and each stage's tensors.
    """
    settings = _Settings(*arguments)
    group = _group(settings)
    with calls.turn(group.agreement):
        replayed = tape.replay()
        call, spec = _resolve(group, q, k, v, settings, compare=replayed is None)
        scores = calls.scores_of(spec, call.inputs, None if settings.seed is None else settings.seed.clone(), replayed)
        with spec.grid.guard("attention"):
            results = replayed.results(spec, q, k, v) if replayed else execute.forward_pass(spec)(spec, scores, q, k, v)
        tape.record(spec, scores, results, copy=True)
        out, lse, *of_stages = results
        number = _room_for_number(q, settings).fill_(calls.call_number(spec))
        kept = [number, q.new_empty(0, dtype=torch.int64) if scores.seed is None else scores.seed]
        kept.append(q.new_empty(0, dtype=torch.int32) if scores.indices is None else scores.indices)
    for saved in execute.unflatten(spec, of_stages):
        if spec.stages:
            kept += [tensor.contiguous() for tensor in saved[:5]]
        buffer_size, remainder_shape = _optional_shapes(saved.q, saved.k, saved.v, settings)
        kept.append(_filled_up(q.new_empty(0) if saved.last_block is None else saved.last_block, buffer_size))
        kept.append(q.new_zeros(remainder_shape) if saved.remainder is None else saved.remainder)
    return out, lse, kept


def _room_for_number(q: Tensor, settings: _Settings) -> Tensor:
    """On the host. One device needs none, and a host tensor would keep the compiler from using a CUDA graph."""
    if settings.group is None or q.device.type == "meta":
        return q.new_empty(0, dtype=torch.int64)
    return q.new_empty(1, dtype=torch.int64, device="cpu")


def _filled_up(buffer: Tensor, size: int) -> Tensor:
    return buffer if len(buffer) == size else torch.nn.functional.pad(buffer, (0, size - len(buffer)))


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
    settings = _Settings(*arguments)
    counts = _Counts(*settings.counts)

    def results(queries: Tensor) -> list[Tensor]:
        batch, tokens, heads, _ = queries.shape
        lse = q.new_empty((batch, heads, tokens), dtype=accumulator_dtype(q.dtype))
        return [q.new_empty((batch, tokens, heads, v.shape[3])), lse]

    def gathered(shard: Tensor, heads: tuple[range, ...]) -> Tensor:
        batch, tokens, _, head_dim = shard.shape
        return shard.new_empty((batch, tokens * counts.ulysses_size, len(heads[counts.ulysses_rank]), head_dim))

    def optional(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [q.new_empty(shape) for shape in _optional_shapes(q, k, v, settings)]

    out, lse = results(q)
    kept = [_room_for_number(q, settings), q.new_empty(int(settings.seed is not None), dtype=torch.int64)]
    if settings.indices is None:
        kept.append(q.new_empty(0, dtype=torch.int32))
    else:
        batch, queries, width = settings.indices.shape
        kept.append(q.new_empty((batch, queries * counts.ulysses_size, width), dtype=torch.int32))
    if counts.ulysses_size == 1:
        return out, lse, kept + optional(q, k, v)
    for query_heads, key_heads in split_heads(
        int(q.shape[2]), int(k.shape[2]), counts.ulysses_size, counts.most_stages, counts.ring_size
    ):
        inputs = [gathered(q, query_heads), gathered(k, key_heads), gathered(v, key_heads)]
        kept += [*inputs, *results(inputs[0]), *optional(*inputs)]
    return out, lse, kept


def _optional_shapes(q: Tensor, k: Tensor, v: Tensor, settings: _Settings) -> tuple[int, tuple[int, ...]]:
    """Of the last block's buffer and the remainder. An empty tensor stands for None.

    No shape may depend on the plan, so the buffer has room for the largest block; see `rows_per_step`.
    """
    (batch, shard, heads, head_dim), counts = k.shape, _Counts(*settings.counts)
    ranks, ulysses_size = counts.ring_size, counts.ulysses_size
    rows = torch.sym_max(batch * shard, torch.sym_min(STEP_SHARDS * batch * shard, STEP_ROWS)) + batch * ranks
    options = _options(settings)
    remainder = (*q.shape[:3], v.shape[3]) if keeps_remainder(q, v, options.scale, options.dropout) else (0,)
    keeps_block = ranks > 1 and (ulysses_size > 1 or not execute.takes_groups(q.shape, k.shape))
    return rows * heads * (head_dim + v.shape[3]) if keeps_block else 0, remainder


@torch.library.custom_op(
    "ringattn_nn::attention_backward",
    mutates_args=(),
    schema=(
        f"(Tensor dout, Tensor dlse, Tensor number, Tensor[] saved, SymInt[] key_shape, {_SETTINGS})"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
)
def attention_backward(
    dout: Tensor, dlse: Tensor, number: Tensor, saved: list[Tensor], key_shape: list[int], *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns dq, dk, dv and the sinks' gradient, which is empty if there are none."""
    settings, nothing = _Settings(*arguments), dout.new_empty(())
    q, k, v = (nothing.expand(shape) for shape in _input_shapes(dout, key_shape))
    own_indices = None if settings.indices is None else settings.indices[:, : q.shape[1]]  # only their shape counts
    _, spec = _resolve(_group(settings), q, k, v, settings._replace(indices=own_indices), compare=False)
    scores = spec.scores._replace(
        seed=settings.seed, indices=settings.indices, slopes=settings.alibi_slopes, sinks=settings.sinks
    )
    forward_call = int(number) if number.numel() else 0
    dq, dk, dv, dsinks = calls.backward(spec, scores, forward_call, (dout, dlse, *saved))
    return dq, dk, dv, dlse.new_empty(0) if dsinks is None else dsinks


@attention_backward.register_fake
def _(
    dout: Tensor, dlse: Tensor, number: Tensor, saved: list[Tensor], key_shape: list[int], *arguments: Any
) -> tuple[Tensor, ...]:
    sinks = 0 if _Settings(*arguments).sinks is None else dout.shape[2]
    return *(dout.new_empty(shape) for shape in _input_shapes(dout, key_shape)), dlse.new_empty(sinks)


def _input_shapes(dout: Tensor, key_shape: list[int]) -> list[list[int]]:
    return [[*dout.shape[:3], key_shape[3]], key_shape, [*key_shape[:3], dout.shape[3]]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, list[Tensor]]) -> None:
    (q, k, v), settings, (out, lse, (number, seed, indices, *kept)) = inputs[:3], _Settings(*inputs[3:]), output
    ctx.key_shape, ctx.plain_settings = k.shape, settings[len(_TENSOR_SETTINGS) :]
    ctx.mark_non_differentiable(*output[2])
    settings = settings._replace(
        seed=None if settings.seed is None else seed, indices=None if settings.indices is None else indices
    )
    saved = kept if _Counts(*settings.counts).ulysses_size > 1 else [q, k, v, out, lse, *kept]
    ctx.save_for_backward(*settings[: len(_TENSOR_SETTINGS)], number, *saved)


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor, _: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors, count = ctx.saved_tensors, len(_TENSOR_SETTINGS)
    settings, (number, *saved) = _Settings._make((*tensors[:count], *ctx.plain_settings)), tensors[count:]
    dq, dk, dv, dsinks = attention_backward(dout, dlse, number, saved, ctx.key_shape, *settings)
    of_settings = (dsinks if name == "sinks" and settings.sinks is not None else None for name in _Settings._fields)
    return dq, dk, dv, *of_settings


attention.register_autograd(_differentiate, setup_context=_save)
