// A libcuda.so.1 that runs nothing and notes each launch, so that the Hopper library's host code runs without a GPU.
#include <stdio.h>
#include <string.h>

enum { kOutOfMemory = 2, kInvalidDevice = 101, kInvalidImage = 200, kInvalidContext = 201 };

char launches[1 << 16];  // a line each: the kernel, its work-groups, and the tokens in a box of each of its tensor maps
int memory_is_full;
static char boxes[64];
static _Thread_local void* current;

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuMemsetD32Async)

int cuGetErrorString(int error, const char** reason) {
  *reason = error == kInvalidDevice ? "invalid device ordinal" : NULL;
  return 0;
}

int cuDeviceGet(int* device, int index) { return index == 0 ? 0 : kInvalidDevice; }

int cuDeviceGetAttribute(int* multiprocessors) {
  *multiprocessors = 132;
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context) {
  *context = launches;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = current;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  current = context;
  return 0;
}

int cuCtxPopCurrent_v2(void) {
  current = NULL;
  return 0;
}

int cuModuleLoadData(void** module, const char* cubin) {
  if (memory_is_full) return kOutOfMemory;
  return memcmp(cubin, "\177ELF", 4) ? kInvalidImage : 0;
}

int cuModuleGetFunction(const char** function, void* module, const char* name) {
  *function = name + strlen("_ZTS");
  *function += strspn(*function, "0123456789");
  return 0;
}

int cuTensorMapEncodeTiled(void* map, int dtype, int rank, void* data, void* sizes, void* strides, unsigned* box) {
  sprintf(boxes + strlen(boxes), " %u", box[2]);
  return 0;
}

int cuLaunchKernelEx(const unsigned* grid, const char* function) {
  if (!current) return kInvalidContext;
  sprintf(launches + strlen(launches), "%s %u%s\n", function, grid[0], boxes);
  boxes[0] = 0;
  return 0;
}
