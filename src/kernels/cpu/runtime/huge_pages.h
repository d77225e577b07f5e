// Large memory is fresh from the operating system, and faulting it in 4 KB at a time can take
// longer than computing it. All of this is advice, which a system may ignore.
#pragma once

#include "kernels/cpu/runtime/executor.h"

namespace blocksparse::cpu {

void ask_for_huge_pages(void* memory, int64_t bytes);

// For tiles that are read in any order. If they are many, they start on a page, so that each lies
// on as few as can be: the processor's prefetcher stops at every 4 KB.
float* paged_scratch(Executor& executor, int64_t floats);

}  // namespace blocksparse::cpu
