// From q.k to a score, for every backend: scale, softcap and ALiBi; and the streams of dropout.
#pragma once

#include <limits>

#include "dropout.h"

namespace ra {

// Whether the fast variant applies. It takes the row maximum before scaling, which needs a positive scale.
RA_INLINE bool is_plain(const ra_scores& scores) {
  return float(scores.scale) > 0 && scores.softcap == 0 && scores.dropout == 0 && !scores.slopes;
}

// ra_scores without fp64, which not every GPU has. The `_log2` values give scores in base 2.
struct ScoreRules {
  float scale, scale_log2;
  float softcap, softcap_log2, scale_over_softcap;  // 0 for none
  float kept_scale;                                 // 1 / (1 - dropout)
  uint32_t drop_threshold;                          // a weight is kept when its draw is at least this
  int first_head;
  const float* slopes;
  const int64_t* seed;
  const int32_t *query_positions, *key_positions;  // null if no rule reads them
  int slopes_batch_stride, key_positions_batch_stride;

  explicit ScoreRules(const ra_block& block) {
    // A larger cap changes nothing, and would overflow in base 2. A smaller one would count as none.
    constexpr double kLargestCap = 1e30, kSmallestCap = std::numeric_limits<float>::min();
    constexpr double kLargest = std::numeric_limits<float>::max();
    const auto narrow = [&](double value) { return float(clamp(value, -kLargest, kLargest)); };
    const ra_scores& scores = block.scores;
    const double cap = scores.softcap > 0 ? clamp(scores.softcap, kSmallestCap, kLargestCap) : 0;
    scale = float(scores.scale);
    scale_log2 = narrow(scores.scale * kLog2E);
    softcap = float(cap);
    softcap_log2 = float(cap * kLog2E);
    scale_over_softcap = cap > 0 ? narrow(scores.scale / cap) : 0;
    kept_scale = float(1 / (1 - scores.dropout));
    drop_threshold = dropout::threshold(scores.dropout);
    first_head = int(block.first_head);
    slopes = scores.slopes;
    seed = scores.seed;
    query_positions = slopes || drops() ? scores.query_positions : nullptr;
    key_positions = slopes || drops() ? scores.key_positions : nullptr;
    slopes_batch_stride = int(scores.slopes_batch_stride);
    key_positions_batch_stride = int(scores.key_positions_batch_stride);
  }

  RA_INLINE bool caps() const { return softcap_log2 != 0; }
  RA_INLINE bool drops() const { return drop_threshold != 0; }

  // Each of these may be asked only if its rule is on.
  RA_INLINE float slope(int batch, int head) const { return slopes[batch * slopes_batch_stride + head]; }
  RA_INLINE const int32_t* key_positions_of(int batch) const {
    return key_positions + int64_t(batch) * key_positions_batch_stride;
  }
  RA_INLINE uint32_t head_stream(int batch, int head) const {
    return dropout::head_stream(*seed, batch, first_head + head);
  }
};

// The dtype that the weights are rounded to, which says how precise their scores must be.
enum class WeightType { kFloat32, k16Bits };

// The softcap's tanh, of a float or a vector of them. `falling(x)` is the device's 1 / (e^2x + 1).
// Near 0 that form cancels, and the cap would magnify what is lost, so a series takes over. The relative error stays
// below 1e-6 for fp32 weights, and 5e-6 otherwise.
template <WeightType kWeights, class Value, class Falling>
RA_INLINE Value tanh(Value x, Falling falling) {
  constexpr float kSeriesBelow = kWeights == WeightType::kFloat32 ? 0.25f : 0.05f;
  const Value square = x * x, closed = 1.f - 2.f * falling(x);
  Value series = x * (-1.f / 3);
  if constexpr (kWeights == WeightType::kFloat32)
    series = x * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < kSeriesBelow * kSeriesBelow ? x + square * series : closed;
}

}  // namespace ra
