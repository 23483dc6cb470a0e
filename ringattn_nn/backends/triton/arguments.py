"""The kernels' arguments. Each field's annotation is its type in the compiled kernel, whatever value it gets.

Lengths, strides, head sizes and the presence of a tensor are all values at run time, so none of them makes Triton
compile anew. A pointer may be None where its flag is 0.
"""

from typing import Annotated, Any, NamedTuple

# Tiles move in vectors of 16 bytes, which needs addresses in whole vectors, and strides and head sizes in whole 8s.
ALIGNMENT_BYTES, ALIGNMENT_ELEMENTS = 16, 8
INPUT_POINTER = "*input"  # stands for a pointer to the dtype of q

# The type, and then what divides every value.
Inputs = Annotated[Any, INPUT_POINTER, ALIGNMENT_BYTES]
AlignedFloats = Annotated[Any, "*fp32", ALIGNMENT_BYTES]
Floats = Annotated[Any, "*fp32", 1]
Ints = Annotated[Any, "*i32", 1]
Longs = Annotated[Any, "*i64", 1]
AlignedInt = Annotated[Any, "i32", ALIGNMENT_ELEMENTS]
AlignedLong = Annotated[Any, "i64", ALIGNMENT_ELEMENTS]
Int = Annotated[Any, "i32", 1]
Long = Annotated[Any, "i64", 1]
Float = Annotated[Any, "fp32", 1]


class Operand(NamedTuple):
    """A `[batch, tokens, heads, dim]` tensor to read."""

    data: Inputs
    batch_stride: AlignedLong
    token_bytes: Int
    head_stride: AlignedLong
    dim: AlignedInt


class Result(NamedTuple):
    """A contiguous `[splits, batch, tokens, heads, dim]` tensor to write: in the input's dtype, or else in fp32."""

    is_narrow: Int
    narrow: Inputs
    wide: AlignedFloats
    dim: AlignedInt


class Start(NamedTuple):
    """What the online softmax starts from: the running state, the sinks, or nothing."""

    out: AlignedFloats
    lse: Floats
    has_state: Int
    sinks: Floats
    has_sinks: Int


class Lse(NamedTuple):
    """A contiguous `[splits, batch, heads, queries]` tensor."""

    data: Floats
    splits: Int  # 0 if it is absent


class Statistics(NamedTuple):
    """What the backward pass keeps of each query, as `[batch, heads, stride]`."""

    lse: AlignedFloats  # in base 2
    delta: AlignedFloats
    stride: AlignedInt


class Sums(NamedTuple):
    """dq for atomic sums: `[batch, heads, stride, width]`, padded as the statistics and the tiles are."""

    data: Floats  # not declared aligned, so that neighbouring threads add to neighbouring floats


class Bounds(NamedTuple):
    """`contract.Intervals`, or for the kernels that are `TILED`, `tile_lists.TileLists` and the mask's bits."""

    table: Ints
    has_table: Int
    batch_stride: Long
    hi_offset: Long
    lo_shift: Int
    hi_shift: Int
    columns: Int
    tiles: Ints = None
    patterns: Ints = None
    bits: Ints = None


class Rules(NamedTuple):
    """`contract.ScoreParams`, and the block's positions."""

    scale: Float
    softcap: Float
    inverse_softcap: Float  # 0 for none
    slopes: Floats
    has_slopes: Int
    slopes_batch_stride: Int
    seed: Longs
    drop_threshold: Long  # a weight whose draw is below it is dropped
    kept_scale: Float
    query_positions: Ints
    key_positions: Ints
    key_positions_batch_stride: Long


class Sizes(NamedTuple):
    batch: Int
    queries: Int
    keys: Int
    heads: Int
    kv_heads: Int
    group: Int
    first_head: Int
    accumulate: Int  # the fp32 result holds a value already, so a tile that sees nothing has nothing to write


class Message(NamedTuple):
    """A contiguous `[rows, heads, dim]` tensor, and where its rows come from in tensors of `tokens` tokens."""

    data: Inputs
    rows: Ints
    tokens: Int
    heads: Int
    dim: AlignedInt


class Groups(NamedTuple):
    """`contract.RowGroups`."""

    targets: Ints
    starts: Ints
    order: Ints
    heads: Int


class Lists(NamedTuple):
    """A contiguous `[batch, queries, length]` tensor of indices or slots."""

    data: Ints
    queries: Int
    length: Int


class Positions(NamedTuple):
    """Those of a block's keys, which rise."""

    data: Ints
    batch_stride: Long
    first_step: Int  # of a binary search: the largest power of 2 that is at most the number of keys


class Bits(NamedTuple):
    """A pattern for every tile of the queries and of `keys` keys from `first_key` on."""

    data: Ints
    first_key: Int
    keys: Int


class Piece(NamedTuple):
    """A run of a block's keys. Each query's list has them from place `cuts[index]` to `cuts[index + 1]`."""

    cuts: Ints  # `[batch, queries, count + 1]`
    index: Int
    count: Int
