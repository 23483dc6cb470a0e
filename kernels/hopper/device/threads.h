// Where a work-item stands in its work-group, and what it exchanges with its neighbours.
#pragma once

#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/work_group_scratch_memory.hpp>
#include <sycl/group_algorithm.hpp>
#include <sycl/group_barrier.hpp>
#include <type_traits>

#include "variant.h"

namespace ra::hopper {

RA_INLINE sycl::nd_item<1> work_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }

// The compiler then recomputes what depends on the value, instead of keeping that in registers through the loops.
template <class Value>
RA_INLINE Value opaque(Value value) {
  if constexpr (std::is_pointer_v<Value>)
    asm volatile("" : "+l"(value));
  else if constexpr (std::is_same_v<Value, float>)
    asm volatile("" : "+f"(value));
  else
    asm volatile("" : "+r"(value));
  return value;
}

RA_INLINE uint32_t thread_index() { return opaque<uint32_t>(work_item().get_local_id(0)); }

// Has the compiler read again what it wrote to shared memory, instead of keeping it in registers.
RA_INLINE void spare_registers() { asm volatile("" ::: "memory"); }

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
template <int kLanes, class Value>
RA_INLINE Value sum_over_lanes(Value value) {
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
