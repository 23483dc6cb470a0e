// A sub-group and its matrix unit in plain C++, so that tests can run the tile logic on any CPU. See unit.h.
// It refuses the block loads that a GPU would get wrong without a word.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "tiles.h"

#define RA_LAMBDA

namespace ra::xmx {

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int __attribute__((vector_size(kLanes * sizeof(int))));
using Words = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Fragment = std::array<Floats, kFragmentRows>;

template <int kCount, class Body>
RA_INLINE void unrolled(Body&& body) {
  for (int index = 0; index < kCount; ++index) body(index);
}

inline Ints lane_index() { return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }

template <class Body, class... Values>
auto per_lane(Body&& body, Values... values) {
  using Result = decltype(body(0, values[0]...));
  if constexpr (std::is_void_v<Result>) {
    for (int lane = 0; lane < kLanes; ++lane) body(lane, values[lane]...);
  } else {
    typedef Result Results __attribute__((vector_size(kLanes * sizeof(Result))));
    Result results[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) results[lane] = body(lane, values[lane]...);
    return __builtin_bit_cast(Results, results);
  }
}

template <class Values>
auto of_lane(const Values& values, int lane) {
  return +values[lane];
}

inline bool any_lane(Ints holds) {
  bool any = false;
  per_lane([&](int, int value) { any |= value != 0; }, holds);
  return any;
}

inline float max_of_lanes(Floats values) {
  float largest = values[0];
  per_lane([&](int, float value) { largest = std::fmax(largest, value); }, values);
  return largest;
}

inline float sum_of_lanes(Floats values) {
  float sum = 0;
  per_lane([&](int, float value) { sum += value; }, values);
  return sum;
}

inline Floats exp2(Floats values) {
  return per_lane([](int, float value) { return std::exp2(value); }, values);
}
inline Floats log2(Floats values) {
  return per_lane([](int, float value) { return std::log2(value); }, values);
}
// As fmax: a NaN loses.
inline Floats larger(Floats first, Floats second) { return first < second || first != first ? second : first; }
inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
inline Words to_words(Ints values) { return __builtin_convertvector(values, Words); }

// Not every compiler has _Float16. Times 2^-112, an fp16 is an fp32 with the same exponent bits, subnormals included.
constexpr float kHalfToFloat = 0x1p112f;
constexpr uint32_t kHalfSign = 0x8000, kHalfInfinity = 0x7c00, kFloatInfinity = 0x7f800000, kNan = 0x7fff;
constexpr int kHalfLostBits = 13, kBfloatLostBits = 16;

inline uint32_t drop_bits_to_nearest_even(uint32_t bits, int lost) {
  return (bits + (1u << (lost - 1)) - 1 + (bits >> lost & 1)) >> lost;
}

template <ra_dtype kDtype>
Element narrow(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  if (std::isnan(value)) return kNan;
  if constexpr (kDtype == RA_BFLOAT16) return drop_bits_to_nearest_even(bits, kBfloatLostBits);
  const auto scaled = __builtin_bit_cast(uint32_t, std::fabs(value) / kHalfToFloat);
  return (bits >> 16 & kHalfSign) | std::min(drop_bits_to_nearest_even(scaled, kHalfLostBits), kHalfInfinity);
}

template <ra_dtype kDtype>
Floats widen_lanes(Words bits) {
  if constexpr (kDtype == RA_BFLOAT16) return Floats(bits << kBfloatLostBits);
  const Words value = Words(Floats((bits & ~kHalfSign) << kHalfLostBits) * kHalfToFloat) | (bits & kHalfSign) << 16;
  // Only the largest exponent carries into the sign's place.
  const Words is_special = ((bits & kHalfInfinity) + (kHalfSign - kHalfInfinity)) / kHalfSign;
  return Floats(value | (-is_special & kFloatInfinity));
}

template <ra_dtype kDtype>
float widen(Element bits) {
  return widen_lanes<kDtype>(Words{bits})[0];
}

inline void check_block_load(const Element* corner, int pitch) {
  if (pitch < kLeastPitch || pitch > kMostPitch || pitch % kLoadAlignment ||
      reinterpret_cast<uintptr_t>(corner) % (kLoadAlignment * sizeof(Element)))
    throw std::logic_error("a block load breaks the GPU's rules on alignment or pitch");
}

template <ra_dtype kDtype>
Floats load_row(const Element* first, int64_t stride) {
  return widen_lanes<kDtype>(per_lane([&](int lane) { return uint32_t(first[lane * stride]); }));
}

template <ra_dtype kDtype>
struct Left {
  Fragment values;

  void load(const Element* corner, int pitch) {
    check_block_load(corner, pitch);
    for (int row = 0; row < kFragmentRows; ++row) values[row] = load_row<kDtype>(corner + row * pitch, 1);
  }

  void assign(const Fragment& source) {
    for (int row = 0; row < kFragmentRows; ++row)
      values[row] =
          widen_lanes<kDtype>(per_lane([](int, float value) { return uint32_t(narrow<kDtype>(value)); }, source[row]));
  }
};

template <ra_dtype kDtype, Order kOrder>
struct Right {
  std::array<Floats, kLanes> values;

  void load(const Element* corner, int pitch) {
    check_block_load(corner, pitch);
    for (int row = 0; row < kLanes; ++row)
      values[row] =
          kOrder == Order::kAsIs ? load_row<kDtype>(corner + row * pitch, 1) : load_row<kDtype>(corner + row, pitch);
  }
};

class Accumulator {
 public:
  void clear() { values_ = {}; }

  template <ra_dtype kDtype, Order kOrder>
  void add_product(const Left<kDtype>& left, const Right<kDtype, kOrder>& right) {
    for (int row = 0; row < kFragmentRows; ++row) {
      Floats sum = values_[row];
      for (int inner = 0; inner < kLanes; ++inner) sum += left.values[row][inner] * right.values[inner];
      values_[row] = sum;
    }
  }

  Fragment read() const { return values_; }
  void assign(const Fragment& source) { values_ = source; }

 private:
  Fragment values_;
};

// Touches the block's first and last element, so that a prefetch outside a tensor is caught like a load.
inline void prefetch_block(const volatile Element* corner, int pitch) {
  check_block_load(const_cast<const Element*>(corner), pitch);
  [[maybe_unused]] const int touched = corner[0] + corner[(kPrefetchRows - 1) * pitch + kPrefetchWidth - 1];
}

template <class Kernel>
void launch(void*, Grid grid, const Kernel& kernel) {
  for (int batch = 0; batch < grid.batch; ++batch)
    for (int head = 0; head < grid.heads; ++head)
      for (int tile = 0; tile < grid.tiles; ++tile) kernel(Task{batch, head, tile});
}

template <class Kernel>
void launch_with_all_registers(void* stream, Grid grid, const Kernel& kernel) {
  launch(stream, grid, kernel);
}

}  // namespace ra::xmx
