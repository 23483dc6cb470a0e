// Tensors as the kernels see them: operands, which block loads read, and views, which lanes read and write.
#pragma once

#include "unit.h"

namespace ra::xmx {

// [batch, tokens, heads, head_dim] with any strides, in fp32 or in the kernel's dtype.
struct View {
  ra_tensor tensor;

  RA_INLINE bool exists() const { return tensor.data; }

  RA_INLINE int64_t offset(int batch, int token, int head) const {
    return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
  }

  // Lane c gets element `first + c`, or 0 from lane `count` on.
  RA_INLINE Floats read_floats(int64_t first, int count) const {
    const float* source = static_cast<const float*>(tensor.data) + first;
    return per_lane([&](int lane) RA_LAMBDA { return lane < count ? source[lane] : 0.0f; });
  }

  template <ra_dtype kDtype>
  RA_INLINE Floats read_elements(int64_t first, int count) const {
    const Element* source = static_cast<const Element*>(tensor.data) + first;
    return per_lane([&](int lane) RA_LAMBDA { return lane < count ? widen<kDtype>(source[lane]) : 0.0f; });
  }

  RA_INLINE void write_floats(int64_t first, int count, Floats values) const {
    float* target = static_cast<float*>(tensor.data) + first;
    const auto store = [&](int lane, float value) RA_LAMBDA {
      if (lane < count) target[lane] = value;
    };
    per_lane(store, values);
  }

  template <ra_dtype kDtype>
  RA_INLINE void write(int64_t first, int count, Floats values) const {
    if (tensor.dtype == RA_FLOAT32) return write_floats(first, count, values);
    Element* target = static_cast<Element*>(tensor.data) + first;
    const auto store = [&](int lane, float value) RA_LAMBDA {
      if (lane < count) target[lane] = narrow<kDtype>(value);
    };
    per_lane(store, values);
  }
};

// One head of an operand: [tokens, depth], where depth is the head size, padded with zeros to whole fragments.
struct Matrix {
  const Element* data;
  int pitch, depth;

  RA_INLINE const Element* at(int token, int dimension) const { return data + int64_t(token) * pitch + dimension; }
};

// A tensor that keeps the rules of block loads and has at least a tile of tokens. See operands.h.
struct Operand {
  const Element* data;
  int64_t batch_stride, head_stride;
  int pitch, depth;

  RA_INLINE Matrix of(int batch, int head) const {
    return {data + batch * batch_stride + head * head_stride, pitch, depth};
  }
};

// Which query and head each row of the left operand is. With few queries, the rows of a KV head are all the queries
// of all its heads, so that its keys are read once.
struct Folding {
  HeadGroups groups;
  int heads_per_query;  // 1, or the group's size

  RA_INLINE bool folded() const { return heads_per_query > 1; }
  RA_INLINE int kv_head(int operand_head) const { return folded() ? operand_head : groups.kv_head_of(operand_head); }

  template <class Rows>
  RA_INLINE Rows query(Rows row) const {
    return row / heads_per_query;
  }

  // Where a group is cut short, this is outside [0, heads).
  template <class Rows>
  RA_INLINE Rows head(int operand_head, Rows row) const {
    return operand_head * heads_per_query - (folded() ? groups.skipped : 0) + row % heads_per_query;
  }

  RA_INLINE bool has(int head) const { return head >= 0 && head < groups.heads; }
};

// [batch, heads, queries], contiguous: lse and delta.
struct PerQuery {
  float* data;
  int heads, queries;

  RA_INLINE float& at(int batch, int head, int query) const {
    return data[(int64_t(batch) * heads + head) * queries + query];
  }
};

}  // namespace ra::xmx
