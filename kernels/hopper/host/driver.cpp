#include "driver.h"

#include <dlfcn.h>

#include <array>
#include <iterator>
#include <map>
#include <mutex>
#include <new>
#include <optional>
#include <string>

#include "../../common/checks.h"
#include "images.h"

namespace ra::hopper {
namespace {

constexpr int kKernels = int(Kernel::kCount);
// The names that SYCL gives to the functors of device/kernels.cpp, in the order of Kernel.
constexpr const char* kKernelNames[kKernels] = {"_ZTS7Forward",     "_ZTS10MergeParts", "_ZTS13StartBackward",
                                                "_ZTS8Backward",    "_ZTS8SumParts",    "_ZTS14FinishBackward",
                                                "_ZTS10GatherRows", "_ZTS7AddRows"};

// cuda.h turns some names into versioned ones, so they are expanded before they are quoted.
#define RA_QUOTE(name) #name
#define RA_DRIVER_FUNCTION(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(RA_QUOTE(name)))
#define RA_CALL(name, ...) check(driver().name(__VA_ARGS__), #name)

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);

  void* find(const char* name) const {
    if (!library) throw std::runtime_error("NVIDIA's driver, libcuda.so.1, does not load");
    if (void* function = dlsym(library, name)) return function;
    throw std::runtime_error(std::string("NVIDIA's driver has no ") + name + "; it must support CUDA 12");
  }

  RA_DRIVER_FUNCTION(cuInit);
  RA_DRIVER_FUNCTION(cuGetErrorString);
  RA_DRIVER_FUNCTION(cuDeviceGet);
  RA_DRIVER_FUNCTION(cuDeviceGetAttribute);
  RA_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  RA_DRIVER_FUNCTION(cuCtxGetCurrent);
  RA_DRIVER_FUNCTION(cuCtxPushCurrent);
  RA_DRIVER_FUNCTION(cuCtxPopCurrent);
  RA_DRIVER_FUNCTION(cuModuleLoadData);
  RA_DRIVER_FUNCTION(cuModuleGetFunction);
  RA_DRIVER_FUNCTION(cuFuncSetAttribute);
  RA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  RA_DRIVER_FUNCTION(cuMemsetD32Async);
  RA_DRIVER_FUNCTION(cuLaunchKernelEx);
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  throw std::runtime_error(std::string(call) + " failed: " + (reason ? reason : "an unknown error"));
}

// Contexts and loaded kernels stay until the process ends, as torch's do.
class Device {
 public:
  static Device& at(int64_t index) {
    static std::mutex guard;
    static std::map<int64_t, Device> devices;
    const std::lock_guard lock(guard);
    return devices.try_emplace(index, index).first->second;
  }

  explicit Device(int64_t index) {
    require_within("device", index, 0, std::numeric_limits<int>::max());
    CUdevice device;
    RA_CALL(cuInit, 0);
    RA_CALL(cuDeviceGet, &device, int(index));
    RA_CALL(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    RA_CALL(cuDevicePrimaryCtxRetain, &context, device);
  }

  // The context must be current.
  const CUfunction* kernels(int64_t dtype, int tiles) {
    const std::lock_guard lock(loading_);
    std::optional<Kernels>& loaded = variants_[dtype == RA_FLOAT16][tiles];
    if (!loaded) loaded = load(image(dtype, tiles), tiles == 0 ? kKernels : int(Kernel::kGatherRows));
    return loaded->data();
  }

  CUcontext context;
  int multiprocessors;

 private:
  using Kernels = std::array<CUfunction, kKernels>;

  static Kernels load(const void* cubin, int count) {
    CUmodule module;
    Kernels kernels = {};
    RA_CALL(cuModuleLoadData, &module, cubin);
    for (int index = 0; index < count; ++index) {
      RA_CALL(cuModuleGetFunction, &kernels[index], module, kKernelNames[index]);
      RA_CALL(cuFuncSetAttribute, kernels[index], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kSharedBytes);
    }
    return kernels;
  }

  std::mutex loading_;
  std::optional<Kernels> variants_[2][std::size(kTiles)];
};

}  // namespace

int multiprocessors(const ra_block& block) { return Device::at(block.device).multiprocessors; }

ContextScope::ContextScope(CUcontext context) {
  CUcontext current;
  RA_CALL(cuCtxGetCurrent, &current);
  pushed_ = current != context;
  if (pushed_) RA_CALL(cuCtxPushCurrent, context);
}

ContextScope::~ContextScope() {
  CUcontext popped;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

Launcher::Launcher(const ra_block& block, const Tiles& tiles)
    : block_(block),
      scope_(Device::at(block.device).context),
      kernels_(Device::at(block.device).kernels(block.q.dtype, int(&tiles - kTiles))) {}

TensorMap Launcher::map(const ra_tensor& tensor, int64_t tokens, int64_t heads, int64_t columns, int box_tokens,
                        int box_heads) const {
  // The stride of a dimension of size 1 may be anything, but the driver checks it.
  const auto bytes = [](int64_t size, int64_t stride) -> cuuint64_t {
    return size > 1 ? stride * kElementBytes : kVectorBytes;
  };
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(heads), cuuint64_t(tokens), cuuint64_t(block_.batch)};
  const cuuint64_t strides[] = {bytes(heads, tensor.head_stride), bytes(tokens, tensor.token_stride),
                                bytes(block_.batch, tensor.batch_stride)};
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(box_heads), cuuint32_t(box_tokens), 1}, steps[] = {1, 1, 1, 1};
  TensorMap map;
  RA_CALL(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16,
          std::size(sizes), tensor.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

void Launcher::clear(void* words, int64_t count) const {
  RA_CALL(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(words), 0, count, static_cast<CUstream>(block_.stream));
}

void Launcher::launch(Kernel kernel, int64_t work_groups, int threads, int shared_bytes, const void* params,
                      int cluster) const {
  void* arguments[] = {const_cast<void*>(params)};
  CUlaunchAttribute attributes[2] = {};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;  // see ptx::wait_for_prior_grid()
  attributes[0].value.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attributes[1].value.clusterDim = {unsigned(cluster), 1, 1};
  CUlaunchConfig config = {};
  config.gridDimX = work_groups;
  config.blockDimX = threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shared_bytes;
  config.hStream = static_cast<CUstream>(block_.stream);
  config.attrs = attributes;
  config.numAttrs = cluster > 1 ? 2 : 1;
  RA_CALL(cuLaunchKernelEx, &config, kernels_[int(kernel)], arguments, nullptr);
}

}  // namespace ra::hopper
