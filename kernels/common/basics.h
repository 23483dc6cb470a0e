// Constants and integer helpers for host and device code alike.
#pragma once

#include <cstdint>

#include "../ringattn_kernels.h"

#define RA_INLINE inline __attribute__((always_inline))

namespace ra {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;
constexpr float kInfinity = __builtin_inff();

template <class Int>
RA_INLINE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
RA_INLINE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class Int>
RA_INLINE constexpr Int clamp(Int value, Int least, Int most) {
  return value < least ? least : (value > most ? most : value);
}

struct Range {
  int begin, end;

  RA_INLINE bool empty() const { return end <= begin; }
  RA_INLINE int size() const { return empty() ? 0 : end - begin; }
  RA_INLINE bool contains(int index) const { return index >= begin && index < end; }
};

// Which local query heads share which local KV head. The first and last group may be cut short.
struct HeadGroups {
  int heads, group, skipped;

  explicit HeadGroups(const ra_block& block)
      : heads(int(block.heads)), group(int(block.group)), skipped(int(block.first_head % block.group)) {}

  RA_INLINE int kv_head_of(int head) const { return (skipped + head) / group; }
  RA_INLINE Range heads_of(int kv_head) const {
    return {clamp(kv_head * group - skipped, 0, heads), clamp((kv_head + 1) * group - skipped, 0, heads)};
  }
};

}  // namespace ra
