// Launches a kernel, and checks that it started.
#pragma once

#include "kernels/common/core/error.h"
#include "kernels/cuda/primitives/fragment.h"
#include "kernels/cuda/primitives/grid.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

// What sm_86 and sm_89 allow, which is the least of all the chips.
constexpr int kMaxSharedBytes = 99 << 10;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  const std::string reason = obstacle();
  if (!reason.empty()) fail(ErrorCode::kUnsupported, reason);
  const bool new_chip = status == cudaErrorUnsupportedPtxVersion;
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kUnsupported,
       "a CUDA kernel could not be launched: ", cudaGetErrorString(status),
       new_chip ? " Upgrade the driver, or build again with an older nvcc." : "");
}

// Of the current device.
inline int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

inline int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

// A Kernel holds its parameters, and does one task in each thread block of kThreads. It gets as
// many registers as let kResident such blocks share a multiprocessor.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    entry(const __grid_constant__ Kernel kernel, const __grid_constant__ GridSlice slice) {
  kernel(slice.task(block_index()));
}

template <class Kernel>
void launch(Kernel kernel, Grid grid, int shared_bytes, const Stream& stream) {
  if (stream.rehearsed_launches) {
    return for_each_slice(grid, kMaxThreadBlocks,
                          [&](GridSlice, uint32_t) { ++*stream.rehearsed_launches; });
  }
  if (shared_bytes > 48 << 10) {
    // Always the same value, since other threads may be launching this kernel with other sizes.
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxSharedBytes));
  }
  for_each_slice(grid, kMaxThreadBlocks, [&](GridSlice slice, uint32_t tasks) {
    void* arguments[] = {&kernel, &slice};
    check(cudaLaunchKernel(entry<Kernel>, dim3(tasks), dim3(Kernel::kThreads), arguments,
                           shared_bytes, static_cast<cudaStream_t>(stream.handle)));
  });
}

// Calls `body` with a value of the element type.
template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

// The same for a kernel that multiplies, in which float32 may be Tf32.
template <class Body>
void with_product_type(DType dtype, const Stream& stream, Body body) {
  if (dtype == DType::kFloat32 && stream.allow_tf32) return body(Tf32{});
  with_type(dtype, body);
}

}  // namespace blocksparse::cuda
