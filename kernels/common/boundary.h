// Where C++ exceptions end and status codes begin. Including it defines ra_abi_version and ra_last_error.
#pragma once

#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>

#include "../ringattn_kernels.h"

namespace ra {

// A fixed buffer, so that reporting a failed allocation allocates nothing.
constexpr int kErrorBytes = 1024;
__attribute__((visibility("hidden"))) inline thread_local char last_error[kErrorBytes];

inline ra_status report(ra_status status, const char* message) noexcept {
  std::snprintf(last_error, kErrorBytes, "%s", message);
  return status;
}

// Runs `body(*args)` for an entry point that returns a status.
template <class Args, class Body>
ra_status guarded(const Args* args, Body&& body) noexcept {
  if (!args) return report(RA_BAD_ARGUMENT, "args is null");
  try {
    body(*args);
    return RA_OK;
  } catch (const std::invalid_argument& error) {
    return report(RA_BAD_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(RA_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(RA_FAILED, error.what());
  } catch (...) {
    return report(RA_FAILED, "an unknown C++ exception");
  }
}

// The same for one that returns a size. A failure gives 0; the launch that follows meets it again and reports it.
template <class Args, class Body>
int64_t guarded_size(const Args* args, Body&& body) noexcept {
  int64_t bytes = 0;
  guarded(args, [&](const Args& given) { bytes = body(given); });
  return bytes;
}

}  // namespace ra

#ifndef __SYCL_DEVICE_ONLY__
// Weak, so that a library may include this header in several of its sources.
extern "C" __attribute__((weak)) int32_t ra_abi_version(void) { return RA_ABI_VERSION; }
extern "C" __attribute__((weak)) const char* ra_last_error(void) { return ra::last_error; }
#endif
