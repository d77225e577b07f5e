// An instruction of sm_80 or sm_90, decoded once from the text that `cuobjdump -sass` prints.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace machine {

constexpr int kInstructionBytes = 16;

// R0 to R254, RZ, and then the uniform registers.
constexpr int kZeroRegister = 255, kFirstUniform = 256, kRegisters = 320;
// P0 to P6, PT, and then the uniform predicates.
constexpr int kTruePredicate = 7, kFirstUniformPredicate = 8, kPredicates = 16;

struct Operand {
  enum Kind { kName, kRegister, kPredicate, kImmediate, kConstant, kAddress };

  Kind kind = kName;
  int index = 0;  // of a register, a predicate or a bank of constants
  bool is_negated = false, is_inverted = false, is_absolute = false;
  int64_t value = 0;           // an immediate, a float's bits, or the offset of an address
  std::vector<Operand> terms;  // the registers that an address adds up
  std::string name;            // all of a kName, or what follows the dot, as in "R2.64"

  // The register that is `step` further on.
  int after(int step) const { return index == kZeroRegister ? index : index + step; }
};

struct Instruction {
  std::string text, opcode;
  std::vector<std::string> modifiers;
  Operand guard;
  std::vector<Operand> operands;

  explicit Instruction(const std::string& text);

  bool has(std::string_view modifier) const {
    for (const std::string& own : modifiers) {
      if (own == modifier) return true;
    }
    return false;
  }

  int size() const { return operands.size(); }
  // A negative place counts from the end.
  const Operand& operator[](int at) const { return operands.at(at < 0 ? at + size() : at); }
  bool is_predicate(int at) const { return at < size() && (*this)[at].kind == Operand::kPredicate; }
};

std::vector<std::string> split(std::string_view text, char separator);

}  // namespace machine
