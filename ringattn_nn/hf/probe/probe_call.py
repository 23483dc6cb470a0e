"""A call in which attention and scans leave every token to itself, so that whatever else mixes tokens shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d
from torch.overrides import TorchFunctionMode

from ringattn_nn.config import SPConfig
from ringattn_nn.exactness import tensors_in
from ringattn_nn.hf.enable.call import Call
from ringattn_nn.hf.enable.patterns import Pattern
from ringattn_nn.hf.layers.scans import Scan
from ringattn_nn.modules import HybridSPAttention
from ringattn_nn.reference import dense_attention

# An integer that only picks elements, in these functions, leaves no trace of its value.
INDEXING = ("item", "index", "gather", "scatter", "take")
EAGER_TOLERANCE = 1e-3
# Matrix products, and the place of the left factor among their arguments.
PRODUCTS = dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm"), 0) | {"addmm": 1}


class ProbeCall(Call):
    def __init__(self, real: Tensor, shape: torch.Size, checks_eager: bool = False) -> None:
        self.config, self.real, self.shape, self.checks_eager = SPConfig(), real, shape, checks_eager
        self.counts = CountTracker(shape[1])
        self.hidden: Any = None
        # A layer that is written for sharding scans between `sp_plan.to_heads` and `sp_plan.to_tokens`.
        self.plan = self.config.plan(shape[1])
        vars(self.plan)["to_tokens"] = lambda x, heads: x.new_ones(x.shape)

    def attend(
        self, attention: HybridSPAttention, pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if q.shape[:2] != self.shape:
            raise ValueError("it attends among groups of tokens that it forms itself")
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
        # The gate depends on q and k, and so on the token's position.
        gate = adaptive_avg_pool1d((q.float() + k).flatten(0, 1), v.shape[3]).view(v.shape).sigmoid()
        return self.counts.ending_in_attention((v * gate).to(v.dtype))

    def scan(self, scan: Scan) -> Tensor:
        return scan.tensors[scan.MAIN].clone()

    def local_mask(self) -> None:
        return None

    def token_counts(self) -> Tensor:
        return self.real.new_zeros((1, self.shape[1]), dtype=torch.long)

    def run_decoder(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        output = forward(**arguments)
        self.hidden = output[0]
        return output

    def check_eager(
        self, eager: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> None:
        """A model's own eager function may do anything to the scores, and we would never call it."""
        if self.checks_eager:
            with torch.autocast(query.device.type, enabled=False):
                self.compare_eager(eager, query, key, value, options)

    @staticmethod
    def compare_eager(
        eager: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        q, k, v = (
            torch.randn(each.shape, generator=generator, dtype=torch.float32, device="cpu").to(query.device)
            for each in (query, key, value)
        )
        scale = options.get("scaling") or q.shape[3] ** -0.5
        q = q * (4 / scale / q.shape[3] ** 0.5)  # scores large enough for a softcap to show
        sinks = options.get("s_aux")
        found = eager(q, k, v, None, **{**options, "dropout": 0.0})[0].float().cpu()
        tolerance = EAGER_TOLERANCE * (1 if q.device.type == "cpu" else 10)  # a GPU may multiply in TF32
        q, k, v = (each.transpose(1, 2).cpu() for each in (q, k, v))
        expected, _ = dense_attention(
            q,
            k,
            v,
            torch.ones(1, q.shape[1], k.shape[1], dtype=torch.bool, device="cpu"),
            scale=scale,
            softcap=options.get("softcap"),
            sinks=None if sinks is None else sinks.float().cpu(),
        )
        if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
            raise ValueError("its eager attention is more than a softmax with a scale, a softcap and sinks")


class CountTracker(TorchFunctionMode):
    """Follows each `arange` over the tokens. One that is used as a number would count from the start of a shard.

    No short batch need show this in its values: Llama 4's temperature begins to change at token 8,192.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.stack: list[nn.Module] = []  # the modules that are running
        self.derived: dict[int, tuple[Tensor, set[nn.Module]]] = {}  # holds the tensor, to keep its id taken
        self.in_own_attention: set[nn.Module] = set()
        self.elsewhere: set[nn.Module] = set()

    def sources(self, tensor: Tensor) -> set[nn.Module]:
        return self.derived[id(tensor)][1] if id(tensor) in self.derived else set()

    def ending_in_attention(self, output: Tensor) -> Tensor:
        for source in self.sources(output):
            if source is self.stack[-1]:
                self.in_own_attention.add(source)
            else:
                self.elsewhere.add(source)
        self.derived.pop(id(output), None)
        return output

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        sources: set[nn.Module] = set()
        if func is torch.arange and len(result) == self.tokens:
            sources.add(self.stack[-1])
        for tensor in tensors_in([args, list((kwargs or {}).values())]):
            if tensor.is_floating_point() or (args and tensor is args[0]) or not any(word in name for word in INDEXING):
                sources |= self.sources(tensor)
        if sources:
            for tensor in tensors_in(args[0] if name == "__setitem__" else result):
                self.derived[id(tensor)] = tensor, sources
        return result


class RowsApart(TorchFunctionMode):
    """Keeps a NaN to its own row of a matrix product.

    On AMX, oneDNN fills a short last tile with the start of the next row, and multiplies that by zeros.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = PRODUCTS.get(getattr(func, "__name__", ""), len(args))
        if place + 1 >= len(args) or min(args[place].ndim, args[place + 1].ndim) < 2:
            return func(*args, **(kwargs or {}))
        spoiled = args[place].isnan().any(-1, keepdim=True)
        if not spoiled.any():
            return func(*args, **(kwargs or {}))
        result = func(*args[:place], args[place].masked_fill(spoiled, 0), *args[place + 1 :], **(kwargs or {}))
        return result.masked_fill_(spoiled, torch.nan)
