"""A stand-in for CUDA graphs on the CPU. Like one, it replays a step's operators and nothing that the host did."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringattn_nn.backends.contract import OutAndLse, nothing_seen
from ringattn_nn.backends.tiled import TorchBackend
from ringattn_nn.hf.generation import graphs
from ringattn_nn.reference import dense_attention


class DenseBackend(TorchBackend):
    """Attention in operators that do not depend on values, as a kernel's launch does not."""

    def forward(self, q, k, v, block, scores, so_far, final):
        lo, hi = block.keys_of_query.bounds(q.device)[..., None]
        visible = (lo <= torch.arange(k.shape[1])) & (torch.arange(k.shape[1]) < hi)
        out, lse = dense_attention(q, k, v, visible, scale=scores.scale, softcap=scores.softcap)
        earlier = so_far or nothing_seen(q, scores.sinks, q.dtype, v.shape[3])
        total = torch.logaddexp(lse, earlier.lse)
        shares = [(part - total).exp().nan_to_num().mT[..., None] for part in (lse, earlier.lse)]
        return OutAndLse((out * shares[0] + earlier.out * shares[1]).to(q.dtype), total.to(q.dtype))


class RecordedGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.operators, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        has_mask = "index" in operator.__name__ and any(
            getattr(x, "dtype", None) == torch.bool for x in tree_leaves(args[1:])
        )
        if has_mask or any(name in operator.__name__ for name in ("_local_scalar", "nonzero", "equal", "unique")):
            raise RuntimeError(f"{operator} waits for the device")
        if operator._schema.is_mutable and not any(x is args[0] for *_, made in self.operators for x in made):
            self.overwritten.append((args[0], args[0].clone()))
        result = operator(*args, **kwargs or {})
        is_view = any(returned.alias_info for returned in operator._schema.returns)
        self.operators.append((operator, args, kwargs or {}, [] if is_view else tree_leaves(result)))
        return result

    def replay(self):
        RecordedGraph.replays += 1
        for operator, args, kwargs, made in self.operators:
            if made or operator._schema.is_mutable:
                for place, value in zip(made, tree_leaves(operator(*args, **kwargs)), strict=False):
                    if isinstance(place, torch.Tensor):
                        place.copy_(value)

    def reset(self):
        self.operators = None


class NoLists(TorchFunctionMode):
    """On the CPU these reach no operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy):
            raise RuntimeError(f"{function.__name__} waits for the device")
        return function(*args, **kwargs or {})


def capture(step, device):
    graph = RecordedGraph()
    try:
        with graph, NoLists():
            return graph, step()
    finally:  # a capture runs nothing
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)


@contextlib.contextmanager
def graphs_on_the_cpu():
    """Yields a function that counts the replays so far."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "has_graphs", lambda device: True)
        patch.setattr(graphs, "capture", capture)
        patch.setattr(RecordedGraph, "replays", 0)
        yield lambda: RecordedGraph.replays
