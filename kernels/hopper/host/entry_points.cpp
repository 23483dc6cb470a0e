// The C ABI of the "hopper" backend.
#include "../../common/boundary.h"
#include "backward.h"
#include "forward.h"
#include "messages.h"

using namespace ra;
using namespace ra::hopper;

int64_t ra_forward_scratch_bytes(const ra_forward_args* given) {
  return guarded_size(given, [](const ra_forward_args& args) {
    check_block(args.block, kHeadLimits);
    check_masks(args);
    return ForwardLaunch(args).scratch_bytes();
  });
}

ra_status ra_forward(const ra_forward_args* given) {
  return guarded(given, [](const ra_forward_args& args) {
    check_forward(args, kHeadLimits);
    check_variant(args.block);
    check_inputs(args.block);
    check_like_queries("out", args.out, args.block);
    if (args.previous.data) check_like_queries("previous", args.previous, args.block);
    check_masks(args);
    const ForwardLaunch launch(args);
    check_scratch(args.block, launch.scratch_bytes());
    launch.run();
  });
}

int64_t ra_query_state_bytes(const ra_backward_args* given) {
  return guarded_size(given, [](const ra_backward_args& args) {
    check_queries(args.block, kHeadLimits);
    return QuerySide(args).bytes();
  });
}

int64_t ra_backward_scratch_bytes(const ra_backward_args* given) {
  return guarded_size(given, [](const ra_backward_args& args) {
    check_block(args.block, kHeadLimits);
    check_masks(args);
    return BackwardLaunch(args).scratch_bytes();
  });
}

ra_status ra_backward_start(const ra_backward_args* given) {
  return guarded(given, [](const ra_backward_args& args) {
    check_backward_start(args, kHeadLimits);
    check_variant(args.block);
    check_like_queries("out", args.out, args.block);
    check_like_queries("dout", args.dout, args.block);
    QuerySide(args).start();
  });
}

ra_status ra_backward(const ra_backward_args* given) {
  return guarded(given, [](const ra_backward_args& args) {
    check_backward(args, kHeadLimits);
    check_variant(args.block);
    check_inputs(args.block);
    check_like_queries("dout", args.dout, args.block);
    check_like_keys("dk", args.dk, args.block);
    check_like_keys("dv", args.dv, args.block);
    check_masks(args);
    const BackwardLaunch launch(args);
    check_scratch(args.block, launch.scratch_bytes());
    launch.run();
  });
}

ra_status ra_backward_finish(const ra_backward_args* given) {
  return guarded(given, [](const ra_backward_args& args) {
    check_backward_finish(args, kHeadLimits);
    check_variant(args.block);
    check_like_queries("dq", args.dq, args.block);
    QuerySide(args).finish();
  });
}

ra_status ra_gather_rows(const ra_rows_args* given) {
  return guarded(given, [](const ra_rows_args& args) { launch_on_rows(Kernel::kGatherRows, args); });
}

ra_status ra_add_rows(const ra_rows_args* given) {
  return guarded(given, [](const ra_rows_args& args) { launch_on_rows(Kernel::kAddRows, args); });
}
