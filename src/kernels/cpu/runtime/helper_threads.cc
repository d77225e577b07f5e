#include "kernels/cpu/runtime/helper_threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/runtime/openmp.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

// A thread that serves one caller at a time. It is never ended or freed, so nothing waits for it,
// or pulls memory from under it, when the process exits.
class alignas(64) Helper {
 public:
  // Throws if the process may start no more threads.
  static Helper* start() {
    auto helper = std::make_unique<Helper>();
    const cpu_set_t processors = usable_processors();
    std::thread thread([serving = helper.get()] { serving->serve(); });
    pthread_setaffinity_np(thread.native_handle(), sizeof processors, &processors);
    pthread_setname_np(thread.native_handle(), "blocksparse");
    thread.detach();
    return helper.release();
  }

  void offer(const std::function<void()>& body) {
    body_ = &body;
    announce(kOffered);
  }

  void withdraw_or_wait() {
    if (!change(kOffered, kIdle)) wait_for(kIdle);
  }

 private:
  enum State { kIdle, kOffered, kBusy };

  void serve() {
    for (;;) {
      wait_for(kOffered);
      if (!change(kOffered, kBusy)) continue;
      (*body_)();
      announce(kIdle);
    }
  }

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void announce(State state) {
    std::unique_lock lock(mutex_);
    state_ = state;
    lock.unlock();
    changed_.notify_all();
  }

  void wait_for(State state) {
    const auto deadline =
        std::chrono::steady_clock::now() + std::chrono::microseconds(kPollingMicroseconds);
    while (state_ != state) {
      // An idle helper may be on its caller's core. A caller that yields may lose a time slice.
      if (state == kOffered) std::this_thread::yield();
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return state_ == state; });
      return;
    }
  }

  std::atomic<State> state_ = kIdle;
  const std::function<void()>* body_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// The helpers that no call is using. It grows to what concurrent calls have needed together.
class Pool {
 public:
  // The child of a fork has none of the threads, and may find the mutex held: it starts afresh.
  static Pool& of_process() { return *current_; }

  std::vector<Helper*> borrow(size_t count) {
    std::vector<Helper*> borrowed;
    borrowed.reserve(count);
    const std::lock_guard lock(mutex_);
    for (; borrowed.size() < count && !idle_.empty(); idle_.pop_back()) {
      borrowed.push_back(idle_.back());
    }
    try {
      for (; borrowed.size() < count; ++started_) {
        idle_.reserve(started_ + 1);  // so that giving back cannot fail
        borrowed.push_back(Helper::start());
      }
    } catch (const std::exception&) {  // the call makes do with fewer
    }
    return borrowed;
  }

  void give_back(const std::vector<Helper*>& borrowed) {
    const std::lock_guard lock(mutex_);
    idle_.insert(idle_.end(), borrowed.rbegin(), borrowed.rend());
  }

 private:
  static Pool* current_;

  std::mutex mutex_;
  std::vector<Helper*> idle_;
  size_t started_ = 0;
};

Pool* Pool::current_ = [] {
  pthread_atfork(nullptr, nullptr, [] { current_ = new Pool; });
  return new Pool;
}();

}  // namespace

void run_with_helpers(int helpers, const std::function<void()>& body) {
  Pool& pool = Pool::of_process();
  const std::vector<Helper*> borrowed = pool.borrow(helpers);
  for (Helper* helper : borrowed) helper->offer(body);
  body();
  for (Helper* helper : borrowed) helper->withdraw_or_wait();
  pool.give_back(borrowed);
}

}  // namespace blocksparse::cpu
