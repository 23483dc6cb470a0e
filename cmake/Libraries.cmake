# How a backend gets into the package, or says why it is not there.

set(RA_STRIP_RUNPATH ${CMAKE_CURRENT_LIST_DIR}/StripRunpath.cmake)

# Enters kernels/<folder>. CMake cannot see what icpx includes, so its commands depend on RA_KERNEL_HEADERS.
function(ra_add_kernels folder)
  file(GLOB_RECURSE RA_KERNEL_HEADERS CONFIGURE_DEPENDS kernels/${folder}/*.h kernels/common/*.h)
  list(APPEND RA_KERNEL_HEADERS ${PROJECT_SOURCE_DIR}/kernels/ringattn_kernels.h)
  add_subdirectory(kernels/${folder})
endfunction()

# ringattn_nn/backends/library.py shows the reason to whoever asks for the backend.
function(ra_leave_out backend reason)
  message(STATUS "Leaving out \"${backend}\": ${reason}")
  file(WRITE ${PROJECT_BINARY_DIR}/${backend}.missing "${reason}\n")
  install(FILES ${PROJECT_BINARY_DIR}/${backend}.missing DESTINATION ${RA_LIBRARY_DIR})
endfunction()

# ra_add_host_library(<name> <source>...): libringattn_<name>.so by the host compiler, as target ringattn_<name>.
function(ra_add_host_library name)
  set(target ringattn_${name})
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX .so)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-psabi -ffile-prefix-map=${PROJECT_SOURCE_DIR}=.)
  if(CMAKE_CXX_COMPILER_ID STREQUAL IntelLLVM)
    target_compile_options(${target} PRIVATE -fp-model=precise)
  endif()
  if(RINGATTN_SANITIZE)
    target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${target} DESTINATION ${RA_LIBRARY_DIR} COMPONENT ${target})
endfunction()

# ra_add_sycl_library(<name> SOURCES <source>... [FLAGS <flag>...] [ENVIRONMENT <name=value>...] [NO_INSTALL]):
# the same by icpx. It is not the project's compiler, so that the other libraries need no Intel runtime.
function(ra_add_sycl_library name)
  cmake_parse_arguments(PARSE_ARGV 1 given NO_INSTALL "" "SOURCES;FLAGS;ENVIRONMENT")
  set(library ${CMAKE_CURRENT_BINARY_DIR}/libringattn_${name}.so)
  add_custom_command(
    OUTPUT ${library}
    # icpx's default floating-point model breaks the softmax.
    COMMAND ${CMAKE_COMMAND} -E env ${given_ENVIRONMENT} ${RA_ICPX} -fsycl -std=c++20 -O3 -fp-model=precise -DNDEBUG
            -shared -fPIC -fvisibility=hidden -Wno-psabi -ffile-prefix-map=${PROJECT_SOURCE_DIR}=.
            -ffile-prefix-map=${RA_ICPX_PREFIX}=icpx ${RA_HOST_FLAGS} ${given_FLAGS} ${given_SOURCES} -o ${library}
    COMMAND ${CMAKE_COMMAND} -DLIBRARY=${library} -P ${RA_STRIP_RUNPATH}
    DEPENDS ${given_SOURCES} ${RA_KERNEL_HEADERS}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMENT "Building SYCL library libringattn_${name}.so"
    VERBATIM)
  add_custom_target(ringattn_${name} ALL DEPENDS ${library})
  if(NOT given_NO_INSTALL)
    install(PROGRAMS ${library} DESTINATION ${RA_LIBRARY_DIR})
  endif()
endfunction()

# A SYCL library runs only on its compiler's release of the runtime. Pinning that release from PyPI would make pip
# replace an XPU torch, which pins another. So the package carries the few files that must match.
# NOTICE says which licence covers which.
function(ra_copy_sycl_runtime)
  set(umf ${RA_ICPX_PREFIX})
  if(DEFINED ENV{UMF_ROOT} AND NOT EXISTS ${umf}/share/doc/umf)  # oneAPI's installer gives it a folder of its own
    set(umf $ENV{UMF_ROOT})
  endif()
  foreach(name libsycl.so libur_loader.so.0 libur_adapter_opencl.so.0 libumf.so.1 libsycl-fallback-bfloat16.spv
               libsycl-native-bfloat16.spv "Intel Developer Tools EULA" LICENSE.TXT third-party-programs.txt)
    unset(found)
    find_file(found ${name} PATHS ${RA_ICPX_PREFIX}/lib ${RA_ICPX_PREFIX}/licensing/compiler ${umf}/share/doc/umf
              ${umf}/share/doc/umf/licensing ENV LD_LIBRARY_PATH NO_DEFAULT_PATH NO_CACHE)
    if(found)  # another release has other parts, and its own environment supplies them
      file(REAL_PATH ${found} found)
      install(FILES ${found} DESTINATION ${RA_LIBRARY_DIR}/sycl RENAME ${name})
    endif()
  endforeach()
endfunction()
