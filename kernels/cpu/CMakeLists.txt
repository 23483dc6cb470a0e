# One library per launcher and instruction set; ringattn_nn/backends/cpu.py picks one at run time.
set(instruction_sets portable)
if(RA_X86)
  list(APPEND instruction_sets avx2 avx512)
endif()

set(portable_lanes 4)
set(portable_sycl_arch sse4.2)
set(avx2_lanes 8)
set(avx2_sycl_arch avx2)
set(avx2_flags -mavx2 -mfma -mtune=haswell)
set(avx512_lanes 16)
set(avx512_sycl_arch avx512)
set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mtune=skylake-avx512 -mprefer-vector-width=512)
set(avx512_amx -DRA_CPU_AMX)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND UNIX)
  # The loops that matter are unrolled by hand, so -O3 would only lengthen the build.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" RA_ASSEMBLES_AMX)  # from binutils 2.36 on
  foreach(isa ${instruction_sets})
    ra_add_host_library(openmp_${isa} entry_points.cpp)
    target_compile_definitions(ringattn_openmp_${isa} PRIVATE RA_CPU_LANES=${${isa}_lanes})
    if(RA_ASSEMBLES_AMX)
      target_compile_definitions(ringattn_openmp_${isa} PRIVATE ${${isa}_amx})
    endif()
    target_compile_options(ringattn_openmp_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -fno-math-errno)
    target_link_libraries(ringattn_openmp_${isa} PRIVATE OpenMP::OpenMP_CXX)
  endforeach()
else()
  ra_leave_out(openmp "it needs GCC or Clang with OpenMP. Set CXX to one and install the package again")
endif()

if(NOT RA_ICPX)
  return()
endif()
find_program(opencl_aot opencl-aot HINTS ${RA_ICPX_PREFIX}/bin NO_CACHE)
if(NOT opencl_aot)
  ra_leave_out(sycl-cpu "your icpx has no opencl-aot beside it. Set RINGATTN_SYCL=fetch and install the package again")
  return()
endif()
foreach(isa ${instruction_sets})
  # Ahead of time, since compiling at start takes many seconds. The vectors are explicit, and the driver's own
  # vectoriser would spend two minutes on a copy of each kernel that never runs.
  ra_add_sycl_library(sycl_${isa} SOURCES entry_points.cpp ENVIRONMENT CL_CONFIG_USE_VECTORIZER=False
    FLAGS -DRA_CPU_LANES=${${isa}_lanes} ${${isa}_amx} -fsycl-targets=spir64_x86_64 -Xs -march=${${isa}_sycl_arch})
endforeach()
