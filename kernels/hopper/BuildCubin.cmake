# Compiles one variant of device/kernels.cpp to PTX and then to CUBIN. Run as a script; see CMakeLists.txt.

set(work ${CUBIN}.work)
file(REMOVE_RECURSE ${work} ${CUBIN})
file(MAKE_DIRECTORY ${work})
string(TOUPPER ${DTYPE} dtype)

# icpx gives up its PTX only as a by-product of a link, which --entry keeps short. The two switches after the
# architecture keep each kernel's parameters as they are written, which is how the host passes them. The SLP vectorizer
# has nothing to gain on a GPU, and takes up to a minute on the accumulators. Most of SYCL's templates need no parsing.
execute_process(
  COMMAND ${ICPX} -fsycl -std=c++20 -O3 -fp-model=precise -fno-strict-aliasing ${HOST_FLAGS}
          -fdelayed-template-parsing -Wno-delayed-template-parsing-in-cxx20
          -fsycl-targets=nvptx64-nvidia-cuda --cuda-path=${CUDA_PREFIX} -Xsycl-target-backend --cuda-gpu-arch=sm_90a
          -fno-sycl-dead-args-optimization -mllvm -enable-global-offset=false -mllvm -vectorize-slp=false
          -fsycl-device-code-split=off -fsycl-link -fPIC -save-offload-code=${work} -Xcuda-ptxas --entry=_ZTS8SumParts
          -DRA_VARIANT_DTYPE=RA_${dtype} -DRA_VARIANT_HEAD_DIM=${HEAD_DIM} -DRA_VARIANT_VALUE_DIM=${VALUE_DIM}
          -DRA_VARIANT_KIND=k${KIND} ${CMAKE_CURRENT_LIST_DIR}/device/kernels.cpp -o ${work}/unused.o
  COMMAND_ERROR_IS_FATAL ANY)

file(GLOB ptx ${work}/*.s)
execute_process(COMMAND ${CUDA_PREFIX}/bin/ptxas -v -arch=sm_90a ${ptx} -o ${work}/kernels.cubin
                OUTPUT_VARIABLE report ERROR_VARIABLE report RESULT_VARIABLE failed)
# ptxas exits with 0 when it spills registers or makes the matrix products wait for each other.
if(failed OR report MATCHES "Potential Performance Loss|[1-9][0-9]* bytes (spill|stack)")
  message(FATAL_ERROR "ptxas failed, spilled registers or lost speed on ${CUBIN}. The kernels are tuned for icpx 2025.3 "
                      "and CUDA 12.8, which RINGATTN_SYCL=fetch provides.\n${report}")
endif()
file(RENAME ${work}/kernels.cubin ${CUBIN})
file(REMOVE_RECURSE ${work})
