// libcuda.so.1, too old for any CUDA runtime. NVIDIA's header fixes its names and signatures.
#include <cstring>
#include <functional>
#include <map>
#include <vector>

#include "address.h"
#pragma GCC visibility push(default)
#include "third_party/gpus/cuda/include/cuda.h"

extern "C" {
int initialisations, copies;
int is_in_use;     // whether the process has a context on the one GPU
int open_handles;  // of contexts
CUresult result_of_copies;
CUstream last_stream;
}
#pragma GCC visibility pop

namespace {

// A copy happens only when its stream is waited for.
thread_local std::map<CUstream, std::vector<std::function<void()>>> queues;

CUresult queue_copy(void* target, const void* source, size_t bytes, CUstream stream) {
  if (result_of_copies != CUDA_SUCCESS) return result_of_copies;
  queues[stream].push_back([=] { std::memcpy(target, source, bytes); });
  ++copies;
  last_stream = stream;
  return CUDA_SUCCESS;
}

void* memory_at(CUdeviceptr address) { return host_address(reinterpret_cast<void*>(address)); }

CUresult count_handles(int opened) {
  open_handles += opened;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) {
  ++initialisations;
  return CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 11040;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr device, size_t bytes, CUstream stream) {
  return queue_copy(host, memory_at(device), bytes, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr device, const void* host, size_t bytes, CUstream stream) {
  return queue_copy(memory_at(device), host, bytes, stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
  for (const auto& copy : queues[stream]) copy();
  queues.erase(stream);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the mock's reason";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) {
  *active = is_in_use;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return count_handles(1); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return count_handles(-1); }
CUresult cuCtxPushCurrent(CUcontext) { return count_handles(1); }
CUresult cuCtxPopCurrent(CUcontext*) { return count_handles(-1); }
