// The OpenMP runtime that another library, such as PyTorch, has loaded. This one links to none.
#pragma once

#include <sched.h>

#include <functional>

namespace blocksparse::cpu {

// Calls `body` on each thread of the caller's OpenMP team, if that has `threads` and is safe to
// use. Else it calls nothing, and returns false.
bool run_on_openmp_team(int threads, const std::function<void()>& body);

// Those of the calling thread. If OMP_PROC_BIND has pinned that, those of all OpenMP's places,
// which lie within any limit that the process was started under. Empty if the system does not say.
cpu_set_t usable_processors();

}  // namespace blocksparse::cpu
