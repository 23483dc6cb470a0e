// The backward kernel's consumers for head sizes up to 128. Scores are transposed: rows are keys, so weights and their
// gradients enter the mma for dv and dk from registers. dq needs the gradients of both warp groups, so it is computed
// one step late, and the groups never wait for each other in step.
#pragma once

#include "backward_layout.h"
#include "scores.h"

namespace ra::hopper::backward {

class Consumer {
 public:
  RA_INLINE Consumer(const BackwardParams& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group), ping_pong_(group, kGroups) {}

  template <class Visit>
  RA_INLINE void for_each_sum(Visit visit) {
    visit(dk_);
    visit(dv_);
  }

  RA_INLINE void accumulate(const Item& item, int steps) {
    RA_NO_UNROLL for (int step = 0; step < steps; ++step, ++use_) take_step(item, step == 0);

    Dq dq;
    shared_.gradients.wait_until_full(use_ - 1);
    start_dq(dq);
    ptx::wgmma_wait<0>();
    shared_.keys.release_as_warp(0);
    add_dq(dq);
  }

  RA_INLINE void store(const Item& item, float dk_scale, float dv_scale) {
    store(item, params_.dk, params_.sizes.head_dim, dk_, dk_scale);
    store(item, params_.dv, params_.sizes.value_dim, dv_, dv_scale);
  }

 private:
  static_assert(!kWide && kHeadDim == kValueDim && kStagedChunks == 0);
  // The groups share dq by columns if there are enough for both, else by queries.
  static constexpr bool kDqByColumns = kHeadDim > kGroupRows;
  using Scores = Accumulator<kQueries>;
  using Rounded = RegisterOperand<kQueries>;
  using KeyGradient = Accumulator<kHeadDim>;
  using Dq = DqPiece<kDqByColumns ? kQueries : kQueries / kGroups>;

  struct QueryValues {
    float of_slot[Scores::kSlots];
  };

  RA_INLINE int dq_column() const { return kDqByColumns ? group_ * kGroupRows : 0; }
  RA_INLINE int dq_query() const { return kDqByColumns ? 0 : group_ * (kQueries / kGroups); }

  RA_INLINE void take_step(const Item& item, bool first) {
    const int stage = Shared::QueryPipeline::stage(use_);
    Scores weights, gradients;
    shared_.queries.wait_until_full(use_);
    start_scores(stage, weights, gradients);
    if (kGeneral)
      differentiate_general(item, stage, weights, gradients);
    else
      differentiate_plain(stage, weights, gradients);
    Rounded rounded_weights, rounded_gradients;
    rounded_gradients.round_from(gradients);
    rounded_weights.round_from(weights);
    const uint32_t state_index = uniform(shared_.notes[stage].state_index);
    if (shared_.notes[stage].needs_mask) mask(item, stage, rounded_weights, rounded_gradients);
    if (!kBackward.long_turns) ping_pong_.pass();

    // A warp reports a step's gradients only after the dq of the step before, so this wait also frees the buffer.
    shared_.gradients.wait_until_full(use_ - 1);
    shared_.scores[Shared::GradientPipeline::stage(use_)].write_transposed(0, group_ * kGroupKeys, rounded_gradients);

    // The first step has no dq to compute. A branch would make the compiler wait for each product, so it is discarded.
    Dq dq;
    dv_.pin();
    dk_.pin();
    start_dq(dq);
    mma<kQueries>(dv_, rounded_weights, shared_.dout[stage].columns_from(0), Sum::kAdd);
    if (kBackward.long_turns) ping_pong_.pass();
    ptx::fence_async_proxy();  // waits for the stores above, while the mma run
    mma<kQueries>(dk_, rounded_gradients, shared_.q[stage].columns_from(0), Sum::kAdd);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    shared_.gradients.full(use_).arrive_once_per_warp();
    if (!first) add_dq(dq);
    dq_index_ = state_index;
    ptx::wgmma_wait<0>();
    dv_.pin();
    dk_.pin();
    shared_.queries.release_as_thread(use_);
  }

  // Starts k.q and then v.dout, the weights' gradient.
  RA_INLINE void start_scores(int stage, Scores& scores, Scores& gradients) {
    scores.reserve();
    gradients.reserve();
    ptx::wgmma_fence();
    mma<kHeadDim>(scores, shared_.k.rows_from(group_ * kGroupKeys), shared_.q[stage].rows_from(0), Sum::kOverwrite);
    ptx::wgmma_commit();
    mma<kHeadDim>(gradients, shared_.v.rows_from(group_ * kGroupKeys), shared_.dout[stage].rows_from(0),
                  Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  // These two wait for the group's turn and for start_scores(), and leave the weights and the scores' gradients.
  RA_INLINE void differentiate_plain(int stage, Scores& scores, Scores& gradients) const {
    // While the mma keep shared memory busy, a load from it takes hundreds of cycles. So the loads come before waits.
    constexpr bool kRoomForDelta = kQueries < kKeys;
    if (kBackward.long_turns) ping_pong_.wait();
    const QueryValues lse = statistic(stage, &ChunkStatistics::lse_log2);
    if (!kBackward.long_turns) ping_pong_.wait();
    ptx::wgmma_wait<1>();
    scores.pin();
    exponentiate(lse, scores, params_.rules.scale_log2);
    scores.pin();
    QueryValues delta;
    if (kRoomForDelta) delta = statistic(stage, &ChunkStatistics::delta);
    shared_.queries.split_block(use_);
    ptx::wgmma_wait<0>();
    gradients.pin();
    if (!kRoomForDelta) delta = statistic(stage, &ChunkStatistics::delta);
    subtract(delta, gradients);
    gradients.multiply_by(scores);
  }

  RA_INLINE void differentiate_general(const Item& item, int stage, Scores& scores, Scores& gradients) const {
    ping_pong_.wait();
    ptx::wgmma_wait<0>();
    scores.pin();
    gradients.pin();
    const StepNote& note = shared_.notes[stage];
    const KeyRules rules = {params_.rules,
                            {params_.rules.key_positions_of(item.batch), first_key(item), params_.sizes.keys},
                            {params_.rules.query_positions, note.first_query, params_.sizes.queries},
                            item.batch,
                            note.head};
    const uint32_t kept = rules.drop_gradients(gradients);
    subtract(statistic(stage, &ChunkStatistics::delta), gradients);
    rules.score(scores, gradients);
    exponentiate(statistic(stage, &ChunkStatistics::lse_log2), scores, 1);
    gradients.multiply_by(scores);
    rules.drop_weights(kept, scores);
  }

  RA_INLINE QueryValues statistic(int stage, float (ChunkStatistics::*of_chunk)[kChunk]) const {
    QueryValues values;
    RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      values.of_slot[slot] = load_as<Floats2>(shared_.statistics[stage][slot / 2].*of_chunk + first_column())[slot % 2];
    }
    return values;
  }

  static RA_INLINE void exponentiate(const QueryValues& lse, Scores& scores, float scale) {
    RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        scores.at(row, slot) = ptx::exp2(__builtin_fmaf(scores.at(row, slot), scale, -lse.of_slot[slot]));
      }
    }
  }

  static RA_INLINE void subtract(const QueryValues& delta, Scores& gradients) {
    RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) gradients.at(row, slot) -= delta.of_slot[slot];
    }
  }

  // After rounding, when there are registers for it. It clears bits, since what is there may be infinite or NaN.
  RA_INLINE void mask(const Item& item, int stage, Rounded& weights, Rounded& gradients) const {
    const int query = shared_.notes[stage].first_query;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = first_key(item) + row_in_group(row);
      const auto kept = mask_of_row<kQueries>(params_.queries_of_key, shared_, stage, item, key, query);
      RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const int pair = slot / 2 * kThreadRows + row;
        if (kept.has(slot)) continue;
        const Pair other = slot % 2 ? 0xffff : 0xffff0000;
        weights.pairs[pair] &= other;
        gradients.pairs[pair] &= other;
      }
    }
  }

  // For the step before the current one.
  RA_INLINE void start_dq(Dq& dq) const {
    const auto& gradients = shared_.scores[Shared::GradientPipeline::stage(use_ - 1)];
    dq.reserve();
    ptx::wgmma_fence();
    mma<kKeys>(dq, shared_.k.columns_from(dq_column()), gradients.rows_from(dq_query()), Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  RA_INLINE void add_dq(Dq& dq) const {
    if (has_dq_writer(params_)) shared_.dq[0].wait_until_full(use_ - 1);
    dq.add_to(params_.state, dq_index_, dq_query(), dq_column(), nullptr);
    if (has_dq_writer(params_)) shared_.dq[0].release_as_warp(use_ - 1);
  }

  RA_INLINE int first_key(const Item& item) const { return item.first_key + group_ * kGroupKeys; }

  RA_INLINE void store(const Item& item, const ra_tensor& target, int dim, KeyGradient& gradient, float scale) const {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = first_key(item) + row_in_group(row), columns = key < params_.sizes.keys ? dim : 0;
      const int64_t offset = key_offset(params_, target, item, key);
      gradient.scale_row(row, scale);
      auto quads = RowQuads<kHeadDim>::of(gradient, row);
      if (params_.accumulate)
        quads.add_atomically(elements_at<float>(target, offset), columns);
      else
        quads.store(target, offset, columns);
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  const int group_;
  const PingPong ping_pong_;
  uint32_t use_ = 0;
  uint32_t dq_index_ = 0;  // in the query state, of the step before
  // Of the current item:
  KeyGradient dk_, dv_;
};

}  // namespace ra::hopper::backward
