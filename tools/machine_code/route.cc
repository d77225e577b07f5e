// Linked in place of kernels/cpu/run.cc: every op that would run on the CPU is copied to the
// interpreted device, and runs the CUDA kernels there.
#include <algorithm>

#include "kernels/common/core/error.h"
#include "kernels/cpu/run.h"
#include "kernels/cuda/run.h"
#include "machine_code/device.h"

namespace blocksparse::cpu {

void run(const Call& host, const InstructionSet&, Executor&) {
  machine::GlobalMemory& memory = machine::device().memory = {};
  const auto allocate = [&](const std::string& name, size_t bytes, const void* input) {
    return reinterpret_cast<void*>(memory.allocate(name, bytes, input, !input));
  };
  const auto bytes_of = [](const Tensor& x) { return x.span() * size_of(x.dtype); };

  Call call = host;
  for (auto& [name, input] : call.inputs) {
    if (!input.is_number) input.data = allocate(name, bytes_of(input), input.data);
  }
  for (size_t n = 0; n < call.outputs.size(); ++n) {
    call.outputs[n].data = allocate(call.op->outputs[n].name, bytes_of(call.outputs[n]), nullptr);
  }
  const bool allow_tf32 = true;
  cuda::run(call, {nullptr, allow_tf32,
                   [&](int64_t bytes) { return allocate("workspace", bytes, nullptr); }});
  for (size_t n = 0; n < call.outputs.size(); ++n) {
    const size_t bytes = bytes_of(call.outputs[n]);
    const uint8_t* result = memory.read(reinterpret_cast<uintptr_t>(call.outputs[n].data), bytes);
    std::copy_n(result, bytes, static_cast<uint8_t*>(host.outputs[n].data));
  }
}

}  // namespace blocksparse::cpu
