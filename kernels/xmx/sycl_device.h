// What this library adds to the C ABI: whether a queue's device can run the kernels, and a queue for the CPU.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "../common/boundary.h"
#include "../common/cpu_device.h"
#include "unit.h"

namespace ra::xmx {

inline bool has_shape(const sycl::device& device, matrix::matrix_type type) {
  if (!device.has(sycl::aspect::ext_intel_matrix)) return false;
  // A GPU lists exact sizes, AMX only the largest.
  const auto fits = [](size_t exact, size_t largest, size_t wanted) { return exact == wanted || largest >= wanted; };
  const auto shapes = device.get_info<experimental::info::device::matrix_combinations>();
  return std::any_of(shapes.begin(), shapes.end(), [&](const auto& it) {
    return it.atype == type && it.btype == type && it.ctype == matrix::matrix_type::fp32 &&
           fits(it.msize, it.max_msize, kFragmentRows) && fits(it.nsize, it.max_nsize, kLanes) &&
           fits(it.ksize, it.max_ksize, kLanes);
  });
}

// Multiplies numbered rows by the identity, once from memory and once from the lanes, and sees where they come out.
template <ra_dtype kDtype>
struct LayoutProbe {
  struct alignas(kBufferAlignment) Memory {
    Number<kDtype> numbered[kFragmentRows][kLeastPitch], identity[kLanes][kLeastPitch];
    int misplaced[kLanes];
  };
  Memory* memory;

  RA_INLINE static float number(int row, int column) { return float(row * kLanes + column); }

  RA_INLINE void operator()(Task) const {
    Fragment numbered;
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA { numbered[row] = number(row, lane_index()); });
    Left<kDtype> loaded, assigned;
    loaded.load(reinterpret_cast<const Element*>(memory->numbered), kLeastPitch);
    assigned.assign(numbered);
    Right<kDtype, Order::kAsIs> identity;
    identity.load(reinterpret_cast<const Element*>(memory->identity), kLeastPitch);
    Accumulator sum;
    sum.clear();
    sum.add_product(loaded, identity);
    sum.add_product(assigned, identity);
    const Fragment twice = sum.read();
    int misplaced = 0;
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA { misplaced += twice[row] != 2 * numbered[row]; });
    memory->misplaced[lane_index()] = misplaced;
  }
};

// On a queue of its own, so that it waits for none of the caller's work.
template <ra_dtype kDtype>
bool lanes_hold_columns(const sycl::queue& beside) {
  using Probe = LayoutProbe<kDtype>;
  typename Probe::Memory host{};
  for (int column = 0; column < kLanes; ++column) {
    for (int row = 0; row < kFragmentRows; ++row) host.numbered[row][column] = Probe::number(row, column);
    host.identity[column][column] = 1.0f;
    host.misplaced[column] = kFragmentRows;
  }
  sycl::queue queue(beside.get_context(), beside.get_device(), sycl::property::queue::in_order());
  const auto release = [&](void* memory) { sycl::free(memory, queue); };
  const std::unique_ptr<typename Probe::Memory, decltype(release)> memory(
      sycl::malloc_device<typename Probe::Memory>(1, queue), release);
  if (!memory) throw std::bad_alloc();
  queue.copy(&host, memory.get(), 1).wait();
  launch(&queue, {1, 1, 1}, Probe{memory.get()});
  queue.copy(memory.get(), &host, 1).wait();
  return std::count(host.misplaced, host.misplaced + kLanes, 0) == kLanes;
}

inline void check_device(const sycl::queue& queue, int64_t dtype) {
  const sycl::device device = queue.get_device();
  const std::string name = device.get_info<sycl::info::device::name>();
  const bool is_bf16 = dtype == RA_BFLOAT16;
  if (dtype == RA_FLOAT32 || !has_shape(device, is_bf16 ? matrix::matrix_type::bf16 : matrix::matrix_type::fp16))
    refuse(name + " has no matrix unit for 8 x 16 x 16 products in " + checks::dtype_name(dtype));
  if (!(is_bf16 ? lanes_hold_columns<RA_BFLOAT16>(queue) : lanes_hold_columns<RA_FLOAT16>(queue)))
    refuse("the driver for " + name + " lays out matrices in a way that these kernels do not know");
}

}  // namespace ra::xmx

extern "C" {

// RA_OK if the kernels can run on this queue in this dtype. It runs a small kernel and waits, so keep the answer.
RA_EXPORT ra_status ra_xmx_check_device(const sycl::queue* queue, int64_t dtype) {
  return ra::guarded(queue, [&](const sycl::queue& given) { ra::xmx::check_device(given, dtype); });
}

// For a caller that has no queue of its own. It lasts as long as the process.
RA_EXPORT ra_status ra_xmx_make_cpu_queue(sycl::queue** made) {
  return ra::guarded(
      made, [&](const auto&) { *made = new sycl::queue(ra::cpu_on_intels_driver, sycl::property::queue::in_order()); });
}

RA_EXPORT ra_status ra_xmx_wait(sycl::queue* queue) {
  return ra::guarded(queue, [&](const sycl::queue&) { queue->wait_and_throw(); });
}
}
