#include "machine_code/interpreter/opcodes.h"

#include <algorithm>
#include <map>
#include <set>

namespace machine {
namespace {

struct Model {
  Action action;
  std::set<std::string> modifiers;
};

std::map<std::string, Model> all_models() {
  std::map<std::string, Model> models;
  for (const Opcodes& family : {control_opcodes(), exchange_opcodes(), integer_opcodes(),
                                matrix_opcodes(), memory_opcodes(), real_opcodes()}) {
    for (const Opcode& opcode : family) {
      const std::vector<std::string> modifiers = split(opcode.modifiers, ' ');
      for (const std::string& name : split(opcode.names, ' ')) {
        models["U" + name] = models[name] = {opcode.action, {modifiers.begin(), modifiers.end()}};
      }
    }
  }
  return models;
}

}  // namespace

Action action_of(const Instruction& instruction) {
  static const std::map<std::string, Model> models = all_models();
  const auto found = models.find(instruction.opcode);
  const auto is_known = [&](const std::string& modifier) {
    // A matrix instruction's shape, such as 64x128x16, is read where it runs.
    return found->second.modifiers.count(modifier) || modifier.find('x') != modifier.npos;
  };
  if (found != models.end() &&
      std::all_of(instruction.modifiers.begin(), instruction.modifiers.end(), is_known)) {
    return found->second.action;
  }
  return [](Warp&, const Instruction&) { fault("this instruction is not modelled"); };
}

}  // namespace machine
