// Packs rows into a message for another rank, and adds up those that come back. A work-group takes one row.
#pragma once

#include "passes.h"

namespace ra::hopper::messages {

// Calls visit(tensor, offset in it, offset in a row of the message) for this thread's runs of 8 elements.
template <class Visit>
RA_INLINE void for_each_run(const ra_rows_args& args, Visit visit) {
  const uint32_t runs = (args.first_dim + args.second_dim) / kVectorElements, tokens = args.tokens;
  passes::begin_pass();
  const uint32_t row = clamp<int64_t>(args.rows[work_group_index()], 0, args.batch * args.tokens - 1);
  for (uint32_t run = thread_index(); run < args.heads * runs; run += kPassThreads) {
    const int head = run / runs, column = run % runs * kVectorElements;
    const auto in = [&](const ra_tensor& tensor, int64_t first_column) RA_LAMBDA {
      visit(tensor, row_offset(tensor, row / tokens, row % tokens, head) + column - first_column,
            head * args.message.head_stride + column);
    };
    if (column < args.first_dim)
      in(args.first, 0);
    else
      in(args.second, args.first_dim);
  }
}

RA_INLINE void gather_rows(const ra_rows_args& args) {
  for_each_run(args, [&](const ra_tensor& source, int64_t offset, int64_t in_row) RA_LAMBDA {
    const int64_t at = work_group_index() * args.message.token_stride + in_row;
    if (source.dtype == RA_FLOAT32)
      store_vector(args.message, at, load_vector(elements_at<float>(source, offset)));
    else
      store_as(elements_at<Element>(args.message, at), load_as<Elements8>(elements_at<Element>(source, offset)));
  });
}

RA_INLINE Floats8 load_widened(const ra_tensor& tensor, int64_t offset) {
  if (tensor.dtype == RA_FLOAT32) return load_vector(elements_at<float>(tensor, offset));
  const Elements8 narrow = load_as<Elements8>(elements_at<Element>(tensor, offset));
  Floats8 wide;
  RA_UNROLL for (int index = 0; index < kVectorElements; ++index) wide[index] = ptx::widen(narrow[index]);
  return wide;
}

RA_INLINE void add_rows(const ra_rows_args& args) {
  for_each_run(args, [&](const ra_tensor& target, int64_t offset, int64_t in_row) RA_LAMBDA {
    const int terms = args.message_rows, end = clamp(args.starts[work_group_index() + 1], 0, terms);
    Floats8 sum = load_widened(target, offset);
    for (int term = clamp(args.starts[work_group_index()], 0, terms); term < end; ++term) {
      sum += load_widened(args.message, clamp(args.order[term], 0, terms - 1) * args.message.token_stride + in_row);
    }
    store_vector(target, offset, sum);
  });
}

}  // namespace ra::hopper::messages
