// A plug-in that gives TensorFlow a device called GPU, with the mock GPU's memory. TensorFlow then
// places ops and tensors as on a real one. All its work is done at once, and it has no XLA.
#include <cstdlib>
#include <cstring>

#include "address.h"
#pragma GCC visibility push(default)
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#pragma GCC visibility pop

namespace {

constexpr auto kNothing = [](auto...) {};

void* allocate(uint64_t bytes) { return std::aligned_alloc(256, (bytes / 256 + 1) * 256); }

void describe_memory(SP_StreamExecutor& executor) {
  executor.allocate = [](auto, uint64_t bytes, auto, SP_DeviceMemoryBase* memory) {
    *memory = {SP_DEVICE_MEMORY_BASE_STRUCT_SIZE, nullptr, device_address(allocate(bytes)), bytes,
               0};
  };
  executor.deallocate = [](auto, auto* memory) {
    if (memory->opaque) std::free(host_address(memory->opaque));
  };
  executor.host_memory_allocate = [](auto, uint64_t bytes) { return allocate(bytes); };
  executor.host_memory_deallocate = [](auto, void* memory) { std::free(memory); };
  executor.get_allocator_stats = [](auto...) -> TF_Bool { return false; };
  executor.device_memory_usage = [](auto, int64_t* free, int64_t* total) -> TF_Bool {
    *free = *total = 1 << 30;
    return true;
  };
  executor.memcpy_dtoh = [](auto, auto, void* host, auto* device, uint64_t bytes, auto) {
    std::memcpy(host, host_address(device->opaque), bytes);
  };
  executor.memcpy_htod = [](auto, auto, auto* device, const void* host, uint64_t bytes, auto) {
    std::memcpy(host_address(device->opaque), host, bytes);
  };
}

// TensorFlow demands all of these, but a device that never lags has nothing to order or wait for.
void describe_streams(SP_StreamExecutor& executor) {
  executor.get_event_status = [](auto...) { return SE_EVENT_COMPLETE; };
  executor.host_callback = [](auto, auto, auto callback, void* argument) -> TF_Bool {
    TF_Status* status = TF_NewStatus();
    callback(argument, status);
    TF_DeleteStatus(status);
    return true;
  };
  const auto idle = [](auto&... functions) { ((functions = kNothing), ...); };
  idle(executor.create_stream, executor.destroy_stream, executor.create_stream_dependency,
       executor.get_stream_status, executor.create_event, executor.destroy_event,
       executor.record_event, executor.wait_for_event, executor.create_timer,
       executor.destroy_timer, executor.start_timer, executor.stop_timer,
       executor.block_host_for_event, executor.synchronize_all_activity);
  const auto unused = [](auto&... functions) {
    ((functions = [](auto...) { std::abort(); }), ...);
  };
  unused(executor.sync_memcpy_dtoh, executor.sync_memcpy_htod, executor.mem_zero, executor.memset,
         executor.memset32);
}

}  // namespace

void SE_InitPlugin(SE_PlatformRegistrationParams* registration, TF_Status*) {
  registration->platform->name = "MOCK";
  registration->platform->type = "GPU";
  registration->destroy_platform = kNothing;
  registration->destroy_platform_fns = kNothing;
  SP_PlatformFns& platform = *registration->platform_fns;
  platform.get_device_count = [](auto, int* count, auto) { *count = 1; };
  platform.create_stream_executor = [](auto, auto* parameters, auto) {
    describe_memory(*parameters->stream_executor);
    describe_streams(*parameters->stream_executor);
  };
  platform.create_device = kNothing;
  platform.destroy_device = kNothing;
  platform.create_device_fns = kNothing;
  platform.destroy_device_fns = kNothing;
  platform.destroy_stream_executor = kNothing;
  platform.create_timer_fns = kNothing;
  platform.destroy_timer_fns = kNothing;
}
