// The instructions that the lanes of a warp execute together.
#pragma once

#include "emulator/global_memory.h"
#include "emulator/shared_memory.h"
#include "emulator/threads.h"
#include "kernels/common/types.h"

namespace emulator {

float shuffle_xor(float x, int lanes, Site site = {});
uint32_t ballot(bool vote, Site site = {});
void load_matrices(uint32_t* matrices, int offset, bool transposed, Site site);
void mma(blocksparse::DType dtype, float* c, const uint32_t* a, const uint32_t* b, Site site);

}  // namespace emulator
