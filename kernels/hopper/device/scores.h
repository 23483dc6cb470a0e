// The general variant's scores: softcap, ALiBi and dropout. Each is a pass of its own, skipped when it is off.
#pragma once

#include "matrices.h"

namespace ra::hopper {

// The hardware's tanh is off by 5e-4, which the cap would multiply.
RA_INLINE float precise_tanh(float value) {
  return tanh<WeightType::k16Bits>(
      value, [](float at) RA_LAMBDA { return ptx::reciprocal(ptx::exp2(at * (2 * kLog2E)) + 1); });
}

// The global positions of a run of tokens. Those past the end are masked, and repeat the last one.
struct Positions {
  const int32_t* table;
  int first, count;

  RA_INLINE int at(int offset) const { return table[first + offset < count ? first + offset : count - 1]; }
  RA_INLINE int of_slot(int slot) const { return at(first_column() + column_offset(slot)); }
};

RA_INLINE float distance(int position, int other) { return __builtin_fabsf(float(position - other)); }

// Forward, and backward for wide heads: a thread's rows are queries, each with its own head.
class QueryRules {
 public:
  RA_INLINE void set_row(const ScoreRules& rules, int row, int batch, int query, int head) {
    position_[row] = rules.query_positions ? rules.query_positions[query] : 0;
    slope_[row] = rules.slopes ? rules.slope(batch, head) * kLog2E : 0;
    stream_[row] = rules.drops() ? dropout::query_stream(rules.head_stream(batch, head), uint32_t(position_[row])) : 0;
  }

  // From products to scores in base 2. With a softcap it calls capped(index of the value, derivative of the cap).
  template <int kKeys, class Capped>
  RA_INLINE void score(const ScoreRules& rules, Positions keys, Accumulator<kKeys>& scores, Capped capped) const {
    if (rules.caps()) {
      RA_UNROLL for (int index = 0; index < kThreadRows * scores.kSlots; ++index) {
        const float bounded = precise_tanh(scores.values[index] * rules.scale_over_softcap);
        scores.values[index] = rules.softcap_log2 * bounded;
        capped(index, __builtin_fmaf(-bounded, bounded, 1));
      }
    } else {
      RA_UNROLL for (float& value : scores.values) value *= rules.scale_log2;
    }
    if (!rules.slopes) return;
    RA_UNROLL for (int slot = 0; slot < scores.kSlots; ++slot) {
      const int key = keys.of_slot(slot);
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        scores.at(row, slot) = __builtin_fmaf(-slope_[row], distance(position_[row], key), scores.at(row, slot));
      }
    }
  }

  // The kept weights are scaled later, with the output.
  template <int kKeys>
  RA_INLINE void drop(const ScoreRules& rules, Positions keys, Accumulator<kKeys>& weights) const {
    if (!rules.drops()) return;
    RA_UNROLL for (int slot = 0; slot < weights.kSlots; ++slot) {
      const uint32_t key = keys.of_slot(slot);
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if (dropout::draw(stream_[row], key) < rules.drop_threshold) weights.at(row, slot) = 0;
      }
    }
  }

 private:
  int position_[kThreadRows];
  float slope_[kThreadRows];
  uint32_t stream_[kThreadRows];
};

// Backward: a thread's rows are keys, and its columns are queries of one head.
struct KeyRules {
  const ScoreRules& rules;
  Positions keys, queries;
  int batch, head;

  // Applies dropout to the weights' gradients. Returns one bit for each value: whether it was kept.
  template <int kQueries>
  RA_INLINE uint32_t drop_gradients(Accumulator<kQueries>& gradients) const {
    static_assert(!kGeneral || kThreadRows * Accumulator<kQueries>::kSlots <= 32);
    if (!rules.drops()) return 0;
    const uint32_t of_head = rules.head_stream(batch, head);
    const int key[kThreadRows] = {keys.at(row_in_group(0)), keys.at(row_in_group(1))};
    uint32_t kept = 0;
    RA_UNROLL for (int slot = 0; slot < gradients.kSlots; ++slot) {
      const uint32_t stream = dropout::query_stream(of_head, uint32_t(queries.of_slot(slot)));
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        const bool keep = dropout::draw(stream, uint32_t(key[row])) >= rules.drop_threshold;
        gradients.at(row, slot) = keep ? gradients.at(row, slot) * rules.kept_scale : 0;
        kept |= keep ? bit(row, slot) : 0;
      }
    }
    return kept;
  }

  // The kept weights are scaled later, with dv.
  template <int kQueries>
  RA_INLINE void drop_weights(uint32_t kept, Accumulator<kQueries>& weights) const {
    if (!rules.drops()) return;
    RA_UNROLL for (int slot = 0; slot < weights.kSlots; ++slot) {
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        if (!(kept & bit(row, slot))) weights.at(row, slot) = 0;
      }
    }
  }

  // From products to scores in base 2. The gradients take the cap's derivative.
  template <int kQueries>
  RA_INLINE void score(Accumulator<kQueries>& scores, Accumulator<kQueries>& gradients) const {
    if (opaque(rules.softcap_log2) != 0) {
      RA_UNROLL for (int index = 0; index < kThreadRows * scores.kSlots; ++index) {
        const float capped = precise_tanh(scores.values[index] * rules.scale_over_softcap);
        scores.values[index] = rules.softcap_log2 * capped;
        gradients.values[index] *= __builtin_fmaf(-capped, capped, 1);
      }
    } else {
      RA_UNROLL for (float& value : scores.values) value *= rules.scale_log2;
    }
    if (!rules.slopes) return;
    const float slope = rules.slope(batch, head) * kLog2E;
    const int key[kThreadRows] = {keys.at(row_in_group(0)), keys.at(row_in_group(1))};
    RA_UNROLL for (int slot = 0; slot < scores.kSlots; ++slot) {
      const int query = queries.of_slot(slot);
      RA_UNROLL for (int row = 0; row < kThreadRows; ++row) {
        scores.at(row, slot) = __builtin_fmaf(-slope, distance(query, key[row]), scores.at(row, slot));
      }
    }
  }

  static RA_INLINE constexpr uint32_t bit(int row, int slot) { return 1u << (slot * kThreadRows + row); }
};

}  // namespace ra::hopper
