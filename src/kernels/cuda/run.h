// The entry to the CUDA kernels. It includes no CUDA header, and exists in builds without them.
#pragma once

#include <functional>
#include <optional>

#include "kernels/common/ops/op.h"

namespace blocksparse::cuda {

// What a caller lends to the kernels, on its current device.
struct Stream {
  void* handle;  // a cudaStream_t
  bool allow_tf32;
  // Device memory on a 16-byte boundary that lasts until the call's work is done. May throw.
  std::function<void*(int64_t bytes)> allocate;
  // If this is set, the call is only rehearsed: its kernels are counted here, and not launched.
  int64_t* rehearsed_launches = nullptr;

  template <class T>
  T* workspace(int64_t count) const {
    return static_cast<T*>(allocate((count > 0 ? count : 1) * sizeof(T)));
  }
};

// Queues the call's kernels, and neither waits for them nor reads device memory.
// `call` has passed `infer_outputs`, and has memory for its outputs.
void run(const Call& call, const Stream& stream);

void set_device(int device);
// Why the kernels cannot run on a device, by default the current one, and what to do about it.
// Empty if they can.
std::string obstacle(std::optional<int> device = std::nullopt);

}  // namespace blocksparse::cuda
