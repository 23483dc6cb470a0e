"""Llama's RMSNorm and RoPE in fewer kernels. For one token, their 26 kernels a layer take a fifth of a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ringattn_nn.hf import upstream
from ringattn_nn.hf.enable.swaps import StandIn, functions_swapped, namespaces_of


class FusedLayers:
    """For those parts of `decoder` whose code is a copy of Llama's, as in most of transformers' models."""

    def __init__(self, decoder: nn.Module) -> None:
        llamas_norm, self.decoder = upstream.LLAMA_NORM.get(), decoder
        unwrapped = (module for module in decoder.modules() if "forward" not in vars(module))
        self.norms = [module for module in unwrapped if has_same_code(type(module).forward, llamas_norm)]
        names, parts = namespaces_of(decoder)[0], (upstream.LLAMA_ROPE, upstream.LLAMA_ROTATE_HALF)
        is_llamas = all(has_same_code(names.get(part.checked()), part.get()) for part in parts)
        self.functions = {upstream.LLAMA_ROPE.checked(): rope} if is_llamas else {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, they compute the same, but round their intermediate results less often."""
        with ExitStack() as stack:
            for module in self.norms:
                stack.enter_context(StandIn(module, functools.partial(norm, module)))
            stack.enter_context(functions_swapped(self.decoder, self.functions))
            yield


def has_same_code(function: Any, known: Any) -> bool:
    """But for comments and docstrings. A function that another library has put in transformers' place never has."""

    def code_of(candidate: Any) -> object:
        if not inspect.isfunction(candidate) or not candidate.__globals__["__name__"].startswith(
            "transformers.models."
        ):
            return object()
        code = candidate.__code__
        constants = [constant for constant in code.co_consts if constant != candidate.__doc__]
        return code.co_code, code.co_names, code.co_varnames, constants, candidate.__defaults__

    return code_of(upstream.plain_function(function)) == code_of(upstream.plain_function(known))


def norm(module: Any, hidden_states: Tensor) -> Tensor:
    """One kernel for eight."""
    weight, dtype = module.weight, hidden_states.dtype
    if weight.dtype != dtype or type(weight) is not nn.Parameter:
        return type(module).forward(module, hidden_states)
    return rms_norm(hidden_states, hidden_states.shape[-1:], weight, module.variance_epsilon).to(dtype)


def rope(stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Four kernels for ten. `q` and `k` are `[batch, heads, tokens, size]`, and the tables `[batch, tokens, size]`."""
    if args or kwargs or q.dtype != k.dtype or q.shape[2:] != k.shape[2:] or (q.ndim, cos.ndim) != (4, 3):
        return stock(q, k, cos, sin, *args, **kwargs)
    heads, half = torch.cat([q, k], 1), q.shape[3] // 2
    rotated, sin = heads * cos[:, None], sin[:, None]
    rotated[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return rotated.split([q.shape[1], k.shape[1]], 1)
