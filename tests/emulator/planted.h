#pragma once

#include <array>
#include <string>
#include <vector>

namespace emulator {

// The output of a kernel that has the named fault, or none.
std::vector<float> run_planted(const std::string& fault);

bool can_launch(std::array<unsigned, 3> grid, int threads, int shared_bytes, int allowed_bytes);

}  // namespace emulator
