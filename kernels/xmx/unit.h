// What the tile logic asks of the machine, from SYCL or from a stand-in in plain C++.
//
// A kernel is written for one sub-group. `Floats`, `Ints` and `Words` have a value for each of its lanes; every other
// variable, and so every branch, is the same on all of them.
//   per_lane(body, values...)     body(lane, value...) on each lane: the only way to touch memory lane by lane
//   of_lane, any_lane, max_of_lanes, sum_of_lanes
//   Fragment                      [8, 16] floats; lane c holds column c
//   Left, Right, Accumulator      the operands of one product, and its sum
//   prefetch_block, launch, launch_with_all_registers
#pragma once

#ifdef SYCL_LANGUAGE_VERSION
#include "sycl_unit.h"
#else
#include "stand_in_unit.h"
#endif

namespace ra::xmx {

RA_INLINE Floats on_all_lanes(float value) { return Floats{} + value; }

template <class Value>
RA_INLINE constexpr Value least(Value first, Value second) {
  return first < second ? first : second;
}

template <class Value>
RA_INLINE constexpr Value most(Value first, Value second) {
  return first < second ? second : first;
}

}  // namespace ra::xmx
