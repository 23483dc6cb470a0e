import inspect
from contextlib import contextmanager

import torch
from torch import nn
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.qwen3_5 import modeling_qwen3_5

from ringattn_nn.hf.upstream import plain_function


@contextmanager
def launch(*tensors):
    """Of a Triton kernel, torch sees only that it asks for addresses."""
    for tensor in tensors:
        tensor.data_ptr()
    with torch._C.DisableTorchFunction():
        yield


def rotate(q, k, cos, sin, unsqueeze_dim=1):
    with launch(q, k, cos, sin):
        return [x * cos.unsqueeze(unsqueeze_dim) + rotate_half(x) * sin.unsqueeze(unsqueeze_dim) for x in (q, k)]


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return rotate(q, k, cos, sin, unsqueeze_dim)


class RMSNorm(nn.Module):
    def forward(self, hidden_states):
        with launch(hidden_states):
            return type(self).forward(self, hidden_states)


class DeltaRule(nn.Module):
    """In other chunks, so that it saves other tensors than transformers' own form."""

    def forward(self, *args, **kwargs):
        return delta_rule(*args, **kwargs | {"chunk_size": 4})


delta_rule = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
DeltaRule.forward.__signature__ = inspect.signature(type(modeling_qwen3_5.torch_chunk_gated_delta_rule).forward)
