// The fused kernels come in two kinds: with `mma.sync` for every chip, and with `wgmma` for Hopper.
#pragma once

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "kernels/common/core/error.h"

namespace blocksparse::cuda {

// No `optional<bool>`: clang makes one atomic only with libatomic, which we do not link.
enum class Override { kNone, kAllow, kForbid };

// With these, tests and benchmarks run both kinds on one chip, and learn which of them took a call.
inline std::atomic<Override> hopper_override = Override::kNone;
inline std::atomic<int64_t> hopper_launches = 0;

// They have not passed on a GPU, so users must ask for them.
inline bool allows_hopper_kernels() {
  if (const Override set = hopper_override; set != Override::kNone) return set == Override::kAllow;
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
