#pragma once

#include <vector>

#include "kernels/common/ops/op.h"

namespace emulator {

// The steps of each thread block of a fused pass, in the order of their launch. Of the forward
// call's inputs, only the tables need memory.
std::vector<int> task_steps(blocksparse::Call call, bool is_key_pass);

}  // namespace emulator
