// Validation of the C ABI's arguments, on the host. Every check throws std::invalid_argument; none reads through a
// pointer, since it may lead to a device. Backends add their own limits with require().
#pragma once

#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

#include "basics.h"

namespace ra {

constexpr int kBufferAlignment = 64;

// The head sizes that a backend takes.
struct HeadLimits {
  int64_t largest;
  bool own_value_dim = false;
};

[[noreturn]] inline void refuse(const std::string& message) { throw std::invalid_argument(message); }

inline void require(bool holds, const char* message) {
  if (!holds) refuse(message);
}

inline void require_within(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  refuse(std::string(name) + " is " + std::to_string(value) + "; it must be from " + std::to_string(least) + " to " +
         std::to_string(most));
}

inline void require_pointer(const char* name, const void* pointer, int alignment) {
  if (!pointer) refuse(std::string(name) + " is null");
  if (reinterpret_cast<uintptr_t>(pointer) % alignment)
    refuse(std::string(name) + " must be aligned to " + std::to_string(alignment) + " bytes");
}

inline void check_scratch(const ra_block& block, int64_t bytes) {
  if (bytes > 0) require_pointer("scratch", block.scratch, kBufferAlignment);
}

constexpr int element_bytes(int64_t dtype) { return dtype == RA_FLOAT32 ? 4 : 2; }

namespace checks {

inline std::string dtype_name(int64_t dtype) {
  constexpr const char* kNames[] = {"float32", "bfloat16", "float16"};
  return dtype >= RA_FLOAT32 && dtype <= RA_FLOAT16 ? kNames[dtype] : std::to_string(dtype);
}

inline void tensor(const char* name, const ra_tensor& given, int64_t dtype, bool or_float32 = false) {
  if (given.dtype != dtype && !(or_float32 && given.dtype == RA_FLOAT32))
    refuse(std::string(name) + " has dtype " + dtype_name(given.dtype) + "; it must be " + dtype_name(dtype) +
           (or_float32 && dtype != RA_FLOAT32 ? " or float32" : ""));
  require_pointer(name, given.data, element_bytes(given.dtype));
  if (given.batch_stride < 0 || given.token_stride < 0 || given.head_stride < 0)
    refuse(std::string(name) + " has a negative stride");
}

// The stride of a dimension of size 1 means nothing.
inline void contiguous(const char* name, const ra_tensor& given, const ra_block& block, int64_t tokens, int64_t heads,
                       int64_t columns) {
  const int64_t token_stride = heads * columns;
  if ((heads > 1 && given.head_stride != columns) || (tokens > 1 && given.token_stride != token_stride) ||
      (block.batch > 1 && given.batch_stride != tokens * token_stride))
    refuse(std::string(name) + " must be contiguous");
}

inline void intervals(const char* name, const ra_intervals& given) {
  if (!given.lo != !given.hi) refuse(std::string(name) + " has only one of its two tables");
  if (given.batch_stride < 0) refuse(std::string(name) + " has a negative stride");
  if (!given.lo && given.lo_shift > given.hi_shift) refuse(std::string(name) + " is a band with lo above hi");
}

// A mask with no entries, or with none that is partial, has nothing for its other pointers to lead to.
inline void tile_mask(const char* name, const ra_tile_mask& given) {
  if (given.starts) require_pointer(name, given.starts, sizeof(int32_t));
  if (given.batch_stride < 0) refuse(std::string(name) + " has a negative stride");
}

inline void scores(const ra_scores& given) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  require(std::fabs(given.scale) <= kLargest, "scale must be finite in float32");
  require(given.softcap >= 0 && given.softcap <= kLargest, "softcap must be finite in float32, and not negative");
  require(given.dropout >= 0 && given.dropout < 1, "dropout must be at least 0 and below 1");
  require_within("slopes_batch_stride", given.slopes_batch_stride, 0, RA_MAX_HEADS);
  require_within("key_positions_batch_stride", given.key_positions_batch_stride, 0, RA_MAX_TOKENS);
  if (given.dropout > 0) require_pointer("seed", given.seed, sizeof(int64_t));
}

}  // namespace checks

// What every entry point reads. Enough for ra_query_state_bytes.
inline void check_queries(const ra_block& block, HeadLimits limits) {
  require_within("batch", block.batch, 1, RA_MAX_BATCH);
  require_within("queries", block.queries, 1, RA_MAX_TOKENS);
  require_within("heads", block.heads, 1, RA_MAX_HEADS);
  require_within("head_dim", block.head_dim, 1, limits.largest);
  require_within("value_dim", block.value_dim, limits.own_value_dim ? 1 : block.head_dim,
                 limits.own_value_dim ? limits.largest : block.head_dim);
  require_within("group", block.group, 1, std::numeric_limits<int32_t>::max() / (RA_MAX_HEADS + 1));
  require_within("first_head", block.first_head, 0, std::numeric_limits<int32_t>::max() - RA_MAX_HEADS);
  require_within("the dtype of q", block.q.dtype, RA_FLOAT32, RA_FLOAT16);
  checks::tensor("q", block.q, block.q.dtype);
  checks::scores(block.scores);
}

// Queries and keys. Enough for the scratch sizes.
inline void check_block(const ra_block& block, HeadLimits limits) {
  check_queries(block, limits);
  require_within("keys", block.keys, 1, RA_MAX_TOKENS);
  const int64_t kv_heads = HeadGroups(block).kv_head_of(int(block.heads) - 1) + 1;
  if (block.kv_heads != kv_heads)
    refuse("kv_heads is " + std::to_string(block.kv_heads) + "; " + std::to_string(block.heads) + " heads from head " +
           std::to_string(block.first_head) + " in groups of " + std::to_string(block.group) + " use " +
           std::to_string(kv_heads));
  checks::tensor("k", block.k, block.q.dtype);
  checks::tensor("v", block.v, block.q.dtype);
  checks::intervals("keys_of_query", block.keys_of_query);
  if (block.scores.slopes || block.scores.dropout > 0) {
    require_pointer("query_positions", block.scores.query_positions, sizeof(int32_t));
    require_pointer("key_positions", block.scores.key_positions, sizeof(int32_t));
  }
}

// One check per entry point. Scratch is left to check_scratch(), since only the backend knows its size.
inline void check_forward(const ra_forward_args& args, HeadLimits limits) {
  check_block(args.block, limits);
  checks::tile_mask("key_tiles", args.key_tiles);
  if (args.previous.data) checks::tensor("previous", args.previous, RA_FLOAT32);
  checks::tensor("out", args.out, args.block.q.dtype, true);
  require_pointer("lse", args.lse, sizeof(float));
}

namespace checks {

inline void backward_state(const ra_backward_args& args) {
  tensor("dout", args.dout, args.block.q.dtype);
  require_pointer("lse", args.lse, sizeof(float));
  require_pointer("delta", args.delta, sizeof(float));
  require_pointer("query_state", args.query_state, kBufferAlignment);
}

}  // namespace checks

inline void check_backward_start(const ra_backward_args& args, HeadLimits limits) {
  check_queries(args.block, limits);
  checks::backward_state(args);
  checks::tensor("out", args.out, args.block.q.dtype);
}

inline void check_backward(const ra_backward_args& args, HeadLimits limits) {
  const ra_block& block = args.block;
  check_block(block, limits);
  checks::backward_state(args);
  checks::intervals("queries_of_key", args.queries_of_key);
  checks::tile_mask("key_tiles", args.key_tiles);
  checks::tile_mask("query_tiles", args.query_tiles);
  require(!args.key_tiles.starts == !args.query_tiles.starts, "a tile mask must come with its transpose");
  checks::tensor("dk", args.dk, args.accumulate ? int64_t(RA_FLOAT32) : block.q.dtype, true);
  checks::tensor("dv", args.dv, args.dk.dtype);
  checks::contiguous("dk", args.dk, block, block.keys, block.kv_heads, block.head_dim);
  checks::contiguous("dv", args.dv, block, block.keys, block.kv_heads, block.value_dim);
}

inline void check_backward_finish(const ra_backward_args& args, HeadLimits limits) {
  const ra_block& block = args.block;
  check_queries(block, limits);
  require_pointer("query_state", args.query_state, kBufferAlignment);
  checks::tensor("dq", args.dq, block.q.dtype);
  checks::contiguous("dq", args.dq, block, block.queries, block.heads, block.head_dim);
}

}  // namespace ra
