// Rows of tensors in global memory.
#pragma once

#include "matrices.h"

namespace ra::hopper {

template <class Value, int kCount>
using Vector = Value __attribute__((ext_vector_type(kCount)));
using Floats2 = Vector<float, 2>;
using Floats4 = Vector<float, 4>;
using Floats8 = Vector<float, kVectorElements>;
using Elements8 = Vector<Element, kVectorElements>;

RA_INLINE int64_t row_offset(const ra_tensor& tensor, int batch, int token, int head) {
  return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
}

// In [batch, heads, queries].
RA_INLINE int64_t statistic_offset(const Sizes& sizes, int batch, int query, int head) {
  return (int64_t(batch) * sizes.heads + head) * sizes.queries + query;
}

template <class Value>
RA_INLINE Value* elements_at(const ra_tensor& tensor, int64_t offset) {
  return static_cast<Value*>(tensor.data) + offset;
}

template <class Values, class Value>
RA_INLINE Values load_as(const Value* source) {
  return *reinterpret_cast<const Values*>(source);
}

template <class Values, class Value>
RA_INLINE void store_as(Value* target, Values values) {
  *reinterpret_cast<Values*>(target) = values;
}

RA_INLINE Floats8 load_vector(const float* source) {
  Floats8 values;
  values.lo = load_as<Floats4>(source);
  values.hi = load_as<Floats4>(source + 4);
  return values;
}

// To a tensor in fp32 or the input's dtype.
RA_INLINE void store_vector(const ra_tensor& tensor, int64_t offset, Floats8 values) {
  if (tensor.dtype == RA_FLOAT32) {
    store_as<Floats4>(elements_at<float>(tensor, offset), values.lo);
    store_as<Floats4>(elements_at<float>(tensor, offset) + 4, values.hi);
    return;
  }
  Vector<Pair, kVectorElements / 2> pairs;
  RA_UNROLL for (int pair = 0; pair < kVectorElements / 2; ++pair) {
    pairs[pair] = ptx::pack(values[2 * pair], values[2 * pair + 1]);
  }
  store_as(elements_at<Element>(tensor, offset), pairs);
}

// Writes the first `columns` columns of a row, a multiple of 8 or none. The whole warp must call it.
template <int kColumns>
RA_INLINE void store_row(const ra_tensor& tensor, int64_t offset, Accumulator<kColumns>& source, int row, int columns) {
  if (tensor.dtype == RA_FLOAT32) {
    float* target = elements_at<float>(tensor, offset) + first_column();
    RA_UNROLL for (int slot = 0; slot < source.kSlots; slot += 2) {
      const int column = column_offset(slot);
      if (column < columns) store_as(target + column, Floats2{source.at(row, slot), source.at(row, slot + 1)});
    }
    return;
  }
  // Neighbouring lanes swap pairs, so that each store fills whole 32-byte sectors.
  const bool odd = lane_index() % 2;
  const int own_column = odd ? first_column() - 2 + kChunk : first_column();
  Element* target = elements_at<Element>(tensor, offset) + own_column;
  RA_UNROLL for (int slot = 0; slot < source.kSlots; slot += 4) {
    const Pair first = ptx::pack(source.at(row, slot), source.at(row, slot + 1));
    const Pair second = ptx::pack(source.at(row, slot + 2), source.at(row, slot + 3));
    const Pair received = from_lane_xor(odd ? first : second, 1);
    const Vector<Pair, 2> pairs = {odd ? received : first, odd ? second : received};
    if (column_offset(slot) < columns - own_column) store_as(target + column_offset(slot), pairs);
  }
}

}  // namespace ra::hopper
