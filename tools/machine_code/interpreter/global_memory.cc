#include "machine_code/interpreter/global_memory.h"

#include <algorithm>

#include "machine_code/interpreter/fault.h"

namespace machine {
namespace {

// Each buffer is alone in a region of this size. The first region is empty.
constexpr uint64_t kRegion = uint64_t{1} << 40;

}  // namespace

uint64_t GlobalMemory::allocate(const std::string& name, size_t bytes, const void* contents,
                                bool is_writable) {
  // It straddles a multiple of 2^32, so that an address that loses its carry is a fault.
  const uint64_t middle = (buffers_.size() + 1) * kRegion + kRegion / 2;
  const uint64_t start = middle - bytes / 512 * 256 + reinterpret_cast<uintptr_t>(contents) % 16;
  buffers_.push_back({name, start, std::vector<uint8_t>(bytes, 255), is_writable});
  if (contents)
    std::copy_n(static_cast<const uint8_t*>(contents), bytes, buffers_.back().bytes.data());
  return start;
}

uint8_t* GlobalMemory::find(uint64_t address, size_t bytes, bool to_write) {
  const uint64_t index = address / kRegion - 1;
  if (index >= buffers_.size()) fault("address ", std::hex, address, " is in no buffer");
  Buffer& buffer = buffers_[index];
  const int64_t offset = address - buffer.start;
  if (offset < 0 || offset + bytes > buffer.bytes.size()) {
    fault("byte ", offset, " is out of range for ", buffer.name, ", which has ",
          buffer.bytes.size());
  }
  if (to_write && !buffer.is_writable) fault("it writes to the input ", buffer.name);
  return buffer.bytes.data() + offset;
}

}  // namespace machine
