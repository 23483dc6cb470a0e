# "xmx": SPIR-V, which the user's driver compiles at first use; with ocloc, also machine code for Intel's GPUs.
set(RINGATTN_XMX_DEVICES pvc,bmg CACHE STRING "The GPUs that ocloc compiles for ahead of time; empty for none")
set(least_ocloc 25)

# With one image per kernel, a driver compiles only the variants that a program uses.
set(flags -fsycl-device-code-split=per_kernel -fno-sycl-id-queries-fit-in-int)

find_program(ocloc ocloc NO_CACHE)
if(ocloc AND RINGATTN_XMX_DEVICES)
  execute_process(COMMAND ${ocloc} --version OUTPUT_VARIABLE version ERROR_QUIET)
  if(version MATCHES "^([0-9]+)\\." AND CMAKE_MATCH_1 GREATER_EQUAL least_ocloc)
    message(STATUS "\"xmx\" is also compiled ahead of time, for ${RINGATTN_XMX_DEVICES}")
    list(APPEND flags -fsycl-targets=spir64_gen,spir64 -Xsycl-target-backend=spir64_gen
         "-device ${RINGATTN_XMX_DEVICES}")
  else()
    message(STATUS "${ocloc} is older than version ${least_ocloc}: \"xmx\" is built as SPIR-V only")
  endif()
endif()

ra_add_sycl_library(xmx SOURCES entry_points.cpp FLAGS ${flags})

# ringattn_nn/backends/xmx.py compares this with torch's SYCL runtime before it loads the library.
execute_process(COMMAND ${RA_ICPX} -dM -E -xc++ /dev/null OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
if(NOT macros MATCHES "__INTEL_LLVM_COMPILER ([0-9]+)")
  message(FATAL_ERROR "${RA_ICPX} does not say its version")
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/xmx.compiler "${CMAKE_MATCH_1}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/xmx.compiler DESTINATION ${RA_LIBRARY_DIR})

if(RINGATTN_TEST_LIBRARIES)
  ra_add_host_library(xmx_stand_in entry_points.cpp)
  target_compile_features(ringattn_xmx_stand_in PRIVATE cxx_std_20)
  target_compile_options(ringattn_xmx_stand_in PRIVATE -O1)
endif()
