// The CPU as a SYCL device.
#pragma once

#include <string>
#include <sycl/sycl.hpp>

namespace ra {

// A device selector. SYCL's own may pick another OpenCL driver for the CPU, such as PoCL, which cannot run the kernels.
inline int cpu_on_intels_driver(const sycl::device& device) {
  const std::string vendor = device.get_platform().get_info<sycl::info::platform::vendor>();
  return device.is_cpu() && vendor.find("Intel") != std::string::npos ? 1 : -1;
}

}  // namespace ra
