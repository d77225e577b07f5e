// The fused kernels come in two kinds: with `mma.sync` for every chip, and with `wgmma` for Hopper.
#pragma once

#include <atomic>
#include <cstdint>

namespace blocksparse::cuda {

// With these, tests and benchmarks run both kinds on one chip, and learn which of them took a call.
inline std::atomic<bool> are_hopper_kernels_allowed = true;
inline std::atomic<int64_t> hopper_launches = 0;

}  // namespace blocksparse::cuda
