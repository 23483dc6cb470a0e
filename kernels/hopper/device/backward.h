// The backward kernel. A work-group keeps one tile of keys and its dk and dv, while tiles of queries stream past.
#pragma once

#include "backward_pieces.h"
#if RA_VARIANT_HEAD_DIM > 128
#include "backward_wide.h"
#else
#include "backward_narrow.h"
#endif

namespace ra::hopper::backward {

template <class Consumer, class... Group>
RA_INLINE void consume(const BackwardParams& params, Shared& shared, Group... group) {
  Consumer consumer(params, shared, group...);
  for (uint32_t received = 0;; ++received) {
    const Item& item = shared.items.receive(received);
    const int steps = uniform(item.steps);
    if (steps == kNoMoreItems) return;
    consumer.for_each_sum([](auto& sum) RA_LAMBDA { sum.clear(); });
    shared.keys.wait_until_full(received);
    if (steps > 0)
      consumer.accumulate(item, steps);
    else
      shared.keys.release_as_warp(0);
    if (uniform(item.slot) == kNoSlot || join_pieces(params, item, consumer))
      consumer.store(item, params.scale, kGeneral ? params.rules.kept_scale : 1);
    shared.items.release(received);
  }
}

// `maps` is where TMA finds `params`.
RA_INLINE void run(const BackwardParams& params, const BackwardParams* maps) {
  constexpr int kProducerRegisters = kMasked && kWide ? 40 : 24;  // 24 are the fewest there can be
  using Registers = RegisterShares<kGroups, kProducerRegisters>;
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    for (const TensorMap* map : {&maps->q, &maps->dout, &maps->k, &maps->v}) ptx::prefetch_map(map);
    ptx::check_shared_start();
    shared.init(has_dq_writer(params));
  }
  sync_work_group();
  ptx::wait_for_prior_grid();
  const int warp = uniform(thread_index() / kWarpSize);
  if (warp < kGroupWarps) {
    Registers::take_for_producer();
    if (warp == 0) {
      if (ptx::elect()) Producer(params, maps, shared).run();
    } else if (warp == 1) {
      Claimer claimer(params, shared);
      if (ptx::elect()) shared.items.serve([&](uint32_t, Item& item) RA_LAMBDA { return claimer.find(item); });
    } else if (warp == 2 && has_dq_writer(params)) {
      if (ptx::elect()) DqWriter<0>(params, shared).run();
    } else if (warp == 3 && kDqWriters > 1) {
      if (ptx::elect()) DqWriter<kDqWriters - 1>(params, shared).run();
    }
  } else {
    Registers::take_for_consumer();
    if (params.cuts_items) count_steps(params, shared);
    const int group = warp / kGroupWarps - 1;
#if RA_VARIANT_HEAD_DIM > 128
    if (group == 0)
      consume<ValueConsumer>(params, shared);
    else
      consume<KeyConsumer>(params, shared);
#else
    consume<Consumer>(params, shared, group);
#endif
  }
}

}  // namespace ra::hopper::backward
