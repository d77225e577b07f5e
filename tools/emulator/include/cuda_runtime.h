// The part of the CUDA runtime that the launch code uses, on the emulator.
#pragma once

#include <cmath>
#include <optional>
#include <tuple>

#include "emulator/device.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define CUDART_VERSION 13000

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

using cudaStream_t = struct EmulatedStream*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorUnsupportedPtxVersion
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrMultiProcessorCount };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulator::settings().driver_version;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Settings& settings = emulator::settings();
  *value = attribute == cudaDevAttrMultiProcessorCount ? settings.multiprocessors
                                                       : settings.compute_capability;
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes)
             ? cudaSuccess
             : cudaErrorInvalidValue;
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of parameters");
  std::tuple<std::optional<Parameters>...> values;
  std::apply([&](auto&... value) { (value.emplace(*static_cast<Parameters*>(*arguments++)), ...); },
             values);
  const auto thread = [&] { std::apply([&](auto&... value) { kernel(*value...); }, values); };
  const bool started = emulator::launch(reinterpret_cast<void*>(kernel), {grid.x, grid.y, grid.z},
                                        {block.x, block.y, block.z}, shared_bytes, thread);
  return started ? cudaSuccess : cudaErrorInvalidValue;
}
