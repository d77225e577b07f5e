// The running thread block's shared memory, and the copies on their way into it.
#pragma once

#include <cstddef>

namespace emulator {

// The address of its first byte, as on sm_90.
constexpr int kSharedStart = 1024;

// Fills it with NaN.
void reset_shared_memory(size_t bytes);

// Checks an access by `lane`, or by the running thread, and notes it for the count of conflicts.
char* shared_bytes(int address, int size, int lane = -1);
// The same for a write by the running thread.
char* writable_shared_bytes(int address, int size);
// Takes the n-th noted access of each lane for one instruction of the warp.
void count_bank_conflicts();

// Fills `size` bytes, the first `bytes` from `from` and the rest with zeros, when the same thread
// waits. Until then, any use of them is a fault.
void copy_async(int address, int size, const void* from, int bytes);
void wait_for_copies();
// For a thread that ends.
void require_no_copies();

// `wgmma` sees a write only once its thread has published it.
void publish_shared();
// 16 bytes for such a product to read. Until they are returned, a write to them is a fault.
const char* lend_chunk(int address);
void return_chunk(int address);

}  // namespace emulator
