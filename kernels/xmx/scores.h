// From q.k to a score, in units of log2: scale, softcap and ALiBi; and which weights dropout keeps.
#pragma once

#include <limits>

#include "../common/dropout.h"
#include "tensors.h"

namespace ra::xmx {

// ra_scores without fp64, which not every GPU has.
struct ScoreRule {
  float scale, log2_scale, log2_softcap, scale_over_softcap, kept_scale;
  uint32_t drop_below;
  int first_head;
  const float* slopes;
  const int64_t* seed;  // null without dropout
  const int32_t *query_positions, *key_positions;

  explicit ScoreRule(const ra_block& block) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    const auto finite = [&](double value) { return float(clamp(value, -kLargest, kLargest)); };
    const ra_scores& scores = block.scores;
    const bool positioned = scores.slopes || scores.dropout > 0;
    scale = float(scores.scale);
    log2_scale = finite(scores.scale * kLog2E);
    log2_softcap = finite(scores.softcap * kLog2E);
    scale_over_softcap = scores.softcap > 0 ? finite(scores.scale / scores.softcap) : 0;
    kept_scale = float(1 / (1 - scores.dropout));
    drop_below = dropout::threshold(scores.dropout);
    first_head = int(block.first_head);
    slopes = scores.slopes;
    seed = scores.dropout > 0 ? scores.seed : nullptr;
    query_positions = positioned ? scores.query_positions : nullptr;
    key_positions = positioned ? scores.key_positions : nullptr;
  }
};

// Lane c holds token `first + c`, or the last one where a tile is longer than the tensor.
RA_INLINE Ints tokens_from(int first, int tokens) {
  return per_lane([&](int lane) RA_LAMBDA { return least(first + lane, tokens - 1); });
}

// One query on each lane.
template <bool kPlain>
struct QueryLanes {
  Ints position{};
  Floats log2_slope{};
  Words stream{};

  RA_INLINE QueryLanes(const ScoreRule& rule, int batch, Ints heads, Ints queries) {
    if (kPlain || !rule.query_positions) return;
    position = per_lane([&](int, int query) RA_LAMBDA { return rule.query_positions[query]; }, queries);
    if (rule.slopes) log2_slope = per_lane([&](int, int head) RA_LAMBDA { return rule.slopes[head] * kLog2E; }, heads);
    if (!rule.seed) return;
    const auto stream_of = [&](int, int head, int at) RA_LAMBDA {
      return dropout::query_stream(dropout::head_stream(*rule.seed, batch, rule.first_head + head), uint32_t(at));
    };
    stream = per_lane(stream_of, heads, position);
  }
};

// One key on each lane.
template <bool kPlain>
struct KeyLanes {
  Ints position{};

  RA_INLINE KeyLanes(const ScoreRule& rule, Ints keys) {
    if (kPlain || !rule.key_positions) return;
    position = per_lane([&](int, int key) RA_LAMBDA { return rule.key_positions[key]; }, keys);
  }
};

RA_INLINE Floats tanh(Floats value) {
  // Near 0 the quotient cancels, and a large softcap would magnify what is lost. The series is exact to fp32 there.
  constexpr float kSeriesBelow = 0.25f;
  const Floats square = value * value;
  const Floats series = -1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835)));
  const Floats quotient = 1.0f - 2.0f / (exp2(value * (2 * kLog2E)) + 1.0f);
  return square < kSeriesBelow * kSeriesBelow ? value + value * square * series : quotient;
}

enum class Rows { kQueries, kKeys };

// The query-key pairs of one fragment. One side lies along the lanes; row r of the other is lane `top + r` of its own.
template <bool kPlain, Rows kRows>
struct Pairs {
  const ScoreRule& rule;
  const QueryLanes<kPlain>& queries;
  const KeyLanes<kPlain>& keys;
  int top;

  template <class Values>
  RA_INLINE Values of_query(Values values, int row) const {
    return kRows == Rows::kQueries ? Values{} + of_lane(values, top + row) : values;
  }

  template <class Values>
  RA_INLINE Values of_key(Values values, int row) const {
    return kRows == Rows::kKeys ? Values{} + of_lane(values, top + row) : values;
  }

  // Turns products into scores. With a softcap it calls capped(row, derivative of the cap).
  template <class Capped>
  RA_INLINE void score(Fragment& products, Capped&& capped) const {
    if (kPlain || rule.log2_softcap == 0) {
      unrolled<kFragmentRows>([&](int row) RA_LAMBDA { products[row] *= rule.log2_scale; });
    } else {
      unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
        const Floats bounded = tanh(products[row] * rule.scale_over_softcap);
        products[row] = bounded * rule.log2_softcap;
        capped(row, 1.0f - bounded * bounded);
      });
    }
    if (kPlain || !rule.slopes) return;
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
      const Ints offset = of_query(queries.position, row) - of_key(keys.position, row);
      products[row] -= of_query(queries.log2_slope, row) * to_floats(offset < 0 ? -offset : offset);
    });
  }

  RA_INLINE bool drops() const { return !kPlain && rule.seed; }

  RA_INLINE auto kept(int row) const {
    return dropout::draw(of_query(queries.stream, row), to_words(of_key(keys.position, row))) >= rule.drop_below;
  }
};

}  // namespace ra::xmx
