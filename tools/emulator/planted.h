#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

// The output of a kernel that has the named fault, or none.
std::vector<float> run_planted(const std::string& fault);

// The same for the product of a bfloat16 matrix [64, 128] with its transpose, by `wgmma`.
std::vector<float> run_planted_product(const std::array<uint16_t, 64 * 128>& matrix,
                                       const std::string& fault);

// (launch, sample, head, part) for every so many tasks of a grid, up to each launch's last.
std::vector<std::array<int64_t, 4>> sliced_tasks(std::array<int64_t, 3> grid, int64_t most,
                                                 int64_t every, int64_t last_heads,
                                                 int64_t first_parts);

bool can_launch(std::array<unsigned, 3> grid, int threads, int shared_bytes, int allowed_bytes);

}  // namespace emulator
