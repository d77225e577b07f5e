#include "emulator/shared_memory.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "emulator/device.h"
#include "emulator/global_memory.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

constexpr int kBanks = 32, kChunkBytes = 16;

struct Access {
  int offset, size;
};

struct Copy {
  int offset, size;
  const void* from;
  int bytes;
};

// What the products of warp groups must know of 16 bytes.
struct Chunk {
  int readers = 0;
  int writer = -1;          // the last one
  int64_t publication = 0;  // how many that thread had made by then
};

std::vector<char> memory;
std::vector<Chunk> chunks;
int64_t publications[kMaxThreads];
std::vector<char> is_awaited;  // for each byte: a copy to it has not been waited for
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

int checked_offset(int address, int size) {
  const int offset = address - kSharedStart;
  if (offset < 0 || static_cast<size_t>(offset) + size > memory.size()) {
    fault("shared memory is overrun at " + std::to_string(offset));
  }
  if (offset % size != 0) fault("a shared access is misaligned");
  if (std::memchr(&is_awaited[offset], true, size)) {
    fault("shared memory is used before the wait for a copy to it");
  }
  return offset;
}

void note_write(int offset) {
  Chunk& chunk = chunks[offset / kChunkBytes];
  if (chunk.readers > 0)
    fault("shared memory is written before the wait for a product that reads it");
  chunk = {0, thread_index(), publications[thread_index()]};
}

}  // namespace

void reset_shared_memory(size_t bytes) {
  memory.assign(bytes, kPoison);
  is_awaited.assign(bytes, false);
  chunks.assign(bytes / kChunkBytes + 1, {});
  for (auto& list : accesses) list.clear();
  for (auto& list : copies) list.clear();
}

char* shared_bytes(int address, int size, int lane) {
  const int offset = checked_offset(address, size);
  std::vector<Access>& list = accesses[lane < 0 ? thread_index() % kWarp : lane];
  list.push_back({offset, size});
  longest = std::max(longest, list.size());
  return memory.data() + offset;
}

char* writable_shared_bytes(int address, int size) {
  char* bytes = shared_bytes(address, size);
  note_write(bytes - memory.data());
  return bytes;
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

void copy_async(int address, int size, const void* from, int bytes) {
  if (bytes < 0 || bytes > size) fault("a copy takes more than its size");
  const int offset = writable_shared_bytes(address, size) - memory.data();
  std::memset(&is_awaited[offset], true, size);
  if (bytes > 0) global_bytes(from, size, false, bytes);
  copies[thread_index()].push_back({offset, size, from, bytes});
}

void wait_for_copies() {
  for (const Copy& copy : copies[thread_index()]) {
    note_write(copy.offset);
    std::memset(&is_awaited[copy.offset], false, copy.size);
    std::memset(&memory[copy.offset], 0, copy.size);
    if (copy.bytes > 0) std::memcpy(&memory[copy.offset], copy.from, copy.bytes);
  }
  copies[thread_index()].clear();
}

void require_no_copies() {
  if (!copies[thread_index()].empty()) fault("the kernel ends before the wait for a copy");
}

void publish_shared() { ++publications[thread_index()]; }

const char* lend_chunk(int address) {
  const int offset = checked_offset(address, kChunkBytes);
  Chunk& chunk = chunks[offset / kChunkBytes];
  if (chunk.writer >= 0 && chunk.publication == publications[chunk.writer])
    fault("a product reads shared memory that was written without a fence");
  ++chunk.readers;
  return &memory[offset];
}

void return_chunk(int address) { --chunks[(address - kSharedStart) / kChunkBytes].readers; }

}  // namespace emulator
