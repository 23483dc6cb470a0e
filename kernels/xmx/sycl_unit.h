// A sub-group and its matrix unit, in SYCL. See unit.h.
#pragma once

#include <sycl/ext/intel/experimental/grf_size_properties.hpp>
#include <sycl/sycl.hpp>
#include <utility>

#include "../common/checks.h"
#include "tiles.h"

// A call would put the fragments that a lambda captures in memory.
#define RA_LAMBDA __attribute__((always_inline))

#ifdef __SYCL_DEVICE_ONLY__
// sycl::bfloat16 converts through a library that is linked in at run time; this is the instruction behind it.
extern SYCL_EXTERNAL uint16_t __spirv_ConvertFToBF16INTEL(float) noexcept;
#endif

namespace ra::xmx {

namespace matrix = sycl::ext::oneapi::experimental::matrix;
namespace experimental = sycl::ext::oneapi::experimental;

using Floats = float;
using Ints = int;
using Words = uint32_t;
using Fragment = std::array<Floats, kFragmentRows>;

// Registers cannot be indexed, so loops over fragments must be gone before the driver's compiler sees them.
template <int kCount, class Body>
RA_INLINE void unrolled(Body&& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>)
      RA_LAMBDA { (body(kIndex), ...); }(std::make_integer_sequence<int, kCount>());
}

RA_INLINE sycl::sub_group sub_group() { return sycl::ext::oneapi::this_work_item::get_sub_group(); }
RA_INLINE Ints lane_index() { return int(sub_group().get_local_linear_id()); }

template <class Body, class... Values>
RA_INLINE auto per_lane(Body&& body, Values... values) {
  return body(lane_index(), values...);
}

template <class Value>
RA_INLINE Value of_lane(Value values, int lane) {
  return sycl::group_broadcast(sub_group(), values, lane);
}

RA_INLINE bool any_lane(bool holds) { return sycl::any_of_group(sub_group(), holds); }
RA_INLINE float max_of_lanes(Floats values) { return sycl::reduce_over_group(sub_group(), values, sycl::maximum<>()); }
RA_INLINE float sum_of_lanes(Floats values) { return sycl::reduce_over_group(sub_group(), values, sycl::plus<>()); }

RA_INLINE Floats exp2(Floats values) { return sycl::exp2(values); }
RA_INLINE Floats log2(Floats values) { return sycl::log2(values); }
RA_INLINE Floats larger(Floats first, Floats second) { return sycl::fmax(first, second); }
RA_INLINE Floats to_floats(Ints values) { return float(values); }
RA_INLINE Words to_words(Ints values) { return uint32_t(values); }

template <ra_dtype kDtype>
RA_INLINE Element narrow(float value) {
#ifdef __SYCL_DEVICE_ONLY__
  if constexpr (kDtype == RA_BFLOAT16) return __spirv_ConvertFToBF16INTEL(value);
#endif
  return sycl::bit_cast<Element>(sycl::half(value));
}

template <ra_dtype kDtype>
RA_INLINE float widen(Element bits) {
  if constexpr (kDtype == RA_BFLOAT16) return sycl::bit_cast<float>(uint32_t(bits) << 16);
  return sycl::bit_cast<sycl::half>(bits);
}

template <ra_dtype kDtype>
using Number = std::conditional_t<kDtype == RA_BFLOAT16, sycl::ext::oneapi::bfloat16, sycl::half>;

template <ra_dtype kDtype>
RA_INLINE auto global_pointer(const Element* address) {
  using Pointer =
      sycl::multi_ptr<const Number<kDtype>, sycl::access::address_space::global_space, sycl::access::decorated::yes>;
  // address_space_cast would test the pointer before every load.
  return Pointer((typename Pointer::pointer)address);
}

// The value of a joint_matrix, with no constructor. When icpx 2025 leaves a matrix inside an array or a struct, the
// GPU's compiler crashes or, worse, takes it for 8 bytes long. So every joint_matrix here is a local variable, and
// what tiles are made of is this, which icpx takes apart.
template <class JointMatrix>
struct Held {
#ifdef __SYCL_DEVICE_ONLY__
  decltype(JointMatrix::spvm) value;
  RA_INLINE void put(const JointMatrix& source) { value = source.spvm; }
  RA_INLINE void get(JointMatrix& target) const { target.spvm = value; }
#else
  void put(const JointMatrix&) {}
  void get(JointMatrix&) const {}
#endif

  // SYCL leaves open which elements a lane holds. These two take lane c to hold column c, from top to bottom, and
  // sycl_device.h refuses a device on which that is not so.
  RA_INLINE Fragment read() const {
    JointMatrix local;
    get(local);
    auto column = sycl::ext::oneapi::detail::get_wi_data(sub_group(), local);
    Fragment result;
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA { result[row] = column[row]; });
    return result;
  }

  template <class ValueOf>
  RA_INLINE void write(ValueOf&& value_of) {
    JointMatrix local;
    auto column = sycl::ext::oneapi::detail::get_wi_data(sub_group(), local);
    unrolled<kFragmentRows>([&](int row) RA_LAMBDA { column[row] = value_of(row); });
    put(local);
  }
};

template <ra_dtype kDtype, matrix::use kUse, int kRows, matrix::layout kLayout>
struct Factor {
  using JointMatrix = matrix::joint_matrix<sycl::sub_group, Number<kDtype>, kUse, kRows, kLanes, kLayout>;
  Held<JointMatrix> held;

  RA_INLINE void load(const Element* corner, int pitch) {
    JointMatrix local;
    matrix::joint_matrix_load(sub_group(), local, global_pointer<kDtype>(corner), pitch);
    held.put(local);
  }

  RA_INLINE void assign(const Fragment& source) {
    held.write([&](int row) RA_LAMBDA { return sycl::bit_cast<Number<kDtype>>(narrow<kDtype>(source[row])); });
  }
};

template <ra_dtype kDtype>
using Left = Factor<kDtype, matrix::use::a, kFragmentRows, matrix::layout::row_major>;

template <ra_dtype kDtype, Order kOrder>
using Right = Factor<kDtype, matrix::use::b, kLanes,
                     kOrder == Order::kAsIs ? matrix::layout::row_major : matrix::layout::col_major>;

class Accumulator {
  using JointMatrix = matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kFragmentRows, kLanes>;

 public:
  RA_INLINE void clear() {
    JointMatrix zeros;
    matrix::joint_matrix_fill(sub_group(), zeros, 0.0f);
    held_.put(zeros);
  }

  template <class LeftFactor, class RightFactor>
  RA_INLINE void add_product(const LeftFactor& left_factor, const RightFactor& right_factor) {
    typename LeftFactor::JointMatrix left;
    typename RightFactor::JointMatrix right;
    JointMatrix sum;
    left_factor.held.get(left);
    right_factor.held.get(right);
    held_.get(sum);
    matrix::joint_matrix_mad(sub_group(), sum, left, right, sum);
    held_.put(sum);
  }

  RA_INLINE Fragment read() const { return held_.read(); }

  RA_INLINE void assign(const Fragment& source) {
    held_.write([&](int row) RA_LAMBDA { return source[row]; });
  }

 private:
  Held<JointMatrix> held_;
};

RA_INLINE void prefetch_block(const Element* corner, int pitch) {
  matrix::joint_matrix_prefetch<kPrefetchRows, kPrefetchWidth>(
      sub_group(), const_cast<Element*>(corner), pitch, matrix::layout::row_major,
      experimental::properties{experimental::prefetch_hint_L1});
}

template <class Kernel, bool kAllRegisters>
struct SubGroupKernel {
  Kernel kernel;
  int tiles;

  RA_INLINE void operator()([[maybe_unused]] sycl::nd_item<3> item) const {
#ifdef __SYCL_DEVICE_ONLY__  // a copy for the host would never run, and takes long to compile
    const int tile = int(item.get_group(2)) * kSubGroupsPerWorkGroup + int(sub_group().get_group_linear_id());
    if (tile < tiles) kernel(Task{int(item.get_group(0)), int(item.get_group(1)), tile});
#endif
  }

  auto get(experimental::properties_tag) const {
    constexpr auto kSubGroups = experimental::sub_group_size<kLanes>;
    constexpr auto kWorkGroups = experimental::work_group_size<1, 1, kSubGroupsPerWorkGroup * kLanes>;
    if constexpr (kAllRegisters) {
      return experimental::properties{kSubGroups, kWorkGroups, sycl::ext::intel::experimental::grf_size<kRegisters>};
    } else {
      return experimental::properties{kSubGroups, kWorkGroups};
    }
  }
};

inline sycl::queue& queue_of(void* stream) {
  auto* queue = static_cast<sycl::queue*>(stream);
  require(queue && queue->is_in_order(), "stream must point to an in-order sycl::queue");
  return *queue;
}

// Submits and returns.
template <bool kAllRegisters = false, class Kernel>
void launch(void* stream, Grid grid, const Kernel& kernel) {
  const size_t lanes = size_t(round_up(grid.tiles, kSubGroupsPerWorkGroup)) * kLanes;
  const sycl::range<3> whole(grid.batch, grid.heads, lanes), work_group(1, 1, kSubGroupsPerWorkGroup * kLanes);
  queue_of(stream).parallel_for(sycl::nd_range<3>(whole, work_group),
                                SubGroupKernel<Kernel, kAllRegisters>{kernel, grid.tiles});
}

// The CPU's driver refuses a kernel that asks for the large register file.
template <class Kernel>
void launch_with_all_registers(void* stream, Grid grid, const Kernel& kernel) {
  if (queue_of(stream).get_device().is_gpu()) return launch<true>(stream, grid, kernel);
  launch(stream, grid, kernel);
}

}  // namespace ra::xmx
