// Large memory is fresh from the operating system, and faulting it in 4 KB at a time can take
// longer than computing it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "kernels/common/types.h"
#include "kernels/cpu/executor.h"

namespace blocksparse::cpu {

constexpr int64_t kLeastForHugePages = 4 << 20;  // bytes

inline void ask_for_huge_pages(void* memory, int64_t bytes) {
  if (bytes < kLeastForHugePages) return;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const intptr_t start = reinterpret_cast<intptr_t>(memory), first = round_up(start, page);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
}

// For tiles that are read in any order. If they are many, they start on a page, so that each lies
// on as few as can be: the processor's prefetcher stops at every 4 KB.
inline float* paged_scratch(Executor& executor, int64_t floats) {
  constexpr int kPage = 4 << 10;
  const int64_t bytes = floats * sizeof(float);
  if (bytes <= kLeastForHugePages) return executor.scratch<float>(floats);
  char* memory = executor.scratch<char>(bytes + kPage);
  memory += -reinterpret_cast<uintptr_t>(memory) % kPage;
  ask_for_huge_pages(memory, bytes);
  return reinterpret_cast<float*>(memory);
}

}  // namespace blocksparse::cpu
