// Rows of tensors in global memory.
#pragma once

#include "matrices.h"

namespace ra::hopper {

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

// A thread's part of one row, as runs of four neighbouring columns: half as many accesses as an accumulator's pairs
// would take. `columns`, how many of the row's exist in memory, is a multiple of 8 or not positive.
template <int kColumns>
struct RowQuads {
  static constexpr int kSpacing = 4 * kRowLanes, kCount = kColumns / kSpacing;
  Floats4 quads[kCount];

  // Neighbouring lanes swap pairs. The whole warp must call it.
  static RA_INLINE RowQuads of(Accumulator<kColumns>& source, int row) {
    RowQuads result;
    const bool odd = lane_index() % 2;
    RA_UNROLL for (int index = 0; index < kCount; ++index) {
      const Floats2 first = {source.at(row, 4 * index), source.at(row, 4 * index + 1)};
      const Floats2 second = {source.at(row, 4 * index + 2), source.at(row, 4 * index + 3)};
      const Floats2 given = odd ? first : second, received = {from_lane_xor(given.x, 1), from_lane_xor(given.y, 1)};
      result.quads[index].lo = odd ? received : first;
      result.quads[index].hi = odd ? second : received;
    }
    return result;
  }

  RA_INLINE void load(const float* row, int columns) {
    RA_UNROLL for (Floats4& quad : quads) quad = 0;
    for_each(row, columns, [](const float* source, Floats4& quad) RA_LAMBDA { quad = load_as<Floats4>(source); });
  }

  RA_INLINE void add_atomically(float* row, int columns) {
    for_each(row, columns, [](float* target, Floats4 quad) RA_LAMBDA { ptx::add_four(target, quad); });
  }

  // To a tensor in fp32 or the input's dtype.
  RA_INLINE void store(const ra_tensor& tensor, int64_t offset, int columns) {
    if (tensor.dtype == RA_FLOAT32) {
      return for_each(elements_at<float>(tensor, offset), columns,
                      [](float* target, Floats4 quad) RA_LAMBDA { store_as(target, quad); });
    }
    for_each(elements_at<Element>(tensor, offset), columns, [](Element* target, Floats4 quad) RA_LAMBDA {
      store_as(target, Vector<Pair, 2>{ptx::pack(quad.x, quad.y), ptx::pack(quad.z, quad.w)});
    });
  }

 private:
  template <class Value, class Access>
  RA_INLINE void for_each(Value* row, int columns, Access access) {
    const int first = lane_index() % 2 ? first_column() - 2 + kChunk : first_column();
    RA_UNROLL for (int index = 0; index < kCount; ++index) {
      if (index * kSpacing < columns - first) access(row + first + index * kSpacing, quads[index]);
    }
  }
};

}  // namespace ra::hopper
