// The C ABI on the CPU. icpx -fsycl builds this into "sycl-cpu", and the host compiler with OpenMP into "openmp".
#include <algorithm>

#include "../common/boundary.h"
#include "../common/checks.h"
#include "backward.h"
#include "few_queries.h"
#include "forward.h"
#include "workers.h"

#ifdef RA_CPU_AMX
#include "amx_unit.h"
#endif

namespace ra::cpu {
namespace {

constexpr int kMaxThreads = 1 << 16;

void check_threads(const ra_block& block) { require_within("threads", block.threads, 1, kMaxThreads); }

int workers_for(const ra_block& block, int64_t tasks) { return int(least(block.threads, tasks)); }

// Scratch holds one workspace per worker, then what the workers share.
template <class Job>
struct Scratch {
  using Workspace = typename Job::Workspace;
  int workers;
  Workspace* workspaces;

  Scratch(const ra_block& block, int64_t tasks)
      : workers(workers_for(block, tasks)), workspaces(static_cast<Workspace*>(block.scratch)) {}

  int64_t bytes(int64_t shared_bytes) const { return workers * int64_t(sizeof(Workspace)) + shared_bytes; }

  template <class Element>
  Element* shared() const {
    return reinterpret_cast<Element*>(workspaces + workers);
  }
};

template <class Type>
struct Named {
  using type = Type;
};

// Calls body(Named<Job<unit>>). Both passes choose alike, so that they compute the same scores.
template <template <class> class Job, class Body>
auto with_unit([[maybe_unused]] const ra_block& block, Body body) {
#ifdef RA_CPU_AMX
  if (block.device && block.q.dtype == RA_BFLOAT16 && !Problem(block).has_few_rows())
    return body(Named<Job<AmxUnit>>{});
#endif
  return body(Named<Job<VectorUnit>>{});
}

template <class Body>
auto with_forward_job(const ra_block& block, Body body) {
  return Problem(block).has_few_rows() ? body(Named<FewQueries>{}) : with_unit<Forward>(block, body);
}

int64_t forward_scratch_bytes(const ra_forward_args& args) {
  check_block(args.block, {kMaxHeadDim});
  check_threads(args.block);
  return with_forward_job(args.block, [&](auto named) {
    using Job = typename decltype(named)::type;
    const ForwardTasks call(args, Job::kBlocks);
    return Scratch<Job>(args.block, call.tasks()).bytes(call.part_floats() * sizeof(float));
  });
}

void forward(const ra_forward_args& args) {
  check_forward(args, {kMaxHeadDim});
  check_scratch(args.block, forward_scratch_bytes(args));
  with_forward_job(args.block, [&](auto named) {
    using Job = typename decltype(named)::type;
    ForwardTasks call(args, Job::kBlocks);
    const Scratch<Job> scratch(args.block, call.tasks());
    const SoftmaxState whole = call.state;
    if (call.splits > 1) call.state = call.parts(scratch.template shared<float>());
    run_tasks(Job(call, scratch.workspaces), call.tasks(), scratch.workers);
    if (call.splits > 1)
      run_tasks(MergeSplits{call, whole, call.state, call.splits}, call.row_tasks(),
                workers_for(args.block, call.row_tasks()));
  });
}

int64_t query_state_bytes(const ra_backward_args& args) {
  check_queries(args.block, {kMaxHeadDim});
  return QueryGradient(args).bytes();
}

int64_t backward_scratch_bytes(const ra_backward_args& args) {
  check_block(args.block, {kMaxHeadDim});
  check_threads(args.block);
  return with_unit<Backward>(args.block, [&](auto named) {
    using Job = typename decltype(named)::type;
    const int64_t tasks = BackwardTasks(args, Job::kBlocks).tasks();
    return Scratch<Job>(args.block, tasks).bytes(tasks * sizeof(int64_t));
  });
}

void backward(const ra_backward_args& args) {
  check_backward(args, {kMaxHeadDim});
  check_scratch(args.block, backward_scratch_bytes(args));
  with_unit<Backward>(args.block, [&](auto named) {
    using Job = typename decltype(named)::type;
    const BackwardTasks call(args, Job::kBlocks);
    const Scratch<Job> scratch(args.block, call.tasks());
    int64_t* const steps_done = scratch.template shared<int64_t>();
    std::fill_n(steps_done, call.tasks(), 0);
    run_tasks(Job(call, scratch.workspaces, steps_done), call.tasks(), scratch.workers);
  });
}

template <class Job>
void run_over_rows(const ra_backward_args& args) {
  check_threads(args.block);
  const int64_t tasks = Shape(args.block).row_tasks();
  run_tasks(Job(args), tasks, workers_for(args.block, tasks));
}

void backward_start(const ra_backward_args& args) {
  check_backward_start(args, {kMaxHeadDim});
  run_over_rows<BackwardStart>(args);
}

void backward_finish(const ra_backward_args& args) {
  check_backward_finish(args, {kMaxHeadDim});
  run_over_rows<BackwardFinish>(args);
}

}  // namespace

struct Nothing {
  RA_INLINE void operator()(int64_t, int) const {}
};

}  // namespace ra::cpu

using namespace ra;

extern "C" {

// Starts the runtime and loads the kernels, so that a machine that cannot run them says so before the first call.
RA_EXPORT ra_status ra_cpu_start(void) {
  const cpu::Nothing job;
  return guarded(&job, [](cpu::Nothing nothing) { cpu::run_tasks(nothing, 1, 1); });
}

#ifdef RA_CPU_AMX
RA_EXPORT extern const int ra_cpu_has_amx = 1;
#endif

int64_t ra_forward_scratch_bytes(const ra_forward_args* args) { return guarded_size(args, cpu::forward_scratch_bytes); }
ra_status ra_forward(const ra_forward_args* args) { return guarded(args, cpu::forward); }

int64_t ra_query_state_bytes(const ra_backward_args* args) { return guarded_size(args, cpu::query_state_bytes); }
int64_t ra_backward_scratch_bytes(const ra_backward_args* args) {
  return guarded_size(args, cpu::backward_scratch_bytes);
}
ra_status ra_backward_start(const ra_backward_args* args) { return guarded(args, cpu::backward_start); }
ra_status ra_backward(const ra_backward_args* args) { return guarded(args, cpu::backward); }
ra_status ra_backward_finish(const ra_backward_args* args) { return guarded(args, cpu::backward_finish); }
}
