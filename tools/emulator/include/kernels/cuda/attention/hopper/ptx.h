// Takes the place of src/kernels/cuda/attention/hopper/ptx.h, which says what each function does.
#pragma once

#include "emulator/warp_groups.h"
#include "kernels/cuda/primitives/ptx.h"

namespace blocksparse::cuda::hopper {

using emulator::close_batch;
using emulator::open_batch;
using emulator::publish_shared;
using emulator::wait_for_batches;

inline void pin(float&) {}
inline void pin(uint32_t&) {}

template <class T, bool kAdds, int kUnits>
void wgmma(float (&c)[kUnits][4], uint64_t a, uint64_t b, Site site = {}) {
  emulator::wgmma({kDTypeOf<T>, 8 * kUnits, kAdds, c[0], nullptr, a, b}, site);
}

template <class T, int kUnits>
void wgmma(float (&c)[kUnits][4], const uint32_t (&a)[4], uint64_t b, Site site = {}) {
  emulator::wgmma({kDTypeOf<T>, 8 * kUnits, true, c[0], a, 0, b}, site);
}

}  // namespace blocksparse::cuda::hopper
