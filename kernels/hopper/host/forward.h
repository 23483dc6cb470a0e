// Plans and launches the forward pass.
#pragma once

#include <numeric>

#include "schedule.h"

namespace ra::hopper {

// Query heads that share a KV head share a tile, so that few queries still fill it and the keys are read once.
struct RowPacking {
  int groups, heads, queries;
  int64_t streams_per_kv_head, tiles;

  // A tile's queries must lie within one of a tile mask's.
  static RowPacking densest(const ra_block& block, int groups, bool masked) {
    const int sharing = int(std::min(block.group, block.heads)), rows = groups * kGroupRows;
    const auto with = [&](int heads) {
      int queries = std::min(rows / heads, masked ? kMaskTile : rows);
      while (masked && kMaskTile % queries) --queries;
      return RowPacking{groups, heads, queries, ceil_div(sharing, heads), ceil_div<int64_t>(block.queries, queries)};
    };
    const RowPacking exact = with(std::gcd(sharing, rows)), all = with(std::min(sharing, rows));
    return all.items_per_kv_head() < exact.items_per_kv_head() ? all : exact;
  }

  int64_t items_per_kv_head() const { return streams_per_kv_head * tiles; }
};

class ForwardLaunch {
 public:
  explicit ForwardLaunch(const ra_forward_args& args)
      : args_(args),
        block_(args.block),
        tiles_(tiles_for(block_, args.key_tiles.starts ? Kind::kMasked
                                 : is_short(args)      ? Kind::kShort
                                                       : Kind::kPlain)),
        multiprocessors_(usable_multiprocessors(block_)) {
    choose_schedule();
    Arena scratch(block_.scratch);
    if (int(order_.items) > multiprocessors_ / cluster_) order_.claimed = scratch.take<uint32_t>(1);
    if (order_.parts > 1) {
      part_out_ = scratch.take<float>(order_.parts * rows() * block_.value_dim);
      part_lse_ = scratch.take<float>(order_.parts * rows());
    }
    scratch_bytes_ = scratch.bytes();
  }

  int64_t scratch_bytes() const { return scratch_bytes_; }

  void run() const {
    const Launcher launcher(block_, tiles_);
    const RunningState state = {args_.previous, args_.out, args_.lse, block_.scores.sinks};
    if (order_.claimed) launcher.clear(order_.claimed, 1);
    if (order_.parts == 1) return attend(launcher, state);

    attend(launcher,
           {{}, contiguous_floats(part_out_, block_.queries, block_.heads, block_.value_dim), part_lse_, nullptr});
    const MergeParams params = {sizes_of(block_), state, part_out_, part_lse_, int(order_.parts)};
    const int64_t rows_at_once = kPassThreads / lanes_per_row(tiles_.value_dim);
    launcher.launch(Kernel::kMergeParts, ceil_div(rows(), rows_at_once), kPassThreads, 0, &params);
  }

 private:
  // Few rows leave a third warp group nothing to do, or the last wave of large tiles half empty. Few keys make an item
  // mostly the merge with its earlier state, for which two groups have the registers to load both rows at once.
  static bool is_short(const ra_forward_args& args) {
    const ra_block& block = args.block;
    const int64_t rows_of_a_wave = multiprocessors(block) * tiles_for(block, Kind::kPlain).forward.rows();
    return block.queries * block.group <= kFewRowsForward ||
           block.batch * block.queries * block.heads < kEnoughWaves * rows_of_a_wave ||
           (args.previous.data && typical_keys(block) <= kFewKeysForward);
  }

  bool masked() const { return is_masked(tiles_.kind); }
  int64_t rows() const { return block_.batch * block_.queries * block_.heads; }

  // Few rows do better with fewer warp groups, and with the keys split among work-groups.
  void choose_schedule() {
    constexpr double kExposedSoftmax = 1.25;  // a lone warp group has no other to hide behind
    const ForwardTile& tile = tiles_.forward;
    const int64_t key_streams = block_.batch * block_.kv_heads;
    Split best = {1, kInfinity};
    for (int groups = tile.groups; groups > 0; --groups) {
      const RowPacking packing = RowPacking::densest(block_, groups, masked());
      const Extent extent = masked() ? extent_of_lists(args_, block_.queries, block_.keys)
                                     : extent_of(block_.keys_of_query, block_.queries, block_.keys, packing.queries);
      const double operations = 2. * groups * kGroupRows * tile.keys * (tiles_.head_dim + tiles_.value_dim);
      const Workload work = {key_streams * packing.items_per_kv_head(), ceil_div<int64_t>(extent.columns, tile.keys),
                             operations * kOperationTime * (groups == 1 ? kExposedSoftmax : 1), extent.even,
                             rows() * block_.value_dim};
      const Split split = fastest_split(work, multiprocessors_);
      if (split.time < best.time) best = split, packing_ = packing;
      if (work.items >= kEnoughWaves * multiprocessors_ && packing.tiles > 1) break;
    }
    cluster_ = best.parts == 1 && multicast_pays() ? kClusterSize : 1;
    // The streams of a KV head read the same keys, and stay in one section.
    const int64_t tiles = tiles_of_clusters(), sharing = packing_.streams_per_kv_head;
    const int64_t section =
        round_up(ceil_div<int64_t>(kEnoughWaves * multiprocessors_ / cluster_, tiles * best.parts), sharing);
    order_ = order_of(key_streams * sharing, tiles, best.parts, section, section);
  }

  // Each of a tile mask's tiles has as many.
  int64_t tiles_of_clusters() const {
    const int64_t tiles = ceil_div<int64_t>(packing_.tiles, cluster_);
    const int64_t per_list = kMaskTile / (packing_.queries * cluster_);
    return masked() && tiles > per_list ? round_up(tiles, per_list) : tiles;
  }

  // A cluster's tiles all run for the keys that any of them sees, and it ends when its last item does.
  bool multicast_pays() const {
    constexpr int kKeysPerQuery = 80, kTilesPerStream = 8;
    if (masked() && packing_.queries * kClusterSize > kMaskTile) return false;
    return !is_general(tiles_.kind) && packing_.tiles >= kTilesPerStream && multiprocessors_ >= kClusterSize &&
           typical_keys(args_) >= kKeysPerQuery * packing_.queries;
  }

  void attend(const Launcher& launcher, const RunningState& state) const {
    const ForwardTile& tile = tiles_.forward;
    const bool in_place = state.previous.data == state.out.data;
    const bool rows_alike =
        block_.batch == 1 || (masked() ? args_.key_tiles.batch_stride : block_.keys_of_query.batch_stride) == 0;
    const ForwardParams params = {
        /*q=*/launcher.map(block_.q, block_.queries, block_.heads, block_.head_dim, packing_.queries, packing_.heads),
        /*k=*/launcher.map(block_.k, block_.keys, block_.kv_heads, block_.head_dim, tile.keys / cluster_),
        /*v=*/launcher.map(block_.v, block_.keys, block_.kv_heads, block_.value_dim, tile.keys / cluster_),
        /*sizes=*/sizes_of(block_),
        /*head_groups=*/HeadGroups(block_),
        /*keys_of_query=*/Intervals(block_.keys_of_query, block_.queries, block_.keys),
        /*rules=*/ScoreRules(block_),
        /*state=*/state,
        /*order=*/order_,
        /*tile_queries=*/packing_.queries,
        /*tile_heads=*/packing_.heads,
        /*streams_per_kv_head=*/int(packing_.streams_per_kv_head),
        /*active_groups=*/packing_.groups,
        /*in_place=*/in_place,
        /*skips_runs=*/in_place && order_.claimed && rows_alike,
        /*cluster=*/cluster_,
        /*keys_read_once=*/packing_.items_per_kv_head() == 1,
        /*key_tiles=*/TileLists(args_.schedule, args_.key_tiles, block_.queries, block_.keys)};
    launcher.launch(Kernel::kForward, work_groups_for(order_, multiprocessors_, cluster_), tile.threads(), kSharedBytes,
                    &params, cluster_);
  }

  const ra_forward_args& args_;
  const ra_block& block_;
  const Tiles& tiles_;
  const int multiprocessors_;
  RowPacking packing_;
  int cluster_;
  WorkOrder order_;
  float *part_out_ = nullptr, *part_lse_ = nullptr;
  int64_t scratch_bytes_;
};

}  // namespace ra::hopper
