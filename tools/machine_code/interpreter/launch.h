// Runs a kernel's machine code, and counts the instructions that its warps issue.
#pragma once

#include "machine_code/interpreter/opcodes.h"

namespace machine {

struct Kernel {
  using Parameters = std::vector<std::pair<int, int>>;  // the offset and the size of each

  Kernel(int chip, const std::vector<std::string>& listing, Parameters parameters,
         const std::string& literals);

  int chip;  // 80 or 90
  Parameters parameters;
  std::vector<uint8_t> literals;  // bank 2, which the compiler fills
  std::vector<Instruction> instructions;
  std::vector<Action> actions;
};

struct LaunchShape {
  uint32_t blocks, threads, shared_bytes;
};

// How often each instruction was issued, even if its guard held in no lane. A warp's *loop* is all
// from its first matrix instruction to its last.
struct Counts {
  std::vector<int64_t> in_loop, outside;
  int64_t matrix_flops = 0;
};

Counts launch(const Kernel& kernel, LaunchShape shape, void** arguments, GlobalMemory& memory);

}  // namespace machine
