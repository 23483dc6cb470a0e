// Fetches the rows that will be packed next, a few cache lines at a time, while the products run. Tokens lie pages
// apart, where the hardware's prefetcher does not follow, and a burst of prefetches would stall like the loads.
#pragma once

#include "../common/basics.h"
#include "tile_sizes.h"

namespace ra::cpu {

struct MemoryRows {
  uint64_t address;
  int64_t stride;  // in bytes
  int bytes, count;
};

class Lookahead {
 public:
  RA_INLINE Lookahead(MemoryRows first = {}, MemoryRows second = {}, MemoryRows third = {})
      : now_(first), next_(second), last_(third) {}

  RA_INLINE void fetch_a_row() {
    if (now_.count <= 0) now_ = next_, next_ = last_, last_.count = 0;
    if (now_.count-- <= 0) return;
    for (int offset = 0; offset < now_.bytes; offset += kCacheLine) fetch_to_l2(now_.address + offset);
    now_.address += now_.stride;
  }

 private:
  RA_INLINE static void fetch_to_l2(uint64_t address) {
#ifdef __SYCL_DEVICE_ONLY__
    asm volatile("prefetcht1 (%0)" ::"r"(address));  // the CPU driver drops SYCL's own prefetch
#else
    constexpr int kForReading = 0, kKeepInL2 = 2;
    __builtin_prefetch(reinterpret_cast<const void*>(address), kForReading, kKeepInL2);
#endif
  }

  MemoryRows now_, next_, last_;
};

}  // namespace ra::cpu
