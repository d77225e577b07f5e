// The emulated GPU as the host sees it: its settings, its counters and its launches.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace emulator {

// A kernel did what would be wrong on a GPU.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Settings {
  bool allow_tf32 = false;
  bool reversed = false;  // the order of thread blocks, warps and lanes
  int driver_version = 13000, compute_capability = 9, multiprocessors = 132;
};

struct Counters {
  int64_t launches = 0, thread_blocks = 0, most_shared_bytes = 0;
  int64_t matrix_instructions = 0, matrix_flops = 0;
  int64_t fences = 0;          // between thread blocks
  int64_t bank_conflicts = 0;  // passes over shared memory beyond the least possible
  // By buffer. Tables and masks that common/ reads through plain pointers are not counted.
  std::map<std::string, int64_t> global_bytes, narrow_accesses;
};

// There is one device. Hold this to use it for longer than one launch.
std::recursive_mutex& device_lock();
Settings& settings();
Counters& counters();

// Both return false where the runtime of the least capable supported chip gives an error.
bool allow_shared_bytes(void* kernel, int bytes);
bool launch(void* kernel, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
            size_t shared_bytes, const std::function<void()>& thread);

}  // namespace emulator
