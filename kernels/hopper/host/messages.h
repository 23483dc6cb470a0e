// Checks and launches the kernels that pack and add up messages.
#pragma once

#include "arguments.h"
#include "driver.h"

namespace ra::hopper {

inline void launch_on_rows(Kernel kernel, const ra_rows_args& args) {
  constexpr int64_t kMaxRows = std::numeric_limits<int32_t>::max(), kMaxColumns = 1 << 16;
  const bool adds = kernel == Kernel::kAddRows;
  require_within("batch", args.batch, 1, RA_MAX_BATCH);
  require_within("tokens", args.tokens, 1, kMaxRows / args.batch);
  require_within("heads", args.heads, 1, RA_MAX_HEADS);
  require_within("first_dim", args.first_dim, 1, kMaxColumns);
  require_within("second_dim", args.second_dim, 0, kMaxColumns);
  require((args.first_dim | args.second_dim) % kVectorElements == 0, "first_dim and second_dim must be multiples of 8");
  require_within("count", args.count, 1, kMaxRows);
  require_within("message_rows", args.message_rows, adds ? 1 : args.count, kMaxRows);

  // Sums and their terms may each be fp32 or of the one narrow dtype.
  const int64_t dtype = adds && args.first.dtype == RA_FLOAT32 ? args.message.dtype : args.first.dtype;
  require_within("the dtype", dtype, RA_FLOAT32, RA_FLOAT16);
  checks::tensor("message", args.message, dtype, adds);
  check_layout("message", args.message, 1, args.message_rows, args.heads);
  check_layout("first", args.first, args.batch, args.tokens, args.heads);
  if (args.second_dim > 0) {
    checks::tensor("second", args.second, args.first.dtype);
    check_layout("second", args.second, args.batch, args.tokens, args.heads);
  }
  require_pointer("rows", args.rows, sizeof(int32_t));
  if (adds) {
    require_pointer("starts", args.starts, sizeof(int32_t));
    require_pointer("order", args.order, sizeof(int32_t));
  }

  ra_block place = {};
  place.stream = args.stream, place.device = args.device, place.q.dtype = dtype;
  Launcher(place, kTiles[0]).launch(kernel, args.count, kPassThreads, 0, &args);
}

}  // namespace ra::hopper
