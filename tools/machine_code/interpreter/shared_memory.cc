#include "machine_code/interpreter/shared_memory.h"

#include <algorithm>

#include "machine_code/interpreter/fault.h"

namespace machine {

SharedMemory::SharedMemory(uint32_t first, uint32_t bytes, int warps)
    : first_(first), bytes_(bytes, 255), words_(bytes / 4 + 1), fences_(warps) {}

template <class Body>
void SharedMemory::for_words(uint32_t address, int bytes, Body body) {
  const uint32_t offset = address - first_;
  for (uint32_t at = offset / 4; at * 4 < offset + bytes; ++at) body(words_[at]);
}

const uint8_t* SharedMemory::read(uint32_t address, int bytes) const {
  const int64_t offset = int64_t{address} - first_;
  if (offset < 0 || size_t(offset + bytes) > bytes_.size()) {
    fault("byte ", offset, " is out of range for shared memory, which has ", bytes_.size());
  }
  return bytes_.data() + offset;
}

uint8_t* SharedMemory::write(int warp, uint32_t address, int bytes) {
  const uint8_t* place = read(address, bytes);
  for_words(address, bytes, [&](Word& word) {
    if (word.async_reads) fault("it changes a shared tile between an HGMMA and its wait");
    if (word.released > last_barrier_ && word.readers & ~(1u << warp)) {
      fault("it changes a shared tile that another warp's HGMMA reads, with no barrier between");
    }
    word.written = ++now_;
    word.writer = warp;
  });
  return const_cast<uint8_t*>(place);
}

void SharedMemory::start_copy(int warp, uint32_t address, int bytes) {
  std::fill_n(write(warp, address, bytes), bytes, 255);
  for_words(address, bytes, [](Word& word) { word.written = kInFlight; });
}

const uint8_t* SharedMemory::start_async_read(int warp, uint32_t address) {
  const uint8_t* place = read(address, 16);
  for_words(address, 16, [&](Word& word) {
    const bool is_own = word.writer == warp;
    if (word.written == kInFlight) fault("it reads the target of a copy before that copy's wait");
    if (!is_own && word.written > last_barrier_) {
      fault("it reads what another warp wrote, with no barrier between");
    }
    const Fences& writers = fences_[word.writer];
    if (word.written >
        std::max(is_own ? writers.last : writers.published, fences_[warp].covers_all)) {
      fault("it reads bytes that were written without a later proxy fence");
    }
    ++word.async_reads;
  });
  return place;
}

void SharedMemory::end_async_read(int warp, uint32_t address) {
  for_words(address, 16, [&](Word& word) {
    --word.async_reads;
    word.readers = (word.released > last_barrier_ ? word.readers : 0) | 1u << warp;
    word.released = ++now_;
  });
}

void SharedMemory::proxy_fence(int warp) {
  fences_[warp].last = ++now_;
  fences_[warp].covers_all = last_barrier_;
}

void SharedMemory::barrier() {
  last_barrier_ = ++now_;
  Time covered = 0;
  for (const Fences& own : fences_) covered = std::max(covered, own.covers_all);
  for (Fences& own : fences_) own = {own.last, own.last, covered};
}

}  // namespace machine
