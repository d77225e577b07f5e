#include "machine_code/interpreter/launch.h"

#include <algorithm>
#include <cstring>
#include <list>

namespace machine {
namespace {

constexpr size_t kMostInstructionsOfWarp = 1 << 24;

// A warp, with the instructions that it has issued.
struct Run {
  Warp warp;
  std::vector<uint32_t> trace = {};
  size_t loop_start = 0, loop_end = 0;
};

// Bank 0, as the driver fills it.
std::vector<uint8_t> constants_of(const Kernel& kernel, LaunchShape shape, void** arguments) {
  const uint32_t header[] = {shape.threads, 1, 1, shape.blocks, 1, 1, 0,
                             kSharedWindow, 0, 0, kStackBytes};
  const size_t first = kernel.chip == 90 ? 0x210 : 0x160;
  std::vector<uint8_t> constants(first);
  std::memcpy(constants.data(), header, sizeof header);
  for (const auto& [offset, size] : kernel.parameters) {
    constants.resize(first + offset + size);
    std::memcpy(&constants[first + offset], *arguments++, size);
  }
  return constants;
}

// Of the lanes that wait for no others, those at the lowest address.
Mask next_lanes(Warp& warp) {
  Mask ready = warp.alive;
  for (size_t join = 0; join < warp.arrived.size(); ++join) {
    if (!(warp.expected[join] & warp.alive & ~warp.arrived[join])) warp.arrived[join] = 0;
    ready &= ~warp.arrived[join];
  }
  if (!ready) fault("the lanes of warp ", warp.index, " wait for each other");
  uint32_t lowest = ~0u;
  for_lanes(ready, [&](int lane) { lowest = std::min(lowest, warp.next[lane]); });
  return ready & where([=](uint32_t address) { return address == lowest; }, warp.next);
}

void step(const Kernel& kernel, Run& run) {
  Warp& warp = run.warp;
  warp.here = next_lanes(warp);
  const uint32_t address = warp.next[first_lane(warp.here)], at = address / kInstructionBytes;
  const Instruction& instruction = kernel.instructions.at(at);
  for_lanes(warp.here, [&](int lane) { warp.next[lane] += kInstructionBytes; });
  warp.active = warp.here & warp.flag(instruction.guard);
  run.trace.push_back(at);
  const int64_t flops = warp.matrix_flops;
  try {
    if (run.trace.size() > kMostInstructionsOfWarp) fault("the kernel does not seem to end");
    if (warp.active) kernel.actions[at](warp, instruction);
  } catch (const Fault& cause) {
    fault("thread block ", warp.block.index, ", warp ", warp.index, ", at 0x", std::hex, address,
          ", `", instruction.text, "`: ", cause.what());
  }
  if (warp.matrix_flops == flops) return;
  if (flops == 0) run.loop_start = run.trace.size() - 1;
  run.loop_end = run.trace.size();
}

// Each warp runs alone to its next barrier.
void run_block(const Kernel& kernel, ThreadBlock& block, int warps, Counts& counts) {
  std::list<Run> runs;
  for (int index = 0; index < warps; ++index) runs.push_back({Warp(block, index)});
  while (std::any_of(runs.begin(), runs.end(), [](const Run& run) { return run.warp.alive; })) {
    for (Run& run : runs) {
      run.warp.is_at_barrier = false;
      while (run.warp.alive && !run.warp.is_at_barrier) step(kernel, run);
    }
    block.shared.barrier();
  }
  for (const Run& run : runs) {
    for (size_t n = 0; n < run.trace.size(); ++n) {
      ++(n >= run.loop_start && n < run.loop_end ? counts.in_loop : counts.outside)[run.trace[n]];
    }
    counts.matrix_flops += run.warp.matrix_flops;
  }
}

}  // namespace

Kernel::Kernel(int chip, const std::vector<std::string>& listing, Parameters parameters,
               const std::string& literals)
    : chip(chip), parameters(std::move(parameters)), literals(literals.begin(), literals.end()) {
  for (const std::string& text : listing)
    actions.push_back(action_of(instructions.emplace_back(text)));
}

Counts launch(const Kernel& kernel, LaunchShape shape, void** arguments, GlobalMemory& memory) {
  if (shape.threads % kLanes)
    fault("a thread block of ", shape.threads, " threads is not modelled");
  const Banks constants{constants_of(kernel, shape, arguments), {}, kernel.literals};
  const std::vector<int64_t> zeros(kernel.instructions.size());
  Counts counts{zeros, zeros};
  const int warps = shape.threads / kLanes;
  const uint32_t first_shared = kernel.chip == 90 ? 1024 : 0;  // the system has what lies before
  for (uint32_t index = 0; index < shape.blocks; ++index) {
    ThreadBlock block{index, constants, memory, {first_shared, shape.shared_bytes, warps}};
    run_block(kernel, block, warps, counts);
  }
  return counts;
}

}  // namespace machine
