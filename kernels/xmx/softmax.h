// The softmax of a tile of queries, step by step, and its merge with what came before.
#pragma once

#include <limits>

#include "products.h"

namespace ra::xmx {

// The softmax over two sets of keys is this mix of the softmaxes over each. Logarithms are natural.
struct Mix {
  Floats lse, first_share, second_share;

  RA_INLINE Mix(Floats first_lse, Floats second_lse) {
    const Floats top = larger(larger(first_lse, second_lse), on_all_lanes(std::numeric_limits<float>::lowest()));
    const Floats first = exp2((first_lse - top) * kLog2E), second = exp2((second_lse - top) * kLog2E);
    const Floats total = first + second;
    lse = top + log2(total) * kLn2;
    first_share = total == 0 ? 0.0f : first / total;
    second_share = total == 0 ? 0.0f : second / total;
  }
};

// Weights are taken relative to a reference for each row. A row's maximum would need a reduction across the lanes at
// every step, so the reference moves only when a score passes it by kHeadroom, which is rare after the first step.
template <TileShape kShape>
class OnlineSoftmax {
  static constexpr float kHeadroom = 8;  // weights stay below 2^8, well inside fp16
  using Scores = Tile<Fragment, kShape.rows, kShape.columns>;

 public:
  RA_INLINE OnlineSoftmax() {
    unrolled<kShape.rows>([&](int row) RA_LAMBDA { lane_sums_[row] = Floats{}; });
  }

  // Turns scores into weights. Calls rescale(factors) first if earlier weights have to shrink.
  template <class Rescale>
  RA_INLINE void update(Scores& scores, Rescale&& rescale) {
    Floats excess = on_all_lanes(0);
    unrolled<kShape.rows>([&](int row)
                              RA_LAMBDA { excess = larger(excess, lane_max(scores, row) - of_lane(reference_, row)); });
    if (any_lane(excess > kHeadroom)) rescale(raise_reference(scores));
    each_fragment<kShape.rows, kShape.columns>([&](int down, int across) RA_LAMBDA {
      unrolled<kFragmentRows>([&](int index) RA_LAMBDA {
        const int row = down * kFragmentRows + index;
        Floats& score = scores[down][across][index];
        score = exp2(score - of_lane(reference_, row));
        lane_sums_[row] += score;
      });
    });
  }

  // Lane r has the sum of row r's weights.
  RA_INLINE Floats totals() const {
    Floats totals{};
    unrolled<kShape.rows>([&](int row) RA_LAMBDA {
      const float total = sum_of_lanes(lane_sums_[row]);
      totals = lane_index() == row ? total : totals;
    });
    return totals;
  }

  RA_INLINE Floats lse(Floats totals) const { return (reference_ + log2(totals)) * kLn2; }

 private:
  RA_INLINE static Floats lane_max(const Scores& scores, int row) {
    const auto& fragments = scores[row / kFragmentRows];
    Floats largest = fragments[0][row % kFragmentRows];
    unrolled<kShape.columns / kLanes - 1>(
        [&](int across) RA_LAMBDA { largest = larger(largest, fragments[across + 1][row % kFragmentRows]); });
    return largest;
  }

  // Only for the rows that need it, so that not even a row's rounding depends on its neighbours.
  RA_INLINE Floats raise_reference(const Scores& scores) {
    Floats maximum = reference_;
    unrolled<kShape.rows>([&](int row) RA_LAMBDA {
      const float largest = max_of_lanes(lane_max(scores, row));
      maximum = lane_index() == row ? largest : maximum;
    });
    const Floats raised = maximum - reference_ > kHeadroom ? maximum : reference_;
    const Floats factors = exp2(reference_ - raised);
    reference_ = raised;
    unrolled<kShape.rows>([&](int row) RA_LAMBDA { lane_sums_[row] *= of_lane(factors, row); });
    return factors;
  }

  // Lane r is for row r. Finite, so that a masked score minus it is -inf and not NaN.
  Floats reference_ = on_all_lanes(std::numeric_limits<float>::lowest());
  Floats lane_sums_[kShape.rows];
};

}  // namespace ra::xmx
