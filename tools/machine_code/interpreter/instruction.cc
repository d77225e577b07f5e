#include "machine_code/interpreter/instruction.h"

#include <cstdlib>

#include "emulator/numbers.h"

namespace machine {
namespace {

bool take(std::string_view& text, std::string_view prefix) {
  if (text.substr(0, prefix.size()) != prefix) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::string take_until(std::string_view& text, char separator) {
  const std::string before(text.substr(0, text.find(separator)));
  text.remove_prefix(std::min(before.size() + 1, text.size()));
  return before;
}

bool starts_with_digit(std::string_view text) { return !text.empty() && std::isdigit(text[0]); }

// Integers are printed in hexadecimal, and floats in decimal.
bool read_immediate(std::string text, Operand& operand) {
  if (const size_t at = text.find("QNAN"); at != text.npos) text.erase(at, 1);
  char* end;
  operand.value = text.find("0x") != text.npos
                      ? std::strtoll(text.c_str(), &end, 16)
                      : int64_t{emulator::bits_of_float(std::strtof(text.c_str(), &end))};
  return !text.empty() && !*end;
}

Operand read_operand(std::string_view text);

// Such as "desc[UR4][R2.64+0x10]", "[R1+UR5]", "c[0x0][0x210]" or "gdesc[UR4].tnspB".
void read_address(std::string_view text, Operand& operand) {
  operand.kind = take(text, "c[") ? Operand::kConstant : Operand::kAddress;
  if (operand.kind == Operand::kConstant) operand.index = std::stoi(std::string(text), nullptr, 16);
  text.remove_prefix(text.rfind('[') + 1);
  for (const std::string& part : split(take_until(text, ']'), '+')) {
    const Operand term = read_operand(part);
    if (term.kind == Operand::kRegister) operand.terms.push_back(term);
    if (term.kind == Operand::kImmediate) operand.value += term.value;
  }
  take(text, ".");
  operand.name = text;
}

void read_register(std::string_view text, Operand& operand) {
  operand.name = text;
  const bool is_uniform = take(text, "U"), is_predicate = take(text, "P");
  if (!is_predicate && !take(text, "R")) return;
  if (starts_with_digit(text)) {
    const int first = !is_uniform ? 0 : is_predicate ? kFirstUniformPredicate : kFirstUniform;
    operand.index = first + std::stoi(std::string(text));
  } else if (take(text, is_predicate ? "T" : "Z")) {
    operand.index = is_predicate ? kTruePredicate : kZeroRegister;
  } else {
    return;
  }
  operand.kind = is_predicate ? Operand::kPredicate : Operand::kRegister;
  take_until(text, '.');
  operand.name = text;
}

Operand read_operand(std::string_view text) {
  Operand operand;
  if (read_immediate(std::string(text), operand)) {
    operand.kind = Operand::kImmediate;
    return operand;
  }
  operand.value = 0;
  operand.is_negated = take(text, "-");
  operand.is_inverted = take(text, "~") || take(text, "!");
  operand.is_absolute = take(text, "|");
  if (text.find('[') != text.npos) {
    read_address(text, operand);
  } else {
    read_register(text, operand);
  }
  return operand;
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    std::string part = take_until(text, separator);
    part.erase(part.find_last_not_of(' ') + 1).erase(0, part.find_first_not_of(' '));
    parts.push_back(part);
  }
  return parts;
}

Instruction::Instruction(const std::string& whole) : text(whole) {
  const std::string_view hint = ".reuse";
  for (size_t at; (at = text.find(hint)) != text.npos;) text.erase(at, hint.size());
  std::string_view rest = text;
  guard = read_operand(take(rest, "@") ? take_until(rest, ' ') : "PT");
  modifiers = split(take_until(rest, ' '), '.');
  opcode = modifiers.at(0);
  modifiers.erase(modifiers.begin());
  for (const std::string& operand : split(rest, ',')) operands.push_back(read_operand(operand));
}

}  // namespace machine
