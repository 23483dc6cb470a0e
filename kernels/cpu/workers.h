// Running tasks on threads: the only part in which the SYCL and the OpenMP library differ.
//
// run_tasks(job, tasks, workers) calls job(task, worker) once for each task. Workers take the tasks in order from one
// counter, so their number bounds the threads in use whatever the size of the runtime's pool.
#pragma once

#include <pthread.h>

#ifdef SYCL_LANGUAGE_VERSION
#include "../common/cpu_device.h"
#else
#include <omp.h>
#include <sched.h>
#endif

#include "../common/basics.h"
#include "tile_sizes.h"

namespace ra::cpu {

#ifdef SYCL_LANGUAGE_VERSION

using SharedCount = sycl::atomic_ref<int64_t, sycl::memory_order::acq_rel, sycl::memory_scope::device>;

RA_INLINE int64_t take_next(int64_t& count) { return SharedCount(count).fetch_add(1); }
RA_INLINE void publish(int64_t& count, int64_t value) { SharedCount(count).store(value); }
RA_INLINE int64_t wait_until_above(int64_t& count, int64_t value) {
  int64_t found;
  while ((found = SharedCount(count).load()) <= value) asm volatile("pause");
  return found;
}

#else

RA_INLINE int64_t take_next(int64_t& count) { return __atomic_fetch_add(&count, 1, __ATOMIC_RELAXED); }
RA_INLINE void publish(int64_t& count, int64_t value) { __atomic_store_n(&count, value, __ATOMIC_RELEASE); }
RA_INLINE int64_t wait_until_above(int64_t& count, int64_t value) {
  int64_t found;
  while ((found = __atomic_load_n(&count, __ATOMIC_ACQUIRE)) <= value) sched_yield();
  return found;
}

#endif

template <class Job>
RA_INLINE void work(const Job& job, int64_t tasks, int64_t& next_task, int worker) {
  for (int64_t task; (task = take_next(next_task)) < tasks;) job(task, worker);
}

#ifdef SYCL_LANGUAGE_VERSION

// Never destroyed: at exit the runtime may be gone first.
inline sycl::queue& queue() {
  static auto* const queue = new sycl::queue{cpu_on_intels_driver};
  return *queue;
}

// The build is in the name because kernel names are shared by all libraries of a process.
template <class Job, int kBuild = kLanes>
class WorkerKernel;

template <class Job>
void run_tasks(const Job& job, int64_t tasks, int workers) {
  int64_t counter = 0, *next_task = &counter;  // a CPU device shares the host's memory
  queue()
      .parallel_for<WorkerKernel<Job>>(sycl::nd_range<1>(workers, 1),
                                       [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(1)]] {
                                         work(job, tasks, *next_task, int(item.get_global_id(0)));
                                       })
      .wait_and_throw();
}

#else

// A forked child has lost the threads of OpenMP's pool, and would wait for them for ever.
inline bool forked = pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0;

template <class Job>
void run_tasks(const Job& job, int64_t tasks, int workers) {
  int64_t next_task = 0;
#pragma omp parallel num_threads(workers) if (workers > 1 && !forked)
  work(Job(job), tasks, next_task, omp_get_thread_num());
}

#endif

}  // namespace ra::cpu
