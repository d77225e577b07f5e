// What XLA lends to a handler: its threads, its stream and its device memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "kernels/common/core/error.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "xla/ffi/api/c_api.h"

namespace blocksparse::ffi {

// Frees the error, if there is one.
inline bool succeeded(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args arguments{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api.XLA_FFI_Error_Destroy(&arguments);
  return !error;
}

class PoolExecutor final : public cpu::ThreadExecutor {
 public:
  explicit PoolExecutor(const XLA_FFI_CallFrame& frame)
      : ThreadExecutor(pool_size(frame)), frame_(frame) {}

  // The caller may be one of the pool's threads. So it takes any worker that has not started, and
  // waits only for those that have; a task that comes late finds nothing left.
  void run(int workers, const std::function<void(int)>& body) override {
    const auto shared = std::make_shared<Run>(workers, body);
    for (int helper = 1; helper < workers; ++helper) {
      auto* held = new std::shared_ptr<Run>(shared);
      XLA_FFI_ThreadPool_Schedule_Args task{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                            frame_.ctx, help, held};
      if (!succeeded(*frame_.api, frame_.api->XLA_FFI_ThreadPool_Schedule(&task))) delete held;
    }
    shared->work();
    std::unique_lock lock(shared->mutex);
    shared->changed.wait(lock, [&] { return shared->finished == workers; });
  }

 private:
  struct Run {
    const int workers;
    const std::function<void(int)>& body;
    std::atomic<int> started = 0;
    int finished = 0;
    std::mutex mutex;
    std::condition_variable changed;

    Run(int workers, const std::function<void(int)>& body) : workers(workers), body(body) {}

    void work() {
      for (int worker; (worker = started++) < workers;) {
        body(worker);
        const std::lock_guard lock(mutex);
        if (++finished == workers) changed.notify_one();
      }
    }
  };

  static void help(void* held) {
    const std::unique_ptr<std::shared_ptr<Run>> run(static_cast<std::shared_ptr<Run>*>(held));
    (*run)->work();
  }

  static int pool_size(const XLA_FFI_CallFrame& frame) {
    int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args arguments{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                                 nullptr, frame.ctx, &threads};
    return succeeded(*frame.api, frame.api->XLA_FFI_ThreadPool_NumThreads(&arguments)) &&
                   threads > 1
               ? threads
               : 1;
  }

  const XLA_FFI_CallFrame& frame_;
};

inline void* stream_of(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Stream_Get_Args arguments{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx,
                                    nullptr};
  if (!succeeded(*frame.api, frame.api->XLA_FFI_Stream_Get(&arguments))) {
    fail(ErrorCode::kUnsupported, "XLA gave no CUDA stream");
  }
  return arguments.stream;
}

// XLA reuses freed memory only for later work on the same stream.
class DeviceMemory {
 public:
  explicit DeviceMemory(const XLA_FFI_CallFrame& frame) : frame_(frame) {}
  DeviceMemory(const DeviceMemory&) = delete;

  ~DeviceMemory() {
    for (auto& block : blocks_)
      succeeded(*frame_.api, frame_.api->XLA_FFI_DeviceMemory_Free(&block));
  }

  void* allocate(size_t bytes) {
    XLA_FFI_DeviceMemory_Allocate_Args request{
        XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, frame_.ctx, bytes, 16, nullptr};
    if (!succeeded(*frame_.api, frame_.api->XLA_FFI_DeviceMemory_Allocate(&request))) {
      fail(ErrorCode::kOutOfMemory, "out of device memory for ", bytes, " bytes of workspace");
    }
    blocks_.push_back(
        {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr, frame_.ctx, bytes, request.data});
    return request.data;
  }

 private:
  const XLA_FFI_CallFrame& frame_;
  std::vector<XLA_FFI_DeviceMemory_Free_Args> blocks_;
};

}  // namespace blocksparse::ffi
