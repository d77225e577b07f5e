#include "emulator/global_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "emulator/device.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

const size_t kPage = sysconf(_SC_PAGESIZE), kGuardBytes = 256 * kPage;

std::vector<Buffer*> buffers;

}  // namespace

Buffer::Buffer(std::string name, size_t bytes, const void* contents, bool writable,
               int misalignment)
    : name_(std::move(name)),
      bytes_(bytes),
      inner_bytes_((bytes + 32 + kPage) / kPage * kPage),
      writable_(writable) {
  void* pages =
      mmap(nullptr, inner_bytes_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  pages_ = static_cast<char*>(pages);
  // Up against the guard, which catches the reads that no primitive sees.
  data_ = pages_ + kGuardBytes + (inner_bytes_ - bytes - misalignment) / 16 * 16 + misalignment;
  protect(PROT_READ | PROT_WRITE);
  std::memset(pages_ + kGuardBytes, kPoison, inner_bytes_);
  if (contents && bytes > 0) std::memcpy(data_, contents, bytes);
  protect(PROT_NONE);
  buffers.push_back(this);
}

Buffer::~Buffer() {
  buffers.erase(std::find(buffers.begin(), buffers.end(), this));
  munmap(pages_, inner_bytes_ + 2 * kGuardBytes);
}

void Buffer::copy_to(void* host) const {
  protect(PROT_READ);
  if (bytes_ > 0) std::memcpy(host, data_, bytes_);
  protect(PROT_NONE);
}

void Buffer::protect(int protection) const {
  mprotect(pages_ + kGuardBytes, inner_bytes_, protection);
}

DeviceAccess::DeviceAccess() {
  for (Buffer* buffer : buffers) buffer->protect(PROT_READ | (buffer->writable_ ? PROT_WRITE : 0));
}

DeviceAccess::~DeviceAccess() {
  for (Buffer* buffer : buffers) {
    buffer->protect(PROT_NONE);
    counters().global_bytes[buffer->name_] += std::exchange(buffer->traffic_, 0);
    counters().narrow_accesses[buffer->name_] += std::exchange(buffer->narrow_accesses_, 0);
  }
}

void* global_bytes(const void* address, int width, bool is_write, int touched) {
  char* first = static_cast<char*>(const_cast<void*>(address));
  if (reinterpret_cast<uintptr_t>(first) % width != 0) fault("a global access is misaligned");
  if (buffers.empty()) return first;
  if (touched < 0) touched = width;
  for (Buffer* buffer : buffers) {
    if (first < buffer->data_ || first + touched > buffer->data_ + buffer->bytes_) continue;
    if (is_write && !buffer->writable_) fault("the input " + buffer->name_ + " is written");
    buffer->traffic_ += touched;
    buffer->narrow_accesses_ += width < 16;
    return first;
  }
  fault("global memory is overrun");
}

}  // namespace emulator
