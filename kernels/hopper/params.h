// What the host passes to each kernel, as its only parameter.
#pragma once

#include "../common/intervals.h"
#include "../common/scores.h"
#include "tile_lists.h"
#include "work_order.h"

namespace ra::hopper {

// The driver's description of a tensor for TMA.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

struct Sizes {
  int batch, queries, keys, heads, kv_heads, head_dim, value_dim;
};

// The softmax that a block is merged into, and where the result goes.
struct RunningState {
  ra_tensor previous, out;
  float* lse;
  const float* sinks;
};

struct ForwardParams {
  TensorMap q, k, v;
  Sizes sizes;
  HeadGroups head_groups;
  Intervals keys_of_query;
  ScoreRules rules;
  RunningState state;  // with several parts, each has its own batch rows here, and MergeParams has the real state
  WorkOrder order;
  // A tile's rows are `tile_queries` queries times `tile_heads` heads of one KV head, the heads varying fastest.
  int tile_queries, tile_heads, streams_per_kv_head;
  int active_groups;    // the consumer warp groups that have rows
  int in_place;         // `out` is `previous`, so that rows that see nothing need not be touched
  int skips_runs;       // and all batch rows see the same, so that a run of such tiles can be passed over at once
  int cluster;          // work-groups that take neighbouring tiles of queries together, and multicast keys and values
  int keys_read_once;   // as in decoding. Then they should push nothing else out of L2
  TileLists key_tiles;  // what the masked variants read in place of keys_of_query
};

struct MergeParams {
  Sizes sizes;
  RunningState state;
  const float *part_out, *part_lse;  // [parts, batch, queries, heads, value_dim] and [parts, batch, heads, queries]
  int parts;
};

// What a backward pass keeps from block to block, in chunks of 8 queries, so that it suits any tile size:
// [batch, heads, chunks].
struct QueryState {
  float* dq;          // each chunk in the order of the registers that hold it, without the softmax scale
  float* statistics;  // each chunk's lse in base 2, then its delta
  WorkBoard* board;
  int chunks;

  RA_INLINE uint32_t index(const Sizes& sizes, int batch, int head, uint32_t query) const {
    return (batch * sizes.heads + head) * chunks + query / kChunk;
  }
};

struct StartParams {
  Sizes sizes;
  QueryState state;
  ra_tensor out, dout;
  const float *lse, *dlse;
  float* delta;
};

struct BackwardParams {
  TensorMap q, k, v, dout;
  Sizes sizes;
  HeadGroups head_groups;
  Intervals queries_of_key, keys_of_query;
  ScoreRules rules;
  QueryState state;
  WorkOrder order;
  const int32_t* key_order;  // [batch, tiles]: the key tile that stands for each of the order's, or null
  ra_tensor dk, dv;
  int accumulate;  // if not, each part overwrites batch rows of its own, which SumParts adds up
  int cuts_items;
  float* piece_sums;  // dk and dv of a tile for each work-group. Null unless it cuts items and does not accumulate
  float scale;
  uint32_t* dq_semaphores;  // at each tile's first chunks of dq, by DqWriter: whose turn it is to add. Null unless
                            // deterministic
  TileLists query_tiles;    // what the masked variants read in place of the intervals. Its bits have the scores' rows
};

struct SumParams {
  struct Gradient {
    const float* parts;
    ra_tensor sum;
    int64_t elements;
  } dk, dv;
  int parts, accumulate;
};

struct FinishParams {
  Sizes sizes;
  QueryState state;
  ra_tensor dq;
  float scale;
};

}  // namespace ra::hopper
