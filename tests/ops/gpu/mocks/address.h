// The mock GPU's memory is the host's, under addresses that crash whoever uses them directly.
#pragma once

#include <cstdint>

#define MOCK_EXPORT extern "C" __attribute__((visibility("default")))

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

inline bool is_on_device(const void* address) {
  return reinterpret_cast<uintptr_t>(address) & kDeviceBit;
}
inline void* device_address(const void* host) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host) | kDeviceBit);
}
// A host address, which the GPU could not use, becomes one that crashes.
inline void* host_address(const void* device) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(device) ^ kDeviceBit);
}
