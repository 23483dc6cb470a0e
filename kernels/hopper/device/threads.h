// Where a work-item stands in its work-group, and what it exchanges with its neighbours.
#pragma once

#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/work_group_scratch_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>

#include "variant.h"

namespace ra::hopper {

RA_INLINE sycl::nd_item<1> work_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }

// Opaque, so that the compiler recomputes what depends on it instead of policy that in registers through the loops.
RA_INLINE uint32_t thread_index() {
  uint32_t index = work_item().get_local_id(0);
  asm volatile("" : "+r"(index));
  return index;
}

RA_INLINE uint32_t work_group_index() { return work_item().get_group(0); }
RA_INLINE uint32_t work_group_count() { return work_item().get_group_range(0); }
RA_INLINE uint32_t lane_index() { return thread_index() % kWarpSize; }
RA_INLINE uint32_t warp_in_group() { return thread_index() / kWarpSize % kGroupWarps; }

RA_INLINE void sync_work_group() { sycl::group_barrier(work_item().get_group()); }
RA_INLINE void sync_warp() { sycl::group_barrier(work_item().get_sub_group()); }

// Tells the compiler that all lanes agree, so that it keeps the value in a uniform register.
RA_INLINE int uniform(int value) { return sycl::group_broadcast(work_item().get_sub_group(), value); }

template <class Value>
RA_INLINE Value from_lane_xor(Value value, int mask) {
  return sycl::permute_group_by_xor(work_item().get_sub_group(), value, mask);
}

// Over each run of `kLanes` lanes.
template <int kLanes>
RA_INLINE float sum_over_lanes(float value) {
  RA_UNROLL for (int mask = 1; mask < kLanes; mask *= 2) value += from_lane_xor(value, mask);
  return value;
}

template <int kLanes>
RA_INLINE float max_over_lanes(float value) {
  RA_UNROLL for (int mask = 1; mask < kLanes; mask *= 2) value = __builtin_fmaxf(value, from_lane_xor(value, mask));
  return value;
}

// The work-group's shared memory. It starts on a multiple of 1024 bytes as long as the kernel declares no other.
template <class Layout>
RA_INLINE Layout& shared_memory() {
  static_assert(sizeof(Layout) <= kSharedBytes);
  return *static_cast<Layout*>(sycl::ext::oneapi::experimental::get_work_group_scratch_memory());
}

}  // namespace ra::hopper
