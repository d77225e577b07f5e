#include "emulator/shared_memory.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator/device.h"
#include "emulator/global_memory.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

constexpr int kBanks = 32;

struct Access {
  int offset, size;
};

struct Copy {
  char* to;
  const void* from;
  int bytes;
};

std::vector<char> memory;
std::vector<Access> accesses[kWarp];
size_t longest = 0;  // of those lists
std::vector<Copy> copies[kMaxThreads];

// The lanes whose accesses add up to 128 bytes are served together. Lanes may share a word.
int extra_passes(size_t step, int size) {
  const int together = std::min(kWarp, 4 * kBanks / size);
  int extra = 0;
  for (int first = 0; first < kWarp; first += together) {
    int words[kBanks][kWarp], counts[kBanks] = {}, passes = 1;
    for (int lane = first; lane < first + together; ++lane) {
      if (step >= accesses[lane].size() || accesses[lane][step].size != size) continue;
      const int word = accesses[lane][step].offset / 4, bank = word % kBanks;
      int* end = words[bank] + counts[bank];
      if (std::find(words[bank], end, word) != end) continue;
      *end = word;
      passes = std::max(passes, ++counts[bank]);
    }
    extra += passes - 1;
  }
  return extra;
}

}  // namespace

void reset_shared_memory(size_t bytes) {
  memory.assign(bytes, kPoison);
  for (auto& list : accesses) list.clear();
  for (auto& list : copies) list.clear();
}

char* shared_bytes(int offset, int size, int lane) {
  if (offset < 0 || static_cast<size_t>(offset) + size > memory.size()) {
    fault("shared memory is overrun at " + std::to_string(offset));
  }
  if (offset % size != 0) fault("a shared access is misaligned");
  std::vector<Access>& list = accesses[lane < 0 ? thread_index() % kWarp : lane];
  list.push_back({offset, size});
  longest = std::max(longest, list.size());
  return memory.data() + offset;
}

void count_bank_conflicts() {
  if (longest == 0) return;
  for (size_t step = 0; step < longest; ++step) {
    int sizes = 0;
    for (const auto& list : accesses) sizes |= step < list.size() ? list[step].size : 0;
    for (int size = 1; size <= 16; size *= 2) {
      if (sizes & size) counters().bank_conflicts += extra_passes(step, size);
    }
  }
  for (auto& list : accesses) list.clear();
  longest = 0;
}

void copy_async(int offset, const void* from, int bytes) {
  if (bytes < 0 || bytes > 16) fault("a copy takes 0 to 16 bytes");
  char* to = shared_bytes(offset, 16);
  std::memset(to, kPoison, 16);
  copies[thread_index()].push_back({to, global_bytes(from, 16, false, bytes), bytes});
}

void wait_for_copies() {
  for (const Copy& copy : copies[thread_index()]) {
    std::memset(copy.to, 0, 16);
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  copies[thread_index()].clear();
}

}  // namespace emulator
