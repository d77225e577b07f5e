// Device memory: between guard pages, and out of the host's reach except while a kernel runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

constexpr char kPoison = static_cast<char>(0xff);  // NaN in every float type

class Buffer {
 public:
  // A copy of `contents`, or NaN if that is null, at `misalignment` past a 16-byte boundary.
  Buffer(std::string name, size_t bytes, const void* contents, bool writable, int misalignment = 0);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  void* data() const { return data_; }
  void copy_to(void* host) const;

 private:
  friend class DeviceAccess;
  friend void* global_bytes(const void*, int, bool, int);

  void protect(int protection) const;

  std::string name_;
  size_t bytes_, inner_bytes_;
  bool writable_;
  char *pages_, *data_;
  int64_t traffic_ = 0, narrow_accesses_ = 0;
};

// Opens all buffers for as long as it lives.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
};

// Checks and counts an access of `width` bytes, of which `touched` are used (-1: all). While no
// Buffer exists, any aligned address passes, so that kernels can run on the host's own memory.
void* global_bytes(const void* address, int width, bool is_write, int touched = -1);

}  // namespace emulator
