#include "kernels/cuda/primitives/partial_sums.h"

#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {
namespace {

// With no copies, it writes zeros.
struct SumKernel {
  static constexpr int kThreads = 256, kResident = 4, kPerThread = 4;
  static constexpr int kPerTask = kThreads * kPerThread;

  PartialSums from;
  float* to;

  BS_DEVICE void operator()(HeadTask task) const {
    for (int n = 0; n < kPerThread; ++n) {
      const int64_t at = task.part * kPerTask + n * kThreads + thread_index();
      if (at >= from.size) return;
      float sum = 0;
      for (int64_t copy = 0; copy < from.copies; ++copy)
        sum += load_global<float>(from.copy(copy) + at);
      store_global(to + at, sum);
    }
  }
};

void sum(const PartialSums& from, float* to, const Stream& stream) {
  launch(SumKernel{from, to}, {1, 1, ceil_div(from.size, SumKernel::kPerTask)}, 0, stream);
}

}  // namespace

void clear_words(void* first, int64_t count, const Stream& stream) {
  sum({nullptr, count, 0}, static_cast<float*>(first), stream);
}

PartialSums begin_sums(float* output, int64_t size, int64_t copies, const Stream& stream) {
  if (!output || size == 0) return {};
  float* first = copies == 1 ? output : stream.workspace<float>(copies * size);
  clear_words(first, copies * size, stream);
  return {first, size, copies};
}

void finish_sums(const PartialSums& sums, float* output, const Stream& stream) {
  if (sums.copies > 1) sum(sums, output, stream);
}

}  // namespace blocksparse::cuda
