#include "kernels/cuda/run.h"

#include "kernels/common/ops/parameters.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/chain/chain.h"
#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {
namespace {

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void set_device(int device) {
  if (cudaSetDevice(device) == cudaSuccess) return;
  const std::string reason = obstacle(device);
  fail(ErrorCode::kUnsupported, "cannot use GPU ", device, reason.empty() ? "" : ": ", reason);
}

std::string obstacle(std::optional<int> device) {
  int driver = 0, major = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "there is no NVIDIA driver. Install one";
  }
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "blocksparse was built with CUDA " + version_text(CUDART_VERSION) +
           ", but the driver serves only " + version_text(driver) +
           ". Upgrade the driver (525 for CUDA 12, 580 for 13), or reinstall with an older nvcc";
  }
  cudaError_t status = device ? cudaSuccess : cudaGetDevice(&device.emplace());
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, *device);
  }
  if (status != cudaSuccess) return std::string("no GPU is usable: ") + cudaGetErrorString(status);
  if (major < 8) {
    return "the kernels need compute capability 8.0 (Ampere) or later, but this GPU has " +
           std::to_string(major) + ".x. Use a newer one";
  }
  return "";
}

void run(const Call& call, const Stream& stream) {
  if (call.has_nothing_to_write()) return;
  with_parameters(call, [&](const auto& op) { run(op, stream); });
}

}  // namespace blocksparse::cuda
