// The forward kernel. A work-group keeps one tile of queries and its output, while tiles of keys and values stream
// past. Each consumer warp group takes a tile's softmax while the tile before it is multiplied with its values.
#pragma once

#include <type_traits>

#include "forward_epilogue.h"
#include "forward_mask.h"
#include "scores.h"

namespace ra::hopper::forward {

class Consumer {
 public:
  RA_INLINE Consumer(const ForwardParams& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group), ping_pong_(group, params.active_groups) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      const int steps = uniform(item.steps);
      if (steps == kNoMoreItems) return;
      Output out;
      out.clear();
      OnlineSoftmax softmax;
      if (steps > 0)
        attend(item, steps, softmax, out);
      else
        finish(item, softmax, out, [] {});
      shared_.items.release(received);
    }
  }

 private:
  using Output = Accumulator<kValueDim>;
  using Weights = RegisterOperand<kForward.keys>;

  RA_INLINE void attend(const Item& item, int steps, OnlineSoftmax& softmax, Output& out) {
    begin_rows(item);
    Weights weights;
    int step = 1;
    // In two branches: within one, ptxas would put off the first softmax until the second step's products, and spill.
    by_first_width(
        item, [&](auto keys) RA_LAMBDA { take_first_step<keys>(softmax, weights); },
        [&]() RA_LAMBDA { take_first_step<kForward.keys>(softmax, weights); });
    by_first_width(item, [&](auto keys) RA_LAMBDA { take_step<keys>(softmax, weights, out), ++step; }, [] {});
    RA_NO_UNROLL for (; step < steps; ++step) take_step<kForward.keys>(softmax, weights, out);

    shared_.queries.release_as_warp(query_use_++);
    start_output<kForward.keys>(key_use_, weights, out);
    finish(item, softmax, out, [&]() RA_LAMBDA {
      ptx::wgmma_wait<0>();
      out.pin();
      shared_.values.release_as_warp(key_use_++, params_.cluster);
    });
  }

  // Calls `narrow` with the width of the item's first tile as a constant, or `whole` if it has all keys.
  template <int kStarts = kForward.narrow_starts, class Narrow, class Whole>
  static RA_INLINE void by_first_width(const Item& item, Narrow narrow, Whole whole) {
    if constexpr (kStarts == 0)
      whole();
    else if (uniform(item.first_width) == kStarts * kNarrowKeys)
      narrow(std::integral_constant<int, kStarts * kNarrowKeys>());
    else
      by_first_width<kStarts - 1>(item, narrow, whole);
  }

  template <int kKeys>
  RA_INLINE void take_first_step(OnlineSoftmax& softmax, Weights& weights) {
    Accumulator<kKeys> scores;
    start_scores(key_use_, scores);
    ptx::wgmma_wait<0>();
    scores.pin();
    shared_.keys.release_as_warp(key_use_, params_.cluster);
    update_softmax(softmax, scores, true);
    weights.round_from(scores);
  }

  // Also adds the step before to the output.
  template <int kEarlierKeys>
  RA_INLINE void take_step(OnlineSoftmax& softmax, Weights& weights, Output& out) {
    Accumulator<kForward.keys> scores;
    ping_pong_.wait();
    start_scores(key_use_ + 1, scores);
    start_output<kEarlierKeys>(key_use_, weights, out);
    ping_pong_.pass();
    ptx::wgmma_wait<1>();
    scores.pin();
    shared_.keys.release_as_warp(key_use_ + 1, params_.cluster);
    update_softmax(softmax, scores, false);
    scores.pin();
    softmax.pin();
    shared_.values.split_block(key_use_);
    ptx::wgmma_wait<0>();
    out.pin();
    shared_.values.release_as_warp(key_use_++, params_.cluster);
    weights.round_from(scores);
    softmax.correct(out);
  }

  RA_INLINE void begin_rows(const Item& item) {
    mask_.begin(item);
    if (kGeneral) key_positions_ = params_.rules.key_positions_of(uniform(item.batch));
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const Row located(params_, item, group_, row);
      mask_.set_row(params_, item, row, located.query);
      if (kGeneral) rules_.set_row(params_.rules, row, item.batch, located.query, located.head);
      prefetch_state(params_, item.batch, located);
    }
    mask_.start(params_);
    shared_.queries.wait_until_full(query_use_);
  }

  template <int kKeys>
  RA_INLINE void start_scores(uint32_t use, Accumulator<kKeys>& scores) {
    const auto keys = shared_.k[Shared::KeyPipeline::stage(use)].rows_from(0);
    shared_.keys.wait_until_full(use);
    scores.reserve();
    ptx::wgmma_fence();
    mma<kHeadDim>(scores, shared_.q.rows_from(group_ * kGroupRows), keys, Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  template <int kKeys>
  RA_INLINE void start_output(uint32_t use, const Weights& weights, Output& out) {
    shared_.values.wait_until_full(use);
    out.pin();
    ptx::wgmma_fence();
    mma<kKeys>(out, weights, shared_.v[Shared::KeyPipeline::stage(use)].columns_from(0), Sum::kAdd);
    ptx::wgmma_commit();
  }

  template <int kKeys>
  RA_INLINE void update_softmax(OnlineSoftmax& softmax, Accumulator<kKeys>& scores, bool is_first) {
    const ScoreRules& rules = params_.rules;
    const Positions positions = {key_positions_, mask_.key(), params_.sizes.keys};
    if (kGeneral) rules_.score(rules, positions, scores, [](int, float) {});
    mask_.apply(params_, scores);
    softmax.update(scores, kGeneral ? 1 : rules.scale_log2, is_first);
    if (kGeneral) rules_.drop(rules, positions, scores);
  }

  // `out` is ready after `wait()`.
  template <class Wait>
  RA_INLINE void finish(const Item& item, const OnlineSoftmax& softmax, Output& out, Wait wait) const {
    if constexpr (kValueDim <= (kForward.groups == 2 ? 128 : 96)) {
      const RowResult first(params_, item, group_, 0, softmax), second(params_, item, group_, 1, softmax);
      wait();
      first.merge_and_store(out);
      second.merge_and_store(out);
    } else {  // there are registers for one row only
      wait();
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        RowResult(params_, item, group_, row, softmax).merge_and_store(out);
      }
    }
  }

  const ForwardParams& params_;
  Shared& shared_;
  const int group_;
  const PingPong ping_pong_;
  uint32_t query_use_ = 0, key_use_ = 0;
  // Of the current item:
  Mask mask_;
  QueryRules rules_;
  const int32_t* key_positions_;
};

// `maps` is where TMA finds `params`.
RA_INLINE void run(const ForwardParams& params, const ForwardParams* maps) {
  constexpr int kProducerRegisters = kForward.groups == 2 ? 40 : 32;
  using Registers = RegisterShares<kForward.groups, kProducerRegisters>;
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    ptx::prefetch_map(&maps->k);
    ptx::prefetch_map(&maps->q);
    ptx::prefetch_map(&maps->v);
    ptx::check_shared_start();
    shared.init(params.active_groups * kGroupWarps, params.cluster);
  }
  if (params.cluster > 1)
    ptx::sync_cluster();
  else
    sync_work_group();
  if (thread_index() == 2 * kWarpSize) prefetch_only_item(params, maps);
  ptx::wait_for_prior_grid();
  const int warp = uniform(thread_index() / kWarpSize), group = warp / kGroupWarps - 1;
  if (group < 0) {
    Registers::take_for_producer();
    if (warp == 0) {
      if (ptx::elect()) Producer(params, maps, shared).run();
    } else if (warp == 1) {
      if (ptx::elect()) shared.items.serve(params, params.cluster);
    }
  } else {
    Registers::take_for_consumer();
    if (group < params.active_groups) Consumer(params, shared, group).run();
  }
}

}  // namespace ra::hopper::forward
