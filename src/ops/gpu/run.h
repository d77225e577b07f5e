// Runs a call whose tensors a framework has put on a GPU: there if it can, else on the CPU.
//
// The choice is made at each call, since only then is the device known. So it holds for any graph,
// with or without XLA, however that was traced or stored.
#pragma once

#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/openmp.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "kernels/cuda/run.h"
#include "ops/gpu/driver.h"
#include "ops/gpu/fallback.h"

namespace blocksparse::gpu {

inline void run_through_host(const Call& on_device, const Copier& copier) {
  if (on_device.has_nothing_to_write()) return;
  const cpu_set_t processors = cpu::usable_processors();
  cpu::ThreadExecutor executor(CPU_COUNT(&processors));  // XLA lends no threads to a GPU's handler
  const auto bytes_of = [](const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype); };

  Call on_host = on_device;
  for (auto& [name, input] : on_host.inputs) {
    input.data = executor.allocate(bytes_of(input));
    if (input.size() > 0) copier.to_host(input.data, on_device.input(name).data, bytes_of(input));
  }
  for (Tensor& output : on_host.outputs) output.data = executor.allocate(bytes_of(output));
  cpu::run(on_host, cpu::default_instruction_set(), executor);
  for (size_t index = 0; index < on_host.outputs.size(); ++index) {
    const Tensor& output = on_host.outputs[index];
    if (output.size() > 0) {
      copier.to_device(on_device.outputs[index].data, output.data, bytes_of(output));
    }
  }
}

inline void run(const Call& call, const cuda::Stream& stream) {
  if (falls_back()) return run_through_host(call, Copier(stream.handle));
  cuda::run(call, stream);
}

}  // namespace blocksparse::gpu
