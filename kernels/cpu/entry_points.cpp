// The C ABI on the CPU. icpx -fsycl builds this into "sycl-cpu", and the host compiler with OpenMP into "openmp".
#include <algorithm>

#include "../common/boundary.h"
#include "../common/checks.h"
#include "backward.h"
#include "few_queries.h"
#include "forward.h"
#include "workers.h"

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

int64_t forward_scratch_bytes(const ra_forward_args& args) {
  check_block(args.block, {kMaxHeadDim});
  check_threads(args.block);
  const ForwardTasks call(args);
  const int64_t part_bytes = call.part_floats() * sizeof(float);
  return call.few_rows ? Scratch<FewQueries>(args.block, call.tasks()).bytes(part_bytes)
                       : Scratch<Forward>(args.block, call.tasks()).bytes(part_bytes);
}

template <class Job>
void run_forward(const ra_block& block, ForwardTasks call) {
  const Scratch<Job> scratch(block, call.tasks());
  const SoftmaxState whole = call.state;
  if (call.splits > 1) call.state = call.parts(scratch.template shared<float>());
  run_tasks(Job(call, scratch.workspaces), call.tasks(), scratch.workers);
  if (call.splits > 1)
    run_tasks(MergeSplits{call, whole, call.state, call.splits}, call.row_tasks(),
              workers_for(block, call.row_tasks()));
}

void forward(const ra_forward_args& args) {
  check_forward(args, {kMaxHeadDim});
  check_scratch(args.block, forward_scratch_bytes(args));
  const ForwardTasks call(args);
  call.few_rows ? run_forward<FewQueries>(args.block, call) : run_forward<Forward>(args.block, call);
}

int64_t query_state_bytes(const ra_backward_args& args) {
  check_queries(args.block, {kMaxHeadDim});
  return QueryGradient(args).bytes();
}

int64_t backward_scratch_bytes(const ra_backward_args& args) {
  check_block(args.block, {kMaxHeadDim});
  check_threads(args.block);
  const int64_t tasks = BackwardTasks(args).tasks();
  return Scratch<Backward>(args.block, tasks).bytes(tasks * sizeof(int64_t));
}

void backward(const ra_backward_args& args) {
  check_backward(args, {kMaxHeadDim});
  check_scratch(args.block, backward_scratch_bytes(args));
  const BackwardTasks call(args);
  const Scratch<Backward> scratch(args.block, call.tasks());
  std::fill_n(scratch.shared<int64_t>(), call.tasks(), 0);
  run_tasks(Backward(call, scratch.workspaces, scratch.shared<int64_t>()), call.tasks(), scratch.workers);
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
