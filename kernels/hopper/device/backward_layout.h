// How the backward kernel shares a tile among its two computing warp groups, and its shared memory.
#pragma once

#include "pipeline.h"
#include "rows.h"

namespace ra::hopper::backward {

constexpr int kGroups = BackwardTile::kGroups, kKeys = kBackward.keys, kQueries = kBackward.queries;

// dk and dv: by keys if there are enough for both groups, else by columns.
constexpr bool kSplitKeys = kKeys == kGroups * kGroupRows;
constexpr int kGroupColumns = kSplitKeys ? kHeadDim : kHeadDim / kGroups;
RA_INLINE int first_key_of(int group) { return kSplitKeys ? group * kGroupRows : 0; }
RA_INLINE int first_column_of(int group) { return kSplitKeys ? 0 : group * kGroupColumns; }

// dq is computed transposed, which leaves the number of queries free. It comes in pieces of 64 columns: by columns if
// there are enough for both groups, else by queries.
struct DqPieces {
  static constexpr bool kSplitColumns = kHeadDim >= kGroups * kGroupRows;
  static constexpr int kPerGroup = kSplitColumns ? kHeadDim / kGroupRows / kGroups : 1;
  static constexpr int kPieceQueries = kSplitColumns ? kQueries : kQueries / kGroups;
  static constexpr int kChunks = kPieceQueries / kChunk;
  static constexpr int kTileFloats = kQueries * kHeadDim;

  static RA_INLINE int first_column(int piece) { return kSplitColumns ? piece * kGroupRows : 0; }
  static RA_INLINE int first_query(int piece) { return kSplitColumns ? 0 : piece * kPieceQueries; }

  // One group's share of a tile as it lies in its registers. QueryState::dq keeps this order.
  Floats4 values[kPerGroup][kChunks][kGroupThreads];
};

struct Statistics {
  float lse_log2[kQueries], delta[kQueries];
};

// One tile of keys against the query tiles that see it, for every head of its key head. Each of these is a step.
struct Item {
  int steps;
  int batch, part, first_key, key_head;
  // Query tiles run from the last down, so that under a causal mask all items of a head start on the same data.
  int last_tile;
  Range heads, unmasked;
  Range tiles_of_predecessor;  // in the deterministic mode: the query tiles that the key tile before this one adds to
};

struct Step {
  int tile, head;

  RA_INLINE explicit Step(const Item& item) : tile(item.last_tile), head(item.heads.begin) {}
  RA_INLINE void advance(const Item& item, int parts) {
    if (++head < item.heads.end) return;
    head = item.heads.begin;
    tile -= parts;
  }
};

// What the computing groups need to know about a step. They have no registers to keep count themselves.
struct StepNote {
  int first_query, head, needs_mask;
};

struct Shared {
  using KeyTile = SharedTile<kKeys, kHeadDim>;
  using QueryTile = SharedTile<kQueries, kHeadDim>;
  using QueryPipeline = Pipeline<kBackward.stages>;
  using GradientPipeline = Pipeline<2>;

  KeyTile k, v;
  QueryTile q[kBackward.stages], dout[kBackward.stages];
  SharedTile<kQueries, kKeys> score_gradients[2];
  DqPieces dq[kGroups];
  Statistics statistics[kBackward.stages];
  StepNote notes[kBackward.stages];
  Pipeline<1> keys, dq_ready[kGroups];
  QueryPipeline queries;
  GradientPipeline gradients;
  Mailbox<Item> items;

  RA_INLINE void init() {
    constexpr int kComputingWarps = kGroups * kGroupWarps;
    keys.init(1, kComputingWarps);
    queries.init(1, kComputingWarps);
    gradients.init(kComputingWarps, 1);
    RA_UNROLL for (auto& pipeline : dq_ready) pipeline.init(kGroupWarps, 1);
    items.init(kComputingWarps + kGroups + 1);
    ptx::publish_shared();
  }
};

}  // namespace ra::hopper::backward
