// The CUDA driver, opened at run time, and the kernels that it loads from this library.
#pragma once

#include <cuda.h>

#include "../params.h"

namespace ra::hopper {

enum class Kernel {
  kForward,
  kMergeParts,
  kStartBackward,
  kBackward,
  kSumParts,
  kFinishBackward,
  kGatherRows,
  kAddRows,
  kCount
};

int multiprocessors(const ra_block& block);

// Makes a device's primary context, which is torch's, current in this thread while it lives.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_;
};

// Puts work on a block's stream, with the kernels of a row of kTiles. Nothing waits, so a CUDA graph can capture it
// all.
class Launcher {
 public:
  Launcher(const ra_block& block, const Tiles& tiles);

  // For boxes of `box_tokens` x `box_heads` rows of one panel.
  TensorMap map(const ra_tensor& tensor, int64_t tokens, int64_t heads, int64_t columns, int box_tokens,
                int box_heads = 1) const;
  void clear(void* words, int64_t count) const;
  void launch(Kernel kernel, int64_t work_groups, int threads, int shared_bytes, const void* params,
              int cluster = 1) const;

 private:
  const ra_block& block_;
  ContextScope scope_;
  const CUfunction* kernels_;
};

}  // namespace ra::hopper
