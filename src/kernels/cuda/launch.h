// Launches a kernel, and checks that it started.
#pragma once

#include <algorithm>

#include "kernels/common/error.h"
#include "kernels/cuda/ptx.h"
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
       new_chip ? " Upgrade the driver, or reinstall blocksparse with an older nvcc." : "");
}

// A Kernel holds its parameters, and does one task in each thread block of kThreads. It gets as
// many registers as let kResident such blocks share a multiprocessor.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    entry(const __grid_constant__ Kernel kernel, int64_t first_task) {
  kernel(first_task + block_index());
}

template <class Kernel>
void launch(Kernel kernel, int64_t tasks, int shared_bytes, const Stream& stream) {
  constexpr int64_t kMaxGrid = 0x7fffffff;
  if (shared_bytes > 48 << 10) {
    // Always the same value, since other threads may be launching this kernel with other sizes.
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxSharedBytes));
  }
  for (int64_t first = 0; first < tasks; first += kMaxGrid) {
    void* arguments[] = {&kernel, &first};
    check(cudaLaunchKernel(entry<Kernel>, dim3(std::min(tasks - first, kMaxGrid)),
                           dim3(Kernel::kThreads), arguments, shared_bytes,
                           static_cast<cudaStream_t>(stream.handle)));
  }
}

// Calls `body` with a value of the element type.
template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

}  // namespace blocksparse::cuda
