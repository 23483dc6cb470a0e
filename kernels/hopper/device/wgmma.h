// The warp group's matrix instruction: accumulator (64 x N, fp32) += left (64 x 16) times right (16 x N).
#pragma once

#include "variant.h"

namespace ra::hopper::ptx {

// Products run in the background. These order them with the code around them.
RA_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RA_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
RA_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// An operand in shared memory is a 64-bit descriptor. Its high word is always the same: the 128-byte swizzle, and 1024
// bytes from one set of 8 rows to the next. The low word is `base + offset`, added here so that the compiler keeps one
// register for all steps of a product.
#define RA_DESCRIPTOR(name) \
  ".reg .b64 " #name "; add.u32 low, %[" #name "_base], %[" #name "_offset]; mov.b64 " #name ", {low, 0x40000040};"
#define RA_OPCODE(columns, type) \
  "{ .reg .b32 low; .reg .pred add; setp.ne.u32 add, %[add], 0;" RA_DESCRIPTOR(right) "wgmma.mma_async.sync.aligned" \
  ".m64n" #columns "k16.f32." type "." type " {" RA_NAMES_##columns "}, "
#define RA_RIGHT_INPUTS \
  [right_base] "r"(right), [right_offset] "r"(right_offset), [right_transposed] "n"(kRightTransposed), [add] "r"(add)

#define RA_FROM_SHARED(columns, type)                                                                              \
  asm volatile("{ .reg .b32 low;" RA_DESCRIPTOR(left)                                                              \
                   RA_OPCODE(columns, type) "left, right, add, 1, 1, %[left_transposed], %[right_transposed]; } }" \
               : RA_SUMS_##columns                                                                                 \
               : [left_base] "r"(left), [left_offset] "r"(left_offset), [left_transposed] "n"(kLeftTransposed),    \
                 RA_RIGHT_INPUTS)

#define RA_FROM_REGISTERS(columns, type)                                                                     \
  asm volatile(RA_OPCODE(columns, type) "{%[a], %[b], %[c], %[d]}, right, add, 1, 1, %[right_transposed]; }" \
               : RA_SUMS_##columns                                                                           \
               : [a] "r"(left[0]), [b] "r"(left[1]), [c] "r"(left[2]), [d] "r"(left[3]), RA_RIGHT_INPUTS)

#define RA_DEFINE_WGMMA(columns)                                                                                     \
  template <int kLeftTransposed, int kRightTransposed>                                                               \
  RA_INLINE void wgmma(float (&sums)[columns / 2], uint32_t left, int left_offset, uint32_t right, int right_offset, \
                       int add) {                                                                                    \
    if constexpr (kFloat16)                                                                                          \
      RA_FROM_SHARED(columns, "f16");                                                                                \
    else                                                                                                             \
      RA_FROM_SHARED(columns, "bf16");                                                                               \
  }                                                                                                                  \
  template <int kRightTransposed>                                                                                    \
  RA_INLINE void wgmma(float (&sums)[columns / 2], const Pair* left, uint32_t right, int right_offset, int add) {    \
    if constexpr (kFloat16)                                                                                          \
      RA_FROM_REGISTERS(columns, "f16");                                                                             \
    else                                                                                                             \
      RA_FROM_REGISTERS(columns, "bf16");                                                                            \
  }

// Inline assembly wants every register spelled out. N columns take N / 2 in each thread.
// clang-format off
#define RA_FOUR(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define RA_EIGHT(at) RA_FOUR(at), RA_FOUR(at + 4)
#define RA_SUMS_16 RA_EIGHT(0)
#define RA_SUMS_32 RA_SUMS_16, RA_EIGHT(8)
#define RA_SUMS_48 RA_SUMS_32, RA_EIGHT(16)
#define RA_SUMS_64 RA_SUMS_48, RA_EIGHT(24)
#define RA_SUMS_80 RA_SUMS_64, RA_EIGHT(32)
#define RA_SUMS_96 RA_SUMS_80, RA_EIGHT(40)
#define RA_SUMS_112 RA_SUMS_96, RA_EIGHT(48)
#define RA_SUMS_128 RA_SUMS_112, RA_EIGHT(56)
#define RA_SUMS_144 RA_SUMS_128, RA_EIGHT(64)
#define RA_SUMS_160 RA_SUMS_144, RA_EIGHT(72)
#define RA_SUMS_176 RA_SUMS_160, RA_EIGHT(80)
#define RA_SUMS_192 RA_SUMS_176, RA_EIGHT(88)
#define RA_SUMS_208 RA_SUMS_192, RA_EIGHT(96)
#define RA_SUMS_224 RA_SUMS_208, RA_EIGHT(104)
#define RA_SUMS_240 RA_SUMS_224, RA_EIGHT(112)
#define RA_SUMS_256 RA_SUMS_240, RA_EIGHT(120)
#define RA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RA_NAMES_32 RA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RA_NAMES_48 RA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define RA_NAMES_64 RA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define RA_NAMES_80 RA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RA_NAMES_96 RA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define RA_NAMES_112 RA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define RA_NAMES_128 RA_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define RA_NAMES_144 RA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define RA_NAMES_160 RA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define RA_NAMES_176 RA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define RA_NAMES_192 RA_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define RA_NAMES_208 RA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define RA_NAMES_224 RA_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define RA_NAMES_240 RA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define RA_NAMES_256 RA_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

RA_DEFINE_WGMMA(32)
RA_DEFINE_WGMMA(48)
RA_DEFINE_WGMMA(64)
RA_DEFINE_WGMMA(80)
RA_DEFINE_WGMMA(96)
RA_DEFINE_WGMMA(112)
RA_DEFINE_WGMMA(128)
RA_DEFINE_WGMMA(144)
RA_DEFINE_WGMMA(160)
RA_DEFINE_WGMMA(176)
RA_DEFINE_WGMMA(192)
RA_DEFINE_WGMMA(256)
// clang-format on

}  // namespace ra::hopper::ptx
