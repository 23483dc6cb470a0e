// The backward kernel. A work-group keeps one tile of keys and its dk and dv, while tiles of queries stream past.
// Scores are transposed: rows are keys. dq needs the score gradients of both consumer warp groups, so it is multiplied
// one step late, and the groups never wait for each other in step.
#pragma once

#include "backward_producer.h"
#include "scores.h"

namespace ra::hopper::backward {

class Consumer {
 public:
  RA_INLINE Consumer(const BackwardParams& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group), ping_pong_(group, kGroups) {}

  RA_INLINE void run() {
    for (uint32_t received = 0;; ++received) {
      const Item& item = shared_.items.receive(received);
      const int steps = uniform(item.steps);
      if (steps == kNoMoreItems) return;
      dk_.clear();
      dv_.clear();
      if (steps > 0) accumulate(item, steps);
      store(item, params_.dk, dk_, params_.scale);
      store(item, params_.dv, dv_, kGeneral ? params_.rules.kept_scale : 1);
      shared_.items.release(received);
    }
  }

 private:
  using Scores = Accumulator<kQueries>;
  using Rounded = RegisterOperand<kQueries>;
  using KeyGradient = Accumulator<kGroupColumns>;
  using Dq = Accumulator<DqPieces::kPieceQueries>[DqPieces::kPerGroup];

  RA_INLINE void accumulate(const Item& item, int steps) {
    shared_.keys.wait_until_full(key_use_);
    RA_NO_UNROLL for (int step = 0; step < steps; ++step, ++use_) take_step(item, step == 0);

    Dq dq;
    shared_.gradients.wait_until_full(use_ - 1);
    start_dq(dq);
    ptx::wgmma_wait<0>();
    shared_.keys.release_as_warp(key_use_++);
    add_dq(dq);
  }

  RA_INLINE void take_step(const Item& item, bool first) {
    const int stage = Shared::QueryPipeline::stage(use_);
    Scores weights, gradients;
    shared_.queries.wait_until_full(use_);
    if (kBackward.turn_starts_early) ping_pong_.wait();
    start_scores(stage, weights, gradients);
    if (!kBackward.turn_starts_early) ping_pong_.wait();
    if (kGeneral)
      differentiate_general(item, stage, weights, gradients);
    else
      differentiate_plain(stage, weights, gradients);
    Rounded rounded_weights, rounded_gradients;
    rounded_gradients.round_from(gradients);
    rounded_weights.round_from(weights);
    if (shared_.notes[stage].needs_mask) mask(item, stage, rounded_weights, rounded_gradients);
    ping_pong_.pass();

    // A warp reports a step's gradients only after the dq of the step before, so this wait also frees the buffer.
    shared_.gradients.wait_until_full(use_ - 1);
    if (kSplitKeys || group_ == 0) {
      shared_.score_gradients[Shared::GradientPipeline::stage(use_)].write_transposed(first_key_of(group_),
                                                                                      rounded_gradients);
    }
    ptx::fence_async_proxy();

    // The first step has no dq to compute. A branch would make the compiler wait for each product, so it is discarded.
    Dq dq;
    dv_.pin();
    dk_.pin();
    start_dq(dq);
    mma<kQueries>(dv_, rounded_weights, shared_.dout[stage].columns_from(first_column_of(group_)), Sum::kAdd);
    mma<kQueries>(dk_, rounded_gradients, shared_.q[stage].columns_from(first_column_of(group_)), Sum::kAdd);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    shared_.gradients.full(use_).arrive_once_per_warp();
    if (!first) add_dq(dq);
    dq_index_ = uniform(shared_.notes[stage].state_index);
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
    mma<kHeadDim>(scores, shared_.k.rows_from(first_key_of(group_)), shared_.q[stage].rows_from(0), Sum::kOverwrite);
    ptx::wgmma_commit();
    mma<kHeadDim>(gradients, shared_.v.rows_from(first_key_of(group_)), shared_.dout[stage].rows_from(0),
                  Sum::kOverwrite);
    ptx::wgmma_commit();
  }

  // These two wait for start_scores(), and leave the weights and the scores' gradients.
  RA_INLINE void differentiate_plain(int stage, Scores& scores, Scores& gradients) const {
    ptx::wgmma_wait<1>();
    scores.pin();
    exponentiate(stage, scores, params_.rules.scale_log2);
    scores.pin();
    shared_.queries.split_block(use_);
    ptx::wgmma_wait<0>();
    gradients.pin();
    subtract_delta(stage, gradients);
    multiply_elements(gradients, scores);
  }

  RA_INLINE void differentiate_general(const Item& item, int stage, Scores& scores, Scores& gradients) const {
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
    subtract_delta(stage, gradients);
    rules.score(scores, gradients);
    exponentiate(stage, scores, 1);
    multiply_elements(gradients, scores);
    rules.drop_weights(kept, scores);
  }

  static RA_INLINE float of_slot(const float* of_its_chunk, int slot) {
    return load_as<Floats2>(of_its_chunk + first_column())[slot % 2];
  }

  RA_INLINE void exponentiate(int stage, Scores& scores, float scale) const {
    RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const float lse = of_slot(shared_.statistics[stage][slot / 2].lse_log2, slot);
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        scores.at(row, slot) = ptx::exp2(__builtin_fmaf(scores.at(row, slot), scale, -lse));
      }
    }
  }

  RA_INLINE void subtract_delta(int stage, Scores& gradients) const {
    RA_UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const float delta = of_slot(shared_.statistics[stage][slot / 2].delta, slot);
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) gradients.at(row, slot) -= delta;
    }
  }

  static RA_INLINE void multiply_elements(Scores& target, const Scores& factors) {
    RA_UNROLL for (int index = 0; index < kThreadRows * Scores::kSlots; ++index) {
      target.values[index] *= factors.values[index];
    }
  }

  RA_INLINE void mask(const Item& item, int stage, Rounded& weights, Rounded& gradients) const {
    const int query = shared_.notes[stage].first_query;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const Range seen_by = params_.queries_of_key.of_row(item.batch, first_key(item) + row_in_group(row));
      const Range kept = {seen_by.begin - query, seen_by.end - query};
      weights.clear_outside(row, kept);
      gradients.clear_outside(row, kept);
    }
  }

  // For the step before the current one.
  RA_INLINE void start_dq(Dq& dq) const {
    const auto& gradients = shared_.score_gradients[Shared::GradientPipeline::stage(use_ - 1)];
    RA_UNROLL for (auto& piece : dq) piece.reserve();
    ptx::wgmma_fence();
    RA_UNROLL for (int index = 0; index < DqPieces::kPerGroup; ++index) {
      const int piece = group_ * DqPieces::kPerGroup + index;
      mma<kKeys>(dq[index], shared_.k.columns_from(DqPieces::first_column(piece)),
                 gradients.rows_from(DqPieces::first_query(piece)), Sum::kOverwrite);
    }
    ptx::wgmma_commit();
  }

  // Adds the result of start_dq() to memory. In the order of the registers, a warp's additions are contiguous.
  RA_INLINE void add_dq(Dq& dq) const {
    Floats4* target = reinterpret_cast<Floats4*>(params_.state.dq) + uint64_t(dq_index_) * DqPieces::kChunkVectors +
                      (DqPieces::first_vector(group_ * DqPieces::kPerGroup) + thread_index() % kGroupThreads);
    if (params_.dq_semaphores) shared_.dq_semaphores.wait_until_full(use_ - 1);
    RA_UNROLL for (int index = 0; index < DqPieces::kPerGroup; ++index) {
      dq[index].pin();
      RA_UNROLL for (int chunk = 0; chunk < DqPieces::kChunks; ++chunk) {
        const float* four = dq[index].values + 4 * chunk;
        ptx::add_four(target + DqPieces::first_vector(index) + chunk * DqPieces::kChunkVectors,
                      {four[0], four[1], four[2], four[3]});
      }
    }
    if (params_.dq_semaphores) shared_.dq_semaphores.release_as_warp(use_ - 1);
  }

  RA_INLINE int first_key(const Item& item) const { return item.first_key + first_key_of(group_); }

  RA_INLINE void store(const Item& item, const ra_tensor& target, KeyGradient& gradient, float scale) const {
    const int batch = params_.accumulate ? item.batch : item.part * params_.sizes.batch + item.batch;
    const int column = first_column_of(group_);
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const int key = first_key(item) + row_in_group(row);
      gradient.scale_row(row, scale);
      const int64_t offset = row_offset(target, batch, key, item.kv_head) + column;
      const int columns = key < params_.sizes.keys ? params_.sizes.head_dim - column : 0;
      auto quads = RowQuads<kGroupColumns>::of(gradient, row);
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
  uint32_t use_ = 0, key_use_ = 0;
  uint32_t dq_index_ = 0;  // in the query state, of the step before
  // Of the current item:
  KeyGradient dk_, dv_;
};

// `maps` is where TMA finds `params`.
RA_INLINE void run(const BackwardParams& params, const BackwardParams* maps) {
  constexpr int kProducerRegisters = 24;  // the fewest there can be
  using Registers = RegisterShares<kGroups, kProducerRegisters>;
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    for (const TensorMap* map : {&maps->q, &maps->dout, &maps->k, &maps->v}) ptx::prefetch_map(map);
    shared.init();
  }
  sync_work_group();
  ptx::wait_for_prior_grid();
  const int warp = uniform(thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    Registers::take_for_producer();
    if (warp == 0) {
      if (ptx::elect()) Producer(params, maps, shared).run();
    } else if (warp == 1) {
      if (ptx::elect()) shared.items.serve(params);
    } else if (warp == 2) {
      if (ptx::elect()) DqSequencer(params, shared).run();
    }
  } else {
    Registers::take_for_consumer();
    Consumer(params, shared, warp / kGroupWarps - 1).run();
  }
}

}  // namespace ra::hopper::backward
