// Runs each thread of a thread block as a fiber.
//
// A warp runs alone up to its next barrier, and each lane up to its warp's next joint instruction.
// That is as far apart as threads can get, so a missing barrier shows.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

constexpr int kMaxThreads = 1024, kWarp = 32;

// As a default argument, this is the caller's place in the source.
struct Site {
  const char* file;
  int line;

  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// Throws a Fault if a thread calls `fault`.
void run_thread_block(int64_t index, int threads, const std::function<void()>& thread);

// The rest is for the running thread.
int thread_index();
int64_t block_index();
void sync_threads(Site site = {});

// Waits for all 32 lanes at this site. Then `instruction` runs once, on the operands of all.
using Instruction = void (*)(void* const* operands);
void run_with_warp(Instruction instruction, void* operands, Site site);

[[noreturn]] void fault(const std::string& message);

}  // namespace emulator
