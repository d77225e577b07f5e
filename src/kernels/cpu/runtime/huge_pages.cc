#include "kernels/cpu/runtime/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

// For the whole pages from `start` to `end`.
void advise(intptr_t start, intptr_t end, int advice) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const intptr_t first = round_up(start, page), bytes = (end - first) / page * page;
  if (bytes > 0) madvise(reinterpret_cast<void*>(first), bytes, advice);
}

// Whether no page is missing, as in memory that the allocator has used before.
bool is_resident(intptr_t start, intptr_t end) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  unsigned char flags[1024];
  const int64_t step = page * sizeof flags;
  for (intptr_t first = start / page * page; first < end; first += step) {
    const int64_t bytes = std::min<int64_t>(step, end - first);
    if (mincore(reinterpret_cast<void*>(first), bytes, flags) != 0 ||
        !std::all_of(flags, flags + ceil_div(bytes, page), [](int flag) { return flag & 1; })) {
      return false;
    }
  }
  return true;
}

}  // namespace

void ask_for_huge_pages(void* memory, int64_t bytes) {
  const intptr_t start = reinterpret_cast<intptr_t>(memory);
  if (bytes >= kLeastHugePagedBytes) advise(start, start + bytes, MADV_HUGEPAGE);
}

void fault_in(void* memory, int64_t bytes, Executor& executor) {
  const int parts = std::min<int64_t>(executor.threads(), bytes / kHugePage);
  const intptr_t start = reinterpret_cast<intptr_t>(memory);
  if (parts < 2 || is_resident(start, start + bytes)) return;
  const auto border = [&](int part) {
    const intptr_t even = start + bytes / parts * part + kHugePage / 2;
    return part == 0 ? start : part == parts ? start + bytes : even / kHugePage * kHugePage;
  };
  executor.run(parts, [&](int part) { advise(border(part), border(part + 1), kPopulateWrite); });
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
