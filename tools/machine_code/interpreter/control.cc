// Branches, the joins of lanes that have diverged, and barriers.
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

// A predicate among the operands is a second guard.
Mask taking(const Warp& warp, const Instruction& in) {
  return warp.active & (in.is_predicate(0) ? warp.flag(in[0]) : kAllLanes);
}

void branch(Warp& warp, const Instruction& in) {
  if (in.has(warp.here == kAllLanes ? "DIV" : "CONV")) return;
  for_lanes(taking(warp, in), [&, target = in[-1].value](int lane) { warp.next[lane] = target; });
}

void go_back(Warp& warp, const Instruction& in) {
  const Words targets = warp.word(in[0]);
  for_lanes(warp.active, [&](int lane) { warp.next[lane] = targets[lane]; });
}

void leave(Warp& warp, const Instruction& in) { warp.alive &= ~taking(warp, in); }

// Such as "B3".
int join_of(const Operand& x) { return std::stoi(x.name.substr(1)); }

void expect_lanes(Warp& warp, const Instruction& in) {
  warp.expected.at(join_of(in[0])) = warp.active;
}

void excuse_lanes(Warp& warp, const Instruction& in) {
  warp.expected.at(join_of(in[-1])) &= ~taking(warp, in);
}

void arrive(Warp& warp, const Instruction& in) { warp.arrived.at(join_of(in[0])) |= warp.active; }

void barrier(Warp& warp, const Instruction& in) {
  if (in.size() != 1) fault("a barrier for some of the warps is not modelled");
  warp.require_all_lanes();
  warp.is_at_barrier = true;
}

}  // namespace

Opcodes control_opcodes() {
  return {
      // The lanes that are furthest behind run first, and memory is always in order.
      {"NOP YIELD WARPSYNC ENDCOLLECTIVE MEMBAR", [](Warp&, const Instruction&) {},
       "ALL COLLECTIVE SC CTA GPU"},
      {"BRA CALL", branch, "DIV CONV U REL NOINC"},
      {"RET", go_back, "REL NODEC"},
      {"EXIT", leave},
      {"BSSY", expect_lanes},
      {"BREAK", excuse_lanes},
      {"BSYNC", arrive},
      {"BAR", barrier, "SYNC DEFER_BLOCKING"},
  };
}

}  // namespace machine
