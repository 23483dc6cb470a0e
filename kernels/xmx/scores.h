// From q.k to a score, in units of log2: scale, softcap and ALiBi; and which weights dropout keeps.
#pragma once

#include "../common/scores.h"
#include "tensors.h"

namespace ra::xmx {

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

  RA_INLINE QueryLanes(const ScoreRules& rule, int batch, Ints heads, Ints queries) {
    if (kPlain || !rule.query_positions) return;
    position = per_lane([&](int, int query) RA_LAMBDA { return rule.query_positions[query]; }, queries);
    if (rule.slopes)
      log2_slope = per_lane([&](int, int head) RA_LAMBDA { return rule.slope(batch, head) * kLog2E; }, heads);
    if (!rule.drops()) return;
    const auto stream_of = [&](int, int head, int at)
                               RA_LAMBDA { return dropout::query_stream(rule.head_stream(batch, head), uint32_t(at)); };
    stream = per_lane(stream_of, heads, position);
  }
};

// One key on each lane.
template <bool kPlain>
struct KeyLanes {
  Ints position{};

  RA_INLINE KeyLanes(const ScoreRules& rule, int batch, Ints keys) {
    if (kPlain || !rule.key_positions) return;
    position = per_lane([&](int, int key) RA_LAMBDA { return rule.key_positions_of(batch)[key]; }, keys);
  }
};

RA_INLINE Floats tanh(Floats value) {
  return ra::tanh<WeightType::k16Bits>(value,
                                       [](Floats at) RA_LAMBDA { return 1.0f / (exp2(at * (2 * kLog2E)) + 1.0f); });
}

enum class Rows { kQueries, kKeys };

// The query-key pairs of one fragment. One side lies along the lanes; row r of the other is lane `top + r` of its own.
template <bool kPlain, Rows kRows>
struct Pairs {
  const ScoreRules& rule;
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
    if (kPlain || !rule.caps()) {
      unrolled<kFragmentRows>([&](int row) RA_LAMBDA { products[row] *= rule.scale_log2; });
    } else {
      unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
        const Floats bounded = tanh(products[row] * rule.scale_over_softcap);
        products[row] = bounded * rule.softcap_log2;
        capped(row, 1.0f - bounded * bounded);
      });
    }
    if (kPlain || !rule.slopes) return;
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA {
      const Ints offset = of_query(queries.position, row) - of_key(keys.position, row);
      products[row] -= of_query(queries.log2_slope, row) * to_floats(offset < 0 ? -offset : offset);
    });
  }

  RA_INLINE bool drops() const { return !kPlain && rule.drops(); }

  RA_INLINE auto kept(int row) const {
    return dropout::draw(of_query(queries.stream, row), to_words(of_key(keys.position, row))) >= rule.drop_threshold;
  }
};

}  // namespace ra::xmx
