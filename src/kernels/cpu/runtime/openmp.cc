#include "kernels/cpu/runtime/openmp.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

namespace blocksparse::cpu {
namespace {

template <class Function>
Function* loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Whether the process comes from a fork without an exec, or may do so.
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC
  char status[512] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "re")) {
    status[std::fread(status, 1, sizeof status - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(status, ')');
  unsigned flags;
  return !after_name || std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
         flags == 0 /* as in a sandbox that does not tell */ || flags & kForkedWithoutExec;
}

// Each calling thread has its own team. This is its size when it was last borrowed.
thread_local int started = 1;
// Looked up beforehand, since a fork's handlers must not wait for the loader's lock.
thread_local int (*pause_runtime)(int) = nullptr;

// A team that these kernels have started must not make the child's PyTorch hang. The parent starts
// it anew when it needs it.
void end_borrowed_team() {
  constexpr int kSoftPause = 1;
  if (started == 1) return;
  started = 1;
  if (pause_runtime) pause_runtime(kSoftPause);
}

// In a child, GNU's runtime waits for ever for the threads of any team that the parent had.
std::atomic<bool> is_forked =
    pthread_atfork(end_borrowed_team, nullptr, [] { is_forked = true; }) != 0 ||
    was_forked_before_loading();

// GNU's runtime ends the process if it cannot start its team.
bool can_start(int count) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  std::mutex gate;  // keeps them all alive at once, as a limit on tasks counts them
  gate.lock();
  try {
    while (static_cast<int>(threads.size()) < count)
      threads.emplace_back([&gate] { const std::lock_guard passing(gate); });
  } catch (const std::exception&) {
  }
  gate.unlock();
  for (std::thread& thread : threads) thread.join();
  return static_cast<int>(threads.size()) == count;
}

}  // namespace

bool run_on_openmp_team(int threads, const std::function<void()>& body) {
  using Parallel = void(void (*)(void*), void* data, unsigned threads, unsigned flags);
  thread_local Parallel* parallel = nullptr;
  thread_local int (*team_size)() = nullptr;
  if (is_forked) return false;
  if (!parallel && !(parallel = loaded<Parallel>("GOMP_parallel"))) return false;
  if (!team_size && !(team_size = loaded<int()>("omp_get_max_threads"))) return false;
  // Always the whole team: a smaller one would end the other threads.
  if (team_size() != threads || (threads > started && !can_start(threads - started))) return false;
  if (started == 1) pause_runtime = loaded<int(int)>("omp_pause_resource_all");
  started = threads;
  parallel([](void* function) { (*static_cast<const std::function<void()>*>(function))(); },
           const_cast<std::function<void()>*>(&body), 0, 0);
  return true;
}

cpu_set_t usable_processors() {
  cpu_set_t own{}, of_all_places{};
  sched_getaffinity(0, sizeof own, &own);
  const auto places = loaded<int()>("omp_get_num_places");
  const auto size_of_place = loaded<int(int)>("omp_get_place_num_procs");
  const auto list_place = loaded<void(int, int*)>("omp_get_place_proc_ids");
  if (!places || !size_of_place || !list_place) return own;
  bool is_pinned = false;
  for (int place = 0; place < places(); ++place) {
    std::vector<int> processors(size_of_place(place));
    list_place(place, processors.data());
    cpu_set_t of_place{};
    for (const int processor : processors) CPU_SET(processor, &of_place);
    is_pinned |= CPU_EQUAL(&of_place, &own);
    CPU_OR(&of_all_places, &of_all_places, &of_place);
  }
  return is_pinned ? of_all_places : own;
}

}  // namespace blocksparse::cpu
