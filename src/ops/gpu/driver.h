// Calls the NVIDIA driver that the framework has loaded. Unlike the CUDA runtime, it is there in a
// build without CUDA, and is never newer than the machine.
#pragma once

#include <dlfcn.h>

#include <cstdint>

#include "kernels/common/core/error.h"

namespace blocksparse::gpu {

using Result = int;  // CUresult, which is 0 for success

template <class... Parameters>
auto driver_function(const char* name) -> Result (*)(Parameters...) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* found = driver ? dlsym(driver, name) : nullptr;
  if (!found) {
    fail(ErrorCode::kUnsupported, "blocksparse cannot use this GPU, since no NVIDIA driver with ",
         name, " is loaded. Hide the GPU from the framework, to run on the CPU");
  }
  return reinterpret_cast<Result (*)(Parameters...)>(found);
}

inline void require_success(Result result, const char* action) {
  if (result == 0) return;
  const char* reason = nullptr;
  driver_function<Result, const char**>("cuGetErrorString")(result, &reason);
  fail(ErrorCode::kUnsupported, action, " failed with CUDA error ", result, ": ",
       reason ? reason : "unknown");
}

// The stream's context must be current, as it is in TensorFlow's kernels and XLA's handlers.
class Copier {
 public:
  explicit Copier(void* stream) : stream_(stream) {}

  // Both follow the stream's earlier work, and are done when they return.
  void to_host(void* host, const void* device, size_t bytes) const {
    static const auto copy = driver_function<void*, Address, size_t, void*>("cuMemcpyDtoHAsync_v2");
    finish(copy(host, reinterpret_cast<Address>(device), bytes, stream_));
  }
  void to_device(void* device, const void* host, size_t bytes) const {
    static const auto copy =
        driver_function<Address, const void*, size_t, void*>("cuMemcpyHtoDAsync_v2");
    finish(copy(reinterpret_cast<Address>(device), host, bytes, stream_));
  }

 private:
  using Address = unsigned long long;  // CUdeviceptr

  void finish(Result queued) const {
    static const auto wait = driver_function<void*>("cuStreamSynchronize");
    require_success(queued != 0 ? queued : wait(stream_), "a copy between the GPU and the CPU");
  }

  void* stream_;
};

}  // namespace blocksparse::gpu
