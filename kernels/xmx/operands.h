// Block loads have no bounds and strict rules. A tensor that keeps them is read where it lies; any other (a head size
// that is no multiple of 16, odd strides, fewer tokens than a tile) is first padded into scratch memory.
#pragma once

#include "../common/checks.h"
#include "tensors.h"

namespace ra::xmx {

// Hands out a call's scratch memory. Without any it only counts, so one piece of code both sizes and uses it.
class Scratch {
 public:
  explicit Scratch(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class Value>
  Value* take(int64_t count) {
    char* taken = memory_ ? memory_ + bytes_ : nullptr;
    bytes_ += round_up<int64_t>(count * sizeof(Value), kBufferAlignment);
    return reinterpret_cast<Value*>(taken);
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

// One sub-group copies one row.
struct PackKernel {
  View source;
  Operand target;
  Folding folding;
  int tokens, head_dim;

  RA_INLINE void operator()(Task task) const {
    const int token = folding.query(task.tile), head = folding.head(task.head, task.tile);
    const int present = token < tokens && folding.has(head) ? head_dim : 0;
    const int64_t first = source.offset(task.batch, token, head);
    const auto* from = static_cast<const Element*>(source.tensor.data);
    auto* to = const_cast<Element*>(target.of(task.batch, task.head).at(task.tile, 0));
    per_lane([&](int lane) RA_LAMBDA {
      for (int index = lane; index < target.depth; index += kLanes)
        to[index] = index < present ? from[first + index] : 0;
    });
  }
};

class PreparedOperand {
 public:
  // `folding` counts the heads of `source`.
  PreparedOperand(const ra_block& block, const ra_tensor& source, int64_t tokens, Folding folding, int least_rows,
                  Scratch& scratch)
      : stream_(block.stream), pack_{{source}, {}, folding, int(tokens), int(block.head_dim)} {
    const int depth = most(round_up(pack_.head_dim, kLanes), kLeastPitch);
    grid_ = {int(block.batch), folding.folded() ? int(block.kv_heads) : folding.groups.heads,
             most(pack_.tokens * folding.heads_per_query, least_rows)};
    in_place_ = grid_.tiles == tokens && depth == block.head_dim && !folding.folded() && keeps_rules(source);
    if (in_place_) {
      pack_.target = {static_cast<const Element*>(source.data), source.batch_stride, source.head_stride,
                      int(source.token_stride), depth};
    } else {
      const int64_t head_stride = int64_t(grid_.tiles) * depth, batch_stride = grid_.heads * head_stride;
      pack_.target = {scratch.take<Element>(grid_.batch * batch_stride), batch_stride, head_stride, depth, depth};
    }
  }

  Operand make_ready() const {
    if (!in_place_) launch(stream_, grid_, pack_);
    return pack_.target;
  }

 private:
  bool keeps_rules(const ra_tensor& source) const {
    const auto aligned = [](int64_t elements) { return elements % kLoadAlignment == 0; };
    return aligned(reinterpret_cast<uintptr_t>(source.data) / sizeof(Element)) &&
           (grid_.batch == 1 || aligned(source.batch_stride)) && (grid_.heads == 1 || aligned(source.head_stride)) &&
           aligned(source.token_stride) && source.token_stride >= kLeastPitch && source.token_stride <= kMostPitch;
  }

  void* stream_;
  PackKernel pack_;
  Grid grid_;
  bool in_place_;
};

inline Folding query_heads(const ra_block& block, int heads_per_query = 1) {
  return {HeadGroups(block), heads_per_query};
}

inline Folding kv_heads(const ra_block& block) {
  Folding folding = query_heads(block);
  folding.groups.heads = int(block.kv_heads);
  return folding;
}

}  // namespace ra::xmx
