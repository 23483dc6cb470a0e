# One cubin for each dtype and row of tiles.h, all inside one library that needs neither the CUDA nor the SYCL runtime.

foreach(dtype bfloat16 float16)
  foreach(row 64_Plain 64_General 128_Plain 128_Short 128_General 256_Plain 256_General)
    string(REGEX MATCH "^[0-9]+" head_dim ${row})
    string(REGEX MATCH "[A-Za-z]+$" kind ${row})
    set(cubin ${CMAKE_CURRENT_BINARY_DIR}/${dtype}_${row}.cubin)
    add_custom_command(
      OUTPUT ${cubin}
      COMMAND ${CMAKE_COMMAND} -DICPX=${RA_ICPX} -DCUDA_PREFIX=${RA_CUDA_PREFIX} "-DHOST_FLAGS=${RA_HOST_FLAGS}"
              -DDTYPE=${dtype} -DHEAD_DIM=${head_dim} -DKIND=${kind} -DCUBIN=${cubin}
              -P ${CMAKE_CURRENT_SOURCE_DIR}/BuildCubin.cmake
      DEPENDS BuildCubin.cmake device/kernels.cpp ${RA_KERNEL_HEADERS}
      COMMENT "Building Hopper kernels: ${dtype}_${row}"
      VERBATIM)
    list(APPEND cubins ${cubin})
  endforeach()
endforeach()

find_path(cuda_include cudaTypedefs.h HINTS ${RA_CUDA_PREFIX}/targets/x86_64-linux/include ${RA_CUDA_PREFIX}/include
          NO_CACHE REQUIRED)
find_package(Threads REQUIRED)

ra_add_host_library(hopper host/driver.cpp host/entry_points.cpp)
target_compile_definitions(ringattn_hopper PRIVATE RA_CUBIN_DIR="${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(ringattn_hopper SYSTEM PRIVATE ${cuda_include})
target_link_libraries(ringattn_hopper PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
set_source_files_properties(host/driver.cpp PROPERTIES OBJECT_DEPENDS "${cubins}")
