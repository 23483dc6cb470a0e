// How the backward kernel shares a tile among its two consumer warp groups, and its shared memory.
#pragma once

#include "rows.h"
#include "scheduler.h"

namespace ra::hopper::backward {

constexpr int kGroups = BackwardTile::kGroups, kKeys = kBackward.keys, kQueries = kBackward.queries;
constexpr int kConsumerWarps = BackwardTile::kWarps, kConsumerThreads = kGroups * kGroupThreads;

// Wide heads leave a group no registers for both dk and dv of 64 keys, and have consumers of their own.
constexpr int kGroupKeys = kKeys / kGroups;
constexpr bool kWide = kBackward.wide();

// dq is computed transposed, in pieces of 64 columns. QueryState::dq holds a chunk of queries as it lies in the
// registers: [64 columns, thread, 4].
constexpr int kChunkVectors = kChunk * kHeadDim / 4;

// Additions straight from registers hold up every later access to shared memory until they have left the
// multiprocessor, at 32 bytes a cycle. So where there is room, a tile's first chunks are staged for TMA instead.
constexpr int kStagedChunks = kBackward.staged_queries / kChunk;

template <int kPieceQueries>
struct DqPiece : Accumulator<kPieceQueries> {
  // Adds it to the tile at `state_index`. In the order of the registers, a warp's additions are contiguous.
  RA_INLINE void add_to(const QueryState& state, uint32_t state_index, int first_query, int first_column,
                        Floats4* staging) {
    static_assert(kPieceQueries == kQueries || kStagedChunks == 0);
    const uint32_t vector = first_column / kGroupRows * kGroupThreads + thread_index() % kGroupThreads;
    const uint32_t first = first_query / kChunk * kChunkVectors + vector;
    Floats4* target = reinterpret_cast<Floats4*>(state.dq) + uint64_t(state_index) * kChunkVectors + first;
    this->pin();
    if (kHeadDim % kGroupRows && vector >= kChunkVectors) return;
    RA_UNROLL for (int chunk = 0; chunk < kPieceQueries / kChunk; ++chunk) {
      const float* values = this->values + 4 * chunk;
      const Floats4 four = {values[0], values[1], values[2], values[3]};
      if (chunk < kStagedChunks)
        staging[first + chunk * kChunkVectors] = four;
      else
        ptx::add_four(target + chunk * kChunkVectors, four);
    }
  }
};

// For wide heads each group has whole panels of dq, and a DqWriter of its own.
constexpr int kDqWriters = kWide ? kGroups : 1;
RA_INLINE constexpr Range dq_panels(int group) {
  constexpr int kPanels = kHeadDim / kGroupRows;
  return {group * kPanels / kGroups, (group + 1) * kPanels / kGroups};
}

// Whether DqWriters run. Consumers then wait for theirs before they add a step's dq, and report to it afterwards.
RA_INLINE bool has_dq_writer(const BackwardParams& params) { return kStagedChunks > 0 || params.dq_semaphores; }

struct ChunkStatistics {
  float lse_log2[kChunk], delta[kChunk];
};
using Statistics = ChunkStatistics[kQueries / kChunk];

// A step's part of a tile mask's pattern, by the scores' rows.
constexpr int kScoreRows = kWide ? kQueries : kKeys;
using StepBits = uint32_t[kMasked ? kScoreRows : 1][kMaskWords];
constexpr int kItemsPerList = kMaskTile / kKeys;

constexpr int kNoSlot = -1;

// One tile of keys against the query tiles that see it, for every head of its KV head. Each of these is a step.
// Under a tile mask a query tile is known by its place in the lists, and TileLists has its queries.
struct Item {
  int steps;
  uint32_t number;  // among the work-group's items, for the producer, which has no register to keep it in
  uint32_t index;   // in the order
  int batch, part, first_key, kv_head;
  int last_tile;           // of queries: the steps take every `parts`th one, from the last down
  uint32_t inverse_heads;  // (2^32 - 1) / heads
  uint32_t phase;          // see Step
  uint32_t gap_at, gap;    // after so many steps, so many are left out
  // A piece of an item has only some of its steps. The pieces' dk and dv meet in a slot; see backward_pieces.h.
  uint32_t first_step, all_steps;
  int slot;
  Range heads, unmasked;
  Range tiles_of_predecessor;  // in the deterministic mode: the query tiles that the key tile before this one adds to
};

// Walks through an item's steps, which count from the last tile of queries down, with the heads varying fastest.
//
// Work-groups that start at different times would trail each other, too far apart for L2 to hold q, dout and dq between
// them. So each starts at the step that, modulo a period, its stream's first item has reached by a clock that all
// share, and they travel in packs. The steps that it passed over are then taken in the same way, with a shorter period.
class Step {
 public:
  static constexpr int kFewSteps = 16;  // work-groups that start together stay together for so long

  RA_INLINE Step(const BackwardParams& params, const Item& item)
      : end_(item.steps), index_(first_before_end(params, item)) {}

  struct Place {
    int tile, head;
  };

  // The producer has no registers for a division.
  RA_INLINE Place place(const Item& item, const WorkOrder& order) const {
    const uint32_t heads = item.heads.end - item.heads.begin;
    uint32_t index = item.first_step + index_;
    if (!kMasked && index >= item.gap_at) index += item.gap;
    uint32_t tiles = uint64_t(index) * item.inverse_heads >> 32;
    if (index - tiles * heads >= heads) ++tiles;
    return {int(item.last_tile - tiles * order.parts), int(item.heads.begin + index - tiles * heads)};
  }

  // Returns whether there is another step.
  RA_INLINE bool advance(const BackwardParams& params, const Item& item) {
    if (++index_ < end_) return true;
    end_ = first_before_end(params, item);
    index_ = first_before_end(params, item);
    return end_ > 0;
  }

 private:
  // The steps from `end_` on are done.
  RA_INLINE uint32_t first_before_end(const BackwardParams& params, const Item& item) const {
    const uint32_t period = 1u << 31 >> __builtin_clz(end_ | 1);
    const uint32_t first = (item.phase + item.steps - end_) & (period - 1);
    return end_ > kFewSteps && !params.dq_semaphores ? first : 0;
  }

  uint32_t end_, index_;
};

RA_INLINE int first_query_of(const BackwardParams& params, int tile) {
  return kMasked ? params.query_tiles.first_column<kQueries>(tile) : tile * kQueries;
}

// What the consumer warp groups need to know about a step. They have no registers to keep count themselves.
struct alignas(kVectorBytes) StepNote {
  int first_query, head, needs_mask;
  uint32_t state_index;
};

struct Shared {
  using KeyTile = SharedTile<kKeys, kHeadDim>;
  using ValueTile = SharedTile<kKeys, kValueDim>;
  using QueryTile = SharedTile<kQueries, kHeadDim>;
  using DoutTile = SharedTile<kQueries, kValueDim>;
  using QueryPipeline = Pipeline<kBackward.stages>;
  using DoutPipeline = Pipeline<kBackward.dout_stages>;
  using GradientPipeline = Pipeline<2>;
  static_assert(kWide || kBackward.dout_stages == kBackward.stages);

  KeyTile k;
  ValueTile v;
  QueryTile q[kBackward.stages];
  DoutTile dout[kBackward.dout_stages];
  // The scores' gradients of two steps. For wide heads see WideConsumer.
  std::conditional_t<kWide, SharedTile<kKeys, kQueries>[2 + kGeneral], SharedTile<kQueries, kKeys>[2]> scores;
  Floats4 staged_dq[kStagedChunks ? kStagedChunks * kChunkVectors : 1];
  Statistics statistics[kBackward.stages];
  StepNote notes[kBackward.stages];
  Pipeline<1> keys, dq[kDqWriters];
  QueryPipeline queries;
  DoutPipeline douts;  // for wide heads. Otherwise dout comes and goes with q
  GradientPipeline gradients;
  TileScheduler<Item> items;
  alignas(kVectorBytes) uint32_t steps_counted[kConsumerWarps];  // their sum is the launch's steps
  ptx::Barrier counted, ended;
  bool slot_used;  // the work-group's own
  alignas(kVectorBytes) StepBits bits[kBackward.stages];

  // Returns at once, but ptxas moves nothing past it.
  RA_INLINE void split_block() { ended.wait(0); }

  RA_INLINE void init(bool has_writer) {
    counted.init(kConsumerWarps);
    ended.init(1);
    ended.arrive();
    slot_used = false;
    keys.init(1, kConsumerWarps);
    queries.init(1, kConsumerThreads);
    douts.init(1, kConsumerWarps);
    gradients.init(kConsumerWarps, 1);
    RA_UNROLL for (Pipeline<1>& of_writer : dq) of_writer.init(1, kConsumerWarps / kDqWriters);
    items.init(kConsumerThreads + 1 + has_writer * kDqWriters);
    ptx::fence_async_proxy();
  }
};

// What a row of a step's scores sees of their columns. Rows and columns count from the block's first.
template <int kColumns>
RA_INLINE SlotMask<kColumns> mask_of_row(const Intervals& intervals, const Shared& shared, int stage, const Item& item,
                                         int row, int first_column) {
  if constexpr (kMasked) {
    const uint32_t* words = shared.bits[stage][uint32_t(row) % kScoreRows];
    return SlotMask<kColumns>(MaskWords<kColumns>::from(words, first_column));
  } else {
    const Range seen = intervals.of_row(item.batch, row);
    return SlotMask<kColumns>(Range{seen.begin - first_column, seen.end - first_column});
  }
}

// Where an item's dk and dv go.
RA_INLINE int64_t key_offset(const BackwardParams& params, const ra_tensor& target, const Item& item, int key) {
  return row_offset(target, params.accumulate ? item.batch : item.part * params.sizes.batch + item.batch, key,
                    item.kv_head);
}

}  // namespace ra::hopper::backward
