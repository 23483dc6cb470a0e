// Plans and launches the backward pass.
#pragma once

#include "schedule.h"

namespace ra::hopper {

// The query state, and the kernels that make and finish it.
class QuerySide {
 public:
  explicit QuerySide(const ra_backward_args& args)
      : args_(args), block_(args.block), tiles_(tiles_for(block_, Kind::kPlain)) {
    // Room for whole tiles of every size that a block may be run with. The short ones divide a mask's.
    const int64_t in_mask_tiles = round_up<int64_t>(block_.queries, kMaskTile);
    state_.chunks = int(round_up<int64_t>(in_mask_tiles, tiles_.backward.queries) / kChunk);
    require_within("the number of tiles", chunk_count(), 1, kMaxItems);
    Arena memory(args.query_state);
    state_.dq = memory.take<float>(chunk_count() * kChunk * tiles_.head_dim);
    state_.statistics = memory.take<float>(chunk_count() * kChunk * 2);
    state_.board = memory.take<WorkBoard>(1);
    bytes_ = memory.bytes();
  }

  const QueryState& state() const { return state_; }
  int64_t bytes() const { return bytes_; }
  int64_t chunk_count() const { return block_.batch * block_.heads * state_.chunks; }

  void start() const {
    const StartParams params = {sizes_of(block_), state_, args_.out, args_.dout, args_.lse, args_.dlse, args_.delta};
    Launcher(block_, tiles_).launch(Kernel::kStartBackward, tile_count(), kPassThreads, 0, &params);
  }

  void finish() const {
    const FinishParams params = {sizes_of(block_), state_, args_.dq, float(block_.scores.scale)};
    const int shared_bytes = tiles_.backward.queries * (tiles_.head_dim + kFinishPadding) * kElementBytes;
    Launcher(block_, tiles_).launch(Kernel::kFinishBackward, tile_count(), kPassThreads, shared_bytes, &params);
  }

 private:
  int64_t tile_count() const { return chunk_count() * kChunk / tiles_.backward.queries; }

  const ra_backward_args& args_;
  const ra_block& block_;
  const Tiles& tiles_;
  QueryState state_;
  int64_t bytes_;
};

class BackwardLaunch {
 public:
  explicit BackwardLaunch(const ra_backward_args& args)
      : args_(args),
        block_(args.block),
        tiles_(tiles_for(block_, args.key_tiles.starts ? Kind::kMasked
                                 : has_few_keys()      ? Kind::kShort
                                                       : Kind::kPlain)),
        multiprocessors_(usable_multiprocessors(block_)),
        query_side_(args) {
    choose_schedule();
    Arena scratch(block_.scratch);
    if (args.deterministic) dq_semaphores_ = scratch.take<uint32_t>(query_side_.chunk_count());
    if (order_.parts > 1) parts_ = scratch.take<float>(order_.parts * (dk_elements() + dv_elements()));
    if (cuts_items_ && !args.accumulate)
      piece_sums_ = scratch.take<float>(multiprocessors_ * tiles_.backward.keys * (tiles_.head_dim + tiles_.value_dim));
    scratch_bytes_ = scratch.bytes();
  }

  int64_t scratch_bytes() const { return scratch_bytes_; }

  void run() const {
    const Launcher launcher(block_, tiles_);
    if (dq_semaphores_) launcher.clear(dq_semaphores_, query_side_.chunk_count());
    if (order_.parts == 1) return differentiate(launcher, args_.dk, args_.dv, args_.accumulate);

    float *dk_parts = parts_, *dv_parts = parts_ + order_.parts * dk_elements();
    differentiate(launcher, contiguous_floats(dk_parts, block_.keys, block_.kv_heads, block_.head_dim),
                  contiguous_floats(dv_parts, block_.keys, block_.kv_heads, block_.value_dim), false);
    const SumParams params = {{dk_parts, args_.dk, dk_elements()},
                              {dv_parts, args_.dv, dv_elements()},
                              int(order_.parts),
                              args_.accumulate != 0};
    const int64_t work_groups =
        ceil_div<int64_t>(std::max(dk_elements(), dv_elements()), kPassThreads * kVectorElements);
    launcher.launch(Kernel::kSumParts, work_groups, kPassThreads, 0, &params);
  }

 private:
  bool has_few_keys() const { return typical_keys(args_) <= kFewKeysBackward; }
  bool masked() const { return is_masked(tiles_.kind); }
  // The host cannot tell how long each item is.
  bool irregular() const { return masked() || args_.queries_of_key.lo; }
  int64_t dk_elements() const { return block_.batch * block_.keys * block_.kv_heads * block_.head_dim; }
  int64_t dv_elements() const { return block_.batch * block_.keys * block_.kv_heads * block_.value_dim; }

  // Work-groups cut items as they go, in an order that differs from run to run. In the deterministic mode, few keys
  // have each tile's queries split into fixed parts instead.
  void choose_schedule() {
    const BackwardTile& tile = tiles_.backward;
    const int64_t streams = block_.batch * block_.kv_heads;
    // Under a tile mask even keys past the end take their turns at dq.
    const int64_t key_tiles = ceil_div<int64_t>(round_up<int64_t>(block_.keys, masked() ? kMaskTile : 1), tile.keys);
    const Extent extent = masked() ? extent_of_lists(args_, block_.keys, block_.queries)
                                   : extent_of(args_.queries_of_key, block_.keys, block_.queries, tile.keys);
    const double operations = (6. * tiles_.head_dim + 4. * tiles_.value_dim) * std::min(block_.group, block_.heads) *
                              tile.queries * tile.keys;
    const Workload work = {streams * key_tiles, ceil_div<int64_t>(extent.columns, tile.queries),
                           operations * kOperationTime, extent.even, dk_elements() + dv_elements()};
    const bool waits_for_host = estimate_time(work, 1, multiprocessors_) < kHostTime;
    const int parts = args_.deterministic && !waits_for_host ? fastest_split(work, multiprocessors_).parts : 1;
    cuts_items_ = !args_.deterministic && !waits_for_host && multiprocessors_ <= WorkBoard::kSlots &&
                  work.steps * std::min(block_.group, block_.heads) >= 2 * kFewestSteps;

    order_ = cuts_items_ ? order_with_cuts(streams, key_tiles)
                         : order_without_cuts(streams, key_tiles, parts, extent.columns < block_.queries / 2);
  }

  // The fewer streams run at once, the more work-groups share each tile of queries in L2. A table's longest items
  // should not start last, though, and so its streams take turns in small sections. Lists with gaps let work-groups
  // drift apart, and then L2 has room for only one stream of many or wide heads.
  WorkOrder order_with_cuts(int64_t streams, int64_t key_tiles) const {
    constexpr int kFewHeads = 4;
    const bool fills_l2 = masked() && (tiles_.backward.wide() || std::min(block_.group, block_.heads) > kFewHeads);
    const int section = !irregular() || fills_l2 ? 1 : has_few_keys() ? 2 : 4;
    return order_of(streams, key_tiles, 1, section, section);
  }

  // With more than kFewStreams at once the memory cannot keep up. The last section must also even out the load, and so
  // must every one with documents or a window.
  WorkOrder order_without_cuts(int64_t streams, int64_t key_tiles, int parts, bool windowed) const {
    constexpr int kSectionWaves = 2, kFewStreams = 8;
    const auto streams_in = [&](int64_t waves) {
      return std::max<int64_t>(windowed || irregular() ? kFewStreams : 1,
                               (waves * multiprocessors_ + key_tiles * parts / 2) / (key_tiles * parts));
    };
    const int64_t section = streams_in(kSectionWaves);
    return order_of(streams, key_tiles, parts, section, clamp<int64_t>(kFewStreams, section, streams_in(kEnoughWaves)));
  }

  void differentiate(const Launcher& launcher, const ra_tensor& dk, const ra_tensor& dv, bool accumulate) const {
    const BackwardTile& tile = tiles_.backward;
    const bool reorders = tile.keys == RA_KEY_CHUNK && !args_.deterministic;
    const ra_tile_mask& by_rows_of_scores = tile.wide() ? args_.key_tiles : args_.query_tiles;
    const BackwardParams params = {
        /*q=*/launcher.map(block_.q, block_.queries, block_.heads, block_.head_dim, tile.queries),
        /*k=*/launcher.map(block_.k, block_.keys, block_.kv_heads, block_.head_dim, tile.keys),
        /*v=*/launcher.map(block_.v, block_.keys, block_.kv_heads, block_.value_dim, tile.keys),
        /*dout=*/launcher.map(args_.dout, block_.queries, block_.heads, block_.value_dim, tile.queries),
        /*sizes=*/sizes_of(block_),
        /*head_groups=*/HeadGroups(block_),
        /*queries_of_key=*/Intervals(args_.queries_of_key, block_.keys, block_.queries),
        /*keys_of_query=*/Intervals(block_.keys_of_query, block_.queries, block_.keys),
        /*rules=*/ScoreRules(block_),
        /*state=*/query_side_.state(),
        /*order=*/order_,
        /*key_order=*/reorders ? args_.key_order : nullptr,
        /*dk=*/dk,
        /*dv=*/dv,
        /*accumulate=*/accumulate,
        /*cuts_items=*/cuts_items_,
        /*piece_sums=*/piece_sums_,
        /*scale=*/float(block_.scores.scale),
        /*dq_semaphores=*/dq_semaphores_,
        /*query_tiles=*/TileLists(args_.schedule, by_rows_of_scores, block_.keys, block_.queries)};
    const int work_groups = cuts_items_ ? multiprocessors_ : work_groups_for(order_, multiprocessors_);
    launcher.launch(Kernel::kBackward, work_groups, tile.kThreads, kSharedBytes, &params);
  }

  const ra_backward_args& args_;
  const ra_block& block_;
  const Tiles& tiles_;
  const int multiprocessors_;
  const QuerySide query_side_;
  WorkOrder order_;
  uint32_t* dq_semaphores_ = nullptr;
  bool cuts_items_;
  float *parts_ = nullptr, *piece_sums_ = nullptr;
  int64_t scratch_bytes_;
};

}  // namespace ra::hopper
