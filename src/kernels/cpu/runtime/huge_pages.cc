#include "kernels/cpu/runtime/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

void ask_for_huge_pages(void* memory, int64_t bytes) {
  if (bytes < kLeastHugePagedBytes) return;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const intptr_t start = reinterpret_cast<intptr_t>(memory), first = round_up(start, page);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
}

float* paged_scratch(Executor& executor, int64_t floats) {
  constexpr int kPage = 4 << 10;
  const int64_t bytes = floats * sizeof(float);
  if (bytes <= kLeastHugePagedBytes) return executor.scratch<float>(floats);
  char* memory = executor.scratch<char>(bytes + kPage);
  memory += -reinterpret_cast<uintptr_t>(memory) % kPage;
  ask_for_huge_pages(memory, bytes);
  return reinterpret_cast<float*>(memory);
}

}  // namespace blocksparse::cpu
