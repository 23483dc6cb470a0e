// The online softmax, in base 2.
#pragma once

#include "matrices.h"

namespace ra::hopper {

// Before any key the maximum is -inf, and subtracting that would give NaN.
RA_INLINE float finite_shift(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

// Joins an earlier normalised output to newer weights that add up to `sum` relative to `maximum`.
struct Merge {
  float earlier_factor, newer_factor, lse;

  RA_INLINE Merge(float earlier_lse, float maximum, float sum) {
    const float earlier_log2 = earlier_lse * kLog2E, shift = finite_shift(__builtin_fmaxf(earlier_log2, maximum));
    const float earlier = ptx::exp2(earlier_log2 - shift), newer = ptx::exp2(maximum - shift);
    const float total = __builtin_fmaf(sum, newer, earlier), inverse = ptx::reciprocal(total);
    // A row that sees nothing keeps its bits.
    earlier_factor = sum == 0 ? 1 : earlier * inverse;
    newer_factor = sum == 0 ? 0 : newer * inverse;
    lse = sum == 0 ? earlier_lse : (shift + ptx::log2(total)) * kLn2;
  }
};

RA_INLINE float earlier_lse(const RunningState& state, int64_t offset, int head) {
  if (state.previous.data) return state.lse[offset];
  return state.sinks ? state.sinks[head] : -kInfinity;
}

// For a thread's two rows. A row keeps its reference point until a score exceeds it by kSlack, so that after the first
// tiles the output is hardly ever rescaled. Weights then reach 256, well within fp16.
class OnlineSoftmax {
 public:
  // PingPong scores into weights. `scale` is positive, and takes the scores to base 2.
  template <int kKeys>
  RA_INLINE void update(Accumulator<kKeys>& scores, float scale, bool is_first) {
    moved_ = is_first || ptx::any_lane(may_move(scores, scale));
    if (moved_) move_reference(scores, scale);
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      const float shift = finite_shift(maximum_[row]);
      RA_UNROLL for (int slot = 0; slot < scores.kSlots; ++slot) {
        scores.at(row, slot) = ptx::exp2(__builtin_fmaf(scores.at(row, slot), scale, -shift));
        sum_[row] += scores.at(row, slot);
      }
    }
  }

  // Brings the output of the earlier tiles to the reference point of the last call of update().
  RA_INLINE void correct(Accumulator<kValueDim>& out) const {
    if (!moved_) return;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) out.scale_row(row, correction_[row]);
  }

  // Keeps the additions of update() ahead of this point.
  RA_INLINE void pin() { RA_UNROLL for (float& sum : sum_) asm volatile("" : "+f"(sum)); }

  RA_INLINE float maximum(int row) const { return maximum_[row]; }
  RA_INLINE float sum(int row) const { return sum_over_lanes<kRowLanes>(sum_[row]); }

 private:
  static constexpr float kSlack = 8;

  // Looks at this lane's scores alone, and compares them as integers, which Hopper does three at a time. Positive
  // floats keep their order that way, and the others count as 0.
  template <int kKeys>
  RA_INLINE bool may_move(Accumulator<kKeys>& scores, float scale) const {
    constexpr int kChains = 2;  // for each row, so that no comparison waits for the one before it
    bool moves = false;
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      int bound[kChains] = {};
      RA_UNROLL for (int slot = 0; slot < scores.kSlots; ++slot) {
        int& chain = bound[slot / 2 % kChains];
        chain = __builtin_elementwise_max(chain, __builtin_bit_cast(int, scores.at(row, slot)));
      }
      moves |=
          !(__builtin_bit_cast(float, __builtin_elementwise_max(bound[0], bound[1])) * scale <= maximum_[row] + kSlack);
    }
    return moves;
  }

  template <int kKeys>
  RA_INLINE void move_reference(Accumulator<kKeys>& scores, float scale) {
    RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
      float even = scores.at(row, 0), odd = scores.at(row, 1);
      RA_UNROLL for (int slot = 2; slot < scores.kSlots; slot += 2) {
        even = __builtin_fmaxf(even, scores.at(row, slot));
        odd = __builtin_fmaxf(odd, scores.at(row, slot + 1));
      }
      const float largest = max_over_lanes<kRowLanes>(__builtin_fmaxf(even, odd)) * scale;
      const bool moves = largest > maximum_[row] + kSlack;
      correction_[row] = moves ? ptx::exp2(maximum_[row] - largest) : 1;
      maximum_[row] = moves ? largest : maximum_[row];
      sum_[row] *= correction_[row];
    }
  }

  float maximum_[kThreadRows] = {-kInfinity, -kInfinity};
  float sum_[kThreadRows] = {0, 0};  // of this lane's columns
  float correction_[kThreadRows];
  bool moved_;  // in any lane of the warp, perhaps
};

}  // namespace ra::hopper
