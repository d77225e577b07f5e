// The device's memory. Its addresses are not the host's, so each access can be checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace machine {

class GlobalMemory {
 public:
  // Copies `contents`, and keeps their distance from a 16-byte boundary. With none, it holds NaN.
  uint64_t allocate(const std::string& name, size_t bytes, const void* contents, bool is_writable);

  const uint8_t* read(uint64_t address, size_t bytes) { return find(address, bytes, false); }
  uint8_t* write(uint64_t address, size_t bytes) { return find(address, bytes, true); }

 private:
  struct Buffer {
    std::string name;
    uint64_t start;
    std::vector<uint8_t> bytes;
    bool is_writable;
  };

  uint8_t* find(uint64_t address, size_t bytes, bool to_write);

  std::vector<Buffer> buffers_;
};

}  // namespace machine
