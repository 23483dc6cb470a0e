// The C ABI of the "xmx" backend. A compiler without SYCL builds its stand-in from this same file.
#include "../common/boundary.h"
#include "passes.h"

#ifdef SYCL_LANGUAGE_VERSION
#include "sycl_device.h"
#endif

using namespace ra;
using namespace ra::xmx;

namespace {

template <class Pass, class Args>
int64_t scratch_bytes(const Args& args) {
  check_block(args.block, {kMaxHeadDim});
  Scratch counted;
  const Pass pass(args, counted);
  return counted.bytes();
}

template <class Pass, class Args>
void run(const Args& args) {
  check_dtype(args.block);
  Scratch scratch(args.block.scratch);
  const Pass pass(args, scratch);
  check_scratch(args.block, scratch.bytes());
  pass.run();
}

}  // namespace

int64_t ra_forward_scratch_bytes(const ra_forward_args* args) {
  return guarded_size(args, scratch_bytes<ForwardPass, ra_forward_args>);
}

ra_status ra_forward(const ra_forward_args* args) {
  return guarded(args, [](const ra_forward_args& given) {
    check_forward(given, {kMaxHeadDim});
    run<ForwardPass>(given);
  });
}

int64_t ra_query_state_bytes(const ra_backward_args* args) {
  return guarded_size(args, [](const ra_backward_args& given) {
    const ra_block& block = given.block;
    check_queries(block, {kMaxHeadDim});
    return block.batch * block.queries * block.heads * block.head_dim * int64_t(sizeof(float));
  });
}

int64_t ra_backward_scratch_bytes(const ra_backward_args* args) {
  return guarded_size(args, scratch_bytes<BackwardPass, ra_backward_args>);
}

ra_status ra_backward_start(const ra_backward_args* args) {
  return guarded(args, [](const ra_backward_args& given) {
    check_backward_start(given, {kMaxHeadDim});
    start_backward(given);
  });
}

ra_status ra_backward(const ra_backward_args* args) {
  return guarded(args, [](const ra_backward_args& given) {
    check_backward(given, {kMaxHeadDim});
    run<BackwardPass>(given);
  });
}

ra_status ra_backward_finish(const ra_backward_args* args) {
  return guarded(args, [](const ra_backward_args& given) {
    check_backward_finish(given, {kMaxHeadDim});
    finish_backward(given);
  });
}
