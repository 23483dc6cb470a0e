// Plans and launches the backward pass.
#pragma once

#include "driver.h"
#include "schedule.h"

namespace ra::hopper {

// The query state, and the kernels that make and finish it.
class QuerySide {
 public:
  explicit QuerySide(const ra_backward_args& args)
      : args_(args), block_(args.block), tiles_(kTiles[tiles_index(block_)]) {
    const int queries = tiles_.backward.queries;
    state_.tiles = int(ceil_div<int64_t>(block_.queries, queries));
    require_within("the number of tiles", tile_count(), 1, kMaxItems);
    Arena memory(args.query_state);
    state_.dq = memory.take<float>(tile_count() * queries * tiles_.head_dim);
    state_.statistics = memory.take<float>(tile_count() * queries * 2);
    state_.claimed = memory.take<uint32_t>(1);
    state_.progress = memory.take<uint32_t>(1);
    bytes_ = memory.bytes();
  }

  const QueryState& state() const { return state_; }
  int64_t bytes() const { return bytes_; }
  int64_t tile_count() const { return block_.batch * block_.heads * state_.tiles; }

  void start() const {
    const StartParams params = {sizes_of(block_), state_, args_.out, args_.dout, args_.lse, args_.dlse, args_.delta};
    Launcher(block_).launch(Kernel::kStartBackward, tile_count(), kPassThreads, 0, &params);
  }

  void finish() const {
    const FinishParams params = {sizes_of(block_), state_, args_.dq, float(block_.scores.scale)};
    const int shared_bytes = tiles_.backward.queries * (tiles_.head_dim + kFinishPadding) * kElementBytes;
    Launcher(block_).launch(Kernel::kFinishBackward, tile_count(), kPassThreads, shared_bytes, &params);
  }

 private:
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
        tiles_(kTiles[tiles_index(block_)]),
        multiprocessors_(usable_multiprocessors(multiprocessors(block_), args.dk)),
        query_side_(args) {
    choose_schedule();
    Arena scratch(block_.scratch);
    if (args.deterministic) dq_turns_ = scratch.take<uint32_t>(query_side_.tile_count());
    if (order_.parts > 1) parts_ = scratch.take<float>(2 * order_.parts * key_elements());
    scratch_bytes_ = scratch.bytes();
  }

  int64_t scratch_bytes() const { return scratch_bytes_; }

  void run() const {
    const Launcher launcher(block_);
    if (dq_turns_) launcher.clear(dq_turns_, query_side_.tile_count());
    if (order_.parts == 1) return differentiate(launcher, args_.dk, args_.dv);

    const auto like_keys = [&](float* data) {
      return contiguous_floats(data, block_.keys, block_.key_heads, block_.head_dim);
    };
    differentiate(launcher, like_keys(parts_), like_keys(parts_ + order_.parts * key_elements()));
    const SumParams params = {parts_, args_.dk, args_.dv, key_elements(), int(order_.parts)};
    const int64_t work_groups = ceil_div<int64_t>(key_elements(), kPassThreads * kVectorElements);
    launcher.launch(Kernel::kSumParts, work_groups, kPassThreads, 0, &params);
  }

 private:
  int64_t key_elements() const { return block_.batch * block_.keys * block_.key_heads * block_.head_dim; }

  // Few keys do better with each key tile's queries split among work-groups.
  void choose_schedule() {
    const BackwardTile& tile = tiles_.backward;
    const int64_t streams = block_.batch * block_.key_heads, key_tiles = ceil_div<int64_t>(block_.keys, tile.keys);
    const Reach reach = reach_of(args_.queries_of_key, block_.keys, block_.queries, tile.keys);
    const double operations = 10. * std::min(block_.group, block_.heads) * tile.queries * tile.keys * tiles_.head_dim;
    const Workload work = {streams * key_tiles, ceil_div<int64_t>(reach.columns, tile.queries),
                           operations * kOperationTime, reach.even, 2 * key_elements()};
    order_ = order_of(streams, 1, key_tiles, fastest_split(work, multiprocessors_).parts, multiprocessors_);
    order_.claimed = query_side_.state().claimed;
  }

  void differentiate(const Launcher& launcher, const ra_tensor& dk, const ra_tensor& dv) const {
    const BackwardTile& tile = tiles_.backward;
    const BackwardParams params = {/*q=*/launcher.map(block_.q, block_.queries, block_.heads, tile.queries),
                                   /*k=*/launcher.map(block_.k, block_.keys, block_.key_heads, tile.keys),
                                   /*v=*/launcher.map(block_.v, block_.keys, block_.key_heads, tile.keys),
                                   /*dout=*/launcher.map(args_.dout, block_.queries, block_.heads, tile.queries),
                                   /*sizes=*/sizes_of(block_),
                                   /*head_groups=*/HeadGroups(block_),
                                   /*queries_of_key=*/Intervals(args_.queries_of_key, block_.keys, block_.queries),
                                   /*rules=*/rules_of(block_),
                                   /*state=*/query_side_.state(),
                                   /*order=*/order_,
                                   /*dk=*/dk,
                                   /*dv=*/dv,
                                   /*scale=*/float(block_.scores.scale),
                                   /*dq_turns=*/dq_turns_};
    launcher.launch(Kernel::kBackward, work_groups_for(order_, multiprocessors_), tile.kThreads, kSharedBytes, &params);
  }

  const ra_backward_args& args_;
  const ra_block& block_;
  const Tiles& tiles_;
  const int multiprocessors_;
  const QuerySide query_side_;
  WorkOrder order_;
  uint32_t* dq_turns_ = nullptr;
  float* parts_ = nullptr;
  int64_t scratch_bytes_;
};

}  // namespace ra::hopper
