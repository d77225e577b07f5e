// The running thread block's shared memory, and the copies on their way into it.
#pragma once

#include <cstddef>

namespace emulator {

// Fills it with NaN.
void reset_shared_memory(size_t bytes);

// Checks an access by `lane`, or by the running thread, and notes it for the count of conflicts.
char* shared_bytes(int offset, int size, int lane = -1);
// Takes the n-th noted access of each lane for one instruction of the warp.
void count_bank_conflicts();

// The target holds NaN from the start of a copy until its own thread waits.
void copy_async(int offset, const void* from, int bytes);
void wait_for_copies();

}  // namespace emulator
