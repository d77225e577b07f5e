// The fused kernels come in two kinds: with `mma.sync` for every chip, and with `wgmma` for Hopper.
#pragma once

#include <atomic>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "kernels/common/error.h"

namespace blocksparse::cuda {

// With these, tests and benchmarks run both kinds on one chip, and learn which of them took a call.
inline std::atomic<std::optional<bool>> hopper_override{std::nullopt};
inline std::atomic<int64_t> hopper_launches = 0;

// They have not passed on a GPU, so users must ask for them.
inline bool allows_hopper_kernels() {
  if (const std::optional<bool> allowed = hopper_override) return *allowed;
  static const bool is_wanted = [] {
    const char* value = std::getenv("BLOCKSPARSE_CUDA_KERNELS");
    const std::string_view wish = value ? value : "";
    require(wish.empty() || wish == "hopper",
            "BLOCKSPARSE_CUDA_KERNELS must be 'hopper' or unset, got '", wish, "'");
    return !wish.empty();
  }();
  return is_wanted;
}

}  // namespace blocksparse::cuda
