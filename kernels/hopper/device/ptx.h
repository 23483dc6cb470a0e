// Hopper's instructions that SYCL has no name for. The matrix products are in wgmma.h.
#pragma once

#include "../params.h"
#include "threads.h"

namespace ra::hopper::ptx {

// Addresses are offsets from the start, which the compiler folds; a direct conversion would go through 64 bits.
RA_INLINE uint32_t shared_offset(const void* pointer) {
  return static_cast<const char*>(pointer) - &shared_memory<char>();
}

RA_INLINE uint32_t shared_address(const void* pointer) {
  const auto start = reinterpret_cast<uintptr_t>((const __attribute__((opencl_local)) char*)&shared_memory<char>());
  return uint32_t(start) + shared_offset(pointer);
}

// An mma's descriptors leave out the address's high bits, which name the work-group in its cluster. The rest of the
// start is a constant, and saves registers as one.
constexpr uint32_t kSharedStart = 1024, kSharedWindow = 1 << 18;

RA_INLINE void check_shared_start() {
  if (shared_address(&shared_memory<char>()) % kSharedWindow != kSharedStart) asm volatile("trap;");
}

// Arithmetic

RA_INLINE float exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

RA_INLINE float log2(float value) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

RA_INLINE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

RA_INLINE Pair pack(float low, float high) {
  Pair pair;
  if (kFloat16)
    asm volatile("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else
    asm volatile("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

RA_INLINE float widen(Element element) {
  float result;
  if (kFloat16)
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(element));
  else
    asm("cvt.f32.bf16 %0, %1;" : "=f"(result) : "h"(element));
  return result;
}

// In one instruction, where a shift and widen() take two.
RA_INLINE float widen_high(Pair pair) {
  return kFloat16 ? widen(pair >> 16) : __builtin_bit_cast(float, pair & 0xffff0000);
}

// Programmatic dependent launch: our kernels may start while the one before them still runs, once that one allows it,
// which hides their launch. Each must wait before it touches global memory.

RA_INLINE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
RA_INLINE void wait_for_prior_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Warps and warp groups

// True in one lane of the warp.
RA_INLINE bool elect() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

RA_INLINE bool any_lane(bool holds) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(uint32_t(holds)));
  return any;
}

template <int kRegisters>
RA_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
RA_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Numbered barriers between two warp groups. Number 0 belongs to the whole work-group.
RA_INLINE void wait_for_group(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads)); }
RA_INLINE void signal_group(int barrier) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kGroupThreads)); }
// The same within one warp group.
RA_INLINE void sync_group(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kGroupThreads)); }

// Clusters. A launch without any has clusters of one work-group.

RA_INLINE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

RA_INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's work-group `rank`.
RA_INLINE uint32_t cluster_address(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// A barrier in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  RA_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  RA_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  RA_INLINE void arrive_once_per_warp() {
    asm volatile("{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }
  RA_INLINE void arrive_in(uint32_t rank, bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                 :
                 : "r"(cluster_address(this, rank)), "r"(uint32_t(wanted))
                 : "memory");
  }
  RA_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // On a new barrier, the phase of parity 1 counts as ended.
  RA_INLINE void wait(uint32_t parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 :
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
  }
  // For a wait as long as an item. The plain one wakes up every few dozen cycles.
  RA_INLINE void sleep(uint32_t parity) {
    asm volatile(
        "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000000; @!p bra AGAIN; }"
        :
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// TMA

// Makes this thread's writes to shared memory visible to TMA and the matrix units.
RA_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

RA_INLINE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// How long L2 keeps what is loaded. The values are the cache policies that createpolicy would make.
enum class CachePolicy : uint64_t { kNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000 };

// What lies outside the tensor is not read, and arrives as zeros.
RA_INLINE void tma_load(void* target, const TensorMap* map, int column, int head, int token, int batch, Barrier& done,
                        CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(shared_address(target)), "l"(map), "r"(column), "r"(head), "r"(token), "r"(batch),
        "r"(shared_address(&done)), "l"(uint64_t(policy))
      : "memory");
}

// To the same place and barrier in all work-groups of the cluster.
RA_INLINE void tma_multicast(void* target, const TensorMap* map, int column, int head, int token, int batch,
                             Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(shared_address(target)), "l"(map), "r"(column), "r"(head), "r"(token), "r"(batch),
        "r"(shared_address(&done)), "h"(uint16_t((1 << kClusterSize) - 1))
      : "memory");
}

// A word to the cluster's work-group `rank`, whose barrier counts its bytes.
RA_INLINE void send(uint32_t rank, uint32_t* target, uint32_t word, Barrier& done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               :
               : "r"(cluster_address(target, rank)), "r"(word), "r"(cluster_address(&done, rank))
               : "memory");
}

RA_INLINE void tma_prefetch(const TensorMap* map, int column, int head, int token, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(map), "r"(column), "r"(head), "r"(token), "r"(batch));
}

RA_INLINE void bulk_load(void* target, const void* source, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

// Adds floats in shared memory to global memory, in the background.
RA_INLINE void bulk_add(void* target, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// These wait until this thread's additions have read their source, and until they are visible in memory.
RA_INLINE void bulk_wait_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
RA_INLINE void bulk_wait() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's accesses to global memory with those of TMA.
RA_INLINE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Four 8 x 8 matrices to shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
RA_INLINE void store_matrices_transposed(uint32_t row, const Pair* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

RA_INLINE void load_matrices_transposed(uint32_t row, Pair* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

// Global memory

RA_INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

RA_INLINE void add_four(void* target, Floats4 values) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(target), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

RA_INLINE void add(uint32_t* counter, uint32_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount));
}

RA_INLINE void add(uint64_t* counter, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount));
}

// These return the old count.
RA_INLINE uint32_t fetch_add(uint32_t* counter, uint32_t amount, bool wanted = true) {
  uint32_t old = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p atom.relaxed.gpu.global.add.u32 %0, [%1], %2; }"
               : "+r"(old)
               : "l"(counter), "r"(amount), "r"(uint32_t(wanted))
               : "memory");
  return old;
}

RA_INLINE uint64_t fetch_add(uint64_t* counter, uint64_t amount) {
  uint64_t old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(counter), "l"(amount) : "memory");
  return old;
}

// Orders this thread's accesses, and those that it has waited for, as other work-groups see them.
RA_INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Returns the old count, which goes from `last` back to 0.
RA_INLINE uint32_t count_up(uint32_t* counter, uint32_t last) {
  uint32_t old;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(last) : "memory");
  return old;
}

RA_INLINE void raise(uint32_t* counter, uint32_t least) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(counter), "r"(least) : "memory");
}

RA_INLINE uint32_t load_latest(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter));
  return value;
}

RA_INLINE uint64_t load_latest(const uint64_t* counter) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter));
  return value;
}

RA_INLINE void publish(uint64_t* target, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(target), "l"(value));
}

// These two move 16 bytes as one.
RA_INLINE Piece load_latest(const Piece* source) {
  uint64_t low, high;
  asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%2]; mov.b128 {%0, %1}, all; }"
               : "=l"(low), "=l"(high)
               : "l"(source));
  const Vector<uint64_t, 2> halves = {low, high};
  return __builtin_bit_cast(Piece, halves);
}

RA_INLINE void publish(Piece* target, Piece piece) {
  const auto halves = __builtin_bit_cast(Vector<uint64_t, 2>, piece);
  asm volatile("{ .reg .b128 all; mov.b128 all, {%1, %2}; st.relaxed.gpu.global.b128 [%0], all; }"
               :
               : "l"(target), "l"(halves.x), "l"(halves.y));
}

RA_INLINE uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

RA_INLINE void raise_release(uint32_t* flag, uint32_t value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

}  // namespace ra::hopper::ptx
