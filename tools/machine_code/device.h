// The GPU that the stand-in runtime serves.
#pragma once

#include <functional>

#include "machine_code/interpreter/launch.h"

namespace machine {

struct Device {
  int chip = 90;
  GlobalMemory memory;
  // Takes the kernel's mangled name.
  std::function<void(const std::string&, LaunchShape, uintptr_t arguments)> on_launch;
};

// Never destroyed, since `on_launch` leads into Python, which may end first.
inline Device& device() {
  static Device* only = new Device;
  return *only;
}

}  // namespace machine
