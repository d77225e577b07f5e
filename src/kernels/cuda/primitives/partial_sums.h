// An output to which many warps add, with the same bits each time: no two that share an element
// share a copy of it, and the copies are summed in their order.
#pragma once

#include "kernels/common/core/types.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

struct PartialSums {
  float* first;  // null if there is no such output
  int64_t size, copies;

  BS_INLINE float* copy(int64_t number) const { return first + number * size; }
};

// Of 32 bits each.
void clear_words(void* first, int64_t count, const Stream& stream);

// All 0. A single copy is the output itself.
PartialSums begin_sums(float* output, int64_t size, int64_t copies, const Stream& stream);
void finish_sums(const PartialSums& sums, float* output, const Stream& stream);

}  // namespace blocksparse::cuda
