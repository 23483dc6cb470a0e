// Explicit vectors in the dialect that GCC, Clang and SYCL share, and the arithmetic of the softmax on them.
#pragma once

#include <utility>

#include "../common/scores.h"
#include "tile_sizes.h"

#define RA_UNROLL _Pragma("GCC unroll 32")
#define RA_INLINE_LAMBDA __attribute__((always_inline))

namespace ra::cpu {

// A cast between two of the 32-bit types keeps the bits.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using Words = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using HalfWords = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));

constexpr uint32_t kSignBit = 0x80000000u;
constexpr int kMantissaBits = 23, kExponentBias = 127;

template <class Scalar>
RA_INLINE constexpr Scalar least(Scalar first, Scalar second) {
  return second < first ? second : first;
}

// Also for vectors. A NaN in `second` is ignored.
template <class Value>
RA_INLINE constexpr Value most(Value first, Value second) {
  return second > first ? second : first;
}

RA_INLINE Range intersect(Range first, Range second) {
  return {most(first.begin, second.begin), least(first.end, second.end)};
}

RA_INLINE Floats splat(float value) { return value - Floats{}; }
RA_INLINE Ints splat(int32_t value) { return value + Ints{}; }
RA_INLINE Words splat(uint32_t value) { return value + Words{}; }

RA_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & ~kSignBit); }

// Cuts both vectors into runs of kRun lanes, and interleaves their even (kOdd = 0) or their odd runs.
template <int kRun, int kOdd, int... kLane>
RA_INLINE Floats interleave(Floats first, Floats second, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, (kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0))...);
#else
  return __builtin_shuffle(first, second, Ints{(kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0))...});
#endif
}

template <int kRun, int kOdd>
RA_INLINE Floats interleave(Floats first, Floats second) {
  return interleave<kRun, kOdd>(first, second, std::make_integer_sequence<int, kLanes>{});
}

template <int kRun = kLanes / 2>
RA_INLINE void transpose(Floats (&square)[kLanes]) {
  RA_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & kRun) continue;
    const Floats upper = square[row], lower = square[row | kRun];
    square[row] = interleave<kRun, 0>(upper, lower);
    square[row | kRun] = interleave<kRun, 1>(upper, lower);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(square);
}

// These two leave their result in every lane.
template <int kRun = kLanes / 2>
RA_INLINE Floats sum_of_lanes(Floats values) {
  values = interleave<kRun, 0>(values, values) + interleave<kRun, 1>(values, values);
  if constexpr (kRun > 1) values = sum_of_lanes<kRun / 2>(values);
  return values;
}

template <int kRun = kLanes / 2>
RA_INLINE Floats most_of_lanes(Floats values) {
  values = most(interleave<kRun, 0>(values, values), interleave<kRun, 1>(values, values));
  if constexpr (kRun > 1) values = most_of_lanes<kRun / 2>(values);
  return values;
}

// e^x for x below 88, within 3e-7. Keeps NaN. Gives 0 for weights that no sum would notice, since their products would
// be subnormal numbers, which cost a hundred cycles each.
RA_INLINE Floats exp(Floats x) {
  constexpr float kNegligible = -64;
  constexpr float kRounder = (3 << (kMantissaBits - 1)) + kExponentBias;  // leaves a biased integer in the low bits
  constexpr float kPower2[] = {1, 0.69314700f, 0.24022242f, 0.055507338f, 0.0096715126f, 0.0013264727f};  // on +-0.5
  const Floats rounded = x * kLog2E + kRounder;
  const Floats whole = rounded - kRounder;
  const Floats fraction = x * kLog2E - whole;
  Floats power = fraction * kPower2[5] + kPower2[4];
  RA_UNROLL
  for (int term = 3; term >= 0; --term) power = power * fraction + kPower2[term];
  return x < kNegligible ? Floats{} : power * Floats(Words(rounded) << kMantissaBits);
}

RA_INLINE Floats tanh(Floats x) {
  constexpr float kSaturated = 20;  // keeps exp() finite
  return ra::tanh<WeightType::kFloat32>(x, [](Floats at) RA_INLINE_LAMBDA {
    return 1.f / (exp(2.f * (at > kSaturated ? splat(kSaturated) : at)) + 1.f);
  });
}

// The softmax so far of one query per lane: `total` sums e^(score - maximum).
struct OnlineSoftmax {
  Floats maximum, total;

  // What to subtract from scores. While all are masked it is 0, since -inf - -inf is NaN.
  RA_INLINE Floats shift() const { return maximum == -kInfinity ? Floats{} : maximum; }

  // Returns the factor by which everything summed so far shrinks.
  RA_INLINE Floats raise_to(Floats candidate) {
    const Floats before = maximum;
    maximum = most(maximum, candidate);
    const Floats factor = exp(before - shift());
    total *= factor;
    return factor;
  }

  RA_INLINE Floats normaliser() const { return total == 0.f ? Floats{} : 1.f / total; }
  RA_INLINE float lse(int lane) const { return maximum[lane] + __builtin_logf(total[lane]); }
};

}  // namespace ra::cpu
