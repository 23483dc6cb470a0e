// How the warps of a work-group hand buffers and work to each other.
#pragma once

#include "ptx.h"
#include "threads.h"

namespace ra::hopper {

// A ring of buffers in shared memory. Both sides count their uses from 0, and use `n` has the buffer `stage(n)`.
template <int kStages>
class Pipeline {
 public:
  static RA_INLINE uint32_t stage(uint32_t use) { return use % kStages; }

  RA_INLINE void init(int writers, int readers) {
    RA_UNROLL for (int index = 0; index < kStages; ++index) {
      full_[index].init(writers);
      empty_[index].init(readers);
    }
  }

  RA_INLINE ptx::Barrier& full(uint32_t use) { return full_[stage(use)]; }
  RA_INLINE ptx::Barrier& empty(uint32_t use) { return empty_[stage(use)]; }
  RA_INLINE void wait_until_empty(uint32_t use) { empty(use).wait(parity(use) ^ 1); }
  RA_INLINE void wait_until_full(uint32_t use) { full(use).wait(parity(use)); }
  // Returns at once. ptxas moves a wait for products up to the start of its basic block, ahead of the arithmetic that
  // should run beside them; this starts a new block.
  RA_INLINE void split_block(uint32_t use) { wait_until_full(use); }
  // A warp counts as one reader of what only its products have read. Threads that read a buffer each count themselves.
  RA_INLINE void release_as_warp(uint32_t use) { empty(use).arrive_once_per_warp(); }
  // For a buffer that all work-groups of a cluster load.
  RA_INLINE void release_as_warp(uint32_t use, uint32_t cluster) {
    empty(use).arrive_in(lane_index() & (cluster - 1), lane_index() < cluster);
  }
  RA_INLINE void release_as_thread(uint32_t use) { empty(use).arrive(); }

  // Takes the buffer for TMA, which reports its `bytes` to the barrier that this returns.
  RA_INLINE ptx::Barrier& begin_load(uint32_t use, int bytes) {
    wait_until_empty(use);
    full(use).arrive_expecting(bytes);
    return full(use);
  }

 private:
  static RA_INLINE uint32_t parity(uint32_t use) { return use / kStages % 2; }

  ptx::Barrier full_[kStages], empty_[kStages];
};

// The consumer warp groups take turns (ping-pong), so that the arithmetic of one runs beside the products of another.
class PingPong {
 public:
  RA_INLINE PingPong(int group, int groups)
      : own_(kFirstBarrier + group), next_(group + 1 == groups ? kFirstBarrier : own_ + 1), alone_(groups == 1) {
    if (next_ == kFirstBarrier) pass();
  }
  RA_INLINE void wait() const {
    if (!alone_) ptx::wait_for_group(own_);
  }
  RA_INLINE void pass() const {
    if (!alone_) ptx::signal_group(next_);
  }

 private:
  static constexpr int kFirstBarrier = 1;
  int own_, next_;
  bool alone_;
};

// Moves registers from the producer warp group to the consumers. They start with equal shares of the 512 that a
// multiprocessor has for each lane, in multiples of 8.
template <int kConsumers, int kProducerRegisters>
struct RegisterShares {
  static constexpr int kGroups = kConsumers + 1, kUnit = 8, kPool = 512 / kGroups / kUnit * kUnit * kGroups;
  static RA_INLINE void take_for_producer() { ptx::shrink_registers<kProducerRegisters>(); }
  static RA_INLINE void take_for_consumer() { ptx::grow_registers<(kPool - kProducerRegisters) / kConsumers>(); }
};

}  // namespace ra::hopper
