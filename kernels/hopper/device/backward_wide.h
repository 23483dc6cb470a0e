// The backward kernel's consumers for head sizes above 128, where a warp group has registers for dk or for dv, not
// both. The first group computes the weights and dv, the second the scores' gradients and dk, and they share dq. So
// every mma covers all keys of the tile, and they take turns (ping-pong): the arithmetic of one runs beside the mma of
// the other.
//
// Keys are the columns of every accumulator: the scores' rows are queries, dk and dv are transposed, and weights and
// their gradients pass through shared memory.
#pragma once

#include "backward_layout.h"
#include "scores.h"

namespace ra::hopper::backward {

// dk or dv, in panels of 64 columns.
template <int kDim>
class KeyGradient {
 public:
  template <class Visit>
  RA_INLINE void for_each(Visit visit) {
    RA_UNROLL for (Panel& panel : panels_) visit(panel);
  }
  RA_INLINE void pin() { RA_UNROLL for (Panel& panel : panels_) panel.pin(); }

  // Starts adding the transpose of `rows`, which is q or dout, times the scores: for one of `shares` sets of panels.
  RA_INLINE void start(const SharedTile<kQueries, kDim>& rows, const SharedTile<kKeys, kQueries>& scores, int share,
                       int shares) {
    RA_UNROLL for (int index = 0; index < kPanels; ++index) {
      if (index * shares / kPanels != share) continue;
      mma<kQueries>(panels_[index], rows.columns_from(index * kGroupRows), scores.rows_from(0), Sum::kAdd);
    }
    ptx::wgmma_commit();
  }

  RA_INLINE void store(const BackwardParams& params, const Item& item, const ra_tensor& target, int dim, float scale) {
    // After transposed_quad(), a thread has four neighbouring columns of one key in every 8.
    const int lane = lane_index(), role = lane / kRowLanes % 4;
    const int key = item.first_key + first_column() + role % 2;
    const int column = warp_in_group() * kWarpRows + role / 2 * kChunk + lane / 16 * 4;
    int64_t offset = key_offset(params, target, item, key) + column;
    RA_UNROLL for (int chunk = 0; chunk < kKeys / kChunk; ++chunk, offset += kChunk * target.token_stride) {
      RA_UNROLL for (int index = 0; index < kPanels; ++index) {
        const Floats4 quad = transposed_quad(panels_[index].values + 4 * chunk) * scale;
        const bool exists = key + chunk * kChunk < params.sizes.keys && column + index * kGroupRows < dim;
        const int64_t at = offset + index * kGroupRows;
        if (!exists) continue;
        if (params.accumulate)
          ptx::add_four(elements_at<float>(target, at), quad);
        else if (target.dtype == RA_FLOAT32)
          store_as(elements_at<float>(target, at), quad);
        else
          store_as(elements_at<Element>(target, at),
                   Vector<Pair, 2>{ptx::pack(quad.x, quad.y), ptx::pack(quad.z, quad.w)});
      }
    }
  }

 private:
  static constexpr int kPanels = kDim / kGroupRows;
  using Panel = Accumulator<kKeys>;

  // A 4 x 4 transposition among the lanes that hold four neighbouring rows.
  static RA_INLINE Floats4 transposed_quad(const float* values) {
    const auto swap = [](Floats2 low, Floats2 high, int lane_bit) RA_LAMBDA {
      const bool upper = lane_index() & lane_bit;
      const Floats2 given = upper ? low : high;
      const Floats2 received = {from_lane_xor(given.x, lane_bit), from_lane_xor(given.y, lane_bit)};
      Floats4 result;
      result.lo = upper ? received : low;
      result.hi = upper ? high : received;
      return result;
    };
    const Floats4 halfway = swap(Floats2{values[0], values[2]}, Floats2{values[1], values[3]}, kRowLanes);
    return swap(halfway.even, halfway.odd, 2 * kRowLanes);
  }

  Panel panels_[kPanels];
};

// What the two groups have in common.
class WideConsumer {
 public:
  RA_INLINE WideConsumer(const BackwardParams& params, Shared& shared) : params_(params), shared_(shared) {}

 protected:
  static_assert(kWide && kQueries == kGroupRows && kStagedChunks > 0);
  using Scores = Accumulator<kKeys>;
  using Rounded = RegisterOperand<kKeys>;
  using Dq = DqPiece<kQueries>;
  // A group's turn begins when the other has written its scores, and has read what this one wrote last.
  enum Barrier { kKeyTurn = 1, kValueTurn, kOfValueGroup, kOfKeyGroup };

  struct RowValues {
    float of_row[kThreadRows];
  };

  struct Mask {
    bool needed;
    SlotMask<kKeys> rows[kThreadRows];

    RA_INLINE void apply(Scores& scores) {
      if (!needed) return;
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        rows[row].pin();
        scores.fill_outside(row, rows[row], 0);
      }
    }
  };

  RA_INLINE int stage() const { return Shared::QueryPipeline::stage(use_); }
  RA_INLINE const StepNote& note() const { return shared_.notes[stage()]; }
  RA_INLINE const Shared::DoutTile& dout() const { return shared_.dout[Shared::DoutPipeline::stage(use_)]; }
  RA_INLINE auto& shared_gradients() const { return shared_.scores[0]; }
  RA_INLINE auto& shared_weights() const { return shared_.scores[1]; }
  // What turns the weights' gradients into the scores': the weights before dropout, times the softcap's derivative.
  RA_INLINE auto& shared_factors() const { return shared_.scores[1 + kGeneral]; }

  template <int kDim>
  static RA_INLINE void start_scores(Scores& scores, const SharedTile<kQueries, kDim>& rows,
                                     const SharedTile<kKeys, kDim>& keys) {
    scores.reserve();
    ptx::wgmma_fence();
    mma<kDim>(scores, rows.rows_from(0), keys.rows_from(0), Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  RA_INLINE RowValues statistic(float (ChunkStatistics::*values)[kChunk]) const {
    const ChunkStatistics* chunks = shared_.statistics[stage()] + warp_in_group() * kThreadRows;
    const int query = lane_index() / kRowLanes;
    return {{(chunks[0].*values)[query], (chunks[1].*values)[query]}};
  }

  RA_INLINE Mask mask_of(const Item& item, bool needed) const {
    Mask mask = {needed, {}};
    if (!mask.needed) return mask;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int query = note().first_query + row_in_group(row);
      mask.rows[row] = mask_of_row<kKeys>(params_.keys_of_query, shared_, stage(), item, query, item.first_key);
    }
    return mask;
  }

  RA_INLINE Positions key_positions(const Item& item) const {
    return {params_.rules.key_positions_of(item.batch), item.first_key, params_.sizes.keys};
  }

  RA_INLINE QueryRules query_rules(const Item& item) const {
    QueryRules rules;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int query = clamp(note().first_query + row_in_group(row), 0, params_.sizes.queries - 1);
      rules.set_row(params_.rules, row, item.batch, query, note().head);
    }
    return rules;
  }

  static RA_INLINE void write(const Scores& scores, SharedTile<kKeys, kQueries>& target) {
    Rounded rounded;
    rounded.round_from(scores);
    target.write_transposed(0, 0, rounded);
  }

  // The group's panels of dq, one at a time. Each is added to memory beside the mma that `start_share` starts behind
  // it. `has_read` is called as soon as the scores' gradients are no longer needed.
  template <int kGroup, int kBehind = 1, class StartShare, class HasRead>
  RA_INLINE void compute_dq(uint32_t use, bool discarded, StartShare start_share, HasRead has_read) const {
    constexpr Range kPanels = dq_panels(kGroup);
    RA_UNROLL for (int panel = kPanels.begin; panel < kPanels.end; ++panel) {
      if (panel > kPanels.begin) shared_.split_block();  // the registers are those of the panel before
      Dq dq;
      dq.reserve();
      ptx::wgmma_fence();
      mma<kKeys>(dq, shared_.k.columns_from(panel * kGroupRows), shared_gradients().columns_from(0), Sum::kOverwrite);
      ptx::wgmma_commit();
      start_share(panel - kPanels.begin, kPanels.end - kPanels.begin);
      if (panel == kPanels.begin && !discarded) shared_.dq[kGroup].wait_until_full(use);
      ptx::wgmma_wait<kBehind>();
      dq.pin();
      if (panel + 1 == kPanels.end) has_read();
      if (!discarded) dq.add_to(params_.state, dq_index_, 0, panel * kGroupRows, shared_.staged_dq);
    }
    if (discarded) return;
    ptx::fence_async_proxy();
    shared_.dq[kGroup].release_as_warp(use);
  }

  const BackwardParams& params_;
  Shared& shared_;
  uint32_t use_ = 0;
  uint32_t dq_index_ = 0;  // in the query state
};

class ValueConsumer : public WideConsumer {
 public:
  using WideConsumer::WideConsumer;

  template <class Visit>
  RA_INLINE void for_each_sum(Visit visit) {
    dv_.for_each(visit);
  }

  RA_INLINE void accumulate(const Item& item, int steps) {
    RA_NO_UNROLL for (int step = 0; step < steps; ++step, ++use_) take_step(item, step == 0);

    ptx::wait_for_group(kValueTurn);
    compute_dq<0, 0>(use_ - 1, false, [](int, int) {}, [&]() RA_LAMBDA { shared_.keys.release_as_warp(0); });
  }

  RA_INLINE void store(const Item& item, float, float dv_scale) {
    dv_.store(params_, item, params_.dv, params_.sizes.value_dim, dv_scale);
  }

 private:
  RA_INLINE void take_step(const Item& item, bool first) {
    Scores weights;
    shared_.queries.wait_until_full(use_);
    start_scores<kHeadDim>(weights, shared_.q[stage()], shared_.k);
    const uint32_t state_index = uniform(note().state_index);
    const RowValues lse = statistic(&ChunkStatistics::lse_log2);
    Mask mask = mask_of(item, uniform(note().needs_mask));
    if (!first) ptx::wait_for_group(kValueTurn);
    if constexpr (kGeneral) {
      weigh_general(item, lse, mask, weights);
    } else {
      ptx::wgmma_wait<0>();
      weights.pin();
      exponentiate(lse, weights, params_.rules.scale_log2);
      mask.apply(weights);
    }
    write(weights, shared_weights());
    shared_.queries.release_as_thread(use_);
    shared_.douts.wait_until_full(use_);
    ptx::fence_async_proxy();
    ptx::sync_group(kOfValueGroup);

    // Its dq is that of the step before. The first step has none, but a branch would make the compiler wait for each
    // mma.
    dv_.pin();
    compute_dq<0>(
        use_ - 1, first, [&](int share, int shares) RA_LAMBDA { dv_.start(dout(), shared_weights(), share, shares); },
        []() RA_LAMBDA { ptx::signal_group(kKeyTurn); });
    dq_index_ = state_index;
    ptx::wgmma_wait<0>();
    dv_.pin();
    shared_.douts.release_as_warp(use_);
  }

  RA_INLINE void weigh_general(const Item& item, const RowValues& lse, Mask mask, Scores& scores) const {
    const QueryRules rules = query_rules(item);
    const Positions keys = key_positions(item);
    Scores factors;
    RA_UNROLL for (float& factor : factors.values) factor = 1;
    ptx::wgmma_wait<0>();
    scores.pin();
    rules.score(params_.rules, keys, scores,
                [&](int index, float derivative) RA_LAMBDA { factors.values[index] = derivative; });
    exponentiate(lse, scores, 1);
    factors.multiply_by(scores);
    mask.apply(factors);
    write(factors, shared_factors());
    rules.drop(params_.rules, keys, scores);
    mask.apply(scores);
  }

  static RA_INLINE void exponentiate(const RowValues& lse, Scores& scores, float scale) {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        scores.at(row, slot) = ptx::exp2(__builtin_fmaf(scores.at(row, slot), scale, -lse.of_row[row]));
      }
    }
  }

  KeyGradient<kValueDim> dv_;
};

class KeyConsumer : public WideConsumer {
 public:
  using WideConsumer::WideConsumer;

  template <class Visit>
  RA_INLINE void for_each_sum(Visit visit) {
    dk_.for_each(visit);
  }

  RA_INLINE void accumulate(const Item& item, int steps) {
    RA_NO_UNROLL for (int step = 0; step < steps; ++step, use_ = opaque(use_ + 1)) take_step(item);
    shared_.keys.release_as_warp(0);
  }

  RA_INLINE void store(const Item& item, float dk_scale, float) {
    dk_.store(params_, item, params_.dk, params_.sizes.head_dim, dk_scale);
  }

 private:
  RA_INLINE void take_step(const Item& item) {
    Scores gradients;
    shared_.douts.wait_until_full(use_);
    start_scores<kValueDim>(gradients, dout(), shared_.v);
    shared_.queries.wait_until_full(use_);
    dq_index_ = uniform(note().state_index);
    const RowValues delta = statistic(&ChunkStatistics::delta);
    Mask mask = mask_of(item, uniform(note().needs_mask));
    ptx::wgmma_wait<0>();
    gradients.pin();
    shared_.douts.release_as_warp(use_);
    if (kGeneral) query_rules(item).drop(params_.rules, key_positions(item), gradients);
    subtract(delta, gradients, kGeneral ? params_.rules.kept_scale : 1);
    mask.apply(gradients);  // a weight of 0 is not enough, since the gradient may be infinite
    gradients.pin();

    ptx::wait_for_group(kKeyTurn);
    gradients.multiply_by(shared_factors().read_transposed());
    write(gradients, shared_gradients());
    ptx::fence_async_proxy();
    ptx::signal_group(kValueTurn);
    ptx::sync_group(kOfKeyGroup);

    dk_.pin();
    compute_dq<1>(
        use_, false,
        [&](int share, int shares) RA_LAMBDA { dk_.start(shared_.q[stage()], shared_gradients(), share, shares); },
        [] {});
    ptx::wgmma_wait<0>();
    dk_.pin();
    shared_.queries.release_as_thread(use_);
  }

  static RA_INLINE void subtract(const RowValues& delta, Scores& gradients, float scale) {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        gradients.at(row, slot) = __builtin_fmaf(gradients.at(row, slot), scale, -delta.of_row[row]);
      }
    }
  }

  KeyGradient<kHeadDim> dk_;
};

}  // namespace ra::hopper::backward
