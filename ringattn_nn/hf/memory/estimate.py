"""The memory of a training step, from a model's config: a count of the tensors alive at its fullest moments."""

from __future__ import annotations

from typing import Any, NamedTuple

from ringattn_nn.attention.execute import head_groups
from ringattn_nn.hf.loss.chunked import FEWEST_CHUNKS, GPU_CHUNK_TOKENS
from ringattn_nn.hf.memory.offload import WINDOW_BYTES, WINDOW_TENSORS

FP32 = 4


class Layers(NamedTuple):
    """The sizes of a model's layers."""

    depth: int
    hidden: int
    heads: int
    key_heads: int
    head_dim: int
    mlp: int  # the width that one token goes through
    fp32_residual: bool = False  # as under autocast with fp32 weights


class Degrees(NamedTuple):
    """The ring and Ulysses sizes."""

    ring: int = 1
    ulysses: int = 1


class Choices(NamedTuple):
    """The loss is always chunked."""

    checkpointing: bool = True
    keep_attention: bool = False
    offload: bool = False
    mlp_slice: int | None = None
    fused: bool = False  # Liger's norms, RoPE and activation


def layer_shape(config: Any) -> Layers:
    """Read them from a transformers config."""
    text = config.get_text_config()

    def first(*names: str, default: int) -> int:
        # From vars, as a config raises when it is asked for a value that differs by layer.
        values = (vars(text).get(text.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value), default)

    hidden, heads = text.hidden_size, first("num_attention_heads", default=1)
    mlp = first("moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    key_heads, head_dim = first("num_key_value_heads", default=heads), first("head_dim", default=hidden // heads)
    experts = first("num_experts_per_tok", default=1)
    return Layers(text.num_hidden_layers, hidden, heads, key_heads, head_dim, mlp * experts)


def state_bytes(parameters: int, lora_parameters: int, itemsize: int, has_optimizer: bool) -> int:
    """The weights and their gradients. With an optimizer, a trained weight is in fp32 and has Adam's two moments."""
    trained = 4 * FP32 if has_optimizer else 2 * itemsize
    return parameters * itemsize + lora_parameters * trained if lora_parameters else parameters * trained


def gathered_bytes(layers: Layers, vocabulary: int, parameters: int, itemsize: int) -> int:
    """What FSDP has unsharded at one time: the embedding and head, and two layers, with the gradients of one."""
    ends = 2 * vocabulary * layers.hidden
    return itemsize * (min(ends, parameters) + 3 * max(0, parameters - ends) // layers.depth)


class _Token(NamedTuple):
    """Bytes per token."""

    hidden: int
    q: int
    kv: int
    mlp: int
    exchanged: int  # what attention saves of its messages
    kept: int  # by keep_attention


def _groups(layers: Layers, tokens: int, degrees: Degrees) -> int:
    """Of heads, which attention takes one after another."""
    return 4 if degrees.ulysses > 1 else len(head_groups(tokens * layers.heads * layers.head_dim, layers.key_heads))


def _token(layers: Layers, tokens: int, degrees: Degrees, itemsize: int) -> _Token:
    q, kv = (heads * layers.head_dim * itemsize for heads in (layers.heads, 2 * layers.key_heads))
    lse, shared_kv = layers.heads * FP32, kv * max(1, degrees.ulysses // layers.key_heads)
    saves_a_block = degrees.ring > 1 and (degrees.ulysses > 1 or _groups(layers, tokens, degrees) == 1)
    exchanged = shared_kv * saves_a_block + (q + lse + shared_kv - kv) * (degrees.ulysses > 1)
    kept = q + lse + exchanged + (q + kv) * (degrees.ulysses > 1)
    return _Token(
        layers.hidden * (FP32 if layers.fp32_residual else itemsize), q, kv, layers.mlp * itemsize, exchanged, kept
    )


def host_bytes(layers: Layers, tokens: int, degrees: Degrees, keep_attention: bool, itemsize: int) -> int:
    """What `offload` moves under checkpointing, for a rank with that many tokens."""
    token = _token(layers, tokens, degrees, itemsize)
    return tokens * (layers.depth * (token.hidden + token.kept * keep_attention) + token.hidden)


def activation_bytes(
    layers: Layers, vocabulary: int, tokens: int, degrees: Degrees, choices: Choices, itemsize: int
) -> int:
    """The device's peak above the weights, their gradients and the optimizer's state."""
    hidden, q, kv, mlp, exchanged, kept = _token(layers, tokens, degrees, itemsize)
    wide = layers.hidden * FP32
    sliced = choices.mlp_slice is not None and choices.mlp_slice < tokens
    # What a layer saves. A stock norm saves its input in fp32, and the result before the weight.
    norm = hidden if choices.fused or sliced else wide + hidden
    to_attention = norm + hidden + 2 * q + kv + exchanged
    in_mlp = mlp * (3 if choices.fused else 4)
    layer = to_attention + norm + hidden + in_mlp * (not sliced)

    # The last layer's backward pass, with the gradient that came in: in the MLP, and then in attention.
    mlp_gradients = mlp * (1 if choices.fused else 2)
    at_mlp = tokens * (layer + hidden + (hidden if sliced else mlp_gradients))
    at_mlp += (choices.mlp_slice or 0) * (in_mlp + mlp_gradients) * sliced
    groups = _groups(layers, tokens, degrees)
    sums = (q + kv * 3 * (degrees.ring > 1)) * FP32 // itemsize + (q + kv) * (groups > 1)
    at_attention = tokens * (to_attention + hidden + 2 * q + kv + sums // groups)

    saved = hidden + kept * choices.keep_attention if choices.checkpointing else layer
    if choices.offload:
        ahead = min(WINDOW_BYTES, WINDOW_TENSORS * tokens * hidden) // (tokens * hidden)
        others = all_layers = int(max(1, ahead)) * tokens * hidden
    else:
        others, all_layers = (layers.depth - 1) * tokens * saved, layers.depth * tokens * saved + tokens * norm
        others += tokens * hidden * (choices.checkpointing and norm != hidden)  # this layer's own input

    # A chunk's logits, in the model's dtype and twice in fp32; and the head's gradient, before and after its scaling.
    head = vocabulary * layers.hidden * itemsize
    logits = min(GPU_CHUNK_TOKENS, -(-tokens // FEWEST_CHUNKS)) * vocabulary * (itemsize + 2 * FP32)
    at_loss = all_layers + 2 * tokens * hidden + head + max(logits, head + tokens * hidden)
    rope = 2 * tokens * layers.head_dim * itemsize
    return rope + max(others + max(at_mlp, at_attention), at_loss)
