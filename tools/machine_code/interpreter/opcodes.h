// What each opcode does.
//
// NVIDIA does not document these instructions. Their meanings are inferred from the PTX that they
// come from, and are borne out by kernels that then give right answers.
#pragma once

#include "machine_code/interpreter/warp.h"

namespace machine {

using Action = void (*)(Warp&, const Instruction&);

struct Opcode {
  std::string_view names;  // with spaces between. A uniform instruction has a U before its name.
  Action action;
  std::string_view modifiers = "";  // all that are modelled, with spaces between
};

using Opcodes = std::vector<Opcode>;

Opcodes control_opcodes();
Opcodes exchange_opcodes();
Opcodes integer_opcodes();
Opcodes matrix_opcodes();
Opcodes memory_opcodes();
Opcodes real_opcodes();

// If the opcode or a modifier is unknown, the action is a fault.
Action action_of(const Instruction& instruction);

}  // namespace machine
