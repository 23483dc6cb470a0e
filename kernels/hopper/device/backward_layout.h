// How the backward kernel shares a tile among its two consumer warp groups, and its shared memory.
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
// there are enough for both groups, else by queries. QueryState::dq holds a chunk as it lies in the registers:
// [64 columns, thread, 4].
struct DqPieces {
  static constexpr bool kSplitColumns = kHeadDim >= kGroups * kGroupRows;
  static constexpr int kPerGroup = kSplitColumns ? kHeadDim / kGroupRows / kGroups : 1;
  static constexpr int kPieceQueries = kSplitColumns ? kQueries : kQueries / kGroups;
  static constexpr int kChunks = kPieceQueries / kChunk;
  static constexpr int kChunkVectors = kChunk * kHeadDim / 4;

  static RA_INLINE int first_column(int piece) { return kSplitColumns ? piece * kGroupRows : 0; }
  static RA_INLINE int first_query(int piece) { return kSplitColumns ? 0 : piece * kPieceQueries; }
  static RA_INLINE int first_vector(int piece) {
    return first_query(piece) / kChunk * kChunkVectors + first_column(piece) / kGroupRows * kGroupThreads;
  }
};

struct ChunkStatistics {
  float lse_log2[kChunk], delta[kChunk];
};
using Statistics = ChunkStatistics[kQueries / kChunk];

// One tile of keys against the query tiles that see it, for every head of its KV head. Each of these is a step.
struct Item {
  int steps;
  int batch, part, first_key, kv_head;
  int last_tile, tiles;  // of queries: every `parts`th one, from the last down
  int skipped;           // how many of them are put off to the end
  Range heads, unmasked;
  Range tiles_of_predecessor;  // in the deterministic mode: the query tiles that the key tile before this one adds to
};

class Step {
 public:
  RA_INLINE explicit Step(const Item& item) : position_(item.skipped), head_(item.heads.begin) {}

  RA_INLINE int head() const { return head_; }
  RA_INLINE int tile(const Item& item, const WorkOrder& order) const {
    return item.last_tile - position_ * order.parts;
  }
  RA_INLINE void advance(const Item& item) {
    if (++head_ < item.heads.end) return;
    head_ = item.heads.begin;
    if (++position_ == item.tiles) position_ = 0;
  }

 private:
  int position_, head_;
};

// What the consumer warp groups need to know about a step. They have no registers to keep count themselves.
struct alignas(kVectorBytes) StepNote {
  int first_query, head, needs_mask;
  uint32_t state_index;
};

struct Shared {
  using KeyTile = SharedTile<kKeys, kHeadDim>;
  using QueryTile = SharedTile<kQueries, kHeadDim>;
  using QueryPipeline = Pipeline<kBackward.stages>;
  using GradientPipeline = Pipeline<2>;

  KeyTile k, v;
  QueryTile q[kBackward.stages], dout[kBackward.stages];
  SharedTile<kQueries, kKeys> score_gradients[2];
  Statistics statistics[kBackward.stages];
  StepNote notes[kBackward.stages];
  Pipeline<1> keys, dq_semaphores;
  QueryPipeline queries;
  GradientPipeline gradients;
  TileScheduler<Item> items;

  RA_INLINE void init() {
    constexpr int kConsumerWarps = kGroups * kGroupWarps, kConsumerThreads = kGroups * kGroupThreads;
    keys.init(1, kConsumerWarps);
    queries.init(1, kConsumerThreads);
    gradients.init(kConsumerWarps, 1);
    dq_semaphores.init(1, kConsumerWarps);
    items.init(kConsumerThreads + 2);
    ptx::fence_async_proxy();
  }
};

}  // namespace ra::hopper::backward
