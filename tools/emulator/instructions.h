// The instructions that the lanes of a warp execute together.
#pragma once

#include "emulator/global_memory.h"
#include "emulator/shared_memory.h"
#include "emulator/threads.h"
#include "kernels/common/core/types.h"

namespace emulator {

uint32_t shuffle(uint32_t x, int from_lane, Site site = {});
uint32_t ballot(bool vote, Site site = {});
void load_matrices(uint32_t* matrices, int address, bool transposed, Site site);
// `words` is the number of registers in b.
void mma(blocksparse::DType dtype, int words, float* c, const uint32_t* a, const uint32_t* b,
         Site site);

}  // namespace emulator
