// Finds out, while a program is compiled, whether a call can be part of a CUDA graph, and how much
// workspace it needs. Its launch code runs, but launches nothing, so it needs no memory.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "kernels/cuda/run.h"
#include "ops/gpu/arena.h"
#include "ops/gpu/driver.h"

namespace blocksparse::gpu {

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  require_success(driver_function<Arguments...>(name)(arguments...), name);
}

// Calls the driver when its scope ends.
template <class... Arguments>
std::shared_ptr<void> call_driver_later(const char* name, Arguments... arguments) {
  return {nullptr,
          [=, function = driver_function<Arguments...>(name)](void*) { function(arguments...); }};
}

// The bytes of workspace. Throws if the call cannot be part of a graph on this device.
inline int64_t rehearse(Call call, bool allow_tf32, int device) {
  void* context = nullptr;
  call_driver("cuDevicePrimaryCtxRetain", &context, device);
  const auto release = call_driver_later("cuDevicePrimaryCtxRelease_v2", device);
  call_driver("cuCtxPushCurrent_v2", context);
  const auto pop = call_driver_later("cuCtxPopCurrent_v2", &context);
  const std::string obstacle = cuda::obstacle();
  require(obstacle.empty(), obstacle);

  // Launch code looks only at whether an address is null, and at its alignment.
  Arena tensors(Arena::kAlignment, INT64_MAX), workspace(Arena::kAlignment, INT64_MAX);
  for (auto& [name, input] : call.inputs) input.data = tensors.allocate(1);
  for (Tensor& output : call.outputs) output.data = tensors.allocate(1);
  int64_t launches = 0;
  cuda::run(call, {nullptr, allow_tf32, [&](int64_t bytes) { return workspace.allocate(bytes); },
                   &launches});
  require(launches > 0, "XLA refuses an empty graph");
  return std::max(workspace.used(), Arena::kAlignment);
}

// Enough for each GPU that the process uses. None if it uses none, or if the call cannot be part of
// a graph on one: it then runs apart, where the CPU can stand in and any error is reported.
inline std::optional<int64_t> workspace_in_a_graph(const Call& call, bool allow_tf32) try {
  std::optional<int64_t> most;
  int count = 0;
  call_driver("cuDeviceGetCount", &count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0, is_in_use = 0;
    unsigned flags = 0;
    call_driver("cuDeviceGet", &device, ordinal);
    call_driver("cuDevicePrimaryCtxGetState", device, &flags, &is_in_use);
    if (is_in_use) most = std::max(most.value_or(0), rehearse(call, allow_tf32, device));
  }
  return most;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace blocksparse::gpu
