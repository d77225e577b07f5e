// Takes the place of the CUDA kernels on a GPU that can run them, and prints what it was lent.
#include <cstdio>
#include <cstring>
#include <utility>

#include "address.h"
#include "kernels/common/core/error.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

std::string obstacle(std::optional<int>) { return ""; }

// Like a kernel, it sends its first output through workspace, which it takes in two parts.
void run(const Call& on_device, const Stream& stream) {
  if (on_device.has_nothing_to_write()) return;
  const size_t bytes = on_device.outputs[0].size() * size_of(on_device.outputs[0].dtype);
  void *flags = stream.allocate(16), *staged = stream.allocate(bytes + 16);
  if (stream.rehearsed_launches) return void(++*stream.rehearsed_launches);
  std::printf("stream=%zu,tf32=%d\n", reinterpret_cast<size_t>(stream.handle), stream.allow_tf32);
  require(is_on_device(flags) && is_on_device(staged), "the workspace is not on the device");
  Call call = on_device;
  for (auto& [name, input] : call.inputs) input.data = host_address(input.data);
  for (Tensor& output : call.outputs) output.data = host_address(output.data);
  void* first = std::exchange(call.outputs[0].data, host_address(staged));
  cpu::ThreadExecutor executor(1);
  cpu::run(call, cpu::default_instruction_set(), executor);
  std::memset(host_address(flags), 0xff, 16);
  if (bytes > 0) std::memcpy(first, host_address(staged), bytes);
}

}  // namespace blocksparse::cuda
