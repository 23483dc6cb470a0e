# Finds or fetches the SYCL compiler, as the environment's RINGATTN_SYCL says. Sets:
#   RA_ICPX, RA_ICPX_PREFIX   the compiler and its folder; without one, RA_WHY_NO_ICPX
#   RA_HOST_FLAGS             what the fetched icpx needs in order to build for an old glibc
#   RA_CUDA_PREFIX            the folder with CUDA 12's bin/ptxas, if there is one

function(ra_fetch_toolchain result)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_toolchain.py
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not fetch the SYCL compiler; the cause is above. Put an icpx on PATH, or set "
                        "RINGATTN_SYCL=off to build the \"openmp\" backend alone, which needs no download.")
  endif()
  set(${result} ${prefix}/bin/icpx PARENT_SCOPE)
endfunction()

# CUDA 13's tools reject the options that icpx passes.
function(ra_find_cuda_12 result)
  find_program(on_path ptxas NO_CACHE)
  foreach(ptxas ${RA_ICPX_PREFIX}/bin/ptxas ${on_path})
    execute_process(COMMAND ${ptxas} --version OUTPUT_VARIABLE version ERROR_QUIET)
    if(version MATCHES "release 12\\.")
      file(REAL_PATH ${ptxas} ptxas)
      get_filename_component(prefix ${ptxas}/../.. ABSOLUTE)
      set(${result} ${prefix} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

string(TOLOWER "$ENV{RINGATTN_SYCL}" sycl_mode)
if(NOT sycl_mode MATCHES "^(auto|fetch|off|)$")
  message(FATAL_ERROR "RINGATTN_SYCL is \"$ENV{RINGATTN_SYCL}\"; it must be auto, fetch or off.")
elseif(sycl_mode STREQUAL off)
  set(RA_WHY_NO_ICPX "RINGATTN_SYCL was off. Install the package again without it")
  return()
elseif(NOT (RA_X86 AND CMAKE_SYSTEM_NAME STREQUAL Linux))
  set(RA_WHY_NO_ICPX "the SYCL compiler runs only on x86-64 Linux")
  return()
endif()

if(NOT sycl_mode STREQUAL fetch)
  find_program(RA_ICPX icpx NO_CACHE)
endif()
if(NOT RA_ICPX)
  ra_fetch_toolchain(RA_ICPX)
  set(fetched ON)
endif()
message(STATUS "SYCL compiler: ${RA_ICPX}")
get_filename_component(RA_ICPX_PREFIX ${RA_ICPX}/../.. ABSOLUTE)

if(fetched)
  set(conda_target x86_64-conda-linux-gnu)
  set(RA_HOST_FLAGS --gcc-toolchain=${RA_ICPX_PREFIX} --sysroot=${RA_ICPX_PREFIX}/${conda_target}/sysroot
                    --target=${conda_target})
endif()
ra_find_cuda_12(RA_CUDA_PREFIX)
