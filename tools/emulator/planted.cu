// Small kernels with one known fault each, to show that the emulator finds it.
#include "emulator/planted.h"

#include <numeric>

#include "kernels/cuda/launch.h"

namespace emulator {
namespace {

using namespace blocksparse::cuda;

constexpr int kCount = 256;

// Reverses the order of 64 runs of 4 floats, by way of shared memory.
struct Reverse {
  static constexpr int kThreads = kCount / 4, kResident = 1;

  const float* input;
  float* output;
  std::string_view fault;

  void operator()(blocksparse::HeadTask) const {
    const int own = thread_index(), other = kThreads - 1 - own;
    const int stride = fault == "bank conflict" ? 128 : 16;
    blocksparse::cuda::copy_async<16>(
        shared_address(own * stride + (fault == "shared overrun" ? 1 << 16 : 0)),
        input + 4 * own + (fault == "misaligned load") + 4 * (fault == "overrun"), true);
    if (fault == "exit before the wait") return;
    if (fault == "reuse before the wait") store_shared(shared_address(own * stride), uint4{});
    if (fault != "missing wait") wait_for_copies();
    if (fault == "exited lane" && own == 5) return;
    if (fault == "diverged lanes" && own % 2) {
      shuffle_xor(0, 1);
    } else {
      shuffle_xor(1, 2);
    }
    if (fault == "exited warp" && own >= 32) return;
    if (fault != "missing barrier") sync_threads();
    if (fault == "unwritten output" && own == 0) return;
    store_global(fault == "written input" ? const_cast<float*>(input) : output + 4 * own,
                 load_shared<uint4>(shared_address(other * stride)));
  }
};

void nothing() {}

}  // namespace

std::vector<float> run_planted(const std::string& fault) {
  std::vector<float> values(kCount);
  std::iota(values.begin(), values.end(), 0);
  const Buffer input("input", 4 * kCount, values.data(), false);
  const Buffer output("output", 4 * kCount, nullptr, true);
  if (fault == "host read") values[0] = *static_cast<volatile float*>(input.data());
  const Reverse kernel{static_cast<float*>(input.data()), static_cast<float*>(output.data()),
                       fault};
  blocksparse::cuda::launch(kernel, {1, 1, 1}, 8 << 10, {});
  output.copy_to(values.data());
  return values;
}

std::vector<std::array<int64_t, 4>> sliced_tasks(std::array<int64_t, 3> grid, int64_t most,
                                                 int64_t every, int64_t last_heads,
                                                 int64_t first_parts) {
  std::vector<std::array<int64_t, 4>> tasks;
  int64_t launches = 0;
  for_each_slice({grid[0], grid[1], grid[2], last_heads, first_parts}, most,
                 [&](GridSlice slice, int64_t count) {
                   for (int64_t index = (count - 1) % every; index < count; index += every) {
                     const blocksparse::HeadTask task = slice.task(index);
                     tasks.push_back({launches, task.sample, task.head, task.part});
                   }
                   ++launches;
                 });
  return tasks;
}

bool can_launch(std::array<unsigned, 3> grid, int threads, int shared_bytes, int allowed_bytes) {
  const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  return cudaFuncSetAttribute(nothing, attribute, allowed_bytes) == cudaSuccess &&
         cudaLaunchKernel(nothing, {grid[0], grid[1], grid[2]}, threads, nullptr, shared_bytes,
                          nullptr) == cudaSuccess;
}

}  // namespace emulator
