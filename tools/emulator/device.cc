#include "emulator/device.h"

#include "emulator/global_memory.h"
#include "emulator/shared_memory.h"
#include "emulator/threads.h"

namespace emulator {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 99 << 10;

std::map<void*, size_t> allowed_shared_bytes;

}  // namespace

std::recursive_mutex& device_lock() {
  static std::recursive_mutex lock;
  return lock;
}

Settings& settings() {
  static Settings settings;
  return settings;
}

Counters& counters() {
  static Counters counters;
  return counters;
}

bool allow_shared_bytes(void* kernel, int bytes) {
  const std::lock_guard lock(device_lock());
  if (static_cast<size_t>(bytes) > kMostSharedBytes) return false;
  allowed_shared_bytes[kernel] = bytes;
  return true;
}

bool launch(void* kernel, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
            size_t shared_bytes, const std::function<void()>& thread) {
  const std::lock_guard lock(device_lock());
  const int64_t blocks = int64_t{grid[0]} * grid[1] * grid[2];
  const int64_t threads = int64_t{block[0]} * block[1] * block[2];
  if (blocks == 0 || grid[0] > 0x7fffffff || grid[1] > 65535 || grid[2] > 65535) return false;
  if (threads == 0 || threads > kMaxThreads) return false;
  if (shared_bytes > allowed_shared_bytes.emplace(kernel, kDefaultSharedBytes).first->second) {
    return false;
  }
  if (settings().compute_capability < 8 || settings().driver_version < 13000) return false;

  ++counters().launches;
  counters().thread_blocks += blocks;
  counters().most_shared_bytes = std::max<int64_t>(counters().most_shared_bytes, shared_bytes);
  const DeviceAccess access;
  for (int64_t step = 0; step < blocks; ++step) {
    reset_shared_memory(shared_bytes);
    run_thread_block(settings().reversed ? blocks - 1 - step : step, threads, thread);
  }
  return true;
}

}  // namespace emulator
