// The SYCL kernels of one variant. Only the device pass is kept: the CUDA driver launches them, by their mangled names.
#ifdef __SYCL_DEVICE_ONLY__

#include "backward.h"
#include "forward.h"
#include "messages.h"
#include "passes.h"

using namespace ra::hopper;

// What sycl::handler does to have a functor compiled, without its header, which is slow to compile.
template <class Name, class Functor>
[[clang::sycl_kernel]] void emit_kernel(const Functor& functor) {
  functor();
}

// TMA reads tensor maps where they lie, in the kernel's parameter. Taking their address in C++ would copy
// them to the stack, so `in_place` is taken from the parameter's name in PTX.
#define RA_KERNEL(Name, Params, threads, call)                                                                  \
  struct Name {                                                                                                 \
    Params params;                                                                                              \
    [[intel::max_work_group_size(1, 1, threads), intel::min_work_groups_per_cu(1)]] RA_INLINE void operator()() \
        const {                                                                                                 \
      const Params* in_place;                                                                                   \
      asm("cvta.param.u64 %0, _ZTS%1" #Name "_param_0;" : "=l"(in_place) : "n"(sizeof(#Name) - 1));             \
      call;                                                                                                     \
    }                                                                                                           \
  };                                                                                                            \
  void emit(const Name& kernel) { emit_kernel<Name>(kernel); }

RA_KERNEL(Forward, ForwardParams, kForward.threads(), forward::run(params, in_place))
RA_KERNEL(MergeParts, MergeParams, kPassThreads, passes::merge_parts(params))
RA_KERNEL(StartBackward, StartParams, kPassThreads, passes::start_backward(params))
RA_KERNEL(Backward, BackwardParams, BackwardTile::kThreads, backward::run(params, in_place))
RA_KERNEL(SumParts, SumParams, kPassThreads, passes::sum_parts(params))
RA_KERNEL(FinishBackward, FinishParams, kPassThreads, passes::finish_backward(params))

// These need no tiles, so they are taken from the first row of kTiles.
#if RA_VARIANT_HEAD_DIM == 64
RA_KERNEL(GatherRows, ra_rows_args, kPassThreads, messages::gather_rows(params))
RA_KERNEL(AddRows, ra_rows_args, kPassThreads, messages::add_rows(params))
#endif

#endif
