# One cubin for each dtype and row of tiles.h, all inside one library that needs neither the CUDA nor the SYCL runtime.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tiles.h)
set(row_pattern "{ *([0-9]+), *([0-9]+), *Kind::k([A-Za-z]+),")
file(STRINGS tiles.h rows REGEX ${row_pattern})
foreach(dtype bfloat16 float16)
  foreach(row ${rows})
    string(REGEX MATCH ${row_pattern} row ${row})
    set(variant ${dtype}_${CMAKE_MATCH_1}_${CMAKE_MATCH_2}_${CMAKE_MATCH_3})
    set(cubin ${CMAKE_CURRENT_BINARY_DIR}/${variant}.cubin)
    string(APPEND variants "RA_VARIANT(${variant})\n")
    add_custom_command(
      OUTPUT ${cubin}
      COMMAND ${CMAKE_COMMAND} -DICPX=${RA_ICPX} -DCUDA_PREFIX=${RA_CUDA_PREFIX} "-DHOST_FLAGS=${RA_HOST_FLAGS}"
              -DDTYPE=${dtype} -DHEAD_DIM=${CMAKE_MATCH_1} -DVALUE_DIM=${CMAKE_MATCH_2} -DKIND=${CMAKE_MATCH_3}
              -DCUBIN=${cubin} -P ${CMAKE_CURRENT_SOURCE_DIR}/BuildCubin.cmake
      DEPENDS BuildCubin.cmake device/kernels.cpp ${RA_KERNEL_HEADERS}
      COMMENT "Building Hopper kernels: ${variant}"
      VERBATIM)
    list(APPEND cubins ${cubin})
  endforeach()
endforeach()
file(CONFIGURE OUTPUT variants.inc CONTENT "${variants}")

find_path(cuda_include cudaTypedefs.h HINTS ${RA_CUDA_PREFIX}/targets/x86_64-linux/include ${RA_CUDA_PREFIX}/include
          NO_CACHE REQUIRED)
find_package(Threads REQUIRED)

ra_add_host_library(hopper host/driver.cpp host/entry_points.cpp)
target_compile_definitions(ringattn_hopper PRIVATE RA_CUBIN_DIR="${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(ringattn_hopper PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(ringattn_hopper SYSTEM PRIVATE ${cuda_include})
target_link_libraries(ringattn_hopper PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
set_source_files_properties(host/driver.cpp PROPERTIES OBJECT_DEPENDS "${cubins}")
