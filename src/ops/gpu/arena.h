// A call's workspace, in one buffer that the framework owns.
#pragma once

#include <cstdint>

#include "kernels/common/core/error.h"

namespace blocksparse::gpu {

class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  Arena(uintptr_t address, int64_t bytes) : address_(address), bytes_(bytes) {}

  void* allocate(int64_t bytes) {
    const int64_t start = used_;
    used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (used_ > bytes_) {
      fail(ErrorCode::kUnsupported, "this program has ", bytes_,
           " bytes of workspace for a blocksparse op, which needs more here. Compile it again on "
           "this GPU");
    }
    return reinterpret_cast<void*>(address_ + start);
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t address_;
  int64_t bytes_, used_ = 0;
};

}  // namespace blocksparse::gpu
