// Counts the scores that `tolerance` has spared this process, for benchmarks and tests.
#pragma once

#include <atomic>
#include <cstdint>

namespace blocksparse::cpu {

// A key counts once for each query and head that leaves it out.
inline std::atomic<int64_t> keys_left_out{0};

}  // namespace blocksparse::cpu
