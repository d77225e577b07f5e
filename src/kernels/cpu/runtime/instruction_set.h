// Chooses among the instruction sets at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/cpu/micro/microkernels.h"

namespace blocksparse::cpu {

struct InstructionSet {
  const char* name;
  const Microkernels* kernels;
  const Microkernels* narrow_kernels;             // at most 8 lanes
  const ScreenKernels* screen = kernels->screen;  // with as many lanes as `kernels`

  // For rows of `width` floats.
  const Microkernels& for_width(int64_t width) const {
    return width <= 8 ? *narrow_kernels : *kernels;
  }
};

// Those that this processor has, the best one last.
const std::vector<InstructionSet>& available_instruction_sets();
const InstructionSet& instruction_set_named(std::string_view name);

// The one that BLOCKSPARSE_ISA named when this was first called, or else the best.
const InstructionSet& default_instruction_set();

}  // namespace blocksparse::cpu
