// Linked in place of kernels/cpu/run.cc: every op that would run on the CPU is copied to the
// emulated device, and runs the CUDA kernels there.
#include <list>

#include "emulator/device.h"
#include "emulator/global_memory.h"
#include "kernels/cpu/run.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cpu {

void run(const Call& host, const InstructionSet&, Executor&) {
  const std::lock_guard lock(emulator::device_lock());
  std::list<emulator::Buffer> buffers;
  const auto place = [&](const std::string& name, Tensor& tensor, const void* contents,
                         bool writable) {
    const int misalignment = reinterpret_cast<uintptr_t>(tensor.data) % 16;
    const size_t bytes = tensor.span() * size_of(tensor.dtype);
    tensor.data = buffers.emplace_back(name, bytes, contents, writable, misalignment).data();
  };

  Call call = host;
  // An output that took over an input's memory does so here too.
  const std::string reusable = call.op->in_place_input.value_or("");
  const bool in_place = call.has(reusable) && call.input(reusable).data == call.outputs[0].data;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    Tensor& output = call.outputs[index];
    place(call.op->outputs[index].name, output, in_place && index == 0 ? output.data : nullptr,
          true);
  }
  for (auto& [name, input] : call.inputs) {
    if (!input.is_number) place(name, input, input.data, false);
  }
  if (in_place) call.inputs[reusable].data = call.outputs[0].data;

  cuda::run(call, {nullptr, emulator::settings().allow_tf32, [&](int64_t bytes) {
                     return buffers.emplace_back("workspace", bytes, nullptr, true).data();
                   }});
  auto buffer = buffers.begin();
  for (const Tensor& output : host.outputs) buffer++->copy_to(output.data);
}

}  // namespace blocksparse::cpu
