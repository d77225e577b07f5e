#include "emulator/threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstring>
#include <utility>

#include "emulator/device.h"
#include "emulator/shared_memory.h"
#include "emulator/warp_groups.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

enum class Stop { kExit, kBarrier, kInstruction };

// The compiler's own setjmp. swapcontext makes a system call at every switch.
using Context = void* [5];

struct Fiber {
  Context context;
  bool exists = false;
  Stop stop;
  Site site;
  Instruction instruction;
};

Fiber fibers[kMaxThreads];
void* operands_of[kMaxThreads];
Context scheduler;
const std::function<void()>* body;
int running = -1;  // -1 while the scheduler runs
int64_t running_block;
std::string pending_fault;

#define SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "thread", "undefined")))

SWITCHES_STACKS void jump(Context to) { __builtin_longjmp(to, 1); }

SWITCHES_STACKS void switch_to(Context to, Context from) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void stop(Stop reason, Site site) {
  Fiber& fiber = fibers[running];
  fiber.stop = reason;
  fiber.site = site;
  switch_to(scheduler, fiber.context);
}

void fiber_main() {
  for (;;) {
    (*body)();
    require_no_copies();
    stop(Stop::kExit, {});
  }
}

SWITCHES_STACKS void start(int index) {
  static char* stacks[kMaxThreads];
  if (!stacks[index]) {
    stacks[index] = static_cast<char*>(
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(stacks[index], 1, PROT_NONE);
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index];
  context.uc_stack.ss_size = kStackBytes - index % 64 * 1088;  // apart in the cache
  makecontext(&context, fiber_main, 0);
  fibers[index].exists = true;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(int index) {
  running = index;
  fibers[index].exists ? switch_to(fibers[index].context, scheduler) : start(index);
  running = -1;
  if (!pending_fault.empty()) fault(std::exchange(pending_fault, {}));
}

void require_together(const Fiber& a, const Fiber& b, const char* who) {
  if (a.stop == b.stop && a.site.line == b.site.line &&
      (a.site.file == b.site.file || std::strcmp(a.site.file, b.site.file) == 0)) {
    return;
  }
  const auto place = [](const Fiber& fiber) {
    return fiber.stop == Stop::kExit ? "the exit"
                                     : fiber.site.file + (":" + std::to_string(fiber.site.line));
  };
  fault(std::string(who) + " diverged, to " + place(a) + " and " + place(b));
}

int in_order(int step, int count) { return settings().reversed ? count - 1 - step : step; }

void run_to_barrier(int first) {
  for (;;) {
    for (int step = 0; step < kWarp; ++step) resume(first + in_order(step, kWarp));
    for (int lane = 1; lane < kWarp; ++lane) {
      require_together(fibers[first], fibers[first + lane], "lanes");
    }
    count_bank_conflicts();
    if (fibers[first].stop != Stop::kInstruction) return;
    fibers[first].instruction(operands_of + first);
  }
}

}  // namespace

void run_thread_block(int64_t index, int threads, const std::function<void()>& thread) {
  if (threads % kWarp != 0) fault("a warp is not whole");
  body = &thread;
  running_block = index;
  reset_warp_groups();
  const int warps = threads / kWarp;
  do {
    for (int step = 0; step < warps; ++step) run_to_barrier(in_order(step, warps) * kWarp);
    for (int warp = 1; warp < warps; ++warp)
      require_together(fibers[0], fibers[warp * kWarp], "warps");
    require_same_products(warps, fibers[0].stop == Stop::kExit);
  } while (fibers[0].stop != Stop::kExit);
}

int thread_index() { return running; }
int64_t block_index() { return running_block; }
void sync_threads(Site site) { stop(Stop::kBarrier, site); }

void run_with_warp(Instruction instruction, void* operands, Site site) {
  fibers[running].instruction = instruction;
  operands_of[running] = operands;
  stop(Stop::kInstruction, site);
}

void fault(const std::string& message) {
  if (running >= 0) {  // an exception cannot leave a fiber's stack
    pending_fault = message + " in thread " + std::to_string(running);
    stop(Stop::kExit, {});
  }
  for (Fiber& fiber : fibers) fiber.exists = false;
  throw Fault(message + " of block " + std::to_string(running_block));
}

}  // namespace emulator
