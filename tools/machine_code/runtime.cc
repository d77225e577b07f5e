// Linked in place of the CUDA runtime: an H100 or an A100 whose launches go to the interpreter.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "machine_code/device.h"

namespace {

using machine::device;
using machine::fault;

struct Function {
  const char* name;
  size_t most_shared_bytes = 48 << 10;
};

// By the address of the host's stub. They register before other static objects are sure to exist.
std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> all;
  return all;
}

int attribute(cudaDeviceAttr which) {
  const bool is_hopper = device().chip == 90;
  if (which == cudaDevAttrComputeCapabilityMajor) return device().chip / 10;
  if (which == cudaDevAttrComputeCapabilityMinor) return 0;
  if (which == cudaDevAttrMultiProcessorCount) return is_hopper ? 132 : 108;
  if (which == cudaDevAttrMaxSharedMemoryPerBlockOptin) return (is_hopper ? 227 : 163) << 10;
  fault("the device's attribute ", which, " is not modelled");
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  if (grid.y * grid.z * block.y * block.z != 1)
    fault("only launches in one dimension are modelled");
  const Function& function = functions().at(kernel);
  if (grid.x == 0 || shared_bytes > function.most_shared_bytes) return cudaErrorInvalidValue;
  device().on_launch(function.name, {grid.x, block.x, uint32_t(shared_bytes)},
                     reinterpret_cast<uintptr_t>(arguments));
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return cudaErrorInvalidValue;
  functions().at(kernel).most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  std::memset(device().memory.write(reinterpret_cast<uintptr_t>(to), bytes), value, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) {
  return "it has no thread block, or too much shared memory";
}

// What nvcc's host code calls as the module loads and unloads.
void* __cudaRegisterFatBinary(void* binary) { return binary; }
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  functions()[stub] = {name};
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}

// The stubs name these, but only a launch with <<<>>> runs a stub.
void __cudaPopCallConfiguration() { fault("a launch with <<<>>> is not modelled"); }
void __cudaGetKernel() { __cudaPopCallConfiguration(); }
void __cudaLaunchKernel() { __cudaPopCallConfiguration(); }
}
