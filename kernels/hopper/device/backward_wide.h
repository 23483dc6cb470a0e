// The backward kernel's consumers for head sizes above 128. An mma has 64 rows, and registers hold dk and dv for fewer
// keys than that in each warp group. So keys are the columns of every accumulator: the scores' rows are queries, dk and
// dv are transposed, and weights and their gradients pass through shared memory.
#pragma once

#include "backward_layout.h"
#include "scores.h"

namespace ra::hopper::backward {

// A warp group's share of dk or dv, in pieces of 64 columns. The groups share by columns where the pieces come out
// even, since an mma with more keys reads less for each; else by keys.
template <int kDim>
class KeyGradient {
 public:
  RA_INLINE void clear() { RA_UNROLL for (Piece& piece : pieces_) piece.clear(); }
  RA_INLINE void pin() { RA_UNROLL for (Piece& piece : pieces_) piece.pin(); }

  // Starts adding the transpose of `rows`, which is q or dout, times the scores.
  RA_INLINE void start(int group, const SharedTile<kQueries, kDim>& rows, const SharedTile<kKeys, kQueries>& scores) {
    pin();
    ptx::wgmma_fence();
    RA_UNROLL for (int index = 0; index < kPieces; ++index) {
      mma<kQueries>(pieces_[index], rows.columns_from(first_column(group, index)), scores.rows_from(first_key(group)),
                    Sum::kAdd);
    }
    ptx::wgmma_commit();
  }

  RA_INLINE void store(const BackwardParams& params, const Item& item, int group, const ra_tensor& target, int dim,
                       float scale) {
    // After transposed_quad(), a thread has four neighbouring columns of one key in every 8.
    const int lane = lane_index(), role = lane / kRowLanes % 4;
    const int key = item.first_key + first_key(group) + hopper::first_column() + role % 2;
    const int column = first_column(group, 0) + warp_in_group() * kWarpRows + role / 2 * kChunk + lane / 16 * 4;
    int64_t offset = key_offset(params, target, item, key) + column;
    RA_UNROLL for (int chunk = 0; chunk < kPieceKeys / kChunk; ++chunk, offset += kChunk * target.token_stride) {
      RA_UNROLL for (int index = 0; index < kPieces; ++index) {
        const Floats4 quad = transposed_quad(pieces_[index].values + 4 * chunk) * scale;
        if (key + chunk * kChunk >= params.sizes.keys || column + index * kGroupRows >= dim) continue;
        const int64_t at = offset + index * kGroupRows;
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
  static constexpr bool kByColumns = kDim % (kGroups * kGroupRows) == 0;
  static constexpr int kPieces = kDim / kGroupRows / (kByColumns ? kGroups : 1);
  static constexpr int kPieceKeys = kByColumns ? kKeys : kGroupKeys;
  using Piece = Accumulator<kPieceKeys>;

  static RA_INLINE int first_key(int group) { return kByColumns ? 0 : group * kGroupKeys; }
  static RA_INLINE int first_column(int group, int piece) {
    return ((kByColumns ? group * kPieces : 0) + piece) * kGroupRows;
  }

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

  Piece pieces_[kPieces];
};

class Consumer {
 public:
  RA_INLINE Consumer(const BackwardParams& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  RA_INLINE void clear() {
    dk_.clear();
    dv_.clear();
  }

  RA_INLINE void accumulate(const Item& item, int steps) {
    RA_NO_UNROLL for (int step = 0; step < steps; ++step, ++use_) take_step(item, step == 0);

    LateDq late;
    start_dq(late, late_query(), late_column());
    ptx::wgmma_wait<0>();
    shared_.keys.release_as_warp(0);
    add_late_dq(late);
    ptx::fence_async_proxy();
    report_dq();
  }

  RA_INLINE void store(const Item& item, float dk_scale, float dv_scale) {
    dk_.store(params_, item, group_, params_.dk, params_.sizes.head_dim, dk_scale);
    dv_.store(params_, item, group_, params_.dv, params_.sizes.value_dim, dv_scale);
  }

 private:
  static_assert(kWide && kQueries == kGroupRows && kStagedChunks > 0);
  using Scores = Accumulator<kGroupKeys>;
  // Adding dq to memory holds a warp up for about as long as an mma runs. So each group adds one piece beside the mma
  // for dk, and the rest beside the next step's scores: another piece, or half the queries of the third and last.
  static constexpr bool kLateByColumns = kHeadDim == 2 * kGroups * kGroupRows;
  static constexpr bool kRegistersToSpare = kHeadDim < kMaxHeadDim;
  using EarlyDq = DqPiece<kQueries>;
  using LateDq = DqPiece<kLateByColumns ? kQueries : kQueries / kGroups>;

  struct RowStatistics {
    float lse_log2[kThreadRows], delta[kThreadRows];
  };

  struct Mask {
    bool needed;
    SlotMask<kGroupKeys> rows[kThreadRows];
  };

  RA_INLINE int late_column() const { return (kGroups + (kLateByColumns ? group_ : 0)) * kGroupRows; }
  RA_INLINE int late_query() const { return kLateByColumns ? 0 : group_ * (kQueries / kGroups); }
  RA_INLINE auto& shared_gradients() const { return shared_.scores[0]; }

  RA_INLINE void take_step(const Item& item, bool first) {
    const int stage = Shared::QueryPipeline::stage(use_);
    const Shared::DoutTile& dout = shared_.dout[Shared::DoutPipeline::stage(use_)];
    auto& shared_weights = shared_.scores[1];

    // The first step has no dq to compute. A branch would make the compiler wait for each mma, so it is discarded.
    LateDq late;
    Scores weights, gradients;
    start_dq(late, late_query(), late_column());
    shared_.queries.wait_until_full(use_);
    start_scores<kHeadDim>(weights, shared_.q[stage], shared_.k);
    const StepNote& note = shared_.notes[stage];
    const uint32_t state_index = uniform(note.state_index);
    const bool needs_mask = uniform(note.needs_mask);
    const auto start_gradients = [&]() RA_LAMBDA {
      shared_.douts.wait_until_full(use_);
      start_scores<kValueDim>(gradients, dout, shared_.v);
    };
    if (kRegistersToSpare) start_gradients();
    ptx::wgmma_wait<kRegistersToSpare ? 2 : 1>();
    if (!first) add_late_dq(late);
    const Mask mask = mask_of(item, note, needs_mask);
    if (!kRegistersToSpare) start_gradients();

    const RowStatistics statistics = statistics_of(stage);
    if constexpr (kGeneral) {
      differentiate_general(item, note, statistics, weights, gradients);
    } else {
      ptx::wgmma_wait<1>();
      weights.pin();
      exponentiate(statistics, weights, params_.rules.scale_log2);
    }
    share(group_, mask, weights, shared_weights);
    dv_.start(group_, dout, shared_weights);
    if (!first) report_dq();  // after the fence of share(), which saves one of its own

    if constexpr (!kGeneral) {
      ptx::wgmma_wait<1>();
      gradients.pin();
      subtract_delta(statistics, gradients, 1);
      gradients.multiply_by(weights);
    }
    share(group_, mask, gradients, shared_gradients());

    EarlyDq early;
    start_dq(early, 0, group_ * kGroupRows);
    dk_.start(group_, shared_.q[stage], shared_gradients());
    dq_index_ = state_index;
    ptx::wgmma_wait<2>();
    shared_.douts.release_as_warp(use_);
    shared_.dq.wait_until_full(use_);
    ptx::wgmma_wait<1>();
    early.add_to(params_.state, dq_index_, 0, group_ * kGroupRows, shared_.staged_dq);
    ptx::wgmma_wait<0>();
    dv_.pin();
    dk_.pin();
    shared_.queries.release_as_thread(use_);
  }

  template <int kDim>
  RA_INLINE void start_scores(Scores& scores, const SharedTile<kQueries, kDim>& rows,
                              const SharedTile<kKeys, kDim>& keys) const {
    scores.reserve();
    ptx::wgmma_fence();
    mma<kDim>(scores, rows.rows_from(0), keys.rows_from(group_ * kGroupKeys), Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  RA_INLINE Mask mask_of(const Item& item, const StepNote& note, bool needed) const {
    Mask mask = {needed, {}};
    if (!mask.needed) return mask;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const Range sees = params_.keys_of_query.of_row(item.batch, note.first_query + row_in_group(row));
      mask.rows[row] = SlotMask<kGroupKeys>({sees.begin - first_key(item), sees.end - first_key(item)});
    }
    return mask;
  }

  // Masks and rounds the group's scores into `target`, and waits for the other group's.
  static RA_INLINE void share(int group, Mask mask, Scores& scores, SharedTile<kKeys, kQueries>& target) {
    if (mask.needed) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        mask.rows[row].pin();
        scores.fill_outside(row, mask.rows[row], 0);
      }
    }
    RegisterOperand<kGroupKeys> rounded;
    rounded.round_from(scores);
    target.write_transposed(group * kGroupKeys, 0, rounded);
    ptx::fence_async_proxy();
    ptx::wait_for_group(kBarrier);
  }

  RA_INLINE void differentiate_general(const Item& item, const StepNote& note, const RowStatistics& statistics,
                                       Scores& scores, Scores& gradients) const {
    const ScoreRules& rules = params_.rules;
    const Positions keys = {rules.key_positions_of(item.batch), first_key(item), params_.sizes.keys};
    QueryRules of_rows;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int query = clamp(note.first_query + row_in_group(row), 0, params_.sizes.queries - 1);
      of_rows.set_row(rules, row, item.batch, query, note.head);
    }
    ptx::wgmma_wait<0>();
    scores.pin();
    gradients.pin();
    of_rows.drop(rules, keys, gradients);
    subtract_delta(statistics, gradients, rules.kept_scale);
    of_rows.score(rules, keys, scores,
                  [&](int index, float derivative) RA_LAMBDA { gradients.values[index] *= derivative; });
    exponentiate(statistics, scores, 1);
    gradients.multiply_by(scores);
    of_rows.drop(rules, keys, scores);
  }

  RA_INLINE RowStatistics statistics_of(int stage) const {
    const ChunkStatistics* chunks = shared_.statistics[stage] + warp_in_group() * kThreadRows;
    const int query = lane_index() / kRowLanes;
    return {{chunks[0].lse_log2[query], chunks[1].lse_log2[query]}, {chunks[0].delta[query], chunks[1].delta[query]}};
  }

  static RA_INLINE void exponentiate(const RowStatistics& statistics, Scores& scores, float scale) {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        scores.at(row, slot) = ptx::exp2(__builtin_fmaf(scores.at(row, slot), scale, -statistics.lse_log2[row]));
      }
    }
  }

  static RA_INLINE void subtract_delta(const RowStatistics& statistics, Scores& gradients, float scale) {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        gradients.at(row, slot) = __builtin_fmaf(gradients.at(row, slot), scale, -statistics.delta[row]);
      }
    }
  }

  template <int kPieceQueries>
  RA_INLINE void start_dq(DqPiece<kPieceQueries>& dq, int first_query, int first_column) const {
    dq.reserve();
    ptx::wgmma_fence();
    mma<kKeys>(dq, shared_.k.columns_from(first_column), shared_gradients().columns_from(first_query), Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  // Of the step before the current one.
  RA_INLINE void add_late_dq(LateDq& dq) const {
    dq.add_to(params_.state, dq_index_, late_query(), late_column(), shared_.staged_dq);
  }

  RA_INLINE void report_dq() const { shared_.dq.release_as_warp(use_ - 1); }

  RA_INLINE int first_key(const Item& item) const { return item.first_key + group_ * kGroupKeys; }

  static constexpr int kBarrier = 1;
  const BackwardParams& params_;
  Shared& shared_;
  const int group_;
  uint32_t use_ = 0;
  uint32_t dq_index_ = 0;  // in the query state
  // Of the current item:
  KeyGradient<kHeadDim> dk_;
  KeyGradient<kValueDim> dv_;
};

}  // namespace ra::hopper::backward
