# Builds every native backend into ringattn_nn/lib. pip and the Makefile both come through here.
cmake_minimum_required(VERSION 3.21)
project(ringattn_nn LANGUAGES CXX)

option(RINGATTN_TEST_LIBRARIES "Also build the stand-in libraries that only the tests load" OFF)
option(RINGATTN_SANITIZE "Build what the host compiler builds with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_SKIP_RPATH ON)
set(RA_LIBRARY_DIR ringattn_nn/lib)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(RA_X86 ON)
endif()

include(cmake/Libraries.cmake)
include(cmake/Toolchain.cmake)

ra_add_kernels(cpu)

if(NOT RA_ICPX)
  foreach(backend sycl-cpu xmx hopper)
    ra_leave_out(${backend} "${RA_WHY_NO_ICPX}")
  endforeach()
  return()
endif()

ra_copy_sycl_runtime()
ra_add_kernels(xmx)
if(RA_CUDA_PREFIX)
  ra_add_kernels(hopper)
else()
  ra_leave_out(hopper "your icpx has no CUDA 12 tools beside it. Put their ptxas on PATH, or set RINGATTN_SYCL=fetch, \
and install the package again")
endif()
