// Large memory is fresh from the operating system, and faulting it in 4 KB at a time can take
// longer than computing it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "kernels/common/types.h"

namespace blocksparse::cpu {

inline void ask_for_huge_pages(void* memory, int64_t bytes) {
  if (bytes < 4 << 20) return;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const intptr_t start = reinterpret_cast<intptr_t>(memory), first = round_up(start, page);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
}

}  // namespace blocksparse::cpu
