// From the C ABI's arguments to the pieces of the kernels' parameters.
#pragma once

#include <algorithm>
#include <string>

#include "../../common/checks.h"
#include "../params.h"

namespace ra::hopper {

// Kernels count their items and work-groups in 32 bits. No GPU has the memory for more.
constexpr int64_t kMaxItems = 1 << 30;

constexpr HeadLimits kHeadLimits = {kMaxHeadDim, /*own_value_dim=*/true};

inline void check_variant(const ra_block& block) {
  require(block.q.dtype != RA_FLOAT32, "q has dtype float32; it must be bfloat16 or float16");
  if (block.head_dim % kVectorElements)
    refuse("head_dim is " + std::to_string(block.head_dim) + "; it must be a multiple of 8");
  if (block.value_dim % kVectorElements)
    refuse("value_dim is " + std::to_string(block.value_dim) + "; it must be a multiple of 8");
}

inline void check_layout(const char* name, const ra_tensor& tensor, int64_t batch, int64_t tokens, int64_t heads) {
  require_pointer(name, tensor.data, kVectorBytes);
  const auto suits = [&](int64_t size, int64_t stride) {
    return size == 1 || (stride > 0 && stride * element_bytes(tensor.dtype) % kVectorBytes == 0);
  };
  if (!suits(batch, tensor.batch_stride) || !suits(tokens, tensor.token_stride) || !suits(heads, tensor.head_stride))
    refuse(std::string(name) + " must have strides that are positive multiples of 16 bytes");
}

inline void check_like_queries(const char* name, const ra_tensor& tensor, const ra_block& block) {
  check_layout(name, tensor, block.batch, block.queries, block.heads);
}

inline void check_like_keys(const char* name, const ra_tensor& tensor, const ra_block& block) {
  check_layout(name, tensor, block.batch, block.keys, block.kv_heads);
}

inline void check_inputs(const ra_block& block) {
  check_like_queries("q", block.q, block);
  check_like_keys("k", block.k, block);
  check_like_keys("v", block.v, block);
}

inline void check_schedule(const ra_tile_schedule& schedule, const ra_tile_mask& mask, bool needs_turns) {
  if (!mask.starts) return;
  require_pointer("the tile mask's schedule", schedule.lists, kVectorBytes);
  require_within("entry_count", schedule.entry_count, 0, kMaxItems / 2);
  require_within("pattern_count", schedule.pattern_count, 0, kMaxItems);
  if (schedule.pattern_count > 0) require_pointer("bits", mask.bits, kVectorBytes);
  if (schedule.entry_count == 0) return;
  require_pointer("tiles", schedule.tiles, sizeof(int32_t));
  require_pointer("patterns", schedule.patterns, sizeof(int32_t));
  if (needs_turns) require_pointer("turns", schedule.turns, sizeof(int32_t));
}

inline void check_masks(const ra_forward_args& args) { check_schedule(args.schedule, args.key_tiles, false); }

inline void check_masks(const ra_backward_args& args) {
  for (const ra_tile_mask& mask : {args.key_tiles, args.query_tiles})
    check_schedule(args.schedule, mask, args.deterministic);
}

inline Sizes sizes_of(const ra_block& block) {
  return {int(block.batch),    int(block.queries),  int(block.keys),     int(block.heads),
          int(block.kv_heads), int(block.head_dim), int(block.value_dim)};
}

inline ra_tensor contiguous_floats(float* data, int64_t tokens, int64_t heads, int64_t head_dim) {
  return {data, tokens * heads * head_dim, heads * head_dim, head_dim, RA_FLOAT32};
}

// Hands out one buffer in aligned pieces. With a null buffer it only counts the bytes.
class Arena {
 public:
  explicit Arena(void* buffer) : start_(reinterpret_cast<uintptr_t>(buffer)) {}

  template <class Value>
  Value* take(int64_t count) {
    const uintptr_t piece = start_ + bytes_;
    bytes_ += round_up<int64_t>(count * sizeof(Value), kBufferAlignment);
    return reinterpret_cast<Value*>(piece);
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  int64_t bytes_ = 0;
};

}  // namespace ra::hopper
