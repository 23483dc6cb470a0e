"""Other implementations of a problem. Each function returns a `Passes`, or raises if the peer is absent or unfit."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from ringattn_nn.bench.problem import Passes, Problem

_FLASH_4 = "flash_attn.cute"
_FLEX_BLOCK = 128


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def _require_one_device(problem: Problem) -> None:
    _require(problem.case.ranks == 1, "it runs on one device, and would see only this rank's shard")


def _require_plain(problem: Problem) -> None:
    _require(problem.case.softcap is None, "it is not set up for a softcap")
    _require(not problem.case.deterministic, "it is not set up for deterministic gradients")
    _require(problem.indices is None, "it is not set up for indices")


def _require_no_general_mask(problem: Problem) -> None:
    _require(problem.mask is problem.indices is None, "it has no general masks")


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _dense_attention(problem: Problem) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    case = problem.case
    _require_plain(problem)
    _require_no_general_mask(problem)
    _require(case.window is None and case.documents is None, "it has no windows or documents")
    _require(not case.causal or case.queries == case.key_count, "it aligns unequal lengths at the first token")
    return partial(scaled_dot_product_attention, is_causal=case.causal, enable_gqa=case.heads > case.key_heads)


def sdpa(problem: Problem, kernel: SDPBackend | None = None) -> Passes:
    """`scaled_dot_product_attention`, on the kernel given or on its own choice."""
    _require_one_device(problem)
    attend = _dense_attention(problem)

    def attend_on_kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(kernel) if kernel else contextlib.nullcontext():
            return attend(q, k, v)

    return problem.step(attend_on_kernel, heads_first=True)


def flex(problem: Problem) -> Passes:
    """FlexAttention, compiled for the case's shape."""
    from torch.nn.attention.flex_attention import flex_attention

    _require_one_device(problem)
    _require_plain(problem)
    mask = block_mask(problem, problem.mask.sees if problem.mask else _causal_rule(problem))
    torch.compiler.reset()  # after a few shapes it would otherwise run uncompiled
    attend = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)
    return problem.step(attend, heads_first=True)


def block_mask(problem: Problem, sees: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """What `create_block_mask` gives, a row of blocks at a time: at once, 64k tokens would take over 32 GB."""
    from torch.nn.attention.flex_attention import BlockMask

    queries, keys = (
        torch.arange(size, device=problem.device) for size in (problem.case.queries, problem.case.key_count)
    )
    rows = (
        pad(sees(block[:, None], keys).sum(0), (0, -len(keys) % _FLEX_BLOCK)) for block in queries.split(_FLEX_BLOCK)
    )
    pairs = torch.stack([row.view(-1, _FLEX_BLOCK).sum(1) for row in rows])[None, None]
    full = pairs == _FLEX_BLOCK**2
    (count, indices), (full_count, full_indices) = (
        (blocks.sum(3).int(), blocks.int().argsort(descending=True, stable=True).int())
        for blocks in ((pairs > 0) & ~full, full)
    )
    return BlockMask.from_kv_blocks(
        count,
        indices,
        full_count,
        full_indices,
        mask_mod=lambda batch, head, query, key: sees(query, key),
        seq_lengths=(len(queries), len(keys)),
    )


def _causal_rule(problem: Problem) -> Callable[[Tensor, Tensor], Tensor]:
    case, device = problem.case, problem.device
    _require(case.causal and case.queries == case.key_count, "only causal self-attention is set up for it")
    # Tensors, not constants, so that all cases of one shape share a compilation.
    ids = torch.zeros(case.queries, dtype=torch.int64, device=device) if problem.ids is None else problem.ids[0]
    left = torch.tensor(
        case.queries if case.window is None or case.window[0] is None else case.window[0], device=device
    )
    return lambda query, key: (key <= query) & (query - key <= left) & (ids[query] == ids[key])


def cudnn_flex(problem: Problem) -> Passes:
    """The flex attention of cuDNN's frontend. It takes each query's bounds in a row, from a first range at key 0."""
    _require_one_device(problem)
    _require_plain(problem)
    if problem.mask is None:
        raise NotImplementedError("only general masks are set up for it")
    library = importlib.import_module("cudnn.flex_attention")
    bounds = pad(problem.mask.ranges.flatten(1), (1, 0)).T.repeat(1, 1, problem.case.batch)
    bounds = bounds.to(problem.device, torch.int32).contiguous()
    plan = library.create_mask_plan(bounds, problem.q, problem.k, problem.v, build_backward=problem.case.backward)
    return problem.step(partial(library.flex_attn_func, mask_plan=plan))


def varlen(problem: Problem) -> Passes:
    """torch's `varlen_attn`, which takes documents and windows."""
    _require_one_device(problem)
    _require_plain(problem)
    _require_no_general_mask(problem)
    varlen_attn = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    case = problem.case
    _require(case.queries == case.key_count, "only self-attention is set up for it")
    lengths = (case.documents or (case.queries,)) * case.batch
    offsets = _offsets(lengths, problem.device)
    left, right = (-1 if side is None else side for side in case.window or (None, None))
    options: dict[str, Any] = {"window_size": (left, 0 if case.causal else right)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True

    def attend(*qkv: Tensor) -> Tensor:
        rows = (tensor.flatten(0, 1) for tensor in qkv)
        return varlen_attn(*rows, offsets, offsets, max(lengths), max(lengths), **options).view_as(qkv[0])

    return problem.step(attend)


def flash_attention(problem: Problem, module: str) -> Passes:
    """FlashAttention-3 or -4, whose functions take the same arguments. Documents go through the varlen one."""
    _require_one_device(problem)
    _require_no_general_mask(problem)
    library, case = importlib.import_module(module), problem.case
    options: dict[str, Any] = {
        "causal": case.causal,
        "softcap": case.softcap or 0.0,
        "deterministic": case.deterministic,
    }
    if case.window:
        unbounded = None if module == _FLASH_4 else -1
        options["window_size"] = tuple(unbounded if side is None else side for side in case.window)
    function = library.flash_attn_func
    if case.documents:
        offsets, longest = _offsets(case.documents * case.batch, problem.device), max(case.documents)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
        function = library.flash_attn_varlen_func

    def attend(*qkv: Tensor) -> Tensor:
        out = function(*((tensor.flatten(0, 1) for tensor in qkv) if case.documents else qkv), **options)
        out = out[0] if isinstance(out, tuple) else out
        return out.unflatten(0, (case.batch, -1)) if case.documents else out

    return problem.step(attend)


def trl_sparse(problem: Problem) -> Passes:
    """The Triton kernel with which TRL trains models that have an indexer."""
    _require_one_device(problem)
    _require(problem.indices is not None, "it takes only indices")
    attend = importlib.import_module("trl.kernels.sparse_attention").sparse_attention
    scale = problem.case.head_dim**-0.5
    return problem.step(lambda *qkv: attend(*qkv, problem.indices, scale).transpose(1, 2), heads_first=True)


class _HandBack:
    """PyTorch's ring with no wire."""

    def __init__(self, *_: object, **__: object) -> None:
        self._buffer: Tensor | None = None

    def exchange_buffers(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def next_buffer(self) -> Tensor | None:
        return self._buffer


def torch_ring(problem: Problem, kernel: str) -> Passes:
    """The ring behind `torch.distributed.tensor.experimental.context_parallel`, which raises on a CPU."""
    ring = importlib.import_module("torch.distributed.tensor.experimental._context_parallel._attention")
    case, config = problem.case, problem.config
    _dense_attention(problem)
    _require(case.causal and case.ulysses == 1 and problem.plan.layout == "zigzag", "it needs a causal zigzag ring")
    forward, backward = (getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{end}") for end in ("", "_backward"))
    q, k, v, dout = (tensor.transpose(1, 2) for tensor in (problem.q, problem.k, problem.v, problem.dout))
    on_cudnn = kernel == "cudnn_attention"
    place = SimpleNamespace(ProcessGroup=object, get_rank=lambda *_: config.rank, get_world_size=lambda *_: config.size)

    def run() -> Sequence[Tensor]:
        shared = {"query": q, "key": k, "value": v, "is_causal": True, "dropout_p": 0.0}
        shared |= {"attn_bias": None} if on_cudnn else {}
        with (
            mock.patch.multiple(ring, dist=place, _create_rotater=_HandBack)
            if case.replay
            else contextlib.nullcontext()
        ):
            lse_too = {"compute_log_sumexp": True} if on_cudnn else {}
            out, lse, *rest = ring._templated_ring_attention(config.ring_group, 2, forward, **shared, **lse_too)
            shared |= dict(zip(_FORWARD_EXTRAS, rest, strict=False)) | {"out": out, "logsumexp": lse}
            gradients = ()
            if case.backward:
                gradients = ring._templated_ring_attention_backward(
                    config.ring_group, 2, backward.default, grad_out=dout, grad_out_name="grad_out", **shared
                )
        return [tensor.transpose(1, 2) for tensor in (out, *gradients[:3])]

    return run


_FORWARD_EXTRAS = ("cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset")


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Tensor, group: Any) -> Tensor:
        ctx.group = group
        received = pieces.new_empty(pieces.shape)
        dist.all_to_all_single(received, pieces.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None


def ulysses_sdpa(problem: Problem) -> Passes:
    """Two all-to-alls around SDPA."""
    case, group, ranks = problem.case, problem.config.ulysses_group, problem.config.ulysses_size
    attend = _dense_attention(problem)
    _require(case.ring == 1 and not case.replay, "it has no ring")
    _require(not case.key_heads % ranks and not case.queries % ranks, "its degree must divide the heads and tokens")

    def to_heads(x: Tensor) -> Tensor:
        pieces = _AllToAll.apply(rearrange(x, "b t (r h) d -> r t b h d", r=ranks), group)
        return rearrange(pieces, "r t b h d -> b h (r t) d")

    def around_sdpa(*qkv: Tensor) -> Tensor:
        pieces = rearrange(attend(*map(to_heads, qkv)), "b h (r t) d -> r t b h d", r=ranks)
        return rearrange(_AllToAll.apply(pieces, group), "r t b h d -> b t (r h) d")

    return problem.step(around_sdpa)


PEERS: dict[str, Callable[[Problem], Passes]] = {
    "sdpa": sdpa,
    "cudnn": partial(sdpa, kernel=SDPBackend.CUDNN_ATTENTION),
    "flash": partial(sdpa, kernel=SDPBackend.FLASH_ATTENTION),
    "fa3": partial(flash_attention, module="flash_attn_interface"),
    "fa4": partial(flash_attention, module=_FLASH_4),
    "flex": flex,
    "cudnn-flex": cudnn_flex,
    "varlen": varlen,
    "trl": trl_sparse,
    "ring-cudnn": partial(torch_ring, kernel="cudnn_attention"),
    "ring-flash": partial(torch_ring, kernel="flash_attention"),
    "ring-cpu": partial(torch_ring, kernel="flash_attention_for_cpu"),
    "ulysses-sdpa": ulysses_sdpa,
}
